"""Convolutions and poolings, described alike as a window that slides over planes."""

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from pytest_kernelpro.structure.codegen.pointwise import FLOATS
from pytest_kernelpro.structure.graph import bound, example, is_constant, is_tensor, operator_of, shape_of

# It has to end within the first block of outputs.
_LONGEST_HISTORY = 64


@dataclass(frozen=True)
class Direction:
    """One spatial dimension."""

    letter: str
    taps: int
    stride: int
    padding: int
    dilation: int
    # What a transposed convolution adds at the end. For any other, how much more padding the end has than the start.
    output_padding: int = 0

    @property
    def is_padded(self) -> bool:
        return bool(self.padding or self.output_padding)

    @property
    def tap_step(self) -> int:
        """In a transposed convolution, the distance between the taps that reach one output."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def output_size(self, size: str, *, transposed: bool) -> str:
        reach = self.reach - 2 * self.padding
        if transposed:
            scaled = size if self.stride == 1 else f"{size} * {self.stride}"
            return _plus(scaled, reach + self.output_padding - self.stride)
        reach -= self.output_padding
        return _plus(size, 1 - reach) if self.stride == 1 else f"({_plus(size, self.stride - reach)}) // {self.stride}"


def _plus(text: str, offset: int) -> str:
    return f"{text} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else text


@dataclass(frozen=True)
class Sliding:
    # "conv", "conv_transpose", "max_pool" or "avg_pool".
    kind: str
    source: Node
    directions: tuple[Direction, ...]
    weight: Node | None = None
    bias: Node | None = None
    groups: int = 1
    counts_padding: bool = True
    # A `pad` or `cat` that would have copied the source, and for a `cat` what comes before the source.
    extension: Node | None = None
    history: Node | None = None
    # Where the number of groups is known only at run time, as a weight's length.
    given_groups: Node | None = None

    @property
    def taps(self) -> int:
        return math.prod(direction.taps for direction in self.directions)

    @property
    def is_per_channel(self) -> bool:
        channels = shape_of(self.source)[1]
        return self.weight is None or (self.kind == "conv" and self.groups == channels == shape_of(self.weight)[0])


def _convolution(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Any:
    return {"weight": weight, "bias": bias, "groups": groups}, (shape_of(weight)[2:], stride, padding, dilation, 0)


def _transposed(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Any:
    return {"weight": weight, "bias": bias, "groups": groups}, (
        shape_of(weight)[2:],
        stride,
        padding,
        dilation,
        output_padding,
    )


def _max_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    return None if ceil_mode or return_indices else ({}, (kernel_size, stride or kernel_size, padding, dilation, 0))


def _avg_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Any:
    fields = {"counts_padding": count_include_pad}
    return None if ceil_mode or divisor_override else (fields, (kernel_size, stride or kernel_size, padding, 1, 0))


_MATCHERS = {"conv": _convolution, "conv_transpose": _transposed, "max_pool": _max_pool, "avg_pool": _avg_pool}


def sliding_of(node: Node) -> Sliding | None:
    name = re.fullmatch(r"(\w+)([123])d", operator_of(node))
    if (
        not name
        or name[1] not in _MATCHERS
        or not node.args
        or not is_tensor(node)
        or example(node).dtype not in FLOATS
    ):
        return None
    rank, found = int(name[2]), bound(node, _MATCHERS[name[1]])  # type: ignore[arg-type]
    if not found or len(shape_of(node)) != rank + 2:
        return None
    fields, geometry = found
    # In three dimensions, whether a convolution keeps its channels last depends on the library that PyTorch picks.
    if rank == 3 and "weight" in fields and not example(node).is_contiguous():
        return None
    if not is_constant(geometry) or any(isinstance(each, str) for each in geometry):
        return None
    if isinstance(groups := fields.get("groups"), Node):
        fields |= {"groups": example(groups), "given_groups": groups}
    columns = [(each,) * rank if isinstance(each, int) else tuple(each) * (rank // len(each)) for each in geometry]
    directions = tuple(Direction(*row) for row in zip("zyx"[-rank:], *columns, strict=True))
    sliding = Sliding(name[1], node.args[0], directions, **fields)  # type: ignore[arg-type]
    is_private = sliding.kind == "conv" and len(sliding.source.users) == 1
    return (is_private and (_behind_padding(sliding) or _behind_history(sliding))) or sliding


def padding_of(node: Node) -> Any:
    """The amounts that a `pad` with zeros adds, from the last dimension on."""

    def of_zeros(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
        return pad if mode == "constant" and value in (None, 0) and isinstance(pad, tuple | list) else None

    return bound(node, of_zeros) if operator_of(node) == "pad" else None


def _behind_padding(sliding: Sliding) -> Sliding | None:
    amounts = [example(amount) for amount in padding_of(sliding.source) or ()]
    if not amounts or min(amounts) < 0 or len(amounts) > 2 * len(sliding.directions):
        return None
    amounts += [0] * (2 * len(sliding.directions) - len(amounts))
    directions = (
        dataclasses.replace(direction, padding=direction.padding + start, output_padding=end - start)
        for direction, start, end in zip(sliding.directions, amounts[-2::-2], amounts[::-2], strict=True)
    )
    source = sliding.source.all_input_nodes[0]
    return dataclasses.replace(sliding, source=source, directions=tuple(directions), extension=sliding.source)


def _behind_history(sliding: Sliding) -> Sliding | None:
    """A causal convolution of each channel, which starts from the last few values of an earlier call."""
    joined, (along, *others) = sliding.source, sliding.directions
    found = bound(joined, lambda tensors, dim=0: (tensors, dim)) if operator_of(joined) == "cat" else None
    if not found or found[1] not in (2, -1) or others or along.padding or not sliding.is_per_channel:
        return None
    if (
        not isinstance(found[0], tuple | list)
        or [example(part).dtype for part in found[0]] != [example(joined).dtype] * 2
    ):
        return None
    history, source = found[0]
    if len(shape_of(history)) != 3 or not 0 < (length := shape_of(history)[2]) <= _LONGEST_HISTORY:
        return None
    directions = (dataclasses.replace(along, padding=length, output_padding=-length),)
    return dataclasses.replace(sliding, source=source, directions=directions, extension=joined, history=history)
