"""The backward pass of a region of rows, as a graph: the forward steps again in float32, then the chain rule."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pytest_kernelpro.structure.codegen import pointwise
from pytest_kernelpro.structure.codegen.fused import Frame, Fused, size_in_bytes
from pytest_kernelpro.structure.codegen.reductions import reduction_of
from pytest_kernelpro.structure.graph import (
    Untraceable,
    bound,
    example,
    is_tensor,
    needs_gradient,
    operator_of,
    shape_of,
)
from pytest_kernelpro.structure.patterns.rows import HALF_TURNED
from pytest_kernelpro.structure.trace import derivatives_adapter
from pytest_kernelpro.structure.trace.symbols import Symbol
from pytest_kernelpro.structure.trace.tracer import Tracer

_CASTS = ("float", "half", "bfloat16", "to", "type_as")
_SUMMARIES = ("sum", "mean", "amax", "amin", "logsumexp")


def _called(node: Node, args: Any, kwargs: Any) -> Any:
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


class ChainRule:
    """Every value keeps all the region's dimensions, or its last ones, so that broadcasting alone lines them up."""

    def __init__(self, region: Fused, tracer: Tracer, given: Mapping[Node, Any]) -> None:
        """`given` has a symbol for each of the region's inputs and results."""
        self._region, self._tracer, self._given = region, tracer, given
        self._rank, self._dims = len(region.whole), region.reduced
        self._values: dict[tuple[Node, Frame], Any] = {}
        self._adjoints: dict[Node, Any] = {}

    def gradients(self, incoming: Mapping[Node, Any]) -> dict[Node, Any]:
        """From those of the region's results, those of its inputs. Raises Untraceable."""
        region, graph = self._region, self._tracer.graph
        results = {node: self._value(node, region.frames[node]) for node in region.results}
        loads = {pair: self._value(*pair) for pair in region.loaded() if needs_gradient(pair[0])}
        steps = [node for node in graph.nodes if needs_gradient(node)]
        for node, gradient in incoming.items():
            self._add(results[node].node, self._lined_up(gradient, region.frames[node]).float())
        for step in reversed(steps):
            if step in self._adjoints and all(step is not load.node for load in loads.values()):
                self._pass_on(step, self._adjoints[step])
        found: dict[Node, Any] = {}
        for (node, frame), load in loads.items():
            if load.node in self._adjoints:
                gradient = self._filled(self._adjoints[load.node], load.node).to(example(node).dtype)
                gradient = (
                    gradient[tuple(slice(None) if dim in frame else 0 for dim in self._spanned(frame))]
                    if self._has_gaps(frame)
                    else gradient
                )
                found[node] = found[node] + gradient if node in found else gradient
        for node, result in results.items():  # a result that took a reduction is cheaper to read than to compute
            if reduction_of(node) or not region.members.isdisjoint(node.users):
                with graph.inserting_before(result.node.next):
                    kept = self._lined_up(self._given[node], region.frames[node])
                    kept = kept.float() if example(node).is_floating_point() else kept
                result.node.replace_all_uses_with(kept.node, functools.partial(operator.lt, kept.node))
        return found

    def _spanned(self, frame: Frame) -> range:
        return range(frame[0] if frame else self._rank, self._rank)

    def _has_gaps(self, frame: Frame) -> bool:
        return len(frame) < len(self._spanned(frame))

    def _lined_up(self, tensor: Any, frame: Frame) -> Any:
        index = tuple(slice(None) if dim in frame else None for dim in self._spanned(frame))
        return tensor[index] if self._has_gaps(frame) else tensor

    def _value(self, node: Node, frame: Frame) -> Any:
        if (node, frame) not in self._values:
            self._values[node, frame] = (
                self._computed(node) if node in self._region.members else self._loaded(node, frame)
            )
        return self._values[node, frame]

    def _loaded(self, node: Node, frame: Frame) -> Any:
        if (constant := pointwise.constant_of(node)) is not None:
            return self._tracer.record(torch.tensor, (constant,), {})
        if not is_tensor(node):
            return self._given[node]
        tensor = self._lined_up(self._given[node], frame)
        return tensor.float() if example(node).is_floating_point() else tensor

    def _computed(self, node: Node) -> Any:
        frames, name = dict(self._region.operands_of(node)), operator_of(node)

        def of(source: Any) -> Any:
            return self._value(source, frames[source]) if isinstance(source, Node) else source

        if name in _CASTS:
            return of(node.args[0]).to(example(node).dtype).float()
        if reduction_of(node):
            return self._reduced(node, name, of)
        if node.target is HALF_TURNED:
            return self._tracer.record(HALF_TURNED, (of(node.args[0]),), {})
        return _called(node, map_arg(node.args, of), map_arg(node.kwargs, of))

    def _reduced(self, node: Node, name: str, of: Callable[[Any], Any]) -> Any:
        x, dims = of(node.args[0]), self._dims
        if name in _SUMMARIES:
            return getattr(x, name)(dims, keepdim=True)
        if name in ("softmax", "log_softmax"):
            return getattr(x, name)(dims[0])
        if name == "layer_norm":
            weight, bias, eps = bound(
                node, lambda input, normalized_shape, weight=None, bias=None, eps=1e-5: (weight, bias, eps)
            )
            x = x - x.mean(dims, keepdim=True)
        elif name == "rms_norm":
            weight, bias, eps = bound(node, lambda input, normalized_shape, weight=None, eps=None: (weight, None, eps))
        else:
            raise Untraceable(f"{name} has no backward kernel")
        x = x * torch.rsqrt(x.square().mean(dims, keepdim=True) + of(eps))
        x = x * of(weight) if weight else x
        return x + of(bias) if bias else x

    def _width(self) -> Any:
        """Read from the inputs' sizes, since the backward pass holds for any. The smallest is cheapest to keep."""
        sizes = {
            dim: self._given[node].size(frame.index(dim))
            for node, frame in sorted(self._region.loaded(), key=lambda pair: -size_in_bytes(pair[0]))
            if is_tensor(node)
            for dim in self._region.spanned(node, frame)
        }
        return math.prod((sizes[dim] for dim in self._dims[1:] if dim in sizes), start=sizes.get(self._dims[0], 1))

    def _pass_on(self, step: Node, gradient: Any) -> None:
        name, dims = operator_of(step), self._dims
        operands = [Symbol(each, self._tracer) for each in step.all_input_nodes]
        x: Any = operands[0]
        y: Any = Symbol(step, self._tracer)
        if name in _CASTS or name == "sum":
            self._add(x.node, gradient)
        elif name == "mean":
            self._add(x.node, gradient / self._width())
        elif name in ("amax", "amin"):
            is_peak = (x == y).float()
            self._add(x.node, gradient / is_peak.sum(dims, keepdim=True) * is_peak)
        elif name == "logsumexp":
            self._add(x.node, gradient * (x - y).exp())
        elif step.target is HALF_TURNED:
            self._add(x.node, -self._tracer.record(HALF_TURNED, (self._filled(gradient, step),), {}))
        elif name == "softmax":
            self._add(x.node, y * (gradient - (gradient * y).sum(dims, keepdim=True)))
        elif name == "log_softmax":
            self._add(x.node, gradient - y.exp() * self._filled(gradient, step).sum(dims, keepdim=True))
        else:
            self._pass_on_elementwise(step, operands, gradient)

    def _pass_on_elementwise(self, step: Node, operands: list[Symbol], gradient: Any) -> None:
        sources = step.all_input_nodes
        needs = [needs_gradient(each) for each in sources]

        def on_scalars(*scalars: torch.Tensor) -> Any:
            return _called(
                step, *map_arg((step.args, step.kwargs), dict(zip(sources, scalars, strict=True)).__getitem__)
            )

        types = [example(each).dtype if is_tensor(each) else torch.float32 for each in sources]
        joint = derivatives_adapter.joint_graph(on_scalars, types, needs)
        found = derivatives_adapter.replayed(joint, gradient, operands, Symbol(step, self._tracer))
        for source, part in zip((each for each, need in zip(sources, needs, strict=True) if need), found, strict=True):
            if isinstance(part, Symbol):
                self._add(source, self._summed_to(part, step, source))

    def _filled(self, gradient: Any, node: Node) -> Any:
        """A sum hands on one gradient for a whole row. This has it in every place."""
        if shape_of(gradient.node) == shape_of(node):
            return gradient
        value: Any = Symbol(node, self._tracer)
        return torch.where(value == value, gradient, gradient)

    def _summed_to(self, gradient: Any, step: Node, source: Node) -> Any:
        """Over the dimensions along which the source was broadcast. The region's own come first, for its kernel."""
        full, own = shape_of(step), shape_of(source)
        if own == full:
            return gradient
        gradient, missing = self._filled(gradient, step), len(full) - len(own)
        spread = {dim for dim in range(missing, len(full)) if own[dim - missing] != full[dim]}
        along_rows = {dim - self._rank + len(full) for dim in self._dims}
        for dims in (along_rows, spread - along_rows) if along_rows <= spread else (spread,):
            gradient = gradient.sum(tuple(sorted(dims)), keepdim=True) if dims else gradient
        return gradient.sum(tuple(range(missing))) if missing else gradient

    def _add(self, node: Node, gradient: Any) -> None:
        self._adjoints[node] = self._adjoints[node] + gradient if node in self._adjoints else gradient
