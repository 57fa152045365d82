"""The Inductor frontend: with no GPU, torch.compile writes the target's kernels, and its graphs run eagerly.

It goes through PyTorch's private API. Whatever fails in it leaves a gap, and the function runs uncompiled.
"""

import copy
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from pytest_kernelpro.capture import torch_adapter
from pytest_kernelpro.capture.frontends import triton_adapter
from pytest_kernelpro.capture.frontends.frontend import Compiled, Listener
from pytest_kernelpro.capture.frontends.host_code import HostCode
from pytest_kernelpro.capture.import_hooks import when_imported

_log = logging.getLogger(__name__)

# Nothing is timed, run or stored.
_SETTINGS = {
    "compile_threads": 1,
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "autotune_local_cache": False,
    "autotune_remote_cache": False,
    "shape_padding": False,
    "joint_graph_constant_folding": False,
    "use_static_cuda_launcher": False,
    "use_static_triton_launcher": False,
    "dynamic_scale_rblock": False,
    "triton.autotune_pointwise": False,
}
# The user's own settings cannot switch these on.
_BY_TIMING = ("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning")
_has_compiled = False


class Inductor(HostCode):
    title, origin, module, distribution = "Inductor", "inductor", "torch._dynamo", ""

    def readiness(self) -> tuple[bool, str]:
        has_triton, _ = triton_adapter.TritonLaunches().readiness()
        return has_triton, f"of PyTorch {torch.__version__}" if has_triton else "it needs Triton"

    def patch(self) -> None:
        from torch._dynamo import convert_frame
        from torch._dynamo.variables.torch_function import SymbolicTorchFunctionState

        self.gpu.allow_tracing()
        _hide_from_dynamo(self.gpu, SymbolicTorchFunctionState)
        convert_frame._compile = functools.partial(self._trace, convert_frame._compile)
        when_imported("torch._inductor.compile_fx", self._patch_inductor)

    def could_not_patch(self, error: Exception) -> None:
        torch_adapter.bypass_compile(lambda: self.gpu.compile_left_out(_in_short(error)))

    def _patch_inductor(self) -> None:
        from torch._functorch import config as autograd_config
        from torch._inductor import compile_fx, config
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        CachingAutotuner._make_launchers = lambda _: None  # type: ignore[method-assign]
        autograd_config.enable_autograd_cache = False
        config.load_config({name: value for name, value in _SETTINGS.items() if name in config.get_config_copy()})
        vars(torch._C).setdefault("_cuda_getCurrentRawStream", lambda _: 0)  # generated code imports it
        compile_fx._compile_fx_inner = functools.partial(self._compile, compile_fx._compile_fx_inner)

    @contextmanager
    def reporting_to(self, listener: Listener) -> Iterator[None]:
        """Dynamo makes a size dynamic once it has seen two, so a test's kernels would depend on the tests before it."""
        global _has_compiled
        if _has_compiled:
            _has_compiled = False
            sys.modules["torch._dynamo"].reset()
        with super().reporting_to(listener):
            yield

    def _trace(self, trace: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from torch._dynamo import exc

        global _has_compiled
        _has_compiled = True
        try:
            with self.gpu.compiling():
                return trace(*args, **kwargs)
        except (
            exc.InternalTorchDynamoError,
            exc.BackendCompilerFailed,
            exc.TorchRuntimeError,
            AssertionError,
        ) as error:
            _log.debug("a function could not be traced", exc_info=True)
            self.gpu.compile_left_out(why := _in_short(error))
            raise exc.Unsupported(why) from error

    def _compile(self, compile_graph: Callable[..., Any], graph: Any, inputs: Any, **options: Any) -> Any:
        from torch._inductor import config

        is_for_the_gpu = _is_for_the_gpu(graph)
        eager = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        compiled = None
        kernels: Sequence[Compiled] = ()
        problem = "" if is_for_the_gpu else "its graph is for the CPU"
        if timed := [name for name in _BY_TIMING if getattr(config, name)]:
            problem = f"with {timed[0]}, a GPU picks kernels by their times"
        try:
            if is_for_the_gpu:
                with self.gpu.compiling(), config.patch(dict.fromkeys(_BY_TIMING, False)):
                    compiled = compile_graph(
                        graph, inputs, **{**options, "cudagraphs": type(options["cudagraphs"])(False)}
                    )
                kernels = _kernels_of(compiled)
        except Exception as error:
            _log.debug("a graph could not be compiled", exc_info=True)
            problem = _in_short(error)

        def run(arguments: list[Any]) -> Any:
            if problem:
                self.gpu.compile_left_out(problem)
            if kernels:
                self.report(lambda: kernels)
            with self.gpu.switched_on():
                return eager(*arguments)

        if compiled is None:
            run._boxed_call = True  # type: ignore[attr-defined]
            return run
        compiled.current_callable = run
        return compiled


def _in_short(error: BaseException) -> str:
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:200]}"


def _hide_from_dynamo(mode: object, traced_modes: Any) -> None:
    """It would trace the stand-in as a part of the user's function."""
    from torch._dynamo import trace_rules

    start = traced_modes.__init__

    def start_without_it(self: Any, stack: Any, *args: Any, **kwargs: Any) -> None:
        start(self, [each for each in stack if each is not mode], *args, **kwargs)

    traced_modes.__init__ = start_without_it
    trace_rules.add("pytest_kernelpro")


def _is_for_the_gpu(graph: Any) -> bool:
    values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
    return any(each.device.type == "cuda" for each in values if isinstance(each, torch.Tensor))


def _kernels_of(compiled: Any) -> Sequence[Compiled]:
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    if not getattr(compiled, "cache_key", None):  # a graph that only makes views
        return []
    module = next(each for each in reversed(PyCodeCache.modules) if each.key == compiled.cache_key)
    tuners = [each for each in vars(module).values() if isinstance(each, CachingAutotuner)]
    return [triton_adapter.as_compiled(tuner.compile_results[0].kernel, "inductor") for tuner in tuners]
