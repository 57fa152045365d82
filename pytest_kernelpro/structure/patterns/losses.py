"""Cross-entropy in training, alone or with the linear layer that gives its logits."""

from typing import Any

import torch
from torch.fx import Node

from pytest_kernelpro.structure.codegen.fused import size_in_bytes
from pytest_kernelpro.structure.codegen.pointwise import FLOATS
from pytest_kernelpro.structure.codegen.region import Config, Region, render
from pytest_kernelpro.structure.graph import bound, example, is_constant, needs_gradient, operator_of, shape_of
from pytest_kernelpro.structure.patterns.algebra import layer_of
from pytest_kernelpro.structure.python_text import Names, literal

_MERGING = ("view", "reshape", "flatten", "contiguous")


def plain_cross_entropy(node: Node) -> tuple[Node, Node, Any, str] | None:
    """The logits, the classes, the one to ignore and the reduction, if there is no more to it."""

    def plain(input: Any, target: Any, ignore_index: int = -100, reduction: str = "mean", **others: Any) -> Any:
        return None if any(others.values()) else (input, target, ignore_index, reduction)

    found = bound(node, plain) if operator_of(node) == "cross_entropy" and len(node.args) == 2 else None
    return found if found and len(shape_of(found[0])) == 2 and example(found[1]).dtype == torch.int64 else None


def _only_rearranges(node: Node) -> bool:
    """It merges rows, or widens to float32 as the kernel does anyway."""
    is_widened = operator_of(node) in ("float", "to") and example(node).dtype == torch.float32 and not node.kwargs
    is_cast = is_widened and node.args[1:] in ((), (torch.float32,))
    return (is_cast or operator_of(node) in _MERGING) and shape_of(node)[-1:] == shape_of(node.args[0])[-1:]


class CrossEntropy(Region):
    is_differentiable = True
    reserved = ("flat", "terms")

    def __init__(self, loss: Node, logits: Node, target: Node, ignored: int, reduction: str) -> None:
        super().__init__([loss])
        self._loss, self._target, self._ignored, self._reduction = loss, target, ignored, reduction
        while len(logits.users) == 1 and _only_rearranges(logits):
            self.members.add(logits)
            logits = logits.all_input_nodes[0]
        self._logits = logits
        layer = layer_of(logits) if operator_of(logits) == "linear" and len(logits.users) == 1 else None
        # Its gradients are taken before a loss scale is known, and in float16 they would vanish without it.
        self._layer = layer if reduction != "none" and example(logits).dtype != torch.float16 else None
        self.members |= {logits} if self._layer else set()

    @classmethod
    def around(cls, node: Node) -> Region | None:
        found = plain_cross_entropy(node) if needs_gradient(node) else None
        region = cls(node, *found) if found and is_constant(found[2:]) else None
        return region if region and example(region._logits).dtype in FLOATS else None

    @property
    def operators(self) -> list[str]:
        return ["linear", "cross_entropy"][not self._layer :]

    def cost(self) -> float:
        return 3 * size_in_bytes(self._logits)

    def configs(self) -> list[Config]:
        # Each further chunk rounds the weight's gradient once more.
        if self._layer:
            return [{"tile": 8192, "chunks": chunks} for chunks in (1, 2, 4)]
        return [{"tile": tile, "chunks": 0} for tile in (8192, 4096, 16384)]

    def own_source(self, name: str, config: Config, names: Names) -> str:
        x, weight, bias, _ = self._layer or (self._logits, None, None, 0)
        return render(
            "cross_entropy",
            **self.common(name, names),
            **config,
            x=names.of(x),
            weight=weight and names.of(weight),
            bias=literal(bias, names),
            target=names.of(self._target),
            ignored=self._ignored,
            reduction=literal(self._reduction),
            dtype=example(self._loss).dtype,
        )
