"""A rotary embedding that follows a norm of each head joins that norm's kernel, which holds both halves of a row."""

import operator
from typing import Any

import torch
from torch.fx import Node

from pytest_kernelpro.structure.aliases import is_written
from pytest_kernelpro.structure.codegen.fused import power_of_two
from pytest_kernelpro.structure.codegen.pointwise import is_pointwise
from pytest_kernelpro.structure.codegen.reductions import reduction_of
from pytest_kernelpro.structure.graph import add_node, example, is_constant, is_tensor, operator_of, replace, shape_of
from pytest_kernelpro.structure.patterns.rotary import Turn, turn_at
from pytest_kernelpro.structure.patterns.rows import HALF_TURNED


def _is_the_middle(cut: Any, x: Node) -> bool:
    """At any size, as `x.shape[-1] // 2` is."""
    if not isinstance(cut, Node) or (cut.target, cut.args[1:]) != (operator.floordiv, (2,)):
        return False
    width: Any = cut.args[0]
    if width.target is operator.getitem and width.args[1] == -1:
        return bool(width.args[0].target is getattr and width.args[0].args == (x, "shape"))
    return operator_of(width) == "size" and width.args == (x, -1)


def _cuts_in_the_middle(turn: Turn) -> bool:
    low, high = (half.args[1] for half in turn.halves)
    if not (isinstance(low, tuple) and isinstance(high, tuple)):
        return False
    return all(_is_the_middle(cut, turn.x) for cut in (low[-1].stop, high[-1].start))


def _serves_only(node: Node, turn: Turn) -> bool:
    """Any other use, if only of a size, would make the kernel write the norm's result too."""
    return all(
        user in turn.members
        or ((user in turn.halves or not is_tensor(user)) and user.users and _serves_only(user, turn))
        for user in node.users
    )


def _follows_a_norm(x: Node) -> bool:
    steps = [x]
    for step in steps:
        if found := reduction_of(step):
            if (shape_of(found.source), found.dims) == (shape_of(x), (len(shape_of(x)) - 1,)):
                return True
        elif is_pointwise(step):
            steps += [source for source in step.all_input_nodes if source not in steps]
    return False


def _swapped_dims(x: Node) -> tuple[Any, ...]:
    """Of a transpose that leaves the last dimension alone, and is all that is done with its source."""
    is_plain = operator_of(x) == "transpose" and len(x.args) == 3 and is_constant(x.args[1:])
    if not is_plain or len(x.all_input_nodes[0].users) > 1:
        return ()
    dims: tuple[Any, ...] = x.args[1:]
    return dims if all(dim not in (-1, len(shape_of(x)) - 1) for dim in dims) else ()


def _transposed(tensor: Node, dims: tuple[Any, ...], before: Node) -> Node:
    if missing := len(shape_of(before)) - len(shape_of(tensor)):
        index = (None,) * missing
        tensor = add_node(before, operator.getitem, (tensor, index), example(tensor)[index])
    return add_node(before, "transpose", (tensor, *dims), example(tensor).transpose(*dims))


def turn_in_registers(result: Node) -> None:
    """A transpose between the norm and the rotation moves behind them both."""
    turn = turn_at(result)
    if not turn or not _cuts_in_the_middle(turn) or not _serves_only(turn.x, turn):
        return
    dims, width = _swapped_dims(turn.x), shape_of(turn.x)[-1]
    x = turn.x.all_input_nodes[0] if dims else turn.x
    # Only through `squeeze` can other sizes give a tensor another rank, in which `dims` would mean something else.
    has_fixed_ranks = all(operator_of(node) != "squeeze" for node in result.graph.nodes)
    is_changed = any(map(is_written, (x, *turn.tables, *turn.members)))
    if width != power_of_two(width) or not _follows_a_norm(x) or is_changed or (dims and not has_fixed_ranks):
        return

    def step(function: Any, *operands: Node) -> Node:
        with torch.inference_mode(False), torch.enable_grad():
            return add_node(result, function, operands, function(*map(example, operands)))

    cos, sin = (_transposed(table, dims, result) if dims else table for table in turn.tables)
    turned = step(operator.add, step(operator.mul, x, cos), step(operator.mul, step(HALF_TURNED, x), sin))
    turned = _transposed(turned, dims, result) if dims else turned
    if example(turned).stride() == example(result).stride():
        replace(result, turned)
