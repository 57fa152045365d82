"""Writing the fused part of a kernel: loads, operators, statistics of rows, and stores."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch.fx import Node

from pytest_kernelpro.structure.aliases import is_write
from pytest_kernelpro.structure.codegen import pointwise
from pytest_kernelpro.structure.codegen.fused import Axis, Frame, Fused
from pytest_kernelpro.structure.codegen.reductions import Later, reduction_of
from pytest_kernelpro.structure.graph import example, is_tensor
from pytest_kernelpro.structure.python_text import Names

NEUTRAL = {"sum": "0.0", "max": 'float("-inf")', "min": 'float("inf")'}


def reduced(kind: str, value: str, axis: int | None) -> str:
    """Along an axis of a tile, or with None, of a vector. tl.max would drop a NaN, where PyTorch keeps it."""
    kept = "" if axis is None else ", keep_dims=True"
    if kind == "sum":
        return f"tl.sum({value}, {axis or 0}{kept})"
    return f"tl.reduce({value}, {axis or 0}, _{kind}imum{kept})"


class Body:
    """For a kernel whose tile holds whole rows. `tile_axis` is the one along the row, and `in_row` is its mask."""

    def __init__(
        self, region: Fused, axes: Sequence[Axis], names: Names, width: str = "", in_row: str = "", tile_axis: int = 1
    ) -> None:
        self.region, self.axes, self.names = region, axes, names
        self.width, self.in_row, self.tile_axis = width, in_row, tile_axis
        self._lines: list[str] = []
        self._indent = ""
        self._assigned: dict[str, str] = {}
        self._results: dict[Node, Callable[[Any], str]] = {}
        # By node and frame: the name of each tensor that is read or written.
        self.tensors: dict[tuple[Node, Frame], str] = {}
        for node, frame in region.loaded():
            is_first = all(node is not other for other, _ in self.tensors)
            self.tensors[node, frame] = names.of(node) if is_first else names.fresh(names.of(node))
        self.tensors |= {(node, region.frames[node]): names.fresh("out") for node in region.stored}

    def take_lines(self) -> list[str]:
        lines, self._lines = self._lines, []
        return lines

    def write(self, *lines: str) -> None:
        self._lines += [self._indent + line for line in lines]

    @contextmanager
    def scope(self, *opening: str) -> Iterator[None]:
        """A loop: what is computed in it is not known after it."""
        self.write(*opening[:1])
        assigned, indent = dict(self._assigned), self._indent
        self._indent += "    " if opening else ""
        self.write(*opening[1:])
        yield
        self._assigned, self._indent = assigned, indent

    def assign(self, name: str, expression: str) -> str:
        if expression.isidentifier():
            return expression
        if expression not in self._assigned:
            self._assigned[expression] = self.names.fresh(name)
            self.write(f"{self._assigned[expression]} = {expression}")
        return self._assigned[expression]

    def given(self, node: Node, name: str) -> None:
        """The template computes this node itself."""
        self._results[node] = lambda _: name

    def axes_of(self, node: Node, frame: Frame) -> list[Axis]:
        spanned = set(self.region.spanned(node, frame))
        return sorted((axis for axis in self.axes if spanned & set(axis.dims)), key=lambda a: frame.index(a.dims[0]))

    def _address(self, node: Node, frame: Frame) -> tuple[str, str]:
        name, axes = self.tensors[node, frame], self.axes_of(node, frame)
        masks = dict.fromkeys(axis.mask for axis in axes if axis.mask)
        offsets = "".join(f" + {axis.index} * {name}_{axis.name}" for axis in axes)
        return f"{name}_ptr{offsets}", f", {' & '.join(masks)}" if masks else ""

    def value(self, node: Node, frame: Frame) -> str:
        if (constant := pointwise.constant_of(node)) is not None:
            return pointwise.number(constant)
        if not is_tensor(node):
            return self.tensors[node, frame]
        if node not in self.region.members:
            address, mask = self._address(node, frame)
            widened = (
                ".to(tl.float32)" if example(node).is_floating_point() and example(node).element_size() < 4 else ""
            )
            return self.assign(f"{self.tensors[node, frame]}_value", f"tl.load({address}{mask}){widened}")
        frames = dict(self.region.operands_of(node))

        def value_of(source: Node) -> str:
            return self.value(source, frames[source])

        expression = self._results[node](value_of) if node in self._results else self.region.expression(node, value_of)
        return self.assign(node.name, expression)

    def number(self, value: Node | float) -> str:
        return self.value(value, ()) if isinstance(value, Node) else pointwise.number(value)

    def compute_and_store(self) -> None:
        for node in self.region.nodes:
            if node not in self._results and (reduction := reduction_of(node)):
                source = functools.partial(self.value, reduction.source, self.region.whole)
                self._results[node] = reduction.recipe(self, source)
        self.store_outputs()

    def store_outputs(self) -> None:
        for node in self.region.stored:
            self.store(node)

    def store(self, node: Node) -> None:
        frame = self.region.frames[node]
        value, (address, mask) = self.value(node, frame), self._address(node, frame)
        if not mask:  # a single place, and a value that may be a tile of one element
            address += " + tl.zeros((1, 1), tl.int32)"
        self.write(f"tl.store({address}, {value}{mask})")

    def masked(self, kind: str, value: Later) -> str:
        return f"tl.where({self.in_row}, {value()}, {NEUTRAL[kind]})"

    def reduce(self, kind: str, value: Later, name: str) -> str:
        return self.assign(name, reduced(kind, self.masked(kind, value), self.tile_axis))

    def softmax_terms(self, value: Later) -> tuple[str, str]:
        peak = self.assign("peak", f"_finite(tl.max({self.masked('max', value)}, {self.tile_axis}, keep_dims=True))")
        return peak, Body.reduce(self, "sum", lambda: self.assign("weight", f"tl.exp({value()} - {peak})"), "total")


class StreamingBody(Body):
    """Every load is under way before the first statistic is waited for."""

    def compute_and_store(self) -> None:
        for node, frame in self.region.loaded():
            self.value(node, frame)
        if any(map(is_write, self.region.members)):  # no thread may store to what another has yet to load
            self.write("tl.debug_barrier()")
        super().compute_and_store()


class FlatBody(Body):
    """Inside `flattened`, contiguous tensors are addressed by one index, so that the compiler sees its alignment."""

    _flat: Mapping[str, tuple[str, str]] = {}

    @contextmanager
    def flattened(self, **by_axis: tuple[str, str]) -> Iterator[None]:
        """The index and the mask for any tensor that has such an axis."""
        self._flat = by_axis
        with self.scope():
            yield
        self._flat = {}

    def _address(self, node: Node, frame: Frame) -> tuple[str, str]:
        for index, mask in (self._flat[axis.name] for axis in self.axes_of(node, frame) if axis.name in self._flat):
            return f"{self.tensors[node, frame]}_ptr + {index}", f", {mask}"
        return super()._address(node, frame)
