"""Seeing what a launch compiles to."""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_kernelpro import device_lock
from pytest_kernelpro.capture.frontends import generated_source
from pytest_kernelpro.capture.frontends.frontend import Compiled
from pytest_kernelpro.capture.frontends.triton_adapter import autotuning, shapes
from pytest_kernelpro.capture.frontends.triton_adapter.requests import note_settings
from pytest_kernelpro.capture.frontends.triton_adapter.shared import (
    JitCall,
    TunerCall,
    changed_inside,
    machine_code,
    state,
    thread,
)
from pytest_kernelpro.capture.frontends.triton_adapter.signatures import signature_of
from pytest_kernelpro.capture.frontends.triton_adapter.written import written_tensors
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.target import Target
from pytest_kernelpro.wording import exception_line

_log = logging.getLogger(__name__)


@dataclass
class _Remembered:
    """A library may keep a compiled kernel and launch it directly from then on. A later test must see the same."""

    signature: dict[str, Any] | None = None
    tuner_call: TunerCall | None = None
    # Its builds for the other targets.
    siblings: list[Any] = field(default_factory=list)


_remembered: dict[str, _Remembered] = {}


def on_jit_run(original: Any, jit: Any, /, *args: Any, **kwargs: Any) -> Any:
    if thread.probes is not None:
        thread.probes.append((original(jit, *args, **kwargs), JitCall(jit, args, kwargs)))
        return thread.probes[-1][0]
    for request in thread.requests or ():
        if request.function is jit.fn:
            note_settings(request, args, kwargs)
    thread.jit_call = JitCall(jit, args, kwargs)
    heard = thread.launches_heard
    try:
        kernel = original(jit, *args, **kwargs)
        if kernel is not None and not kwargs.get("warmup") and heard == thread.launches_heard:
            state.problem = changed_inside("a launch went past the place where launches are watched")
        if state.driver is not None and state.driver.device == 0 and hasattr(kernel, "hash"):
            _remembered.setdefault(kernel.hash, _Remembered()).siblings = list(_for_other_targets(original))
        return kernel
    finally:
        thread.jit_call = None


def _for_other_targets(run: Any) -> Iterator[Any]:
    call = thread.jit_call
    assert state.driver and call
    first, *others = state.driver.targets
    for target in others:
        try:
            with state.driver.on(target):
                kernel = run(call.function, *call.args, **call.kwargs)
        except Exception as error:
            if Target(target).vendor == Target(first).vendor:
                raise
            _log.debug("a launch does not suit another vendor", exc_info=True)
            state.listener.missed(
                f"{call.function.__name__} does not build for {target} as it is launched for {first} "
                f"({exception_line(error, 120)}); give {target} a run of its own"
            )
        else:
            yield kernel


def on_compile(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with device_lock.off_the_gpu():
        return original(*args, **kwargs)


def on_launch(original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    thread.launches_heard += 1
    _report(kernel, args)
    if state.driver is not None:
        if thread.jit_call is None and kernel.hash in _remembered:
            for sibling in _remembered[kernel.hash].siblings:
                with state.driver.on(_arch(sibling)):
                    _report(sibling, args)
        state.driver.on_launch(written_tensors(kernel, args[2:]))
    return original(kernel, *args, **kwargs)


def _report(kernel: Any, launch: tuple[Any, ...]) -> None:
    """`launch` is the grid, the stream and the kernel's arguments."""
    kernel._init_handles()  # a kernel that is too large for the GPU raises here, and has not run
    if thread.jit_call and not thread.in_trial and (state.driver or thread.tuner_call):
        remembered = _remembered.setdefault(kernel.hash, _Remembered())
        if state.driver and remembered.signature is None:
            remembered.signature = signature_of(*thread.jit_call)
        if remembered.tuner_call is None and (call := _tuned_now()):
            remembered.tuner_call = autotuning.without_memory(call)
    state.listener.launched(kernel.hash, lambda: _as_launched(kernel), direct=thread.jit_call is None)
    if launch and isinstance(launch[0], tuple | list):
        state.listener.shaped(kernel.hash, lambda: (shapes.shape_of(kernel, launch[0], launch[2:]), shapes.sizes_now()))


def _tuned_now() -> TunerCall | None:
    return thread.tuner_call if thread.tuner_call and len(thread.tuner_call.configs) > 1 else None


def _arch(kernel: Any) -> str:
    arch = kernel.metadata.target.arch
    return arch if isinstance(arch, str) else Target.nvidia(arch).name


def described(kernel: Any, call: JitCall | None) -> Compiled:
    if (backend := kernel.metadata.target.backend) != "cuda" and state.driver is None:
        raise NotChecked(f"{kernel.name} is built for {backend}; code for AMD is read only with --kernelpro-target")
    function = getattr(getattr(kernel.src, "fn", None), "fn", None)
    signature = signature_of(*call) if call else _remembered.get(kernel.hash, _Remembered()).signature
    file = generated_source.users_file(inspect.getfile(function)) if function else ""
    cubin, ptx = machine_code(kernel), kernel.asm.get("ptx", "")
    return Compiled(kernel.name, kernel.hash, _arch(kernel), cubin, file, signature, ptx=ptx)


def _as_launched(kernel: Any) -> Compiled:
    compiled = described(kernel, thread.jit_call)
    if live := _tuned_now():
        kept = autotuning.without_memory(live)
    elif thread.jit_call is None and (earlier := _remembered.get(kernel.hash, _Remembered()).tuner_call):
        kept = earlier
    else:
        return compiled
    call = live if live and state.driver else kept
    sample = functools.partial(autotuning.sample_of, call, kept, kernel.name, compiled.arch, described)
    alternatives = functools.partial(autotuning.cubins, kept, compiled.arch)
    if state.driver is None:  # on a GPU, nothing is done between a launch's set-up and the launch
        return dataclasses.replace(compiled, alternatives=alternatives, sample=functools.cache(sample))
    # Now, while whatever the test has patched is still in place.
    try:
        taken = sample()
    except NotChecked:
        return compiled
    return dataclasses.replace(compiled, alternatives=alternatives, sample=lambda: taken)
