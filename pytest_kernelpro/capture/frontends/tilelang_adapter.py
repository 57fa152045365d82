"""The TileLang frontend, and the only code that touches TileLang's private API."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from pytest_kernelpro.capture.frontends import config_sample
from pytest_kernelpro.capture.frontends.frontend import AbsentGpu, Compiled
from pytest_kernelpro.capture.frontends.host_code import HostCode, remembered, state
from pytest_kernelpro.capture.frontends.made_up_time import MadeUpTime
from pytest_kernelpro.target import Target
from pytest_kernelpro.targets import elf

# A tensor that the kernel only reads, in its CUDA source.
_READ_ONLY = re.compile(r"const \w+\* __restrict__ (\w+)")


class TileLang(HostCode):
    title, origin, module, distribution = "TileLang", "tilelang", "tilelang", "tilelang"

    def install(self, absent_gpu: AbsentGpu | None) -> None:
        os.environ.setdefault("TILELANG_EMIT_LINE_DIRECTIVES", "1")  # so that findings name the Python line
        super().install(absent_gpu)

    def patch(self) -> None:
        from tilelang import profiler
        from tilelang.autotuner.tuner import AutoTuner
        from tilelang.jit.adapter.base import BaseKernelAdapter

        finish = BaseKernelAdapter._post_init

        def call_nothing(adapter: Any) -> None:
            if adapter.target.kind.name == "cuda":
                adapter.func = functools.partial(self._call, adapter)
            else:
                finish(adapter)

        BaseKernelAdapter._post_init = call_nothing
        AutoTuner.run = lambda tuner, *_, **__: self._choose_without_timing(tuner)
        profiler.do_bench = profiler.bench.do_bench = _run_once
        if self.target.vendor == "nvidia":
            _answer_as(self.target)

    def _choose_without_timing(self, tuner: Any) -> Any:
        """A GPU may pick any configuration, so a call is taken to run each. No winner is stored."""
        from tilelang.autotuner.tuner import AutotuneResult

        configs, build = _offered(tuner), tuner._ensure_jit_functions()[0]
        built, errors = {}, []

        def fits(index: int) -> bool:
            try:
                built[index] = build(
                    **{name: value for name, value in configs[index].items() if name != "pass_configs"}
                )
            except Exception as error:  # the tuner would pass over it too
                errors.append(error)
            return index in built

        if (first := next(filter(fits, range(len(configs))), None)) is None:
            raise errors[0]
        gated, left_out = config_sample.sample(configs, first, fits)
        kernel = built[first]
        kernel.adapter.rivals = [built[index].adapter for index in gated[1:]]
        settings = ([configs[index] for index in sorted(each)] for each in (gated, left_out))
        kernel.adapter.note = config_sample.what_is_left_out(tuner.fn.__name__, *settings)
        source, time = kernel.get_kernel_source(), MadeUpTime(1.0)
        return AutotuneResult(
            latency=time, config=configs[first], ref_latency=time, libcode=source, func=kernel.prim_func, kernel=kernel
        )

    def _call(self, adapter: Any, *inputs: Any, **_: Any) -> Any:
        given = [index for index in range(len(adapter.params)) if index not in adapter.result_idx]
        if len(inputs) != len(given):
            raise ValueError(f"the kernel takes {len(given)} inputs, but was given {len(inputs)}")
        values = dict(zip(given, inputs, strict=True))
        outputs = [_allocated(adapter.params[index], _sizes(adapter, values)) for index in adapter.result_idx]
        builds = (adapter, *getattr(adapter, "rivals", ()))
        kernels = remembered(adapter, lambda: [kernel for each in builds for kernel in self._kernels(each)])
        state.listener.noted(getattr(adapter, "note", ""))
        self.left_out(kernels, [*outputs, *_may_be_written(adapter, values)])
        return outputs[0] if len(outputs) == 1 else outputs

    def _kernels(self, adapter: Any) -> Sequence[Compiled]:
        import tvm_ffi

        if module := getattr(adapter, "rt_mod", None):
            packed = tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
        else:  # from its cache, or built as a library
            packed = Path(getattr(adapter, "libpath", None) or adapter.lib_generator.libpath).read_bytes()
        return self.kernels_in(elf.embedded_cubins(packed))


def _answer_as(target: Target) -> None:
    """Its tests and its tile planner ask TVM and the CUDA runtime, each by an attribute's number."""
    from tilelang import tvm
    from tilelang.carver.arch.driver import cuda_driver

    card, device = target.card, tvm.runtime.Device
    assert card
    version, ask = "{}.{}".format(*target.capability), device._GetDeviceAttr
    of_tvm = {0: 1, 1: 1024, 2: 32, 3: 48 << 10, 4: version, 5: card.name, 7: card.multiprocessors}
    of_tvm |= {13: card.l2_mib << 20, 14: card.memory_gib << 30}
    of_runtime = {12: 1 << 16, 81: card.shared_bytes + 1024, 97: card.shared_bytes, 108: card.l2_mib << 19}

    def answer(self: Any, kind: int, index: int, attribute: int) -> Any:
        is_target = (kind, index) == (tvm.cuda().dlpack_device_type(), 0)
        return of_tvm.get(attribute) if is_target else ask(self, kind, index, attribute)

    device._GetDeviceAttr = answer
    cuda_driver.get_device_attribute = lambda attribute, device_id=0: of_runtime.get(attribute)


def _run_once(function: Callable[[], Any], *_: Any, quantiles: Sequence[float] | None = None, **__: Any) -> Any:
    function()
    return [MadeUpTime(1.0) for _ in quantiles] if quantiles else MadeUpTime(1.0)


def _offered(tuner: Any) -> list[dict[str, Any]]:
    """One empty configuration if the caller has set what would be tuned."""
    args, kwargs = tuner._kernel_parameters or ((), ())
    configs = tuner.configs(*args, **dict(kwargs)) if callable(tuner.configs) else tuner.configs
    given = {*list(tuner._function_parameters or ())[: len(args)], *dict(kwargs)}
    return [{}] if given & configs[0].keys() else list(configs)


def _sizes(adapter: Any, values: dict[int, Any]) -> dict[str, int]:
    """The value of each variable that shapes are written in."""
    sizes: dict[str, int] = {}
    for index, value in values.items():
        if isinstance(value, torch.Tensor):
            sizes |= {
                size.name: real
                for size, real in zip(adapter.params[index].shape, value.shape, strict=False)
                if hasattr(size, "name")
            }
        elif isinstance(value, int):
            sizes[adapter.prim_func.params[index].name] = value
    return sizes


def _allocated(parameter: Any, sizes: dict[str, int]) -> torch.Tensor:
    from tilelang import tvm

    def evaluated(size: Any) -> int:
        if isinstance(size, int):
            return size
        known = {var: tvm.tirx.IntImm(var.dtype, sizes[var.name]) for var in tvm.tirx.analysis.undefined_vars(size)}
        return int(tvm.arith.Analyzer().simplify(tvm.tirx.stmt_functor.substitute(size, known)))

    shape, dtype = list(map(evaluated, parameter.shape)), parameter.torch_dtype()
    if parameter.dtype.bits < 8:  # several values share a byte
        shape[-1] = shape[-1] * parameter.dtype.bits * parameter.dtype.lanes // (8 * dtype.itemsize)
    return torch.empty(shape, dtype=dtype, device="cuda")


def _may_be_written(adapter: Any, values: dict[int, Any]) -> list[torch.Tensor]:
    source, function = adapter.get_kernel_source(kernel_only=True) or "", adapter.prim_func
    read_only = set(_READ_ONLY.findall(source)) - set(re.findall(r"[(,] ?\w+\* (?:__restrict__ )?(\w+)", source))
    names = {index: getattr(function.buffer_map.get(function.params[index]), "name", "") for index in values}
    return [
        value for index, value in values.items() if isinstance(value, torch.Tensor) and names[index] not in read_only
    ]
