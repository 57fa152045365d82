"""What a call does on the GPU, from CUPTI's activity records. torch.profiler would take CUPTI from the gate."""

import ctypes
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pytest_kernelpro.capture.torch_adapter import hold_stream
from pytest_kernelpro.model import SpanKind

_MEMCPY, _MEMSET, _DRIVER, _RUNTIME, _CONCURRENT_KERNEL = 1, 2, 4, 5, 10
_CALLBACK_DOMAINS = {_DRIVER: 1, _RUNTIME: 2}
_TRANSFERS = {1: "host to GPU", 2: "GPU to host"}
_HOST_CALLS: dict[SpanKind, str] = {
    "sync": r"cu(da)?(Ctx|Device|Stream|Event)Synchronize|cu(da)?Memcpy(DtoH|HtoD)?",
    "allocation": r"cuda(Malloc|Free)(Host|Managed)?|cudaHostAlloc|cuMem(Alloc|Free|HostAlloc|Create|Release)(Host)?",
}
_MARK = "spin_kernel"
_FORCED_FLUSH = 1
_BUFFER_BYTES = 1 << 20
_Size = ctypes.POINTER(ctypes.c_size_t)


@dataclass(frozen=True)
class Activity:
    kind: SpanKind
    name: str
    start_ns: int
    end_ns: int
    size_bytes: int = 0


class _KernelRecord(ctypes.Structure):
    """Here and below, the fields that lie at the same offsets in CUDA 12 and 13."""

    _fields_ = (
        ("kind", ctypes.c_uint32),
        ("_before_times", ctypes.c_byte * 12),
        ("start_ns", ctypes.c_uint64),
        ("end_ns", ctypes.c_uint64),
        ("_before_name", ctypes.c_byte * 72),
        ("name", ctypes.c_char_p),
    )


class _CopyRecord(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_uint32),
        ("direction", ctypes.c_uint8),
        ("size_bytes", ctypes.c_uint64),
        ("start_ns", ctypes.c_uint64),
        ("end_ns", ctypes.c_uint64),
    )


class _HostCallRecord(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_uint32),
        ("callback_id", ctypes.c_uint32),
        ("start_ns", ctypes.c_uint64),
        ("end_ns", ctypes.c_uint64),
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


def activities(
    library: ctypes.CDLL, run: Callable[[], Any], warm_up: Callable[[], Any] | None = None
) -> list[Activity]:
    """Kernels, copies, and the host's waits and allocations; empty if CUPTI will not record.

    CUPTI slows each kernel's first launch down, which would read as a gap. `warm_up` is recorded, and then left out.
    """
    torch.cuda.synchronize()
    _filled.clear()
    if library.cuptiActivityRegisterCallbacks(*_CALLBACKS) or library.cuptiActivityEnable(_CONCURRENT_KERNEL):
        return []
    try:
        for kind in (_MEMCPY, _MEMSET):
            library.cuptiActivityEnable(kind)
        if warm_up:
            warm_up()
        torch.cuda.synchronize()
        hold_stream(1)  # marks the end of the warm-up on the GPU's own clock
        torch.cuda.synchronize()
        for kind in _CALLBACK_DOMAINS:
            library.cuptiActivityEnable(kind)
        torch.cuda.current_stream().query()
        run()
    finally:
        for kind in _CALLBACK_DOMAINS:  # first, so that the wait below is not taken for the call's own
            library.cuptiActivityDisable(kind)
        try:
            torch.cuda.synchronize()
        finally:
            for kind in (_CONCURRENT_KERNEL, _MEMCPY, _MEMSET):
                library.cuptiActivityDisable(kind)
            library.cuptiActivityFlushAll(_FORCED_FLUSH)
    found = []
    while _filled:
        buffer, used = _filled.pop(0)
        record = ctypes.c_void_p()
        while library.cuptiActivityGetNextRecord(buffer, ctypes.c_size_t(used), ctypes.byref(record)) == 0:
            if record.value and (activity := _read(library, record.value)) and activity.end_ns:
                found.append(activity)
    marks = sorted(each.start_ns for each in found if _MARK in each.name)
    if not marks:
        return []
    # A call that spins by itself does so as often in its warm-up.
    began_ns = marks[len(marks) // 2 if warm_up else 0]
    return [each for each in found if each.start_ns > began_ns or each.kind in _HOST_CALLS]


def _read(library: ctypes.CDLL, address: int) -> Activity | None:
    kind = ctypes.c_uint32.from_address(address).value
    if kind == _CONCURRENT_KERNEL:
        kernel = _KernelRecord.from_address(address)
        return Activity("launch", (kernel.name or b"").decode(errors="replace"), kernel.start_ns, kernel.end_ns)
    if kind in (_MEMCPY, _MEMSET):
        copy = _CopyRecord.from_address(address)
        way = _TRANSFERS.get(copy.direction) if kind == _MEMCPY else None
        name = way or ("memcpy" if kind == _MEMCPY else "memset")
        return Activity("transfer" if way else "copy", name, copy.start_ns, copy.end_ns, copy.size_bytes)
    if kind in _CALLBACK_DOMAINS:
        call = _HostCallRecord.from_address(address)
        if named := _host_call(library, _CALLBACK_DOMAINS[kind], call.callback_id):
            return Activity(*named, call.start_ns, call.end_ns)
    return None


@functools.cache
def _host_call(library: ctypes.CDLL, domain: int, callback_id: int) -> tuple[SpanKind, str] | None:
    text = ctypes.c_char_p()
    library.cuptiGetCallbackName(domain, callback_id, ctypes.byref(text))
    name = (text.value or b"").decode().split("_")[0]
    return next(((kind, name) for kind, pattern in _HOST_CALLS.items() if re.fullmatch(pattern, name)), None)


def kernel_times(library: ctypes.CDLL, run: Callable[[], Any]) -> list[tuple[str, int, int]]:
    """Each kernel's symbol, start and end in nanoseconds; empty if CUPTI will not record."""
    return [(each.name, each.start_ns, each.end_ns) for each in activities(library, run) if each.kind == "launch"]
