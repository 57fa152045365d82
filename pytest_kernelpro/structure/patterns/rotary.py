"""A rotary embedding, `x * cos + cat(-high, low) * sin`, of the queries and the keys in one launch."""

import itertools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from pytest_kernelpro.structure.codegen.fused import power_of_two, size_in_bytes
from pytest_kernelpro.structure.codegen.launcher import allocation, as_tuple
from pytest_kernelpro.structure.codegen.pointwise import FLOATS, is_pointwise
from pytest_kernelpro.structure.codegen.region import Config, MayJoin, Region, render
from pytest_kernelpro.structure.graph import (
    Untraceable,
    bound,
    example,
    is_tensor,
    needs_gradient,
    operator_of,
    shape_of,
)
from pytest_kernelpro.structure.patterns.rows import RESIDENT, halves_of
from pytest_kernelpro.structure.python_text import Names, literal

_RANK = 4
_MOST_TENSORS = 2


@dataclass(frozen=True)
class Turn:
    """What is done to one tensor."""

    x: Node
    halves: tuple[Node, Node]
    tables: tuple[Node, Node]
    # The dimension along which the tables do not vary.
    heads: int
    members: tuple[Node, ...]

    @property
    def result(self) -> Node:
        return self.members[-1]

    @property
    def other_sizes(self) -> list[int]:
        return [size for dim, size in enumerate(shape_of(self.x)) if dim != self.heads]


def _orders(node: Any, name: str) -> list[tuple[Any, ...]]:
    """The two tensors that this operator joins, either way round."""
    is_plain = operator_of(node) == name and len(node.args) == 2 and not node.kwargs
    return [node.args, node.args[::-1]] if is_plain and all(map(is_tensor, node.args)) else []


def _is_end_of(part: Node, x: Node, which: int) -> bool:
    """Whether it is the start (0) of the last dimension or what follows (1), given that both are half as long."""
    source: Any = part.args[0] if part.target is operator.getitem else None
    if operator_of(source) in ("chunk", "split"):
        cut = bound(source, lambda input, *size, dim=0: (input, size[1] if len(size) > 1 else dim))
        return bool(part.args[1] == which) and cut in ((x, -1), (x, _RANK - 1))
    if source is not x or not isinstance(part.args[1], tuple):
        return False
    *before, last = part.args[1]
    if before not in ([...], [slice(None)] * (_RANK - 1)) or not isinstance(last, slice) or last.step is not None:
        return False
    return last.stop is None if which else last.start in (None, 0)


def _heads(x: Node, tables: tuple[Node, Node]) -> int | None:
    if len(shape_of(x)) != _RANK or shape_of(tables[0]) != shape_of(tables[1]):
        return None
    sizes = (1,) * (_RANK - len(shape_of(tables[0]))) + shape_of(tables[0])
    shared = [dim for dim in range(_RANK - 1) if sizes[dim] == 1 < shape_of(x)[dim]]
    return shared[-1] if shared and sizes[-1] == shape_of(x)[-1] else None


def turn_at(result: Node) -> Turn | None:
    for straight, crossed in _orders(result, "add"):
        for (x, cos), (swapped, sin) in itertools.product(_orders(straight, "mul"), _orders(crossed, "mul")):
            parts: list[Any] = halves_of(swapped)
            if not parts or operator_of(parts[0]) != "neg" or shape_of(x) != shape_of(result):
                continue
            halves, steps = (parts[1], parts[0].args[0]), (straight, parts[0], swapped, crossed)
            is_own = all(_is_end_of(half, x, which) for which, half in enumerate(halves))
            is_float = all(example(node).dtype in FLOATS for node in (x, cos, sin))
            heads = _heads(x, (cos, sin))
            if is_own and is_float and heads is not None and all(len(step.users) == 1 for step in steps):
                return Turn(x, halves, (cos, sin), heads, (*steps, result))
    return None


def _undone(sin: Node) -> tuple[Node, Any] | None:
    """The table and the shift of `-sin.roll(half, -1)`, which turns back what that table turned."""
    rolled: Any = sin.args[0] if operator_of(sin) == "neg" else None
    if operator_of(rolled) != "roll" or len(rolled.users) > 1 or rolled.args[2:] != (-1,):
        return None
    table, shift = rolled.args[:2]
    return (table, shift) if 2 * example(shift) == shape_of(sin)[-1] else None


def _is_worth_it(turn: Turn) -> bool:
    """Next to other elementwise steps, a kernel for all of them saves more."""
    fits = power_of_two(shape_of(turn.x)[turn.heads]) * power_of_two(shape_of(turn.x)[-1]) <= RESIDENT // _MOST_TENSORS
    has_no_rival = needs_gradient(turn.x)  # a kernel of rows has no backward pass for the halves
    return fits and (has_no_rival or not any(map(is_pointwise, (turn.x, *turn.result.users))))


class Rotary(Region):
    reserved = ("half", "columns", "heads", "warps")

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn.members)
        self._turns = [turn]
        self._undone: tuple[Node, Any] | None = None

    @classmethod
    def around(cls, node: Node) -> Region | None:
        turn = turn_at(node)
        return cls(turn) if turn and _is_worth_it(turn) else None

    def grow(self, may_join: MayJoin) -> None:
        first = self._turns[0]
        for node in first.x.graph.nodes:
            turn = turn_at(node) if node not in self.members and len(self._turns) < _MOST_TENSORS else None
            if turn is None or not _is_worth_it(turn) or turn.x is first.result or first.x is turn.result:
                continue
            if turn.x is first.x:
                continue
            is_alike = (turn.tables, turn.heads, turn.other_sizes) == (first.tables, first.heads, first.other_sizes)
            if is_alike and may_join({*self.members, *turn.members}):
                self._turns.append(turn)
                self.members |= set(turn.members)
        cos, sin = first.tables
        is_own = sin is not cos and self.members.issuperset(sin.users) and not any(map(needs_gradient, self.members))
        if is_own and (undone := _undone(sin)) and may_join(members := {*self.members, sin, *sin.all_input_nodes}):
            self._undone, self.members = undone, members

    def gradients(self, given: Mapping[Node, Any], incoming: Mapping[Node, Any]) -> dict[Node, Any]:
        """On symbols. They are a rotation too, by the sines with their halves swapped and their sign changed."""
        if any(map(needs_gradient, self._turns[0].tables)):
            raise Untraceable("its angles need gradients")
        cos, sin = (given[table] for table in self._turns[0].tables)
        half = sin.shape[-1] // 2
        sin, found = -sin.roll(half, -1), {}
        for turn in (turn for turn in self._turns if turn.result in incoming):
            gradient = incoming[turn.result]
            turned = gradient * cos + torch.cat((-gradient[..., half:], gradient[..., :half]), -1) * sin
            found[turn.x] = turned.to(given[turn.x].dtype)
        return found

    @property
    def operators(self) -> list[str]:
        return ["rotation"]

    def cost(self) -> float:
        return sum(size_in_bytes(turn.x) + size_in_bytes(turn.result) for turn in self._turns)

    def configs(self) -> list[Config]:
        return [{"per_thread": per_thread} for per_thread in (16, 32)]

    def own_source(self, name: str, config: Config, names: Names) -> str:
        common, first = self.common(name, names), self._turns[0]
        lead, outer_dims = names.of(first.x), [dim for dim in range(_RANK - 1) if dim != first.heads]
        axes = dict(sorted({first.heads: "head", outer_dims[0]: "outer", outer_dims[1]: "place", 3: "column"}.items()))
        table_dims = list(axes)[-len(shape_of(first.tables[0])) :]
        varying = [dim for dim, size in zip(table_dims, shape_of(first.tables[0]), strict=True) if size != 1]
        table_shape = as_tuple([f"{lead}.shape[{dim}]" if dim in varying else "1" for dim in table_dims])
        turns, guards = [], self.backward_guards(names)
        guards += [f"{names.of(turn.x)}.dim() == {_RANK}" for turn in self._turns]
        for turn in sorted(self._turns, key=lambda turn: turn.result):
            x, given, wanted = names.of(turn.x), example(turn.x), example(turn.result)
            sizes = as_tuple([f"{x if dim == first.heads else lead}.shape[{dim}]" for dim in axes])
            guards += [f"{x}.shape == {sizes}"] if x != lead else []
            guards += [" == ".join((*(f"2 * {names.of(half)}.shape[-1]" for half in turn.halves), f"{x}.shape[-1]"))]
            guards += [f"0 < {x}.shape[{first.heads}] * {x}.shape[3] <= {RESIDENT // _MOST_TENSORS}"]
            empty = allocation(turn.result, f"{x}.shape", f"{x}.device")
            if (wanted.dtype, wanted.stride()) == (given.dtype, given.stride()):
                empty = f"torch.empty_like({x})"
            turns.append({"x": x, "out": names.fresh(f"{x}_out"), "empty": empty})
        tables = [names.of(first.tables[0]), names.of(self._undone[0] if self._undone else first.tables[1])]
        guards += [f"{table}.shape == {table_shape}" for table in tables]
        guards += [f"2 * {literal(self._undone[1], names)} == {lead}.shape[3]"] if self._undone else []
        return render(
            "rotary",
            **common,
            **config,
            guards=guards,
            lead=lead,
            turns=turns,
            tables=tables,
            is_undone=bool(self._undone),
            axes=list(axes.values()),
            dims={axis: dim for dim, axis in axes.items()},
            table_axes=[axes[dim] for dim in table_dims],
            varying=[axes[dim] for dim in varying],
        )
