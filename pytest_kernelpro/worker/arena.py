"""Memory that the judge and a worker share. Tensors cross as raw bytes, and GPU tensors never touch the host."""

import dataclasses
import fcntl
import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pytest_kernelpro.capture.tensors import ALIGNMENT_BYTES, extent, misalignment
from pytest_kernelpro.verify.tolerance import wide_dtype
from pytest_kernelpro.worker.cuda_ipc import DeviceBlock

GUARD_BYTES = 64 << 10


@dataclass(frozen=True)
class Slot:
    device: str
    start: int
    size: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    requires_grad: bool

    def to_json(self) -> list[Any]:
        return [getattr(self, field.name) for field in dataclasses.fields(self)]

    @classmethod
    def from_json(cls, data: list[Any]) -> "Slot":
        return cls(*(tuple(item) if isinstance(item, list) else item for item in data))  # type: ignore[arg-type]


def plan(
    tensors: Mapping[str, torch.Tensor], *, keep_layout: bool, turn: int = 0, in_float64: bool = False
) -> tuple[dict[str, Slot], dict[str, int]]:
    """A slot for each tensor, with guard bands around it, and where each device's slots end.

    Each `turn` has addresses of its own.
    """
    slots, ends = {}, dict.fromkeys((tensor.device.type for tensor in tensors.values()), GUARD_BYTES)
    for name, tensor in tensors.items():
        layout = tensor if keep_layout else torch.empty(tensor.shape, device="meta")
        offset, device = misalignment(tensor) if keep_layout else 0, tensor.device.type
        kind = wide_dtype(tensor) if in_float64 else tensor.dtype
        size, dtype = (offset + extent(layout)) * kind.itemsize, str(kind).removeprefix("torch.")
        requires_grad = keep_layout and tensor.requires_grad
        slots[name] = Slot(
            device, ends[device], size, dtype, tuple(tensor.shape), layout.stride(), offset, requires_grad
        )
        ends[device] += -(-size // ALIGNMENT_BYTES) * ALIGNMENT_BYTES + GUARD_BYTES
    slots = {
        name: dataclasses.replace(slot, start=slot.start + turn * ends[slot.device]) for name, slot in slots.items()
    }
    return slots, {device: end * (turn + 1) for device, end in ends.items()}


def new_descriptor() -> int:
    """Sealed, since a file that shrank under a mapping would kill the judge with SIGBUS."""
    descriptor = os.memfd_create("kernelpro", os.MFD_ALLOW_SEALING)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return descriptor


class _HostBlock:
    handle = ""

    def __init__(self, descriptor: int, size: int) -> None:
        if os.fstat(descriptor).st_size < size:
            os.ftruncate(descriptor, size)
        self.size, self._memory = size, mmap.mmap(descriptor, size)

    def bytes_at(self, start: int, size: int) -> torch.Tensor:
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=start)


class Arena:
    """The judge calls `reserve`, and the worker `attach` with the judge's `describe()`."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._blocks: dict[str, _HostBlock | DeviceBlock] = {}
        self._views: dict[Slot, torch.Tensor] = {}

    def holds(self, ends: Mapping[str, int]) -> bool:
        return all(device in self._blocks and end <= self._blocks[device].size for device, end in ends.items())

    def reserve(self, ends: Mapping[str, int]) -> None:
        for device, end in ends.items():
            if not self.holds({device: end}):
                self._drop(device)
                self._blocks[device] = DeviceBlock(end) if device == "cuda" else _HostBlock(self.descriptor, end)

    def describe(self) -> dict[str, tuple[int, str]]:
        return {device: (block.size, block.handle) for device, block in self._blocks.items()}

    def attach(self, description: Mapping[str, tuple[int, str]]) -> None:
        for device, (size, handle) in description.items():
            if self.describe().get(device) != (size, handle):
                self._drop(device)
                self._blocks[device] = (
                    DeviceBlock(size, handle) if device == "cuda" else _HostBlock(self.descriptor, size)
                )

    def release_device(self) -> None:
        self._drop("cuda")

    def _drop(self, device: str) -> None:
        self._views.clear()
        self._blocks.pop(device, None)

    def tensor(self, slot: Slot) -> torch.Tensor:
        """The same object each time, so that a cache keyed by identity is found out."""
        view = self._views.get(slot)
        if view is None or (view.shape, view.stride(), view.requires_grad) != (
            slot.shape,
            slot.strides,
            slot.requires_grad,
        ):
            with torch.inference_mode(False):
                dtype: torch.dtype = getattr(torch, slot.dtype)
                storage = (
                    self._blocks[slot.device].bytes_at(slot.start, max(slot.size, dtype.itemsize)).untyped_storage()
                )
                view = torch.empty(0, dtype=dtype, device=slot.device).set_(
                    storage, slot.offset, slot.shape, slot.strides
                )
                self._views[slot] = view.requires_grad_(slot.requires_grad)
        return view

    def spans(self, slots: Mapping[str, Slot]) -> list[torch.Tensor]:
        """For each device, the bytes from the first guard band to the last."""
        spans = []
        for device in dict.fromkeys(slot.device for slot in slots.values()):
            own = [slot for slot in slots.values() if slot.device == device]
            start = own[0].start - GUARD_BYTES
            spans.append(self._blocks[device].bytes_at(start, own[-1].start + own[-1].size + GUARD_BYTES - start))
        return spans
