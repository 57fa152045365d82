"""The largest few of each row with their indices, as in routing, or only the last of them as a threshold."""

import operator
from typing import Any

from torch.fx import Graph, Node

from pytest_kernelpro.structure.codegen.fused import power_of_two, size_in_bytes
from pytest_kernelpro.structure.codegen.pointwise import FLOATS
from pytest_kernelpro.structure.codegen.region import Config, Region, render
from pytest_kernelpro.structure.graph import Helper, add_node, bound, example, operator_of, replace, shape_of
from pytest_kernelpro.structure.python_text import Names

# The kernel counts in 15 bits.
_WIDEST = 16384
# Up to so many are sorted in the kernel. For more, PyTorch uses another algorithm.
_SLOTS = 32
_VALUES, _INDICES = ((operator.getitem, 0), (getattr, "values")), ((operator.getitem, 1), (getattr, "indices"))


def _largest(node: Node) -> tuple[Node, int, bool] | None:
    """The input, k, and whether the result is sorted."""

    def along_rows(input: Any, k: Any, dim: Any = -1, largest: Any = True, sorted: Any = True) -> Any:
        is_plain = type(k) is int and k > 0 and largest is True and dim in (-1, len(shape_of(input)) - 1)
        return (input, k, sorted) if is_plain and shape_of(input) and example(input).dtype in FLOATS else None

    found: tuple[Node, int, bool] | None = bound(node, along_rows) if operator_of(node) == "topk" else None
    return found


def _used(node: Node, picks: tuple[tuple[Any, Any], ...]) -> list[Node]:
    return [user for user in node.users if user.users and (user.target, user.args[-1]) in picks]


def deciding_an_order(graph: Graph) -> set[Node]:
    """All that leads to a top-k whose indices are used. A rounding there would pick other indices."""
    deciding: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in deciding or (operator_of(node) == "topk" and _used(node, _INDICES)):
            deciding.update(node.all_input_nodes)
    return deciding


def as_threshold(node: Node) -> None:
    """`topk(x, k).values[..., -1:]` is a statistic of the row like any other."""
    found, picks = _largest(node), _used(node, _VALUES)
    if not found or not found[2] or len(picks) != 1 or len(picks[0].users) != 1 or _used(node, _INDICES):
        return
    (last,) = picks[0].users
    index = last.args[1] if last.target is operator.getitem and last.args[0] is picks[0] else None
    for rows in ((...,), (slice(None),) * (len(shape_of(found[0])) - 1)):
        for ending, keeps_dim in (((slice(-1, None),), True), (([-1],), True), ((-1, None), True), ((-1,), False)):
            if index == (*rows, *ending):
                kept = example(picks[0])[..., -1:].contiguous()
                threshold = add_node(last, Helper("_kth_largest"), found[:2], kept, "threshold")
                replace(last, threshold if keeps_dim else add_node(last, "squeeze", (threshold, -1), kept.squeeze(-1)))
                return


class TopK(Region):
    reserved = ("flat", "rows", "width", "values", "indices", "columns", "block", "warps", "order")

    def __init__(self, node: Node, source: Node, k: int, is_sorted: bool) -> None:
        super().__init__([node])
        self._source, self._k, self._is_sorted = source, k, is_sorted

    @classmethod
    def around(cls, node: Node) -> Region | None:
        found = _largest(node)
        return cls(node, *found) if found and shape_of(found[0])[-1] <= _WIDEST else None

    @property
    def operators(self) -> list[str]:
        return ["topk"]

    def cost(self) -> float:
        return size_in_bytes(self._source)

    def configs(self) -> list[Config]:
        return [{"tile": tile, "per_thread": per_thread} for tile, per_thread in ((256, 8), (512, 16), (256, 4))]

    def own_source(self, name: str, config: Config, names: Names) -> str:
        return render(
            "top_k",
            **self.common(name, names),
            **config,
            x=names.of(self._source),
            k=self._k,
            groups=power_of_two(self._k),
            widest=_WIDEST,
            slots=_SLOTS,
            is_sorted=self._is_sorted,
        )
