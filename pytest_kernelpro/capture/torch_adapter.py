"""The one file that touches PyTorch's private API. tests/test_contracts.py holds it to what is assumed here."""

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_kernelpro.capture.import_hooks import when_imported

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "resize_")
# What a first torch.compile imports, which takes seconds.
COMPILER_MODULES = ("torch._dynamo", "torch._inductor.compile_fx", "torch._inductor.lowering")
Operator = Callable[..., Any]


def operator_mode(handle: Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]) -> AbstractContextManager[Any]:
    """Hands each ATen operator to `handle`, backward ones too, and leaves torch.compile working."""
    return _mode_class("torch._dynamo" in sys.modules)(handle)  # type: ignore[no-any-return]


@functools.cache
def _mode_class(hide_from_dynamo: bool) -> type:
    class OperatorMode(TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, handle: Callable[..., Any]) -> None:
            super().__init__()
            self._handle = handle

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return hide_from_dynamo  # hiding imports dynamo, which takes seconds

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._handle(operator, args, kwargs or {})

    return OperatorMode


def without_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def operator_name(operator: Any) -> str:
    return str(getattr(getattr(operator, "overloadpacket", operator), "__name__", ""))


def moves_data(operator: Any) -> bool:
    is_view = getattr(operator, "is_view", False)
    return (
        not is_view and getattr(operator, "namespace", "") != "profiler" and operator_name(operator) not in _ALLOCATIONS
    )


def matrix_flops(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """Of a matmul, convolution or attention; 0 for any other operator."""
    from torch.utils.flop_counter import flop_registry

    packet = getattr(operator, "overloadpacket", None)
    if operator_name(operator).startswith("_scaled_dot_product_"):
        # The CPU's attention has no formula of its own.
        packet = getattr(torch.ops.aten, operator_name(operator).replace("_for_cpu", ""))
        args = _with_a_key_for_each_head(args)
    formula = flop_registry.get(packet)
    if not formula:
        return 0
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    return int(formula(*args, **kwargs, out_val=result)) // (2 if given.get("is_causal") else 1)


def _with_a_key_for_each_head(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Grouped-query attention does the same arithmetic, but PyTorch 2.11's formula refuses it."""
    heads = args[0].shape[1]
    return tuple(
        torch.empty(len(each), heads, *each.shape[2:], device="meta")
        if isinstance(each, torch.Tensor) and each.dim() == 4
        else each
        for each in args
    )


def hold_stream(cycles: int) -> None:
    """Keep the current CUDA stream busy without touching memory."""
    torch.cuda._sleep(cycles)


def default_device_of(function: Any) -> torch.device | None:
    """What `torch.set_default_device` would give this call, if it is a tensor factory."""
    from torch.utils import _device

    return _device.CURRENT_DEVICE if function in _device._device_constructors() else None


def only_parses_a_device(function: Any) -> bool:
    return function is torch.device or function is torch._C._nn._parse_to


def around_backward(context: Callable[[], AbstractContextManager[Any]]) -> None:
    """A function mode is off while it handles `backward()`, so custom backward code would run without it."""
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_in_context(*args: Any, **kwargs: Any) -> Any:
        with context():
            return run(*args, **kwargs)

    torch.autograd._engine_run_backward = run_in_context  # type: ignore[attr-defined]


def before_profiling(action: Callable[[], None]) -> None:
    profile = torch.autograd.profiler.profile
    prepare = profile._prepare_trace

    def act_then_prepare(self: Any) -> None:
        action()
        prepare(self)

    profile._prepare_trace = act_then_prepare  # type: ignore[method-assign]


def on_compiled_cpu_code(report: Callable[[Path], None]) -> None:
    """Report the libraries of Inductor's C++ kernels each time that their graph runs."""

    def install() -> None:
        from torch._inductor.output_code import CompiledFxGraph

        run = CompiledFxGraph.__call__

        @functools.wraps(run)
        def report_then_run(graph: Any, *args: Any, **kwargs: Any) -> Any:
            for library in _cpp_libraries(graph.current_callable):
                report(library)
            return run(graph, *args, **kwargs)

        CompiledFxGraph.__call__ = report_then_run  # type: ignore[method-assign, assignment]

    when_imported("torch._inductor.output_code", install)


def on_compiled_graphs(ran: Callable[[CodeType], None], gave_up: Callable[[CodeType], None]) -> None:
    """Report the function, or the part after a break, that a graph stands for; and one at the recompile limit."""

    def watch_graphs() -> None:
        from torch._inductor.output_code import CompiledFxGraph

        run, inside = CompiledFxGraph.__call__, (str(Path(torch.__file__).parent), __file__, "<")

        @functools.wraps(run)
        def report_then_run(graph: Any, *args: Any, **kwargs: Any) -> Any:
            frame = sys._getframe()
            while frame.f_back and frame.f_code.co_filename.startswith(inside):
                frame = frame.f_back
            ran(frame.f_code)
            return run(graph, *args, **kwargs)

        CompiledFxGraph.__call__ = report_then_run  # type: ignore[method-assign, assignment]

    def watch_the_limit() -> None:
        frames: Any = sys.modules["torch._dynamo.convert_frame"]
        exceeds = frames.exceeds_recompile_limit

        def report_if_exceeded(*args: Any, **kwargs: Any) -> Any:
            answer = exceeds(*args, **kwargs)
            if answer[0] and isinstance(code := sys._getframe(1).f_locals.get("code"), CodeType):
                gave_up(code)
            return answer

        frames.exceeds_recompile_limit = report_if_exceeded

    when_imported("torch._inductor.output_code", watch_graphs)
    when_imported("torch._dynamo.convert_frame", watch_the_limit)


def _cpp_libraries(entry: Any) -> list[Path]:
    names: Mapping[str, Any] = getattr(entry, "__globals__", {})
    modules = [getattr(value, "__self__", None) for name, value in names.items() if name.startswith("cpp_")]
    return [Path(module.__file__) for module in modules if module is not None and hasattr(module, "__file__")]


def bypass_compile(report: Callable[[], None]) -> None:
    """Run torch.compile'd functions eagerly, and report each such call."""

    def install() -> None:
        from torch._dynamo import eval_frame

        def stay_eager(callback: Any) -> None:
            if callback:
                report()

        eval_frame._callback_from_stance = stay_eager
        eval_frame._stance.stance = "force_eager"  # or fullgraph=True raises, having compiled nothing

    when_imported("torch._dynamo.eval_frame", install)
