"""CUPTI's callback API through ctypes: every launch, sync, copy and loaded cubin, with no ncu and no root."""

import ctypes
import functools
import itertools
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pytest_kernelpro.errors import NotChecked

Event = Literal["launch", "graph", "sync", "transfer", "copy"]

# Given the event; for a launch its symbol and its grid and block sizes; and for a copy on the device its bytes.
Listener = Callable[[Event, str, tuple[int, ...]], None]

_DRIVER_API, _RESOURCE, _MODULE_LOADED = 1, 3, 6
_ON_ENTRY = 0
_MULTIPLE_SUBSCRIBERS = 39
_LAST_CALLBACK_ID = 1200
_EVENTS: dict[Event, str] = {
    "launch": r"cuLaunch(Cooperative)?Kernel(Ex)?",
    "graph": r"cuGraphLaunch",
    "sync": r"cu(Ctx|Stream|Event)Synchronize",
    "transfer": r"cuMemcpy(HtoD|DtoH)(Async)?",
    "copy": r"cuMemcpyDtoD(Async)?",
}
# What PyTorch launches for a cast or a strided copy, and about how much each of its threads writes.
_COPY_KERNEL, _BYTES_A_THREAD = "_copy_kernel_cuda", 8
_PLUMBING = re.compile(r"lib(cuda|cupti|cudart|ffi|nvidia-)[^/]*$|_ctypes")
_VENDOR_LIBRARY = re.compile(
    r"/lib(torch|c10|cublas|cudnn|cufft|curand|cusolver|cusparse|cutensor|nccl|nvshmem|nvJitLink)[^/]*$"
)
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p)


class _ApiCall(ctypes.Structure):
    _fields_ = (
        ("site", ctypes.c_int),
        ("function", ctypes.c_char_p),
        ("parameters", ctypes.c_void_p),
        ("result", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
    )


class _Module(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint32), ("size", ctypes.c_size_t), ("cubin", ctypes.c_void_p))


class _Resource(ctypes.Structure):
    _fields_ = (("context", ctypes.c_void_p), ("handle", ctypes.c_void_p), ("module", ctypes.POINTER(_Module)))


class _AddressInfo(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def _load_library() -> ctypes.CDLL:
    """The copy that PyTorch loaded, if any: two copies of CUPTI in one process conflict."""
    loaded = re.findall(r"/\S*libcupti\S*", Path("/proc/self/maps").read_text())
    wheels = [str(path) for entry in sys.path if entry for path in Path(entry).glob("nvidia/*/lib/libcupti.so*")]
    for name in (*loaded[:1], *wheels, "libcupti.so"):
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    raise NotChecked("libcupti was not found, so only Triton kernels can be seen; install nvidia-cuda-cupti")


@functools.cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _file_at(address: int) -> str:
    info = _AddressInfo()
    found = _process().dladdr(ctypes.c_void_p(address), ctypes.byref(info)) and info.file
    return str(info.file.decode(errors="replace")) if found else ""


@functools.cache
def launched_by_vendor_library(symbol: str) -> bool:
    """Inside the kernel's launch callback: whether PyTorch or an NVIDIA library asked for the launch.

    Once for each kernel, and no further up the stack than needed: dladdr takes milliseconds in PyTorch's libraries.
    """
    frames = (ctypes.c_void_p * 48)()
    files = map(_file_at, frames[: _process().backtrace(frames, len(frames))])
    from_driver = itertools.dropwhile(lambda file: "libcuda.so" not in file, files)
    return bool(_VENDOR_LIBRARY.search(next((file for file in from_driver if file and not _PLUMBING.search(file)), "")))


def _grid_of(call: _ApiCall) -> tuple[int, ...]:
    """The sizes follow the function's handle, or with cuLaunchKernelEx begin its configuration."""
    configured = b"KernelEx" in call.function
    address = ctypes.c_void_p.from_address(call.parameters).value if configured else call.parameters + 8
    return tuple((ctypes.c_uint * 6).from_address(address)) if address else ()


def copied_bytes(event: Event, symbol: str, sizes: tuple[int, ...]) -> int:
    """Roughly, or 0 if it is no copy."""
    if event == "copy":
        return sizes[0]
    return math.prod(sizes) * _BYTES_A_THREAD if event == "launch" and _COPY_KERNEL in symbol else 0


class DriverTracer:
    """Keeps every cubin that is loaded while subscribed, and reports driver calls while `listen`ing."""

    def __init__(self) -> None:
        self.library = _load_library()
        self._callback = _Callback(self._on_callback)
        self._subscriber = ctypes.c_void_p()
        self._listener: Listener | None = None
        self._cubins: list[bytes] = []
        self._found: dict[str, tuple[int, bytes | None]] = {}
        self._events = self._find_event_ids()

    def _find_event_ids(self) -> dict[int, Event]:
        events = {}
        name = ctypes.c_char_p()
        for callback_id in range(1, _LAST_CALLBACK_ID):
            if self.library.cuptiGetCallbackName(_DRIVER_API, callback_id, ctypes.byref(name)) == 0 and name.value:
                stem = name.value.decode().split("_")[0]
                for event, pattern in _EVENTS.items():
                    if re.fullmatch(pattern, stem):
                        events[callback_id] = event
        return events

    def subscribe(self) -> None:
        if self._subscriber:
            return
        status = self.library.cuptiSubscribe(ctypes.byref(self._subscriber), self._callback, None)
        status = status or self.library.cuptiEnableCallback(1, self._subscriber, _RESOURCE, _MODULE_LOADED)
        if status:
            self.unsubscribe()
            cause = "another profiler holds it" if status == _MULTIPLE_SUBSCRIBERS else f"error {status}"
            raise NotChecked(f"CUPTI is not available ({cause}), so only Triton kernels can be seen")

    def unsubscribe(self) -> None:
        if self._subscriber:
            self.library.cuptiUnsubscribe(self._subscriber)
        self._subscriber = ctypes.c_void_p()

    @property
    def subscribed(self) -> bool:
        return bool(self._subscriber)

    def listen(self, listener: Listener | None) -> None:
        """Call the listener on the thread that makes each driver call; None stops that."""
        self._listener = listener
        if self._subscriber:
            for callback_id in self._events:
                self.library.cuptiEnableCallback(int(listener is not None), self._subscriber, _DRIVER_API, callback_id)

    def cubin_of(self, symbol: str) -> bytes | None:
        """The last loaded cubin that defines the kernel."""
        searched, found = self._found.get(symbol, (0, None))
        section = f".text.{symbol}\0".encode()
        found = next((cubin for cubin in reversed(self._cubins[searched:]) if section in cubin), found)
        self._found[symbol] = len(self._cubins), found
        return found

    def _on_callback(self, _: int, domain: int, callback_id: int, data: int) -> None:
        if domain == _RESOURCE:
            module = _Resource.from_address(data).module.contents
            self._cubins.append(ctypes.string_at(module.cubin, module.size))
            return
        call = _ApiCall.from_address(data)
        event = self._events[callback_id]
        # A launch is reported on exit, when lazy loading has brought its module in.
        if self._listener is None or (call.site == _ON_ENTRY) == (event == "launch"):
            return
        if event == "launch":
            self._listener(event, (call.symbol or b"").decode(), _grid_of(call))
        else:  # a copy's size follows its two addresses
            sizes = (ctypes.c_size_t.from_address(call.parameters + 16).value,) if event == "copy" else ()
            self._listener(event, "", sizes)
