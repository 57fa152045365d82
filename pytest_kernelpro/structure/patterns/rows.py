"""Elementwise operators and reductions over the same dimensions, in one pass over memory."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from pytest_kernelpro.structure import aliases
from pytest_kernelpro.structure.aliases import is_write
from pytest_kernelpro.structure.codegen import pointwise
from pytest_kernelpro.structure.codegen.body import Body, StreamingBody
from pytest_kernelpro.structure.codegen.fused import Axis, Frame, Fused, power_of_two, size_in_bytes
from pytest_kernelpro.structure.codegen.launcher import launch_parts, product
from pytest_kernelpro.structure.codegen.long_rows import LoopedBody, SplitBody
from pytest_kernelpro.structure.codegen.reductions import reduction_of
from pytest_kernelpro.structure.codegen.region import Config, MayJoin, Region, render
from pytest_kernelpro.structure.graph import Helper, bound, example, is_tensor, needs_gradient, operator_of, shape_of
from pytest_kernelpro.structure.python_text import Names

# The most float32 values that one block keeps in its registers.
RESIDENT = 32768
# With fewer rows than this, a block for each long row would leave most of the GPU idle.
_LEAST_LONG_ROWS = 128
_MOST_CHUNKS = 96
_LEAST_RUN = 32
_SHORT = 32


class _HalfTurned(Helper):
    """`cat(-high, low)` of a tensor's own halves."""

    def __call__(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return torch.cat(x.chunk(2, -1), -1)  # only for an example's layout


HALF_TURNED = _HalfTurned("_half_turned")


def halves_of(node: Node) -> list[Node]:
    """The two equal halves that `cat` joins along the last dimension, as in a rotary embedding."""
    found = bound(node, lambda tensors, dim=0: (tensors, dim)) if operator_of(node) == "cat" else None
    if not found or not isinstance(found[0], tuple | list) or found[1] not in (-1, len(shape_of(node)) - 1):
        return []
    kinds = {(shape_of(half), example(half).dtype) for half in found[0]}
    return list(found[0]) if len(found[0]) == 2 and len(kinds) == 1 and shape_of(found[0][0])[-1] > 1 else []


def _is_a_store(node: Node) -> bool:
    """`target.copy_(value)`, of floats in one shape, which autograd does not follow."""
    both = node.all_input_nodes
    is_copy = is_write(node) and operator_of(node) == "copy_" and len(both) == len(node.args) == 2
    is_plain = is_copy and all(example(each).dtype in pointwise.FLOATS and not needs_gradient(each) for each in both)
    return is_plain and shape_of(both[0]) == shape_of(both[1])


class Rows(Fused):
    reserved: tuple[str, ...] = (
        *("row", "rows", "column", "width", "half", "inner", "outer", "place", "start", "chunk", "chunks", "device"),
        *("block", "blocks", "partials", "counters", "columns", "per_thread", "warps", "grid", "ticket", "index"),
    )

    def __init__(self, anchor: Node) -> None:
        reduction = reduction_of(anchor)
        super().__init__(shape_of(reduction.source if reduction else anchor))
        self._rank = len(self.sizes)
        self.reserved += tuple(f"{word}{level}" for word in ("size", "index") for level in range(self._rank))
        self.reduced = reduction.dims if reduction else ()
        self.sizes.append(self.sizes[-1] // 2 if self.sizes else 0)  # the dimension of a `cat`'s halves
        is_shorter = len(shape_of(anchor)) < self._rank
        self.join(anchor, tuple(dim for dim in self.whole if not (is_shorter and dim in self.reduced)))

    @classmethod
    def around(cls, node: Node) -> Region | None:
        reduction = reduction_of(node)
        if not (reduction or pointwise.is_pointwise(node)) or not shape_of(node if not reduction else reduction.source):
            return None
        region = cls(node)
        adjacent = not reduction or reduction.dims[-1] - reduction.dims[0] < len(reduction.dims)
        useful = not reduction or (region._width > 1 and bool(region.configs()))
        return region if adjacent and useful and region.agrees(node, region.frames[node]) else None

    @classmethod
    def around_a_reduction(cls, node: Node) -> Region | None:
        return cls.around(node) if reduction_of(node) else None

    @property
    def saves_a_pass(self) -> bool:
        return len(self.members) > 1 or bool(self.reduced) or self.operators == ["normalised"]

    @property
    def whole(self) -> Frame:
        return tuple(range(self._rank))

    @property
    def _width(self) -> int:
        return math.prod(self.sizes[dim] for dim in self._column_dims)

    @property
    def _inner_dims(self) -> tuple[int, ...]:
        """Those after the reduced ones, if they hold more than one element."""
        dims = tuple(range(self.reduced[-1] + 1, self._rank)) if self.reduced else ()
        return dims if math.prod(self.sizes[dim] for dim in dims) > 1 else ()

    @property
    def _column_dims(self) -> tuple[int, ...]:
        return self.reduced or self._merged(self.whole)[-1]

    def runs(self) -> list[tuple[int, ...]]:
        return [self.reduced, self._inner_dims]

    def may_store(self, node: Node, frame: Frame) -> bool:
        return is_tensor(node) and self.covers(node, frame)

    def is_fusible(self, node: Node) -> bool:
        is_joined = not self.reduced and self._joins_whole_rows(node) and not needs_gradient(node)
        is_stored = _is_a_store(node) and self._is_one_pass
        return super().is_fusible(node) or is_joined or is_stored or self._turns_whole_rows(node)

    def _is_whole(self, node: Node) -> bool:
        return shape_of(node) == tuple(self.sizes[: self._rank])

    def _turns_whole_rows(self, node: Node) -> bool:
        is_whole = node.target is HALF_TURNED and self._is_whole(node)
        return is_whole and self.reduced == (self._rank - 1,) and self.may_hold_rows()

    @property
    def _has_turns(self) -> bool:
        return any(node.target is HALF_TURNED for node in self.members)

    @property
    def _is_one_pass(self) -> bool:
        return not self.reduced or self.may_hold_rows()

    def may_hold_rows(self) -> bool:
        inner = math.prod(self.sizes[dim] for dim in self._inner_dims)
        return power_of_two(self._width) * min(_LEAST_RUN, power_of_two(inner)) <= RESIDENT // (1 + (inner > 1))

    def _take(self, node: Node, frame: Frame, may_join: MayJoin) -> bool:
        members, frames = set(self.members), dict(self.frames)
        if super()._take(node, frame, may_join) and not self._stores_safely():
            self.members, self.frames = members, frames
        return node in self.members

    def _stores_safely(self) -> bool:
        """Whether a block reads of changed memory only the very elements that it stores, and before it does."""
        stores = [node for node in self.nodes if is_write(node)]
        places = [aliases.place_of(store.args[0]) for store in stores]
        for store in stores:
            owner = aliases.written_by(store)
            later = (node for node in self.nodes if node > store and not is_write(node))
            read = (pair for pair in self.loaded() if aliases.owner_of(pair[0]) is owner)
            if (
                store.args[0] in self.members
                or not self.covers(store, self.frames[store])
                or any(aliases.touches(node, owner) for node in later)
                or not all(frame == self.whole and aliases.place_of(node) in places for node, frame in read)
            ):
                return False
        return not stores or (self._is_one_pass and len(set(places)) == len(places))

    def _joins_whole_rows(self, node: Node) -> bool:
        return bool(halves_of(node)) and shape_of(node)[-1] == self.sizes[self._rank - 1]

    def _frame_after(self, node: Node) -> Frame | None:
        if halves_of(node):
            return None
        frame = super()._frame_after(node)
        if frame is None and self.is_fusible(node) and self._is_one_pass and self._shares_an_input(node):
            return self.whole
        return frame

    def _shares_an_input(self, node: Node) -> bool:
        """A large one, which one kernel then reads once for both."""
        large = {each for each, frame in self.loaded() if is_tensor(each) and self.covers(each, frame)}
        return len(shape_of(node)) == self._rank and not large.isdisjoint(node.all_input_nodes)

    def reads(self, node: Node, frame: Frame) -> Iterator[tuple[Node, Frame]]:
        if is_write(node):
            return iter([(node.all_input_nodes[1], frame)])
        if halves := halves_of(node):
            return ((half, (*frame[:-1], self._rank)) for half in halves)
        return super().reads(node, frame)

    def expression(self, node: Node, value_of: Callable[[Node], str]) -> str:
        if is_write(node):
            return value_of(node.all_input_nodes[1])
        if halves := halves_of(node):
            return f"tl.where(column < half, {value_of(halves[0])}, {value_of(halves[1])})"
        if node.target is HALF_TURNED:
            return f"_half_turned_rows({value_of(node.all_input_nodes[0])})"
        return super().expression(node, value_of)

    @property
    def _has_halves(self) -> bool:
        return any(map(halves_of, self.members))

    def _merged(self, dims: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Runs of dimensions that every tensor lets the kernel walk as one."""
        tensors = [pair for pair in (*self.loaded(), *self.frames.items()) if is_tensor(pair[0])]

        def is_new(node: Node) -> bool:
            return node in self.members and not is_write(node)

        def stride(node: Node, frame: Frame, dim: int) -> int:
            if dim not in self.spanned(node, frame):
                return 0
            return 1 if is_new(node) else int(example(node).stride(frame.index(dim)))

        def continues(left: int, right: int) -> bool:
            for node, frame in tensors:
                first, second = stride(node, frame, left), stride(node, frame, right)
                if first != second * (1 if is_new(node) else self.sizes[right]):
                    return False
            return not (self._has_halves and right == self._rank - 1)

        kept = [dim for dim in dims if self.sizes[dim] != 1] or list(dims[-1:])
        starts = [0, *(at + 1 for at, pair in enumerate(itertools.pairwise(kept)) if not continues(*pair)), len(kept)]
        return [tuple(kept[start:end]) for start, end in itertools.pairwise(starts) if end > start]

    def _in_memory_order(self, groups: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """As the largest input lies, which after a transpose is not the order of its dimensions."""
        node, frame = max(self.loaded(), key=lambda pair: size_in_bytes(pair[0]))
        strides = dict(zip(frame, example(node).stride(), strict=True))
        return sorted(groups, key=lambda dims: -strides.get(dims[0], math.inf))

    def configs(self) -> list[Config]:
        reductions = filter(None, map(reduction_of, self.members))
        needs_whole_rows = self._has_turns or any(each.needs_whole_rows for each in reductions)
        holds_rows = needs_whole_rows or any(map(is_write, self.members))
        return [config for config in self._configs() if not holds_rows or config["form"] in ("tiles", "resident")]

    def _configs(self) -> list[Config]:
        width = self._width
        rows = math.prod(self.sizes[: self._rank]) // max(width, 1)
        if not self.reduced:
            return [_config("tiles", tile, per_thread) for tile, per_thread in ((4096, 16), (1024, 8), (2048, 8))]
        if self._inner_dims and self.may_hold_rows():
            tile = max(4096, _LEAST_RUN * power_of_two(width))
            resident = [_config("resident", *each) for each in ((tile, 32), (2 * tile, 32), (tile, 16))]
            # Over a short dimension each thread can add up its own values, with no exchange between warps.
            in_turn = [_config("looped", *each, columns=1) for each in ((2048, 16), (1024, 8))]
            return [*in_turn, *resident] if width <= _SHORT and not self._reads_twice else resident
        if self._inner_dims:
            return [
                _config("looped", tile, 16, columns=columns) for tile, columns in ((2048, 16), (4096, 8), (1024, 32))
            ]
        looped = (
            [_config("looped", tile, 16, columns=tile) for tile in (4096, 16384)] if rows >= _LEAST_LONG_ROWS else []
        )
        if width <= RESIDENT:
            resident = [_config("resident", 2048, per_thread) for per_thread in (32, 16)]
            return [*resident, resident[-1] | {"streaming": True}, *looped[: width > 8192]]
        tiles = [tile for tile in (4096, 8192, 16384, RESIDENT) if width <= _MOST_CHUNKS * tile][:2]
        split = [_config("split", tile, per_thread) for tile in tiles for per_thread in (32, 64)]
        return [*split, *looped] if self._reads_twice else [*looped, *split]

    @property
    def _reads_twice(self) -> bool:
        """Whether a loop would, since a result is as long as the row."""
        return any(set(self.spanned(node, self.frames[node])) & set(self.reduced) for node in self.outputs)

    def _levels(self) -> tuple[list[tuple[int, ...]], tuple[int, ...]]:
        """The dimensions that are not columns: those taken apart into indices, and those that a tile's rows walk."""
        outer = self._in_memory_order(self._merged(tuple(range(self._column_dims[0]))))
        if self.reduced or len(outer) < 2 or self._width > RESIDENT // _LEAST_RUN:
            return outer, self._inner_dims
        # With short rows, dividing for each would cost more than moving it, so a block keeps to the last level.
        fills_a_block = self._width * math.prod(self.sizes[dim] for dim in outer[-1]) >= RESIDENT // _LEAST_RUN
        return (outer[:-1], outer[-1]) if fills_a_block else (outer, ())

    def own_source(self, name: str, config: Config, names: Names) -> str:
        common, (_, inner) = self.common(name, names), self._levels()
        form = "resident" if inner and not self.reduced else config["form"]
        axes = self.axes(row_mask="" if inner or form == "split" else "is_row")
        whole_rows = StreamingBody if config.get("streaming") or any(map(is_write, self.members)) else Body
        body = {"looped": LoopedBody, "split": SplitBody}.get(form, whole_rows)(self, axes, names, "width", "in_row")
        body.compute_and_store()
        longest = {"resident": RESIDENT // (_LEAST_RUN if inner else 1), "split": _MOST_CHUNKS * config["tile"]}
        return render(
            "rows",
            **common,
            **self.launch(body),
            **config | {"form": form},
            exchanges=getattr(body, "exchanges", 0),
            longest=longest.get(form),
        )

    def axes(self, row_mask: str) -> list[Axis]:
        outer, inner = self._levels()
        axes = [Axis("column", self._column_dims, "column", "in_row")]
        axes += [Axis("inner", inner, "place", "is_row")] if inner else []
        axes += [Axis("half", (self._rank,), "column % half", "in_row")] if self._has_halves else []
        levels = [f"index{at}" for at in range(len(outer))] if len(outer) != 1 else ["outer" if inner else "row"]
        return axes + [Axis(level, dims, level, row_mask) for level, dims in zip(levels, outer, strict=True)]

    def launch(self, body: Body) -> dict[str, Any]:
        """What a template needs of a finished body: its lines, its extents, and the host's side."""
        (outer, inner), (sizes, lead) = self._levels(), self.sizes_from_operands(body)
        parts = launch_parts(body, sizes)

        def extent(*groups: tuple[int, ...]) -> str:
            return product([sizes[dim] for dims in groups for dim in dims])

        width = extent(self._column_dims)
        guards = [*(f"{each}.dim() == {rank}" for each, rank in lead.items()), *parts["guards"]]
        guards += [f"{sizes[self._rank - 1]} == 2 * {sizes[self._rank]}"] if self._has_halves else []
        guards += [f"1 < {width} == _power_of_two({width})"] if self._has_turns else []
        return parts | {
            "guards": guards,
            "body": body.take_lines(),
            "lead": next(iter(lead)),
            "width": width,
            "outer": extent(*outer),
            "inner": extent(inner) if inner else "",
            "half": sizes[self._rank] if self._has_halves else "",
            "levels": [extent(dims) for dims in outer] if len(outer) > 1 else [],
        }

    def sizes_from_operands(self, body: Body) -> tuple[dict[int, str], dict[str, int]]:
        """Python for each size, and the ranks of the tensors that it is read from."""
        sizes = {dim: "1" for dim, size in enumerate(self.sizes) if size == 1}
        lead: dict[str, int] = {}
        tensors = [pair for pair in self.loaded() if is_tensor(pair[0])]
        for node, frame in sorted(tensors, key=lambda pair: -math.prod(shape_of(pair[0]))):
            for dim in self.spanned(node, frame):
                if dim not in sizes or not lead:
                    sizes[dim] = f"{body.names.of(node)}.shape[{frame.index(dim)}]"
                    lead[body.names.of(node)] = len(frame)
        if self._has_halves:
            sizes.setdefault(self._rank - 1, f"2 * {sizes[self._rank]}")
        return sizes, lead


def _config(form: str, tile: int, per_thread: int, columns: int = 0) -> Config:
    return {"form": form, "tile": tile, "per_thread": per_thread, "loop_columns": columns}
