"""NVML, for libraries that look for their GPU through it. Every copy of pynvml loads it with ctypes."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from pytest_kernelpro.capture.stand_in.callers import is_torch_itself
from pytest_kernelpro.target import GPUS, Target

_SUCCESS, _NOT_SUPPORTED = 0, 3
UUID = "00000000-0000-0000-0000-000000000000"


def _set(*values: int) -> Callable[..., None]:
    """Results go to the last arguments."""

    def answer(*arguments: Any) -> None:
        for reference, value in zip(arguments[-len(values) :], values, strict=True):
            ctypes.cast(reference, ctypes.POINTER(ctypes.c_uint))[0] = value

    return answer


def _write(text: str) -> Callable[..., None]:
    return lambda *arguments: setattr(arguments[-2], "value", text.encode())


def _answers(target: str) -> dict[str, Callable[..., object]]:
    def memory(_: object, info: Any) -> None:
        size = GPUS[target].memory_gib << 30
        ctypes.cast(info, ctypes.POINTER(ctypes.c_ulonglong * 3))[0] = (size, size, 0)

    return {
        **dict.fromkeys(("nvmlInit", "nvmlInitWithFlags", "nvmlInit_v2", "nvmlShutdown"), lambda *_: None),
        **dict.fromkeys(("nvmlDeviceGetCount_v2", "nvmlDeviceGetHandleByIndex_v2"), _set(1)),
        "nvmlDeviceGetIndex": _set(0),
        "nvmlDeviceGetCudaComputeCapability": _set(*Target(target).capability),
        "nvmlDeviceGetName": _write(GPUS[target].name),
        "nvmlDeviceGetUUID": _write(f"GPU-{UUID}"),
        "nvmlDeviceGetMemoryInfo": memory,
    }


def answer_as(target: str) -> None:
    answers, load = _answers(target), ctypes.CDLL.__init__

    class Nvml(ctypes.CDLL):
        def __getitem__(self, name: str) -> Any:
            def function(*arguments: Any) -> int:
                if name not in answers:
                    return _NOT_SUPPORTED
                answers[name](*arguments)
                return _SUCCESS

            return function

    @functools.wraps(load)
    def load_or_pretend(library: ctypes.CDLL, name: Any, *args: Any, **kwargs: Any) -> None:
        is_nvml = "libnvidia-ml.so" in str(name) and not is_torch_itself(sys._getframe(1))
        load(library, None if is_nvml else name, *args, **kwargs)
        if is_nvml:
            library.__class__ = Nvml

    ctypes.CDLL.__init__ = load_or_pretend  # type: ignore[method-assign, assignment]
