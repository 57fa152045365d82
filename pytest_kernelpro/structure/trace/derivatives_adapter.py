"""The derivative of an elementwise operator, by PyTorch's own formula: its joint ATen graph, replayed on symbols."""

import functools
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from pytest_kernelpro.structure.graph import Untraceable

_log = logging.getLogger(__name__)


def _same(value: Any, *_: Any, **__: Any) -> Any:
    return value


def _cast(value: Any, dtype: torch.dtype, **_: Any) -> Any:
    return value.to(dtype) if hasattr(value, "to") else value


# By ATen's name, where a function of torch's by that name would not take plain numbers, or make a tensor of one.
_REPLAYED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "detach", "clone", "scalar_tensor", "expand"), _same),
    "full_like": lambda _, value, **__: float(value),
    "full": lambda _, value, **__: float(value),
    "_to_copy": _cast,
    "copy": lambda _, value: value,
    "add": lambda first, second, alpha=1: first + (second if alpha == 1 else alpha * second),
    "sub": lambda first, second, alpha=1: first - (second if alpha == 1 else alpha * second),
    "mul": lambda first, second: first if type(second) in (int, float) and second == 1 else first * second,
    "pow": lambda base, exponent: base if type(exponent) in (int, float) and exponent == 1 else base**exponent,
    "div": operator.truediv,
    **dict.fromkeys(("logical_and", "bitwise_and"), operator.and_),
    **dict.fromkeys(("logical_or", "bitwise_or"), operator.or_),
    **dict.fromkeys(("logical_not", "bitwise_not"), operator.invert),
    "isnan": lambda value: value != value,
    "sgn": torch.sign,
}


@functools.cache
def _decompositions() -> Any:
    from torch._decomp import core_aten_decompositions

    return dict(core_aten_decompositions())


def joint_graph(function: Callable[..., torch.Tensor], types: Sequence[torch.dtype], needs: Sequence[bool]) -> Graph:
    """From a gradient and the operands to the result and the gradients that are needed. Raises Untraceable."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def joint(gradient: torch.Tensor, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = function(*operands)
        return (result, *torch.autograd.grad(result, [each for each in operands if each.requires_grad], gradient))

    with torch.device("cpu"), torch.enable_grad():
        given = [torch.ones((), dtype=dtype, requires_grad=need) for dtype, need in zip(types, needs, strict=True)]
        try:
            graph: Graph = make_fx(joint, _decompositions())(torch.ones((), dtype=torch.float32), *given).graph
        except Exception as error:
            _log.debug("an operator has no joint graph", exc_info=True)
            raise Untraceable(f"PyTorch gives no derivative: {error}") from None
    return graph


def _name_of(node: Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", ""))


def replayed(graph: Graph, gradient: Any, operands: Sequence[Any], result: Any) -> list[Any]:
    """The gradients of a `joint_graph`, for these symbols."""
    returned: Any = graph.output_node().args[0]
    own_result, *gradients = returned
    if any(_name_of(node).endswith("_") and not node.users for node in graph.nodes):
        raise Untraceable("the derivative relies on a step in place")
    values = {own_result: result} | dict(zip(graph.find_nodes(op="placeholder"), (gradient, *operands), strict=True))

    def value_of(node: Node) -> Any:
        if node not in values:
            name = _name_of(node).removesuffix("_")
            if not (function := _REPLAYED.get(name) or getattr(torch, name, None)):
                raise Untraceable(f"the derivative needs {node.target}")
            values[node] = function(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))
        return values[node]

    return [value_of(each) for each in gradients]
