"""Watching a call's memory: poisoned allocations with guard bands, the peak, and what it keeps."""

import contextlib
import ctypes
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from pytest_kernelpro.capture import torch_adapter
from pytest_kernelpro.capture.tensors import extent, is_plain, leaves
from pytest_kernelpro.worker.arena import GUARD_BYTES

_UNWRITTEN = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_ZEROED = ("zeros", "zeros_like", "new_zeros")


class GuardedAllocations:
    def __init__(self, poison: int) -> None:
        self._poison = poison
        self._bands: list[torch.Tensor] = []
        self.mode = torch_adapter.operator_mode(self._allocate)

    def _allocate(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, name = operator(*args, **kwargs), torch_adapter.operator_name(operator)
        if name not in (*_UNWRITTEN, *_ZEROED) or "out" in kwargs or not is_plain(tensor) or not tensor.numel():
            return tensor
        if kwargs.get("pin_memory") or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            return tensor
        size, shape, strides = extent(tensor) * tensor.element_size(), tensor.shape, tensor.stride()
        tensor.set_()  # frees its memory first
        memory = torch.full((size + GUARD_BYTES,), self._poison, dtype=torch.uint8, device=tensor.device)
        tensor.set_(memory.untyped_storage(), 0, shape, strides)
        self._bands.append(memory[size:])
        return tensor.zero_() if name in _ZEROED else tensor

    def overrun(self) -> bool:
        bands, self._bands = self._bands, []
        return any(bool((band != self._poison).any()) for band in bands)


def start_peak(device: torch.device) -> Callable[[], int]:
    """The function gives the most bytes held since this call, beyond those held at it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - held
    _give_back_free_memory()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    resident = _status_bytes("VmHWM")
    return lambda: _status_bytes("VmHWM") - resident


class KeptMemory:
    """What a forward pass leaves allocated besides its results."""

    def __init__(self, device: torch.device, inputs: Iterable[Any]) -> None:
        self._device = device
        self._given = self._storages(inputs)
        self.bytes: int | None = None

    def weighing(self, forward: Callable[[], Any]) -> Any:
        before = self._held_bytes()
        result = forward()
        returned = self._storages(leaves(result, "").values())
        new = sum(size for address, size in returned.items() if address not in self._given)
        self.bytes = max(0, self._held_bytes() - before - new)
        return result

    def _storages(self, values: Iterable[Any]) -> dict[int, int]:
        storages = (each.untyped_storage() for each in values if is_plain(each) and each.device == self._device)
        return {storage.data_ptr(): storage.nbytes() for storage in storages}

    def _held_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.memory_allocated()
        _give_back_free_memory()
        return _status_bytes("RssAnon")


def _give_back_free_memory() -> None:
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _status_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) << 10 if match else 0
