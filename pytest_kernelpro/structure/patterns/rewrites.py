"""Rewrites of the graph that keep its results, and bring it into forms that kernels exist for."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from pytest_kernelpro.structure.aliases import is_write
from pytest_kernelpro.structure.codegen.pointwise import FLOATS
from pytest_kernelpro.structure.codegen.reductions import reduction_of
from pytest_kernelpro.structure.graph import Helper as Helper
from pytest_kernelpro.structure.graph import (
    add_node,
    bound,
    example,
    expect,
    has_effect,
    is_constant,
    is_tensor,
    needs_gradient,
    operator_of,
    order_of,
    replace,
    shape_of,
)
from pytest_kernelpro.structure.patterns.half_turns import turn_in_registers
from pytest_kernelpro.structure.patterns.in_place import SPARSE_WRITES, write_in_place
from pytest_kernelpro.structure.patterns.losses import plain_cross_entropy
from pytest_kernelpro.structure.patterns.reshaping import as_product, move_before_view
from pytest_kernelpro.structure.patterns.scatter import as_rows_put
from pytest_kernelpro.structure.patterns.top_k import as_threshold
from pytest_kernelpro.structure.trace.assumptions import summary

# A channel's plane must fill a block of threads, or PyTorch's own norms are faster.
_LEAST_PLANE = 256
# Each of these gives one value for a row, and for a row of one value that value.
_SUMMARIES = ("sum", "mean", "amax", "amin", "logsumexp")
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
# With the rank of a batch.
_INSTANCE_NORMS: dict[type, int] = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}


def _meta(shape: Any, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _values_only(node: Node) -> None:
    """`max(x, dim)[0]` is `amax`, which needs no indices."""
    picks = [(operator.getitem, 0), (getattr, "values")]
    used = [user for user in node.users if user.users]
    if is_tensor(node) or not used or not all((user.target, user.args[-1]) in picks for user in used):
        return
    values = add_node(node, f"a{operator_of(node)}", node.args, example(node)[0])
    values.kwargs = node.kwargs
    for user in list(node.users):
        replace(user, values)
    node.graph.erase_node(node)


def _reduced_already(node: Node) -> None:
    """A second summary over dimensions that the first has left at size 1 changes nothing."""
    second = reduction_of(node)
    first = second and operator_of(second.source) in _SUMMARIES and reduction_of(second.source)
    if not second or not first or len(second.source.users) > 1 or not set(second.dims) <= set(first.dims):
        return
    keeps_dims = len(shape_of(first.source)) == len(shape_of(second.source)) == len(shape_of(node))
    if keeps_dims and example(node).dtype == example(second.source).dtype:
        replace(node, second.source)


def _mean_of_planes(node: Node) -> None:
    size = bound(node, lambda input, output_size: output_size)
    count = int(operator_of(node)[-2])
    if size is not None and is_constant(size) and set([size] if isinstance(size, int) else size) == {1}:
        replace(node, add_node(node, "mean", (node.args[0], tuple(range(-count, 0)), True), example(node)))


def _as_terms(node: Node, helper: str, args: tuple[Any, ...], per_sample: bool) -> Node:
    """A norm is its statistics, and then an elementwise step that can join the kernel that follows it."""
    x: Any = node.args[0]
    samples, channels, *plane = shape_of(x)
    term = _meta((samples if per_sample else 1, channels, *(1 for _ in plane)))
    terms = add_node(node, Helper(helper), args, (term, term, term), "terms")
    parts = [
        add_node(node, operator.getitem, (terms, index), term, name)
        for index, name in enumerate(("mean", "scale", "shift"))
    ]
    replace(node, add_node(node, Helper("_normalised"), (x, *parts), example(node), "normalised"))
    return terms


def _has_planes(x: Any) -> bool:
    return is_tensor(x) and example(x).dtype in FLOATS and math.prod(shape_of(x)[2:]) >= _LEAST_PLANE


def _group_norm(node: Node) -> None:
    args = bound(
        node, lambda input, num_groups, weight=None, bias=None, eps=1e-5: (input, num_groups, weight, bias, eps)
    )
    if args and _has_planes(args[0]) and order_of(node) == order_of(args[0]):
        _as_terms(node, "_group_terms", args, per_sample=True)


def _norm_layer(node: Node) -> None:
    module, x = node.meta["module"], node.args[0] if len(node.args) == 1 else None
    # The elementwise step keeps its input's order in memory, as not every norm does.
    if not (is_tensor(x) and is_tensor(node) and order_of(node) == order_of(x)):
        return
    layer = node.graph.create_node("get_attr", node.target, name="layer")
    layer.meta["example"] = module
    node.prepend(layer)
    if type(module) in _BATCH_NORMS and not module.training and module.track_running_stats and is_tensor(x):
        node.meta["settings"]["track_running_stats"] = True
        _as_terms(node, "_running_terms", (layer, len(shape_of(x))), per_sample=False)
    elif type(module) in _BATCH_NORMS and module.training and module.momentum is not None and _has_planes(x):
        node.meta["settings"]["momentum"] = summary(module.momentum)
        _as_terms(node, "_batch_terms", (x, layer), per_sample=False).meta["effect"] = True
    elif _has_planes(x) and _INSTANCE_NORMS.get(type(module)) == len(shape_of(x)) and not module.track_running_stats:
        node.meta["settings"]["track_running_stats"] = False
        _as_terms(node, "_instance_terms", (x, layer), per_sample=True)


def _cross_entropy(node: Node) -> None:
    """Only the log of each row's total needs the whole row, so the log-softmax is never written."""

    if found := plain_cross_entropy(node):
        wide = add_node(node, "float", found[:1], _meta(shape_of(found[0])), "wide")
        totals = add_node(node, torch.logsumexp, (wide, 1), _meta(shape_of(found[1])), "log_totals")
        replace(node, add_node(node, Helper("_picked_loss"), (totals, *found), example(node), "loss"))


_REWRITES: dict[str, Callable[[Node], None]] = {
    "max": _values_only,
    "min": _values_only,
    **dict.fromkeys(_SUMMARIES, _reduced_already),
    "group_norm": _group_norm,
    "cross_entropy": _cross_entropy,
    "topk": as_threshold,
    "setitem": as_rows_put,
    **dict.fromkeys(SPARSE_WRITES, write_in_place),
    "einsum": as_product,
    **{f"adaptive_avg_pool{rank}d": _mean_of_planes for rank in (1, 2, 3)},
}


def simplify(graph: Graph) -> None:
    for node in list(graph.nodes):
        if any(map(needs_gradient, (node, *node.all_input_nodes))):  # they keep the values, but not every gradient
            continue
        if node.op == "call_module":
            _norm_layer(node)
        elif (rewrite := _REWRITES.get(operator_of(node))) and node.args:
            rewrite(node)
    remove_unused(graph)
    for node in list(graph.nodes):
        move_before_view(node)
    for node in list(graph.nodes):
        turn_in_registers(node)
    remove_unused(graph)


def tidy(graph: Graph) -> None:
    """For PyTorch's own operators to run. `simplify` would take a norm apart into slower steps."""
    for node in list(graph.nodes):
        if operator_of(node) in SPARSE_WRITES and node.args:
            write_in_place(node)
    remove_unused(graph)


def remove_unused(graph: Graph) -> None:
    graph.eliminate_dead_code(
        lambda node: node.op in ("placeholder", "output") or has_effect(node) or is_write(node) or node.target is expect
    )
