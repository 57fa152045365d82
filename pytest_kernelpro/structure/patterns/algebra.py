"""A sum over a linear layer's outputs is a product with the sum of its weights, at a fraction of the arithmetic."""

import itertools
from typing import Any

from torch.fx import Node

from pytest_kernelpro.structure.codegen.fused import size_in_bytes
from pytest_kernelpro.structure.codegen.pointwise import FLOATS
from pytest_kernelpro.structure.codegen.reductions import reduction_of
from pytest_kernelpro.structure.codegen.region import Config, Region, render
from pytest_kernelpro.structure.graph import bound, example, is_tensor, operator_of, shape_of
from pytest_kernelpro.structure.python_text import Names, literal

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
# The input, the weight, the bias, and the weight's dimension that runs along the outputs.
Layer = tuple[Node, Node, Node | None, int]


def layer_of(node: Node) -> Layer | None:
    found = None
    if operator_of(node) == "linear":
        found = bound(node, lambda input, weight, bias=None: (input, weight, bias, 0))
    elif operator_of(node) == "matmul":
        found = bound(node, lambda input, other: (input, other, None, 1))
    return found if found and len(shape_of(found[1])) == 2 and len(shape_of(found[0])) > 1 else None


def _affine_chain(node: Node) -> list[Node]:
    """From a linear layer to this node, through steps that only shift or scale each output."""
    if len(node.users) != 1 or not is_tensor(node):
        return []
    if layer_of(node):
        return [node]
    if operator_of(node) not in _SIGNS or len(node.args) != 2 or node.kwargs:
        return []
    for value, other in (node.args, node.args[::-1])[: 2 if operator_of(node) in ("add", "mul") else 1]:
        is_row = not is_tensor(other) or shape_of(other) == shape_of(node)[-1:]
        if isinstance(value, Node) and value is not other and is_row and (before := _affine_chain(value)):
            return [*before, node]
    return []


class SummedLinear(Region):
    reserved = ("factors", "offsets", "total", "summed", "outputs")

    def __init__(self, chain: list[Node], total: Node) -> None:
        super().__init__((*chain, total))
        self._chain, self._total = chain, total

    @classmethod
    def around(cls, node: Node) -> Region | None:
        found = reduction_of(node) if operator_of(node) in ("sum", "mean") else None
        is_last = found and found.dims == (len(shape_of(found.source)) - 1,) and example(node).dtype in FLOATS
        chain = _affine_chain(found.source) if found and is_last else []
        return cls(chain, node) if chain else None

    def cost(self) -> float:
        return sum(map(size_in_bytes, self.inputs))

    def configs(self) -> list[Config]:
        return [{"run": "rewritten"}]

    def own_source(self, name: str, config: Config, names: Names) -> str:
        layer = layer_of(self._chain[0])
        assert layer
        x, weight, bias, dim = layer
        steps, rows = [], [bias] if bias else []
        for before, step in itertools.pairwise(self._chain):
            other: Any = step.args[1] if step.args[0] is before else step.args[0]
            steps.append((_SIGNS[operator_of(step)], literal(other, names)))
            rows += [other] if is_tensor(other) else []
        return render(
            "summed_linear",
            **self.common(name, names),
            x=names.of(x),
            weight=names.of(weight),
            bias=bias and names.of(bias),
            dim=dim,
            steps=steps,
            rows=list(dict.fromkeys(map(names.of, rows))),
            is_mean=operator_of(self._total) == "mean",
            keeps_dim=len(shape_of(self._total)) == len(shape_of(x)),
            dtype=example(self._total).dtype,
        )
