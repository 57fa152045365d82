"""Kernels' start and end times from CUPTI's activity records. torch.profiler would take CUPTI away from the gate."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

_CONCURRENT_KERNEL, _FORCED_FLUSH = 10, 1
_BUFFER_BYTES = 1 << 20
_Size = ctypes.POINTER(ctypes.c_size_t)


class _KernelRecord(ctypes.Structure):
    """The fields that lie at the same offsets in CUDA 12 and 13."""

    _fields_ = (
        ("kind", ctypes.c_uint32),
        ("_before_times", ctypes.c_byte * 12),
        ("start_ns", ctypes.c_uint64),
        ("end_ns", ctypes.c_uint64),
        ("_before_name", ctypes.c_byte * 72),
        ("name", ctypes.c_char_p),
    )


_lent: dict[int, Any] = {}
_filled: list[tuple[Any, int]] = []


def _lend_buffer(address: Any, size: Any, most_records: Any) -> None:
    buffer = (ctypes.c_uint64 * (_BUFFER_BYTES // 8))()
    _lent[ctypes.addressof(buffer)] = buffer
    address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0


def _take_buffer(context: int, stream: int, address: int, size: int, used: int) -> None:
    if address in _lent:
        _filled.append((_lent.pop(address), used))


_CALLBACKS = (
    ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p), _Size, _Size)(_lend_buffer),
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
        _take_buffer
    ),
)


def kernel_times(library: ctypes.CDLL, run: Callable[[], Any]) -> list[tuple[str, int, int]]:
    """Each kernel's symbol, start and end in nanoseconds; empty if CUPTI will not record."""
    torch.cuda.synchronize()
    if library.cuptiActivityRegisterCallbacks(*_CALLBACKS) or library.cuptiActivityEnable(_CONCURRENT_KERNEL):
        return []
    try:
        run()
        torch.cuda.synchronize()
    finally:
        library.cuptiActivityDisable(_CONCURRENT_KERNEL)
        library.cuptiActivityFlushAll(_FORCED_FLUSH)
    times = []
    while _filled:
        buffer, used = _filled.pop(0)
        record = ctypes.POINTER(_KernelRecord)()
        while library.cuptiActivityGetNextRecord(buffer, ctypes.c_size_t(used), ctypes.byref(record)) == 0:
            if (kernel := record.contents).kind == _CONCURRENT_KERNEL and kernel.end_ns:
                times.append(((kernel.name or b"").decode(errors="replace"), kernel.start_ns, kernel.end_ns))
    return times
