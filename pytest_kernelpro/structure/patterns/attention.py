"""softmax(anything elementwise of q @ k) @ v, without ever writing the scores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from pytest_kernelpro.structure.codegen import pointwise
from pytest_kernelpro.structure.codegen.body import Body
from pytest_kernelpro.structure.codegen.fused import Axis, Frame, Fused, power_of_two
from pytest_kernelpro.structure.codegen.launcher import launch_parts
from pytest_kernelpro.structure.codegen.reductions import reduction_of
from pytest_kernelpro.structure.codegen.region import Config, MayJoin, Region, render
from pytest_kernelpro.structure.graph import (
    bound,
    example,
    is_constant,
    is_tensor,
    may_use_tensor_cores,
    operator_of,
    shape_of,
)
from pytest_kernelpro.structure.patterns.convolution import FLOPS_PER_BYTE
from pytest_kernelpro.structure.python_text import Names, literal

_WIDEST_HEAD = 256


def _factors(node: Node) -> list[Node]:
    """Of a batched product with no broadcasting."""
    if operator_of(node) != "matmul" or len(node.args) != 2 or len(shape_of(node)) not in (3, 4):
        return []
    factors: list[Node] = list(node.args)  # type: ignore[arg-type]
    return factors if all(shape_of(factor)[:-2] == shape_of(node)[:-2] for factor in factors) else []


def _chain_to_scores(node: Node) -> list[Node]:
    """From a product of q and k to this node, if only elementwise steps lie between and nobody else looks."""
    if len(node.users) != 1:
        return []
    if _factors(node):
        return [node]
    same_shape = [
        source for source in pointwise.operands(node) if is_tensor(source) and shape_of(source) == shape_of(node)
    ]
    before = next(filter(None, map(_chain_to_scores, same_shape)), []) if pointwise.is_pointwise(node) else []
    return before and [*before, node]


@dataclass(frozen=True)
class _Repeated:
    """Keys or values whose heads are copied for a group of queries each, and perhaps then transposed."""

    steps: list[Node]

    @classmethod
    def behind(cls, node: Node) -> "_Repeated | None":
        dims: Any = node.args[1:] if operator_of(node) == "transpose" and is_constant(node.args[1:]) else ()
        steps = [node.all_input_nodes[0], node] if {dim % 4 for dim in dims} == {2, 3} else [node]
        copy: Any = steps[0]
        if len(shape_of(copy)) != 4 or any(len(step.users) != 1 for step in steps):
            return None
        if operator_of(copy) == "repeat_interleave":
            found = bound(copy, lambda input, repeats, dim=None: dim in (1, -3) and type(example(repeats)) is int)
            return cls(steps) if found else None
        # Hugging Face's way: x[:, :, None].expand(b, h, n, s, d).reshape(b, h * n, s, d)
        is_spread = operator_of(copy) == "reshape" and len(copy.args) == 5 and len(shape_of(copy.args[0])) == 5
        if not is_spread or example(copy.args[0]).stride(2):
            return None
        samples, heads, repeats, *rest = shape_of(copy.args[0])
        return cls(steps) if list(map(example, copy.args[1:])) == [samples, heads * repeats, *rest] else None

    def python(self, names: Names) -> tuple[str, str, list[str]]:
        """For the heads as they are stored, for the number of copies, and for the conditions."""
        copy, turn = self.steps[0], ".mT" * (len(self.steps) - 1)
        source = names.of(copy.all_input_nodes[0])
        if operator_of(copy) == "repeat_interleave":
            return source + turn, literal(bound(copy, lambda input, repeats, dim: repeats), names), []
        merged = f"({source}.shape[0], {source}.shape[1] * {source}.shape[2], *{source}.shape[3:])"
        conditions = [f"{source}.stride(2) == 0", f"{literal(copy.args[1:], names)} == {merged}"]
        return f"{source}[:, :, :1].flatten(1, 2){turn}", f"{source}.shape[2]", conditions


class Attention(Fused):
    reserved = (
        *("query", "queries", "key", "keys", "head", "heads", "sample", "samples", "block", "scores", "peak", "total"),
        *(
            "mixed",
            "start",
            "last",
            "end",
            "checksum",
            "offered",
            "given",
            "feature",
            "features",
            "weights",
            "risen",
            "fade",
            "device",
            "grid",
            "result",
            "asked",
            "offers",
            "gives",
            "repeats",
        ),
    )

    def __init__(self, chain: list[Node], steps: list[Node], mix: Node) -> None:
        super().__init__(shape_of(chain[0]))
        self._chain, self._mix = chain, mix
        for node in chain:
            self.join(node, self.whole)
        self.members |= {*steps, mix}
        repeated = [_Repeated.behind(_factors(product)[1]) for product in (chain[0], mix)]
        self._repeated = [each for each in repeated if each and all(repeated)]
        self.members |= {step for each in self._repeated for step in each.steps}

    @classmethod
    def around(cls, node: Node) -> Region | None:
        if (
            not _factors(node)
            or example(node).dtype not in pointwise.FLOATS
            or not may_use_tensor_cores(node, "matmul")
        ):
            return None
        steps = [_factors(node)[0]]
        if operator_of(steps[0]) in ("to", "type_as") and len(steps[0].users) == 1:  # a softmax in float32, cast back
            steps.append(steps[0].all_input_nodes[0])
        softmax = reduction_of(steps[-1]) if operator_of(steps[-1]) == "softmax" and len(steps[-1].users) == 1 else None
        chain = _chain_to_scores(softmax.source) if softmax and softmax.dims == (len(shape_of(node)) - 1,) else []
        if not chain or max(shape_of(_factors(chain[0])[0])[-1], shape_of(node)[-1]) > _WIDEST_HEAD:
            return None
        region = cls(chain, steps, node)
        return region if all(region.agrees(step, region.whole) for step in chain[1:]) else None

    @property
    def whole(self) -> Frame:
        return tuple(range(len(self.sizes)))

    def runs(self) -> list[tuple[int, ...]]:
        return []

    def operands_of(self, node: Node) -> Iterator[tuple[Node, Frame]]:
        return super().operands_of(node) if node in self.frames else iter(())

    @property
    def stored(self) -> list[Node]:
        return []

    def grow(self, may_join: MayJoin) -> None:
        while self.grow_backward(may_join):
            pass

    @property
    def _mask(self) -> Node | None:
        """Where the last step sets scores to minus infinity."""
        last = self._chain[-1]
        found = bound(last, lambda input, mask, value: (mask, value)) if operator_of(last) == "masked_fill" else None
        return found[0] if found and found[1] == -math.inf else None

    def cost(self) -> float:
        return super().cost() + 4 * math.prod(self.sizes) * shape_of(self._mix)[-1] / FLOPS_PER_BYTE

    def configs(self) -> list[Config]:
        row_bytes = power_of_two(shape_of(self._mix)[-1]) * int(example(self._mix).element_size())
        tiles = [
            (128, 64, 8, 3),
            (128, 64, 8, 2),
            (128, 32, 8, 3),
            (64, 64, 4, 2),
            (128, 128, 8, 2),
            (64, 32, 4, 3),
            (32, 32, 4, 2),
        ]
        return [
            {"queries": queries, "keys": keys, "warps": warps, "stages": stages}
            for queries, keys, warps, stages in tiles
            if (queries + 2 * keys * stages) * row_bytes <= 200 << 10
        ]

    def own_source(self, name: str, config: Config, names: Names) -> str:
        common = self.common(name, names)
        batch = ["sample", "head"][: len(self.sizes) - 2]
        axes = [Axis(index, (dim,), index) for dim, index in enumerate(batch)]
        axes += [Axis("query", self.whole[-2:-1], "query", "is_query"), Axis("key", self.whole[-1:], "key", "is_key")]
        body = Body(self, axes, names)
        with body.scope():
            hidden = self._mask and body.value(self._mask, dict(self.operands_of(self._chain[-1]))[self._mask])
        mask_body = body.take_lines()
        body.given(self._chain[0], "scores")
        final = body.value(self._chain[-1], self.whole)
        q, repeated = names.of(_factors(self._chain[0])[0]), [each.python(names) for each in self._repeated]
        k, v = (
            ("offers", "gives") if repeated else (names.of(_factors(each)[1]) for each in (self._chain[0], self._mix))
        )
        sizes = [*(f"{q}.shape[{dim}]" for dim in self.whole[:-1]), f"{k}.shape[-1]"]
        parts = launch_parts(body, dict(enumerate(sizes)))
        parts["guards"] += [f"{sizes[dim]} == 1" for dim, size in enumerate(self.sizes) if size == 1]
        swaps = [user for user in self._mix.users if operator_of(user) == "transpose" and set(user.args[1:]) == {1, 2}]
        return render(
            "attention",
            **common,
            **parts,
            tile=config,
            body=body.take_lines(),
            final=final,
            hidden=hidden,
            mask_body=mask_body,
            q=q,
            k=k,
            v=v,
            repeated=repeated,
            batch=batch,
            widths=(shape_of(_factors(self._chain[0])[0])[-1], shape_of(self._mix)[-1]),
            padded=[max(16, power_of_two(shape_of(node)[-1])) for node in (_factors(self._chain[0])[0], self._mix)],
            is_float32=example(self._mix).dtype == torch.float32,
            heads_last=len(batch) == 2 and swaps == list(self._mix.users) and all(map(_is_then_copied, swaps)),
        )


def _is_then_copied(node: Node) -> bool:
    return all(operator_of(user) in ("contiguous", "reshape") for user in node.users)
