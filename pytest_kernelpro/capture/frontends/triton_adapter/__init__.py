"""The Triton frontend, and the only code that touches Triton's private API.

tests/test_contracts.py holds Triton to what is assumed here.
"""

import dataclasses
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pytest_kernelpro.capture.frontends.frontend import AbsentGpu, Compiled, Frontend, Listener
from pytest_kernelpro.capture.frontends.launch_request import LaunchRequest
from pytest_kernelpro.capture.frontends.triton_adapter import autotuning, launches, requests
from pytest_kernelpro.capture.frontends.triton_adapter.driver import StandInDriver
from pytest_kernelpro.capture.frontends.triton_adapter.shared import (
    changed_inside,
    launch_method,
    method,
    state,
    thread,
    version,
)
from pytest_kernelpro.capture.frontends.triton_adapter.signatures import launch_from_signature
from pytest_kernelpro.capture.import_hooks import when_imported
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.model import Origin
from pytest_kernelpro.target import Target

__all__ = [
    "NEWEST_TESTED",
    "OLDEST",
    "Compiled",
    "LaunchRequest",
    "Listener",
    "TritonLaunches",
    "as_compiled",
    "install",
    "is_launching",
    "launch_from_signature",
    "raised_by_triton",
    "state",
    "unwatched",
    "version",
]

OLDEST, NEWEST_TESTED = (3, 6), (3, 9)
_PARAMETERS = {"JITFunction.run": ("grid", "warmup"), "CompiledKernel.launch_metadata": ("grid", "stream")}
_AROUND_COMPILING = (launches.on_compile, autotuning.on_tuner_run, autotuning.on_trial)


class TritonLaunches(Frontend):
    title = "Triton"

    def readiness(self) -> tuple[bool, str]:
        try:
            from triton.backends import backends
        except ImportError:
            return False, "not installed; install the 'triton' extra to gate Triton kernels"
        install()
        vendors = " and ".join(name.upper() for name in ("nvidia", "amd") if name in backends)
        return not state.problem, state.problem or f"{version()}, with Gluon, for {vendors}"

    def install(self, absent_gpu: AbsentGpu | None) -> None:
        when_imported(
            "triton", lambda: install(absent_gpu.targets, absent_gpu.launch_left_out) if absent_gpu else install()
        )

    @contextmanager
    def reporting_to(self, listener: Listener) -> Iterator[None]:
        outer, state.listener = state.listener, listener
        try:
            yield
        finally:
            state.listener = outer

    def is_launching(self) -> bool:
        return is_launching()


def as_compiled(kernel: Any, origin: Origin) -> Compiled:
    """Of a kernel that another compiler has had Triton build."""
    return dataclasses.replace(launches.described(kernel, None), origin=origin)


def is_launching() -> bool:
    return thread.jit_call is not None


@contextmanager
def unwatched() -> Iterator[None]:
    """Watching makes a launch take the host a third longer, which a timed call must not pay for."""
    outer, state.is_unwatched = state.is_unwatched, state.driver is None
    try:
        yield
    finally:
        state.is_unwatched = outer


def raised_by_triton(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = str(frames[-1].f_globals.get("__name__")) if frames else ""
    return any(name.startswith("triton.") and name != "triton.testing" for name in (type(error).__module__, module))


def install(targets: tuple[str, ...] = (), on_launch: Callable[[Sequence[Any] | None], None] = lambda _: None) -> None:
    """Call once Triton is imported. With targets, launches compile for those GPUs and do not run."""
    if state.installed:
        return
    state.installed = True
    try:
        _check_version()
        from triton.backends import backends
        from triton.compiler.compiler import CompiledKernel
        from triton.runtime import driver
        from triton.runtime.autotuner import Autotuner, Heuristics
        from triton.runtime.jit import JITFunction, KernelInterface

        wrappers: list[tuple[type, str, Callable[..., Any]]] = [
            (KernelInterface, "__getitem__", requests.on_subscript),
            (JITFunction, "run", launches.on_jit_run),
            (JITFunction, "_do_compile", launches.on_compile),
            (CompiledKernel, "launch_metadata", launches.on_launch),
            (Autotuner, "run", autotuning.on_tuner_run),
            (Autotuner, "_bench", autotuning.on_trial),
        ]
        _check_contract({f"{owner.__name__}.{name}": getattr(owner, name) for owner, name, _ in wrappers})
        for owner, name, wrapper, original in [(*row, getattr(row[0], row[1])) for row in wrappers]:
            setattr(owner, name, (method if wrapper in _AROUND_COMPILING else launch_method)(wrapper, original))
        for layer in (JITFunction, Autotuner, Heuristics):
            layer.run = launch_method(requests.on_run, layer.run)
        autotuning.watch_subclasses(Autotuner)
        if targets:
            state.driver = StandInDriver(targets, on_launch)
            driver.set_active(state.driver)
            real = backends[str(Target(targets[0]).vendor)].driver
            real.is_active, real.__new__ = staticmethod(lambda: True), staticmethod(lambda _: state.driver)
    except (ImportError, AttributeError, KeyError) as error:
        state.problem = changed_inside(error)
    except NotChecked as error:
        state.problem = str(error)


def _check_version() -> None:
    release = tuple(int(part) for part in version().split(".")[:2] if part.isdigit())
    if release < OLDEST:
        raise NotChecked(f"Triton {version()} is too old; install {OLDEST[0]}.{OLDEST[1]} or later")


def _check_contract(methods: dict[str, Any]) -> None:
    """A newer release is taken at its word if these hold. That each launch is heard is checked as it happens."""
    for name, needed in _PARAMETERS.items():
        parameters = inspect.signature(methods[name]).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if not takes_any and (missing := [each for each in needed if each not in parameters]):
            raise NotChecked(changed_inside(f"{name} has no parameter '{missing[0]}'"))
