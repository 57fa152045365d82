"""Rewrites that only move dimensions about, so that operators which belong in one kernel come to meet."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from pytest_kernelpro.structure.aliases import is_written, owner_of
from pytest_kernelpro.structure.codegen.pointwise import is_pointwise
from pytest_kernelpro.structure.codegen.reductions import reduction_of
from pytest_kernelpro.structure.graph import add_node, example, is_tensor, operator_of, replace, shape_of

_VIEWS = ("view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze", "getitem")


def _tensors_of(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if is_tensor(each)]


def _leads_to_a_kernel(node: Node) -> bool:
    """Whether a reduction, or a step that brings in another tensor, can take it in where it is."""
    return any(
        reduction_of(user) or (is_pointwise(user) and (len(_tensors_of(user)) > 1 or _leads_to_a_kernel(user)))
        for user in node.users
        if is_tensor(user)
    )


def move_before_view(node: Node) -> None:
    """An elementwise step on a view of everything is the same view of that step, which can then join its producer."""
    tensors = _tensors_of(node)
    if (
        not is_tensor(node)
        or len(tensors) != 1
        or node.args[0] is not tensors[0]
        or operator_of(tensors[0]) not in _VIEWS
    ):
        return
    view, source = tensors[0], tensors[0].all_input_nodes[0]
    is_private = len(view.users) == 1 and not any(is_tensor(user) for user in source.users if user is not view)
    if not (is_private and is_tensor(source) and source.op.startswith("call_") and owner_of(source) is source):
        return
    is_all = owner_of(view) is source and example(view).numel() == example(source).numel()
    if not is_all or not all(example(each).is_contiguous() for each in (view, source)) or is_written(source):
        return
    if _leads_to_a_kernel(node):
        return
    moved = add_node(node, node.target, (source, *node.args[1:]), example(node).new_empty(shape_of(source)))
    moved.kwargs, moved.meta["tf32"] = node.kwargs, node.meta.get("tf32", ())
    if not is_pointwise(moved) or example(node).requires_grad:
        node.graph.erase_node(moved)
        return
    viewed = add_node(node, view.target, (moved, *view.args[1:]), example(moved).view(shape_of(node)))
    viewed.kwargs = view.kwargs
    # On other sizes a slice may leave something out, and the step's own result would have no gaps.
    if view.target is operator.getitem:
        viewed = add_node(node, "contiguous", (viewed,), example(viewed))
    replace(node, viewed)
    node.graph.erase_node(view)


def _arranged(before: Node, tensor: Node, letters: str, wanted: Sequence[str]) -> Node:
    order = tuple(letters.index(letter) for letter in wanted)
    if order == tuple(sorted(order)):
        return tensor
    if len(moved := [dim for dim, source in enumerate(order) if dim != source]) == 2:
        return add_node(before, "transpose", (tensor, *moved), example(tensor).transpose(*moved))
    return add_node(before, "permute", (tensor, *order), example(tensor).permute(order))


def as_product(node: Node) -> None:
    """An einsum that is a batch of matrix products."""
    equation, *given = node.args
    operands: Any = given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given
    found = re.fullmatch(r"([a-z]+),([a-z]+)->([a-z]+)", str(equation).replace(" ", ""))
    if not found or len(operands) != 2 or any(len(set(part)) < len(part) for part in found.groups()):
        return
    left, right, result = found.groups()
    batch = [letter for letter in result if letter in left and letter in right]
    rows, columns, summed = set(left) - set(right), set(right) - set(left), set(left) & set(right) - set(result)
    if not len(rows) == len(columns) == len(summed) == 1 or not rows | columns <= set(result):
        return
    first = _arranged(node, operands[0], left, [*batch, *rows, *summed])
    second = _arranged(node, operands[1], right, [*batch, *summed, *columns])
    if shape_of(first)[-1] == shape_of(second)[-2]:
        product = add_node(node, torch.matmul, (first, second), example(first) @ example(second))
        product.meta["tf32"] = node.meta["tf32"]
        arranged = _arranged(node, product, "".join((*batch, *rows, *columns)), result)
        if example(arranged).stride() == example(node).stride():
            replace(node, arranged)
