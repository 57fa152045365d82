"""Seeing `kernel[grid](...)` before any autotuner or heuristic does."""

import functools
import sys
from types import FrameType
from typing import Any

from pytest_kernelpro.capture.frontends.launch_request import LaunchRequest
from pytest_kernelpro.capture.frontends.triton_adapter.shared import (
    OPTIONS,
    is_jit,
    jit_function,
    layers,
    state,
    thread,
)


def on_subscript(original: Any, kernel: Any, grid: Any, /) -> Any:
    run = original(kernel, grid)
    if not is_jit(jit_function(kernel)):  # what it wraps is seen when that is launched
        return run

    def launch(*args: Any, **kwargs: Any) -> Any:
        return _announce(kernel, grid, run, args, kwargs, sys._getframe(1))

    return launch


def on_run(original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Sees a launch that has no subscript, as a library's own wrapper may make."""
    if thread.requests is not None or kwargs.get("warmup", True) or not is_jit(jit_function(kernel)):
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
    outer = thread.requests
    thread.requests = (*(outer or ()), *requests)
    try:
        return run(*args, **kwargs)
    finally:
        thread.requests = outer


def _request(
    kernel: Any, grid: Any, run: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
) -> LaunchRequest:
    from triton.runtime.autotuner import Heuristics

    def launch(*args: Any, **kwargs: Any) -> None:
        _run_for([], run, args, kwargs)

    *wrappers, jit = layers(kernel)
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


def note_settings(request: LaunchRequest, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """An autotuner's trials come first, so the last note is of the configuration that it picked."""
    import triton.language as tl

    given = dict(zip(request.parameters, args, strict=False)) | kwargs
    request.ran.clear()
    for name in (*request.constants, *OPTIONS):
        value = given.get(name, ...)
        value = value.value if isinstance(value, tl.constexpr) else value
        if value is None or type(value) in (bool, int, float, str):
            request.ran[name] = value
