"""The one file that touches Triton's private API. tests/test_contracts.py holds it to what is assumed here."""

import functools
import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import FrameType, SimpleNamespace
from typing import Any

from pytest_kernelpro import device_lock
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.target import GPUS, Target

OLDEST, NEWEST_TESTED = (3, 6), (3, 9)
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


@dataclass(frozen=True)
class Compiled:
    """A Triton kernel as it was launched."""

    name: str
    key: str
    arch: str
    cubin: bytes
    file: str
    signature: dict[str, Any] | None = None
    # For an autotuned kernel: what each of its configurations compiles to.
    alternatives: Callable[[], Iterator[bytes]] | None = None
    ptx: str = ""


@dataclass(frozen=True)
class LaunchRequest:
    """The expression `kernel[grid](...)`, before any autotuner or heuristic has seen it."""

    name: str
    launch: Callable[..., None]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frame: FrameType
    function: Callable[..., Any]
    parameters: tuple[str, ...]
    constants: tuple[str, ...]
    configs: tuple[dict[str, Any], ...]
    grid: Any = None
    # By the name that each sets.
    heuristics: dict[str, Callable[..., Any]] = field(default_factory=dict)
    has_config_hook: bool = False
    # The constants and options that reach the compiler. Empty until the launch has run.
    ran: dict[str, Any] = field(default_factory=dict)


class Listener:
    def requested(self, describe: Callable[[], LaunchRequest]) -> None: ...

    def launched(self, key: str, describe: Callable[[], Compiled], *, direct: bool) -> None:
        """`direct` is for a compiled kernel that was launched without its JIT function, as Inductor may do."""

    def trial(self) -> AbstractContextManager[None]:
        """Entered while an autotuner tries a configuration."""
        return nullcontext()


class _Thread(threading.local):
    jit_call: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = None
    tuner_call: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = None
    # While a launch is under way: those of its requests that a listener has asked for.
    requests: tuple[LaunchRequest, ...] | None = None


@dataclass
class _State:
    listener: Listener = field(default_factory=Listener)
    installed: bool = False
    problem: str = ""
    driver: "_StandInDriver | None" = None


state = _State()
_thread = _Thread()


def version() -> str:
    return str(getattr(sys.modules.get("triton"), "__version__", ""))


def is_launching() -> bool:
    return _thread.jit_call is not None


def raised_by_triton(error: BaseException) -> bool:
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    file = traceback.tb_frame.f_code.co_filename if traceback else ""
    return type(error).__module__.startswith("triton") or ("/triton/" in file and not file.endswith("testing.py"))


def install(targets: tuple[str, ...] = ()) -> None:
    """Call once Triton is imported. With targets, launches compile for those GPUs and do not run."""
    if state.installed:
        return
    state.installed = True
    try:
        _check_version()
        from triton.compiler.compiler import CompiledKernel
        from triton.runtime import driver
        from triton.runtime.autotuner import Autotuner, Heuristics
        from triton.runtime.jit import JITFunction, KernelInterface

        wrappers: list[tuple[type, str, Callable[..., Any]]] = [
            (KernelInterface, "__getitem__", _on_subscript),
            (JITFunction, "run", _on_jit_run),
            (JITFunction, "_do_compile", _on_compile),
            (CompiledKernel, "launch_metadata", _on_launch),
            (Autotuner, "run", _on_tuner_run),
            (Autotuner, "_bench", _on_trial),
            (Autotuner, "prune_configs", _on_prune),
        ]
        for owner, name, wrapper, original in [(*row, getattr(row[0], row[1])) for row in wrappers]:
            setattr(owner, name, _method(wrapper, original))
        for layer in (JITFunction, Autotuner, Heuristics):
            layer.run = _method(_on_run, layer.run)
        if targets:
            state.driver = _StandInDriver(targets)
            driver.set_active(state.driver)
    except (ImportError, AttributeError) as error:
        state.problem = f"Triton {version()} has changed inside ({error}), so its kernels cannot be seen"
    except NotChecked as error:
        state.problem = str(error)


def _check_version() -> None:
    release = tuple(int(part) for part in version().split(".")[:2] if part.isdigit())
    if not OLDEST <= release <= NEWEST_TESTED:
        supported = f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST_TESTED[0]}.{NEWEST_TESTED[1]}"
        state.problem = f"Triton {version()} is unknown to this release, which supports {supported}; change one of them"
        if release < OLDEST:
            raise NotChecked(state.problem)


def _method(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return method


def _layers(kernel: Any) -> list[Any]:
    """Autotuners, heuristics and a library's own wrappers from the outside in, and last the JIT function."""
    layers = [kernel]
    while not _is_jit(layers[-1]) and hasattr(layers[-1], "fn"):
        layers.append(layers[-1].fn)
    return layers


def _is_jit(kernel: Any) -> bool:
    """A wrapper may hand on every attribute of the function that it wraps."""
    return hasattr(kernel, "params") and inspect.isfunction(getattr(kernel, "fn", None))


def _jit_function(kernel: Any) -> Any:
    return _layers(kernel)[-1]


def _on_subscript(original: Any, kernel: Any, grid: Any, /) -> Any:
    run = original(kernel, grid)
    if not _is_jit(_jit_function(kernel)):  # what it wraps is seen when that is launched
        return run

    def launch(*args: Any, **kwargs: Any) -> Any:
        return _announce(kernel, grid, run, args, kwargs, sys._getframe(1))

    return launch


def _on_run(original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Sees a launch that has no subscript, as a library's own wrapper may make."""
    if _thread.requests is not None or kwargs.get("warmup", True) or not _is_jit(_jit_function(kernel)):
        return original(kernel, *args, **kwargs)
    grid = kwargs.pop("grid", None)
    run = functools.partial(original, kernel, grid=grid, warmup=kwargs.pop("warmup"))
    return _announce(kernel, grid, run, args, kwargs, sys._getframe(1))


def _announce(kernel: Any, grid: Any, run: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
    described: list[LaunchRequest] = []

    def describe() -> LaunchRequest:
        described.append(_request(kernel, grid, run, args, kwargs, frame))
        return described[-1]

    state.listener.requested(describe)
    return _run_for(described, run, args, kwargs)


def _run_for(requests: list[LaunchRequest], run: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer = _thread.requests
    _thread.requests = (*(outer or ()), *requests)
    try:
        return run(*args, **kwargs)
    finally:
        _thread.requests = outer


def _request(
    kernel: Any, grid: Any, run: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
) -> LaunchRequest:
    from triton.runtime.autotuner import Heuristics

    def launch(*args: Any, **kwargs: Any) -> None:
        _run_for([], run, args, kwargs)

    *wrappers, jit = _layers(kernel)
    launch.__name__ = jit.fn.__name__
    configs = next((layer.configs for layer in wrappers if hasattr(layer, "configs")), ())
    return LaunchRequest(
        jit.fn.__name__,
        launch,
        args,
        kwargs,
        frame,
        jit.fn,
        parameters=tuple(jit.arg_names),
        constants=tuple(parameter.name for parameter in jit.params if parameter.is_constexpr),
        configs=tuple(config.all_kwargs() for config in configs),
        grid=grid,
        heuristics={
            name: rule for layer in wrappers if isinstance(layer, Heuristics) for name, rule in layer.values.items()
        },
        has_config_hook=any(config.pre_hook for config in configs),
    )


def _note_settings(request: LaunchRequest, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """An autotuner's trials come first, so the last note is of the configuration that it picked."""
    import triton.language as tl

    given = dict(zip(request.parameters, args, strict=False)) | kwargs
    request.ran.clear()
    for name in (*request.constants, *_OPTIONS):
        value = given.get(name, ...)
        value = value.value if isinstance(value, tl.constexpr) else value
        if value is None or type(value) in (bool, int, float, str):
            request.ran[name] = value


def _on_jit_run(original: Any, jit: Any, /, *args: Any, **kwargs: Any) -> Any:
    for request in _thread.requests or ():
        if request.function is jit.fn:
            _note_settings(request, args, kwargs)
    _thread.jit_call = jit, args, kwargs
    try:
        kernel = original(jit, *args, **kwargs)
        if state.driver is not None and state.driver.device == 0:
            for device in range(1, len(state.driver.targets)):
                state.driver.device = device
                try:
                    original(jit, *args, **kwargs)
                finally:
                    state.driver.device = 0
        return kernel
    finally:
        _thread.jit_call = None


def _on_compile(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with device_lock.off_the_gpu():
        return original(*args, **kwargs)


def _on_launch(original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    kernel._init_handles()  # a kernel that is too large for the GPU raises here, and has not run
    state.listener.launched(kernel.hash, lambda: _compiled(kernel), direct=_thread.jit_call is None)
    return original(kernel, *args, **kwargs)


def _compiled(kernel: Any) -> Compiled:
    if kernel.metadata.target.backend != "cuda":
        raise NotChecked(f"{kernel.name} is built for {kernel.metadata.target.backend}; only NVIDIA code can be read")
    function = getattr(getattr(kernel.src, "fn", None), "fn", None)
    arch = Target.nvidia(kernel.metadata.target.arch).name
    signature = _signature(*_thread.jit_call) if _thread.jit_call else None
    alternatives = None
    if _thread.tuner_call and len(_thread.tuner_call[0].configs) > 1:
        tuner, args, kwargs = _thread.tuner_call
        shapes_only = {name: _without_memory(value) for name, value in kwargs.items()}
        alternatives = functools.partial(_alternatives, tuner, tuple(map(_without_memory, args)), shapes_only, arch)
    file = inspect.getfile(function) if function else ""
    return Compiled(
        kernel.name, kernel.hash, arch, kernel.asm["cubin"], file, signature, alternatives, kernel.asm.get("ptx", "")
    )


def _on_tuner_run(original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    _thread.tuner_call = tuner, args, kwargs
    try:
        return original(tuner, *args, **kwargs)
    finally:
        _thread.tuner_call = None


def _on_trial(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with state.listener.trial():
        return original(*args, **kwargs)


def _on_prune(original: Any, tuner: Any, kwargs: dict[str, Any], /) -> Any:
    """With no GPU to time on, take the first configuration that fits, preferring tiles that can use wgmma."""
    configs = original(tuner, kwargs)
    if state.driver is None or not _thread.tuner_call:
        return configs

    def has_small_tile(config: Any) -> bool:
        return config.num_warps < 4 or any(value in (16, 32) for value in list(config.kwargs.values())[:2])

    args = _thread.tuner_call[1]
    for config in sorted(configs, key=has_small_tile):
        if math.isfinite(tuner._bench(*args, config=config, **kwargs)[0]):
            return [config]
    return configs[:1]


def _without_memory(value: Any) -> Any:
    import torch

    if not isinstance(value, torch.Tensor):
        return value
    from pytest_kernelpro.capture.tensors import extent

    offset = value.data_ptr() % 16 // value.element_size()
    memory = torch.empty(offset + extent(value), dtype=value.dtype, device="meta")
    return memory.as_strided(value.shape, value.stride(), offset)


def _alternatives(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], arch: str) -> Iterator[bytes]:
    from triton.errors import TritonError

    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs, tuner.nargs = tuner.prune_configs(kwargs), None
    for config in configs:
        if state.driver is not None:
            state.driver.device = state.driver.targets.index(arch)
        try:
            kernel = tuner.fn.run(*args, **{**kwargs, **config.all_kwargs(), "warmup": True})
            kernel._init_handles()
        except (TritonError, RuntimeError):  # the autotuner could not have picked it either
            continue
        finally:
            if state.driver is not None:
                state.driver.device = 0
        yield kernel.asm["cubin"]


def _signature(jit: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    given = dict(zip(jit.arg_names, args, strict=False)) | kwargs
    try:
        arguments = {p.name: _encode(given[p.name], p.is_constexpr) for p in jit.params if p.name in given}
    except TypeError:
        return None
    options = {name: given[name] for name in _OPTIONS if given.get(name) is not None and name not in arguments}
    return {"function": f"{jit.fn.__module__}:{jit.fn.__qualname__}", "arguments": arguments | options}


def _encode(value: Any, is_constant: bool) -> Any:
    """Only what Triton specialises on, so that the baseline does not change with sizes and seeds."""
    import torch
    import triton.language as tl

    value = value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, torch.Tensor):
        return f"*{str(value.dtype).removeprefix('torch.')}{'+1' if value.data_ptr() % 16 else ''}"
    if isinstance(value, tl.dtype):
        return f"*tl.{value.name}"
    if isinstance(value, float):
        return value if is_constant and math.isfinite(value) else repr(value).join(("*(", ")")) if is_constant else 0.5
    if isinstance(value, int) and not is_constant and not isinstance(value, bool) and value != 1:
        return (16 if value % 16 == 0 else 17) + (0 if -(2**31) <= value < 2**31 else 2**32)
    if value is None or isinstance(value, int | str):
        return value
    raise TypeError(value)


def _decode(value: Any) -> Any:
    import torch
    import triton.language as tl

    if not (isinstance(value, str) and value.startswith("*")):
        return value
    if value.startswith("*tl."):
        return tl.dtype(value.removeprefix("*tl."))
    if value.startswith("*("):
        return float(value[2:-1])
    dtype, unaligned, _ = value[1:].partition("+")
    return torch.empty(2, dtype=getattr(torch, dtype))[int(bool(unaligned)) :]


def launch_from_signature(signature: dict[str, Any]) -> None:
    """Under the stand-in driver: compile a kernel as if the test had reached its launch."""
    module, _, name = signature["function"].partition(":")
    kernel = _jit_function(getattr(sys.modules.get(module), name, None))
    if not hasattr(kernel, "params"):
        raise NotChecked(f"{signature['function']} is no longer defined")
    try:
        kernel.run(grid=(1,), warmup=False, **{name: _decode(value) for name, value in signature["arguments"].items()})
    except (TypeError, KeyError, AttributeError) as error:
        raise NotChecked(f"its recorded signature no longer fits: {error}") from None


class _StandInDriver:
    """Reports each target as one device, loads nothing and launches nothing."""

    def __init__(self, targets: tuple[str, ...]) -> None:
        self.targets, self.device = targets, 0
        self.utils = SimpleNamespace(
            get_device_properties=self._properties,
            load_binary=lambda *_: (object(), 0, 0, 0, 1024),
            unload_module=lambda _: None,
        )

    def _properties(self, device: int) -> dict[str, int]:
        gpu = GPUS[self.targets[device]]
        return {
            "max_shared_mem": gpu.shared_bytes,
            "max_num_regs": 65536,
            "multiprocessor_count": gpu.multiprocessors,
            "warpSize": 32,
        }

    def get_current_device(self) -> int:
        return self.device

    def set_current_device(self, device: int) -> None: ...

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", Target(self.targets[self.device]).number, 32)

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda

    def launcher_cls(self, *_: Any) -> Callable[..., None]:
        return lambda *_, **__: None

    def get_empty_cache_for_benchmark(self) -> None: ...

    def clear_cache(self, cache: None) -> None: ...

    def get_benchmarker(self) -> Callable[..., list[float]]:
        def run_once(launch: Callable[[], None], **_: Any) -> list[float]:
            launch()
            return [1.0, 1.0, 1.0]

        return run_once
