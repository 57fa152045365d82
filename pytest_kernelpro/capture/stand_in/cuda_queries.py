"""Answers to `torch.cuda` queries, as the target's card would give them."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ContextDecorator
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import torch

from pytest_kernelpro.capture import dispatcher_adapter
from pytest_kernelpro.capture.stand_in import nvml
from pytest_kernelpro.capture.stand_in.callers import is_torch_itself as is_torch_itself
from pytest_kernelpro.capture.stand_in.callers import users_frame
from pytest_kernelpro.errors import NeedsGpu, NeedsTimings
from pytest_kernelpro.target import GPUS, Target

_IDLE = (
    *("synchronize", "init", "set_device", "set_device_index", "set_rng_state", "set_stream", "set_sync_debug_mode"),
    *("empty_cache", "empty_host_cache", "ipc_collect", "set_per_process_memory_fraction"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats"),
)
_ZERO = (
    *("current_device", "current_device_index", "initial_seed"),
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
)
# For a build of PyTorch that has none.
_CUDA_VERSION, _ROCM_VERSION = "13.0", "7.0.0"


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


def _answer(owner: object, name: str, reply: Callable[..., Any]) -> None:
    """PyTorch itself still hears the truth, or it would go on to call CUDA."""
    real = getattr(owner, name)

    @functools.wraps(real, updated=())
    def answer(*args: Any, **kwargs: Any) -> Any:
        return (real if is_torch_itself(sys._getframe(1)) else reply)(*args, **kwargs)

    vars(answer).update({each: getattr(real, each) for each in ("cache_clear",) if hasattr(real, each)})
    setattr(owner, name, answer)


def _answer_version(is_amd: bool) -> None:
    def answered(name: str, reply: str | None) -> property:
        real = getattr(torch.version, name)

        def get(module: ModuleType) -> object:
            given = vars(module)[name]
            return given if given != real or is_torch_itself(sys._getframe(1)) else reply and (real or reply)

        return property(
            get,
            lambda module, value: vars(module).update({name: value}),
            lambda module: vars(module).update({name: real}),
        )

    replies = {"cuda": None if is_amd else _CUDA_VERSION, "hip": _ROCM_VERSION if is_amd else None}
    torch.version.__class__ = type(
        "Version", (ModuleType,), {name: answered(name, each) for name, each in replies.items()}
    )


def _event_class(may_be_told_times: Callable[[FrameType], bool]) -> type:
    class Event(_Inert):
        def elapsed_time(self, _: object) -> float:
            if not may_be_told_times(users_frame(sys._getframe(1))):
                raise NeedsTimings("the library times kernels itself, and might keep a made-up time")
            return 1.0

    return Event


def _refuse_to_start() -> None:
    raise NeedsGpu("this needs a real GPU")


def answer_as(target: str, may_be_told_times: Callable[[FrameType], bool] = lambda _: True) -> None:
    gpu, is_amd = GPUS[target], Target(target).vendor == "amd"
    major, minor = Target(target).capability
    properties = SimpleNamespace(
        name=gpu.name,
        major=major,
        minor=minor,
        multi_processor_count=gpu.multiprocessors,
        total_memory=gpu.memory_gib << 30,
        shared_memory_per_block=gpu.shared_bytes if is_amd else 48 << 10,
        shared_memory_per_block_optin=gpu.shared_bytes,
        shared_memory_per_multiprocessor=gpu.shared_bytes + 1024,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=gpu.threads_per_multiprocessor,
        warp_size=Target(target).lanes,
        L2_cache_size=gpu.l2_mib << 20,
        max_threads_per_block=1024,
        is_integrated=False,
        is_multi_gpu_board=False,
        gcnArchName=f"{target}:sramecc+:xnack-" if is_amd else gpu.name,
        uuid=nvml.UUID,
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
        "device_index": _Inert(),
        "is_tf32_supported": True,
        "memory_stats": defaultdict(int),
        "get_arch_list": [target],
        "get_memory_info": (properties.total_memory, properties.total_memory),
        "current_accelerator": torch.device("cuda"),
    }
    for owner in (torch.cuda, torch.cuda.memory, torch.accelerator):
        for name, value in constants.items():
            # The accelerator's capability is a list of types, and not a version.
            if hasattr(owner, name) and (owner, name) != (torch.accelerator, "get_device_capability"):
                _answer(owner, name, lambda *_, value=value, **__: value)
    _answer(torch.backends.cuda, "is_built", lambda: True)
    probes = dispatcher_adapter.triton_probes()
    _answer(probes, "has_triton", probes.has_triton_package)
    _answer_version(is_amd)
    if not is_amd:
        nvml.answer_as(target)
    dispatcher_adapter.before_cuda_starts(_refuse_to_start)
    torch.cuda.Event = _event_class(may_be_told_times)  # type: ignore[misc, assignment]
    for name in ("Stream", "device", "CUDAGraph", "graph"):
        setattr(torch.cuda, name, type(name, (_Inert,), {}))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(torch.cuda.nvtx, name, lambda *_, **__: 0)
    _keep_on_cpu()


def _keep_on_cpu() -> None:
    real_generator = torch.Generator

    class AnyGenerator(type(real_generator)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real_generator)

        def __call__(cls, device: object = "cpu") -> torch.Generator:
            return real_generator()

    torch.Generator = AnyGenerator("Generator", (real_generator,), {})  # type: ignore[misc]
    _autocast_on_cpu()


def _autocast_on_cpu() -> None:
    """CUDA's own switch is set as well, since libraries read it to choose their kernels' types."""
    create, enter, leave = torch.autocast.__init__, torch.autocast.__enter__, torch.autocast.__exit__

    def create_for_cpu(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        self.outer_cuda_states = [] if device_type == "cuda" else None
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        create(self, device_type, dtype, *args, **kwargs)

    def set_for_cuda(enabled: bool, dtype: torch.dtype) -> None:
        torch.set_autocast_enabled("cuda", enabled)
        torch.set_autocast_dtype("cuda", dtype)

    def enter_both(self: Any) -> Any:
        entered = enter(self)
        if getattr(self, "outer_cuda_states", None) is not None:
            self.outer_cuda_states.append((torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")))
            set_for_cuda(torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"))
        return entered

    def leave_both(self: Any, *error: Any) -> Any:
        if getattr(self, "outer_cuda_states", None):
            set_for_cuda(*self.outer_cuda_states.pop())
        return leave(self, *error)

    for name, method in {"__init__": create_for_cpu, "__enter__": enter_both, "__exit__": leave_both}.items():
        setattr(torch.autocast, name, method)
