"""A function that treats each row alone runs the same kernels however many dimensions its rows are spread over."""

import dataclasses
import operator
from typing import Any

import torch
from torch.fx import Node

from pytest_kernelpro.capture.call import CallOutline, TensorOutline
from pytest_kernelpro.structure import aliases
from pytest_kernelpro.structure.codegen.pointwise import is_pointwise
from pytest_kernelpro.structure.codegen.reductions import reduction_of
from pytest_kernelpro.structure.graph import (
    Folding,
    Traced,
    Untraceable,
    bound,
    example,
    has_effect,
    is_tensor,
    operator_of,
    shape_of,
)
from pytest_kernelpro.structure.trace.tracer import trace

_RANKS = (2, 3, 4)


def folding(call: CallOutline, own: Traced) -> Folding | None:
    """`own` is its trace before any rewrite. Each other rank is traced too, since Python may branch on it."""
    given = (each for each in (*call.args, *call.kwargs.values()) if isinstance(each, TensorOutline))
    if (leading := next((each.shape[:-1] for each in given if len(each.shape) > 1), None)) is None:
        return None
    rank = len(leading) + 1
    if not (names := _rows_alone(own, leading)):
        return None

    def is_the_same_with(other: tuple[int, ...]) -> bool:
        try:
            traced = trace(_respread(call, leading, other))
        except Untraceable:
            return False
        return _rows_alone(traced, other) == names and _steps(traced) == _steps(own)

    ranks = tuple(each for each in _RANKS if each != rank and is_the_same_with((11, 13, 17)[: each - 1]))
    return Folding(names, rank, ranks) if ranks else None


def _respread(call: CallOutline, old: tuple[int, ...], new: tuple[int, ...]) -> CallOutline:
    def respread(value: Any) -> Any:
        if not isinstance(value, TensorOutline) or value.shape[:-1] != old:
            return value
        shape = (*new, value.shape[-1])
        return dataclasses.replace(value, shape=shape, strides=torch.empty(shape, device="meta").stride())

    kwargs = {name: respread(value) for name, value in call.kwargs.items()}
    return dataclasses.replace(call, args=tuple(map(respread, call.args)), kwargs=kwargs)


def _steps(traced: Traced) -> object:
    nodes = [(node.target, repr((node.args, node.kwargs))) for node in traced.graph.nodes]
    return nodes, traced.conditions, traced.settings, traced.globals


def _rows_alone(traced: Traced, leading: tuple[int, ...]) -> tuple[str, ...]:
    """The parameters that hold the rows. None of them, if any step or result depends on how the rows are spread."""
    *steps, output = traced.graph.nodes
    given = [node for node in steps if node.op == "placeholder" and node.target in traced.parameters]
    given = [node for node in given if is_tensor(node) and shape_of(node)[:-1] == leading]
    rows = set(given)
    for node in steps:
        if has_effect(node) or aliases.is_write(node):
            return ()
        if rows.isdisjoint(node.all_input_nodes) or _ignores_the_spread(node):
            continue
        if not _keeps_rows_apart(node, rows) or (is_tensor(node) and shape_of(node)[:-1] != leading):
            return ()
        rows.add(node)
    results = output.all_input_nodes
    are_new_rows = all(node in rows and is_tensor(node) and not aliases.is_given(node) for node in results)
    is_dense = all(example(node).is_contiguous() for node in given)
    return tuple(str(node.target) for node in given) if results and are_new_rows and is_dense else ()


def _ignores_the_spread(node: Node) -> bool:
    """It reads a row's length, or where a tensor lies."""
    if isinstance(example(node), torch.Size):
        return all(user.target is operator.getitem and user.args[1] in (-1, slice(-1, None)) for user in node.users)
    if node.target is getattr:
        return node.args[1] in ("device", "is_cuda", "is_cpu")
    return operator_of(node) == "size" and node.args[1:] == (-1,)


def _keeps_rows_apart(node: Node, rows: set[Node]) -> bool:
    name, first = operator_of(node), node.args[0] if node.args else None
    others = [each for each in node.all_input_nodes if is_tensor(each) and each not in rows]
    only_first = rows.intersection(node.all_input_nodes) == {first}
    if name == "linear":
        return only_first and first not in node.args[1:]
    if name in ("chunk", "split"):
        return only_first and bound(node, lambda input, size, dim=0: dim) == -1
    if name == "getitem":
        index: Any = node.args[1]
        is_a_slice = isinstance(index, tuple) and len(index) == 2 and index[0] is ... and type(index[1]) is slice
        return only_first and (is_a_slice if is_tensor(first) else type(index) is int)
    if not is_tensor(node) or any(len(shape_of(each)) > 1 for each in others):
        return False
    if reduction := reduction_of(node):
        return only_first and reduction.dims == (len(shape_of(reduction.source)) - 1,)
    return is_pointwise(node) or name in ("contiguous", "clone")
