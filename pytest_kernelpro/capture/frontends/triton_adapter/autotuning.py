"""Autotuners: the configurations that a GPU might pick, and picking one where nothing can be timed."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from pytest_kernelpro.capture.frontends import config_sample
from pytest_kernelpro.capture.frontends.frontend import Compiled, Sample
from pytest_kernelpro.capture.frontends.triton_adapter.shared import (
    JitCall,
    TunerCall,
    machine_code,
    method,
    state,
    thread,
)
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.wording import exception_line

_log = logging.getLogger(__name__)


def watch_subclasses(autotuner: Any) -> None:
    """A library's own tuner may replace `run` altogether."""

    def watch(subclass: Any) -> None:
        if "run" in vars(subclass):
            subclass.run = method(on_tuner_run, vars(subclass)["run"])
        for each in subclass.__subclasses__():
            watch(each)

    def on_subclass(subclass: Any, /, **kwargs: Any) -> None:
        super(autotuner, subclass).__init_subclass__(**kwargs)
        watch(subclass)

    for subclass in autotuner.__subclasses__():
        watch(subclass)
    autotuner.__init_subclass__ = classmethod(on_subclass)


def on_tuner_run(original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With no GPU, or if it is `untuned`, the tuner is shown one configuration, and so times and stores nothing."""
    outer, configs = thread.tuner_call, tuner.configs
    call = TunerCall(tuner, args, kwargs, configs)
    if outer and outer.tuner is tuner:  # a subclass has called its base
        call.configs, call.offered = outer.configs, outer.offered
    thread.tuner_call = call
    is_untuned = len(configs) > 1 and (state.driver is not None or state.is_untuned(tuner))
    try:
        if is_untuned:
            try:
                tuner.configs = [_offered(call)[_first_that_fits(call, state.driver.targets if state.driver else [""])]]
            except (TypeError, KeyError):  # a subclass may yet add arguments; if not, its own run raises the same
                _log.debug("no configuration could be picked", exc_info=True)
                call.offered = None
            except NotChecked:
                tuner.configs = configs[:1]
        return original(tuner, *args, **kwargs)
    finally:
        thread.tuner_call = outer
        if is_untuned:
            tuner.configs = configs


def on_trial(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer, thread.in_trial = thread.in_trial, True
    try:
        with state.listener.trial():
            return original(*args, **kwargs)
    finally:
        thread.in_trial = outer


def _offered(call: TunerCall) -> list[Any]:
    if call.offered is None:
        tuner = call.tuner
        outer, tuner.nargs = getattr(tuner, "nargs", None), dict(zip(tuner.arg_names, call.args, strict=False))
        try:
            call.offered = list(tuner.prune_configs(call.kwargs))
        finally:
            tuner.nargs = outer
    return call.offered


def _build(call: TunerCall, config: Any, arch: str) -> tuple[Any, JitCall] | None:
    """None if the autotuner could not pick it."""
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources, PTXASError

    # A configuration's hook may set the block shape of a descriptor, which the launch itself still needs.
    args, kwargs = _changed(call, lambda tensor: tensor)
    kwargs |= config.all_kwargs()
    outer, thread.probes = thread.probes, []
    try:
        with state.driver.on(arch) if state.driver else nullcontext():
            if config.pre_hook:
                config.pre_hook(dict(zip(call.tuner.arg_names, args, strict=False)) | kwargs)
            call.tuner.fn.run(*args, **{**kwargs, "warmup": True})
            if not thread.probes:
                raise NotChecked("what its autotuner wraps compiles no Triton kernel")
            thread.probes[-1][0]._init_handles()
            return thread.probes[-1]
    except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
        return None
    finally:
        thread.probes = outer


def _first_that_fits(call: TunerCall, arches: Iterable[str]) -> int:
    """Tiles that can use wgmma come first."""
    offered = _offered(call)

    def has_small_tile(index: int) -> bool:
        config = offered[index]
        return config.num_warps < 4 or any(value in (16, 32) for value in list(config.kwargs.values())[:2])

    order = sorted(range(len(offered)), key=has_small_tile)
    return next((index for index in order if all(_build(call, offered[index], arch) for arch in arches)), 0)


def _changed(call: TunerCall, change: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Its arguments, with copies of descriptors, and each tensor passed through `change`."""
    import torch

    def changed(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return change(value)
        if type(value) is tuple:
            return tuple(map(changed, value))
        if isinstance(getattr(value, "base", None), torch.Tensor):
            value = copy.copy(value)
            vars(value).update({name: changed(each) for name, each in vars(value).items()})
        return value

    return tuple(map(changed, call.args)), {name: changed(value) for name, value in call.kwargs.items()}


def without_memory(call: TunerCall) -> TunerCall:
    """For keeping after the launch."""
    import torch

    from pytest_kernelpro.capture.tensors import extent

    def shape_only(tensor: torch.Tensor) -> torch.Tensor:
        offset = tensor.data_ptr() % 16 // tensor.element_size()
        memory = torch.empty(offset + extent(tensor), dtype=tensor.dtype, device="meta")
        return memory.as_strided(tensor.shape, tensor.stride(), offset)

    args, kwargs = _changed(call, shape_only)
    if callable(kwargs.get("grid")):  # its closure may hold tensors, and nothing is launched
        kwargs["grid"] = lambda _: (1,)
    return dataclasses.replace(call, args=args, kwargs=kwargs)


def cubins(call: TunerCall, arch: str, only: Iterable[int] | None = None) -> Iterator[bytes]:
    from triton.errors import TritonError

    offered = _offered(call)
    for index in range(len(offered)) if only is None else only:
        try:
            built = _build(call, offered[index], arch)
        except (TritonError, RuntimeError, NotChecked):  # the autotuner could not have picked it either
            continue
        if built:
            yield machine_code(built[0])


def sample_of(call: TunerCall, kept: TunerCall, name: str, arch: str, describe: Callable[..., Compiled]) -> Sample:
    """`kept` is the same call without its memory."""
    kept.offered = offered = _offered(call)
    settings = [config.all_kwargs() for config in offered]
    builds: dict[int, Compiled] = {}
    gaps = []

    def fits(index: int) -> bool:
        try:
            built = _build(call, offered[index], arch)
        except Exception as error:
            _log.debug("a configuration does not compile", exc_info=True)
            gaps.append(f"{name} does not compile with {settings[index]}: {exception_line(error, 200)}")
            return False
        if built:
            builds[index] = describe(*built)
        return bool(built)

    fits(first := _first_that_fits(call, [arch]))
    gated, left_out = config_sample.sample(settings, first, fits)
    note = config_sample.what_is_left_out(name, [settings[i] for i in gated], [settings[i] for i in sorted(left_out)])

    def rest(signatures: Sequence[dict[str, Any]]) -> Iterator[bytes]:
        recorded = [signature["arguments"] for signature in signatures]
        return cubins(kept, arch, config_sample.worth_a_look(settings, left_out, recorded))

    return Sample(tuple(builds.values()), rest, note, tuple(gaps))
