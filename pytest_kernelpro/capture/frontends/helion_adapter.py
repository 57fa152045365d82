"""The Helion frontend, and the only code that touches its private API. What it writes is launched through Triton."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from pytest_kernelpro.capture.frontends import config_sample, generated_source
from pytest_kernelpro.capture.frontends.frontend import AbsentGpu
from pytest_kernelpro.capture.frontends.host_code import HostCode, state
from pytest_kernelpro.capture.import_hooks import when_imported


class Helion(HostCode):
    title, origin, module, distribution = "Helion", "triton", "helion", "helion"

    def install(self, absent_gpu: AbsentGpu | None) -> None:
        when_imported(self.module, _remember_sources)
        super().install(absent_gpu)

    def patch(self) -> None:
        from helion.runtime.kernel import BoundKernel

        self.gpu.allow_tracing()
        for name in ("__init__", "to_triton_code", "to_code", "_implicit_config"):
            if name in vars(BoundKernel):
                setattr(BoundKernel, name, self._while_compiling(vars(BoundKernel)[name]))
        BoundKernel.autotune = lambda bound, *_, **__: self._choose_without_timing(bound)

    def _while_compiling(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def compiling(*args: Any, **kwargs: Any) -> Any:
            with self.gpu.compiling():
                return method(*args, **kwargs)

        return compiling

    def _choose_without_timing(self, bound: Any) -> Any:
        """A GPU may pick any of the kernel's own configurations, so a call launches each."""
        with self.gpu.compiling():
            configs = list(bound.kernel.configs) or [bound.config_spec.default_config()]
        gated, left_out = config_sample.sample(configs, 0, lambda _: True)
        note = config_sample.what_is_left_out(
            bound.kernel.name, *([configs[i] for i in each] for each in (gated, left_out))
        )
        if not bound.kernel.configs:
            note = (
                f"{bound.kernel.name}: only Helion's default configuration is gated, since a GPU would search for one"
            )
        bound.set_config(configs[0])
        runs = [bound.compile_config(configs[index]) for index in gated]

        def run_each(*args: Any) -> Any:
            state.listener.noted(note)
            results = [run(*args) for run in runs]
            return results[0]

        bound._run = run_each
        return configs[0]


def _remember_sources() -> None:
    from helion.runtime.kernel import BoundKernel

    compile_config = BoundKernel.compile_config

    @functools.wraps(compile_config)
    def compile_and_remember(bound: Any, *args: Any, **kwargs: Any) -> Any:
        run = compile_config(bound, *args, **kwargs)
        if inspect.isfunction(function := inspect.unwrap(run)):
            generated_source.register(inspect.getfile(function), inspect.getfile(bound.kernel.fn))
        return run

    BoundKernel.compile_config = compile_and_remember
