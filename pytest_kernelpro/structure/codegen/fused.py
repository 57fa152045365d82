"""What the regions with a Triton kernel share: a space of indices, and the operators that are fused over it."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch.fx import Node

from pytest_kernelpro.structure.codegen import pointwise
from pytest_kernelpro.structure.codegen.reductions import reduction_of
from pytest_kernelpro.structure.codegen.region import MayJoin, Region
from pytest_kernelpro.structure.graph import example, is_tensor, operator_of, shape_of

# For each dimension of a tensor, the dimension of the space that it lies along.
Frame = tuple[int, ...]


@dataclass(frozen=True)
class Axis:
    """Adjacent dimensions that the kernel walks as one. A tensor has to span all of them or none."""

    name: str
    dims: tuple[int, ...]
    # Of int64 values.
    index: str
    mask: str = ""


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def size_in_bytes(node: Node) -> int:
    return math.prod(shape_of(node)) * int(example(node).element_size()) if is_tensor(node) else 0


class Fused(Region):
    def __init__(self, sizes: tuple[int, ...]) -> None:
        super().__init__(())
        # As traced. A dimension of size 1 is taken to stay 1, and the guards check that.
        self.sizes = list(sizes)
        self.frames: dict[Node, Frame] = {}
        self.reduced: tuple[int, ...] = ()

    @abstractmethod
    def runs(self) -> list[tuple[int, ...]]:
        """The groups of dimensions that the kernel has to walk as one axis."""

    def may_reduce(self, dims: tuple[int, ...]) -> bool:
        return dims == self.reduced

    def may_hold_rows(self) -> bool:
        return False

    def may_store(self, node: Node, frame: Frame) -> bool:
        """Whether a value that comes before the anchor can be a result too."""
        return False

    def cost(self) -> float:
        return sum(map(size_in_bytes, (*self.inputs, *self.outputs)))

    @property
    def stored(self) -> list[Node]:
        """The results that are written element by element."""
        return self.outputs

    def join(self, node: Node, frame: Frame) -> None:
        self.members.add(node)
        self.frames[node] = frame

    def spanned(self, node: Node, frame: Frame) -> tuple[int, ...]:
        return tuple(dim for dim, size in zip(frame, shape_of(node), strict=True) if size != 1)

    def fits(self, node: Node, frame: Frame) -> bool:
        if not is_tensor(node):
            return True
        shape = shape_of(node)
        if len(frame) != len(shape) or any(
            size not in (1, self.sizes[dim]) for dim, size in zip(frame, shape, strict=True)
        ):
            return False
        spanned = self.spanned(node, frame)
        return all(len({dim in spanned for dim in run if self.sizes[dim] != 1}) <= 1 for run in self.runs())

    def reads(self, node: Node, frame: Frame) -> Iterator[tuple[Node, Frame]]:
        """The node's operands, each with its frame by the rule of broadcasting."""
        sources = pointwise.operands(node)
        if reduction := reduction_of(node):
            sources = [reduction.source, *reduction.others]
            if len(frame) < len(shape_of(reduction.source)):
                frame = self.whole
        for source in sources:
            yield source, frame[len(frame) - len(shape_of(source)) :] if is_tensor(source) else ()

    def agrees(self, node: Node, frame: Frame) -> bool:
        operands = list(self.reads(node, frame))
        unread = set(node.all_input_nodes) - {source for source, _ in operands}
        return (
            self.fits(node, frame)
            and (not unread & self.members or operator_of(node) == "type_as")  # a member's type is known
            and all(self.fits(source, own) and self.frames.get(source, own) == own for source, own in operands)
        )

    def is_fusible(self, node: Node) -> bool:
        return pointwise.is_pointwise(node)

    def expression(self, node: Node, value_of: Callable[[Node], str]) -> str:
        return str(pointwise.expression(node, value_of))

    def _frame_after(self, node: Node) -> Frame | None:
        """For a node that uses a member's value, or takes another statistic of a member's input."""
        if not is_tensor(node):
            return None
        if reduction := reduction_of(node):
            if reduction.needs_whole_rows and not self.may_hold_rows():
                return None
            frame = (dict(self.wanted()) | self.frames).get(reduction.source)
            dims = frame and tuple(frame[dim] for dim in reduction.dims)
            if not frame or not dims or not self.may_reduce(dims) or not self.covers(reduction.source, frame):
                return None
            self.reduced = dims
            return frame if len(shape_of(node)) == len(frame) else tuple(dim for dim in frame if dim not in dims)
        same_rank = (self.frames[source] for source in node.all_input_nodes if source in self.frames)
        return next((f for f in same_rank if len(f) == len(shape_of(node))), None) if self.is_fusible(node) else None

    def covers(self, node: Node, frame: Frame) -> bool:
        return frame == self.whole and all(
            size == self.sizes[dim] for dim, size in zip(frame, shape_of(node), strict=True)
        )

    @property
    @abstractmethod
    def whole(self) -> Frame:
        """The frame of the values that the kernel's tiles hold."""

    def operands_of(self, node: Node) -> Iterator[tuple[Node, Frame]]:
        """Those that are loaded or computed element by element. A convolution's input is not among them."""
        return self.reads(node, self.frames[node]) if self.is_fusible(node) or reduction_of(node) else iter(())

    def grow(self, may_join: MayJoin) -> None:
        while self.grow_forward(may_join) or self.grow_backward(may_join):
            pass

    def grow_forward(self, may_join: MayJoin) -> bool:
        before = len(self.members)
        for node in list(self.nodes[0].graph.nodes):
            if node not in self.members:
                reduced = self.reduced
                frame = self._frame_after(node)
                if frame is None or not set(frame) <= set(self.whole) or not self._take(node, frame, may_join):
                    self.reduced = reduced
        return len(self.members) > before

    def _take(self, node: Node, frame: Frame, may_join: MayJoin) -> bool:
        if self.agrees(node, frame) and may_join({*self.members, node}):
            self.join(node, frame)
        return node in self.members

    def wanted(self) -> Iterator[tuple[Node, Frame]]:
        """Every value that the kernel reads element by element."""
        for member in self.nodes:
            yield from self.operands_of(member)

    def grow_backward(self, may_join: MayJoin) -> bool:
        """An elementwise producer is computed where it is read."""
        wanted = list(self.wanted())
        for source, frame in wanted:
            is_private = all(user in self.members for user in source.users) or self.may_store(source, frame)
            has_one_frame = all(other == frame for node, other in wanted if node is source)
            is_free = source not in self.members and is_private and has_one_frame and self.is_fusible(source)
            if is_free and not self.needs_in_memory(source) and self._take(source, frame, may_join):
                return True
        return False

    def needs_in_memory(self, node: Node) -> bool:
        """Whether a member takes the tensor itself, as `type_as` and a convolution do."""
        return any(
            node not in [source for source, _ in self.operands_of(user)] for user in node.users if user in self.members
        )

    def loaded(self) -> list[tuple[Node, Frame]]:
        """The tensors and numbers that the kernel reads from outside."""
        outside = (pair for pair in self.wanted() if pair[0] not in self.members)
        return [pair for pair in dict.fromkeys(outside) if pointwise.constant_of(pair[0]) is None]
