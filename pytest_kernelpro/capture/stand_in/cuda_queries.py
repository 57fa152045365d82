"""Answers to `torch.cuda` queries, as the target's card would give them."""

import functools
import sys
from collections.abc import Callable
from contextlib import ContextDecorator
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from pytest_kernelpro.target import GPUS, Target

_TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
_IDLE = ("synchronize", "set_device", "empty_cache", "init", "reset_peak_memory_stats", "set_rng_state", "set_stream")
_ZERO = ("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


def is_torch_itself(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH_FOLDER)


def is_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return isinstance(device, str) and device.partition(":")[0] == "cuda"


class _Inert(ContextDecorator):
    """A stream, an event, a graph or a device guard with no GPU behind it."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __enter__(self) -> "_Inert":
        return self

    def __exit__(self, *_: object) -> None: ...

    def _nothing(self, *_: Any, **__: Any) -> None: ...

    synchronize = record = wait = wait_stream = wait_event = _nothing
    capture_begin = capture_end = replay = reset = pool = _nothing

    def query(self) -> bool:
        return True

    def record_event(self, *_: Any) -> "_Inert":
        return self

    def elapsed_time(self, _: object) -> float:
        return 1.0


def _answer(owner: object, name: str, reply: Callable[..., Any]) -> None:
    """PyTorch itself still hears the truth, or it would go on to call CUDA."""
    real = getattr(owner, name)

    @functools.wraps(real, updated=())
    def answer(*args: Any, **kwargs: Any) -> Any:
        return (real if is_torch_itself(sys._getframe(1)) else reply)(*args, **kwargs)

    setattr(owner, name, answer)


def answer_as(target: str) -> None:
    gpu = GPUS[target]
    major, minor = Target(target).capability
    properties = SimpleNamespace(
        name=gpu.name,
        major=major,
        minor=minor,
        multi_processor_count=gpu.multiprocessors,
        total_memory=gpu.memory_gib << 30,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=gpu.shared_bytes,
        shared_memory_per_multiprocessor=gpu.shared_bytes + 1024,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=gpu.threads_per_multiprocessor,
        warp_size=32,
        L2_cache_size=gpu.l2_mib << 20,
    )
    constants: dict[str, object] = {
        **dict.fromkeys(_IDLE),
        **dict.fromkeys(_ZERO, 0),
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_capability": (major, minor),
        "get_device_name": gpu.name,
        "get_device_properties": properties,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "mem_get_info": (properties.total_memory, properties.total_memory),
        "current_stream": _Inert(),
        "default_stream": _Inert(),
        "stream": _Inert(),
    }
    for name, value in constants.items():
        _answer(torch.cuda, name, lambda *_, value=value, **__: value)
    accelerator = {"is_available": True, "current_accelerator": torch.device("cuda"), "device_count": 1}
    for name, value in (accelerator | {"synchronize": None, "current_device_index": 0}).items():
        _answer(torch.accelerator, name, lambda *_, value=value, **__: value)
    for name in ("Stream", "Event", "device", "CUDAGraph", "graph"):
        setattr(torch.cuda, name, type(name, (_Inert,), {}))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(torch.cuda.nvtx, name, lambda *_, **__: 0)
    _keep_on_cpu()


def _keep_on_cpu() -> None:
    real_generator, start_autocast = torch.Generator, torch.autocast.__init__

    class AnyGenerator(type(real_generator)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real_generator)

        def __call__(cls, device: object = "cpu") -> torch.Generator:
            return real_generator()

    def autocast_on_cpu(self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        start_autocast(self, device_type, dtype, *args, **kwargs)

    torch.Generator = AnyGenerator("Generator", (real_generator,), {})  # type: ignore[misc]
    torch.autocast.__init__ = autocast_on_cpu  # type: ignore[method-assign]
