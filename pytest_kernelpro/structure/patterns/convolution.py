"""Kernels over (samples, channels, pixels): convolutions as matrix products, and windows on single channels."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import Node

from pytest_kernelpro.structure.aliases import is_write
from pytest_kernelpro.structure.codegen.body import Body, FlatBody
from pytest_kernelpro.structure.codegen.fused import Axis, Frame, Fused, power_of_two, size_in_bytes
from pytest_kernelpro.structure.codegen.launcher import launch_parts
from pytest_kernelpro.structure.codegen.region import Config, MayJoin, Region, render
from pytest_kernelpro.structure.graph import (
    example,
    is_constant,
    is_tensor,
    may_use_tensor_cores,
    operator_of,
    shape_of,
)
from pytest_kernelpro.structure.patterns.sliding import Sliding, padding_of, sliding_of
from pytest_kernelpro.structure.python_text import Names, literal

# On recent GPUs, about this many TF32 operations take as long as moving one byte.
FLOPS_PER_BYTE = 100
_MOST_REDUCED_CHANNELS = 256
_LEAST_CHANNELS = 8
_MOST_WINDOW_TAPS = 512
# Of pixels that one load reads, and the shortest sequence that is worth reading so.
_RUN, _LEAST_FOR_RUNS = 8, 256
# The helpers that give a norm's statistics, and take the moments of their input's tiles where those are known.
_STATISTICS = ("_batch_terms", "_group_terms", "_instance_terms")
_LETTERS = [
    f"{stem}{letter}"
    for letter in "zyx"
    for stem in ("place_", "in_", "out_", "tap_", "first_", "count_", "phase_", "from_", "at_")
]


class _SlidingKernel(Fused):
    reserved = (
        *_LETTERS,
        *("sample", "samples", "channel", "channels", "pixel", "pixels", "place", "total", "block", "device", "grid"),
        *(
            "inside",
            "source",
            "corner",
            "tap",
            "depth",
            "step",
            "group",
            "packed",
            "filters",
            "count",
            "plane",
            "tiles",
            "column",
            "offsets",
            "length",
            "walked",
            "start",
            "earlier",
            "before",
            "is_run",
        ),
    )

    def __init__(self, anchor: Node, sliding: Sliding) -> None:
        super().__init__(shape_of(anchor))
        self.anchor, self.sliding = anchor, sliding
        self._rank = len(self.sizes)
        self.join(anchor, self.whole)
        self.members |= {sliding.extension} if sliding.extension else set()

    @property
    def whole(self) -> Frame:
        return tuple(range(self._rank))

    def runs(self) -> list[tuple[int, ...]]:
        return [self.whole[2:]]

    def may_reduce(self, dims: tuple[int, ...]) -> bool:
        return False

    @property
    def _compiled_in(self) -> tuple[str, ...]:
        """The axes whose strides are constants of the kernel."""
        return ("channel",)

    def _parts(self, names: Names, body: Body) -> dict[str, Any]:
        sliding = self.sliding
        letters = [direction.letter for direction in sliding.directions]
        sizes = [
            "samples",
            "channels",
            *(f"out_{letter}" for letter in letters),
            *(f"in_{letter}" for letter in letters),
        ]
        parts = launch_parts(body, dict(enumerate(sizes)), constant=self._compiled_in)
        # What was 1 in the trace has no index in the kernel.
        parts["guards"] += [f"{sizes[dim]} == 1" for dim, size in enumerate(self.sizes) if size == 1]
        if sliding.extension and not is_constant(amounts := padding_of(sliding.extension)):
            parts["guards"].append(f"{literal(tuple(amounts), names)} == {tuple(map(example, amounts))}")
        if sliding.given_groups and not sliding.is_per_channel:
            parts["guards"].append(f"{names.of(sliding.given_groups)} == {sliding.groups}")
        if sliding.history:
            shape = f"(samples, channels, {sliding.directions[0].padding})"
            parts["guards"].append(f"{names.of(sliding.history)}.shape == {shape}")
        parts["guards"] += [f"in_{letter} > 0" for letter in letters if sliding.extension]
        transposed = sliding.kind == "conv_transpose"
        return parts | {
            "history": sliding.history and names.of(sliding.history),
            "directions": sliding.directions,
            "taps": sliding.taps,
            "weight": sliding.weight and names.of(sliding.weight),
            "bias": sliding.bias and names.of(sliding.bias),
            "window": ", ".join(str(direction.taps) for direction in sliding.directions),
            "output_sizes": [d.output_size(f"in_{d.letter}", transposed=transposed) for d in sliding.directions],
            "padded": transposed or any(direction.is_padded for direction in sliding.directions),
        }


class Convolution(_SlidingKernel):
    """The input is packed with its channels last. The result is written as PyTorch lays it out, epilogue and all."""

    rivals_a_library = True
    reserved = (*_SlidingKernel.reserved, "moments", "centre", "centred", "normed")
    # The statistics of a norm that follows, for which each tile stores its moments.
    _terms: Node | None = None

    @classmethod
    def around(cls, node: Node) -> Region | None:
        sliding = sliding_of(node)
        is_dense = sliding and not sliding.is_per_channel and shape_of(node)[1] >= _LEAST_CHANNELS * sliding.groups
        return cls(node, sliding) if sliding and is_dense and may_use_tensor_cores(node, "conv") else None

    def may_reduce(self, dims: tuple[int, ...]) -> bool:
        return dims == (1,) and self.sliding.groups == 1 and self.sizes[1] * self._interleaved <= _MOST_REDUCED_CHANNELS

    def grow(self, may_join: MayJoin) -> None:
        super().grow(may_join)
        if self.sliding.kind == "conv_transpose" and any(along.stride > 1 for along in self.sliding.directions):
            return  # its tiles are no runs of neighbouring pixels
        for terms in sorted(user for node in self.members for user in node.users if operator_of(user) in _STATISTICS):
            normed, *others = terms.all_input_nodes
            members = {*self.members, terms}
            is_stored = self.covers(normed, self.frames.get(normed, ())) and not members.issuperset(normed.users)
            if is_stored and members.isdisjoint(others) and may_join(members):
                self.members, self._terms = members, terms
                return

    @property
    def stored(self) -> list[Node]:
        return [node for node in self.outputs if node is not self._terms]

    def _statistics(self, body: Body, result_of: dict[Node, str]) -> dict[str, Any]:
        if not self._terms:
            return {"normed": None}
        normed, *_ = self._terms.all_input_nodes
        body.names.give(normed, body.tensors[normed, self.whole])
        call = body.names.expression(self._terms).removesuffix(")") + ", moments)"
        results = (call if node is self._terms else result_of[node] for node in self.results)
        # As it is stored, or a plane of equal values would differ from its own mean.
        rounded = f"{body.value(normed, self.whole)}.to({body.names.of(normed)}_ptr.dtype.element_ty).to(tl.float32)"
        return {"normed": rounded, "results": ", ".join(results)}

    @property
    def _interleaved(self) -> int:
        """How many neighbouring outputs of a transposed convolution one row of a tile holds, to write them together."""
        along = self.sliding.directions[-1]
        # Zeros would stand in for the taps that some of them lack, and turn an infinite input into NaN there.
        meet_equally_many_taps = along.dilation == 1 and along.taps % along.stride == 0
        is_woven = self.sliding.kind == "conv_transpose" and along.stride in (2, 4) and meet_equally_many_taps
        return along.stride if is_woven else 1

    def cost(self) -> float:
        assert self.sliding.weight
        walked = self.sliding.source if self.sliding.kind == "conv_transpose" else self.anchor
        flops = 2 * math.prod(shape_of(self.sliding.weight)) * math.prod(shape_of(walked)) // shape_of(walked)[1]
        return super().cost() + 2 * size_in_bytes(self.sliding.source) + flops / FLOPS_PER_BYTE

    def configs(self) -> list[Config]:
        channels = max(16, power_of_two(self.sizes[1] // self.sliding.groups))
        channels = channels if self.reduced else min(channels, 128 // self._interleaved)
        deep = 128 // int(example(self.anchor).element_size())
        tiles = [(128, deep, 4, 3), (128, deep // 2, 4, 4), (128, deep, 8, 3), (64, deep, 4, 3), (256, deep // 2, 8, 4)]
        # A short product gains more from a second block on each multiprocessor than from long steps.
        if self.sliding.taps * shape_of(self.sliding.source)[1] <= 8 * deep * self.sliding.groups:
            tiles[:2] = tiles[1::-1]
        # Unpipelined loads pass through L1, where the overlapping taps of a shallow input meet.
        is_shallow = shape_of(self.sliding.source)[1] // self.sliding.groups <= deep // 4
        tiles.insert(1, (256, deep // 2, 4, 1 if is_shallow else 3))
        return [
            {"pixels": pixels, "channels": channels, "depth": depth, "warps": warps, "stages": stages}
            for pixels, depth, warps, stages in tiles
            if pixels * channels * self._interleaved <= 128 * 32 * warps
        ]

    def own_source(self, name: str, config: Config, names: Names) -> str:
        common = self.common(name, names)
        axes = [
            Axis("sample", (0,), "sample"),
            Axis("channel", (1,), "channel", "is_channel"),
            Axis("pixel", self.whole[2:], "pixel", "is_pixel"),
        ]
        body = Body(self, axes, names, "CHANNELS", "is_channel", tile_axis=0)
        body.given(self.anchor, "total")
        body.compute_and_store()
        parts = self._parts(names, body)
        return render(
            "convolution",
            **common,
            **(parts | self._statistics(body, parts["result_of"])),
            tile=config,
            body=body.take_lines(),
            x=names.of(self.sliding.source),
            groups=self.sliding.groups,
            transposed=self.sliding.kind == "conv_transpose",
            is_float32=example(self.anchor).dtype == torch.float32,
            holds_all_channels=bool(self.reduced),
            interleaved=self._interleaved,
            # One instruction takes 64 rows and up to 256 columns, and the wider it is, the less it reads again.
            pixels_across=(config["channels"], config["pixels"], config["warps"], self._interleaved) == (64, 256, 4, 1),
        )


class ChannelWindow(_SlidingKernel):
    """Depthwise convolutions and poolings. Elementwise operators before them are computed as each tap is read."""

    def __init__(self, anchor: Node, sliding: Sliding) -> None:
        super().__init__(anchor, sliding)
        self.sizes += shape_of(sliding.source)[2:]
        self._source_frame = (0, 1, *range(self._rank, len(self.sizes)))

    @classmethod
    def around(cls, node: Node) -> Region | None:
        sliding = sliding_of(node)
        return cls(node, sliding) if sliding and sliding.is_per_channel and sliding.taps <= _MOST_WINDOW_TAPS else None

    def runs(self) -> list[tuple[int, ...]]:
        return [self.whole[2:], self._source_frame[2:]]

    @property
    def _compiled_in(self) -> tuple[str, ...]:
        return super()._compiled_in if len(self.sliding.directions) > 1 else ()

    def operands_of(self, node: Node) -> Iterator[tuple[Node, Frame]]:
        return iter([(self.sliding.source, self._source_frame)]) if node is self.anchor else super().operands_of(node)

    def configs(self) -> list[Config]:
        along = self.sliding.directions[-1]
        # Wide loads pay only where every tap is aligned. Otherwise a warp should read one stretch of a row.
        wide = [(1024, 8, True)] if (along.taps, along.stride, along.padding) == (1, 1, 0) else []
        narrow = [(1024, 8, False), (512, 4, False), (256, 2, False)]
        narrow += [(2048, 16, False)] if len(self.sliding.directions) == 1 else []
        ordered = (*wide, *(narrow if along.stride == 1 and self.sliding.taps <= 16 else narrow[::-1]))
        runs = [(2048, 16), (1024, 8), (4096, 32)] if self._may_take_runs() else []
        return [
            *({"block": block, "per_thread": per_thread, "runs": True} for block, per_thread in runs),
            *({"block": block, "per_thread": per_thread, "wide": is_wide} for block, per_thread, is_wide in ordered),
        ]

    def _along_pixels(self, tensors: Iterable[tuple[Node, Frame]]) -> list[Node]:
        pixels = {*self.whole[2:], *self._source_frame[2:]}
        return [node for node, frame in tensors if is_tensor(node) and pixels & set(self.spanned(node, frame))]

    def _may_take_runs(self) -> bool:
        """A short causal convolution, whose tensors along the sequence all lie in memory alike."""
        (along, *others), shape = self.sliding.directions, shape_of(self.anchor)
        is_causal = along.stride == 1 and along.padding == -along.output_padding == along.reach - 1 <= _RUN
        tensors = self._along_pixels((*self.loaded(), *((node, self.frames[node]) for node in self.stored)))
        lie_alike = all(shape_of(node) == shape and example(node).is_contiguous() for node in tensors)
        is_long = self.sliding.kind == "conv" and not others and shape[-1] >= _LEAST_FOR_RUNS
        return is_long and is_causal and lie_alike and not any(map(is_write, self.members))

    def own_source(self, name: str, config: Config, names: Names) -> str:
        common = self.common(name, names)
        axes = [
            Axis("sample", (0,), "sample"),
            Axis("channel", (1,), "channel"),
            Axis("pixel", self.whole[2:], "pixel", "is_pixel"),
            Axis("source", self._source_frame[2:], "source", "inside"),
        ]
        body = FlatBody(self, axes, names)
        body.given(self.anchor, "total")

        def written(scope: Callable[[], AbstractContextManager[None]], prefix: str = "") -> dict[str, Any]:
            with scope():
                tapped = body.value(self.sliding.source, self._source_frame)
            prologue = body.take_lines()
            with scope():
                body.compute_and_store()
            return {f"{prefix}tapped": tapped, f"{prefix}prologue": prologue, f"{prefix}body": body.take_lines()}

        parts = written(body.scope)
        if config.get("runs"):
            parts |= written(lambda: body.flattened(source=("walked", "is_run"), pixel=("corner", "is_run")), "flat_")
            parts["contiguous"] = [f"{names.of(node)}.is_contiguous()" for node in self._along_pixels(self.loaded())]
        return render(
            "causal_runs" if config.get("runs") else "window",
            **common,
            **self._parts(names, body),
            **config,
            **parts,
            x=names.of(self._whole_inputs()[0]),
            kind=self.sliding.kind,
            groups=literal(self.sliding.given_groups or self.sliding.groups, names),
            counts_padding=self.sliding.counts_padding,
        )

    def grow_backward(self, may_join: MayJoin) -> bool:
        """The launcher reads the input's sizes from a tensor, so one of that shape has to stay outside."""
        members, frames = set(self.members), dict(self.frames)
        if super().grow_backward(may_join):
            if self._whole_inputs():
                return True
            self.members, self.frames = members, frames
        return False

    def _whole_inputs(self) -> list[Node]:
        shape = shape_of(self.sliding.source)
        return [node for node, frame in self.loaded() if frame == self._source_frame and shape_of(node) == shape]
