"""Which nodes share memory, and which of them write to it."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from pytest_kernelpro.capture.tensors import leaves
from pytest_kernelpro.structure.graph import example, operator_of

# These give a view or a copy, depending on strides that no guard fixes.
_PERHAPS_VIEWS = ("reshape", "reshape_as", "flatten", "contiguous", "ravel", "to")


def _storages(value: Any) -> set[int]:
    tensors = (leaf for leaf in leaves(value, "").values() if isinstance(leaf, torch.Tensor))
    return {id(tensor.untyped_storage()) for tensor in tensors}


def _viewed(node: Node) -> Node | None:
    """The node whose memory this one shares, or might."""
    source = node.args[0] if node.args and isinstance(node.args[0], Node) and node.op != "output" else None
    is_view = source and (operator_of(node) in _PERHAPS_VIEWS or _storages(example(node)) & _storages(example(source)))
    return source if is_view and (operator_of(node) != "to" or example(node) is example(source)) else None


def owner_of(node: Node) -> Node:
    """The argument or the result that it is a view of, or else the node itself."""
    while source := _viewed(node):
        node = source
    return node


def is_write(node: Node) -> bool:
    """It changes the memory of its first argument."""
    return bool(node.meta.get("writes"))


def written_by(node: Node) -> Node:
    return owner_of(node.all_input_nodes[0])


def is_written(node: Node) -> bool:
    """Whether any node of the graph changes its memory."""
    return any(written_by(each) is owner_of(node) for each in node.graph.nodes if is_write(each))


def is_given(node: Node) -> bool:
    """Whether its memory is the caller's."""
    return owner_of(node).op in ("placeholder", "get_attr")


def is_shared(node: Node) -> bool:
    """By a view that the function could still hold."""
    others = (other for other in node.graph.nodes if other is not node and not other.meta.get("is_unseen"))
    return any(owner_of(other) is owner_of(node) for other in others)


def touches(node: Node, owner: Node) -> bool:
    """Whether it reads or writes that memory. A view or a size does neither."""
    is_idle = not _storages(example(node)) or (_viewed(node) and operator_of(node) not in _PERHAPS_VIEWS)
    return (is_write(node) or not is_idle) and any(owner_of(source) is owner for source in node.all_input_nodes)


def orders_of_writes(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Pairs of nodes that have to keep their order, since one changes what the other touches."""
    for write in filter(is_write, graph.nodes):
        others = (node for node in graph.nodes if node is not write and touches(node, written_by(write)))
        yield from ((min(node, write), max(node, write)) for node in others)


def place_of(value: Any) -> Any:
    """Equal for two nodes that name the same elements in the same way."""
    if isinstance(value, Node) and operator_of(value) == "detach":
        return place_of(value.args[0])
    if not isinstance(value, Node) or (_storages(example(value)) and not _viewed(value)) or not value.args:
        return value
    return value.target, repr(map_aggregate((value.args, value.kwargs), place_of))


def is_plain_index(index: Any) -> bool:
    """Whether indexing with it gives a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(example(part), torch.Tensor | list | bool) for part in parts)


def is_masked_selection(node: Any) -> bool:
    """As `x[mask]`, whose length depends on the values."""
    index = example(node.args[1]) if isinstance(node, Node) and node.target is operator.getitem else None
    return isinstance(index, torch.Tensor) and index.dtype == torch.bool
