"""PyTorch's dispatcher, through its private API. tests/test_contracts.py holds it to what is assumed here."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

IMPLICIT, EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
Kernel = Callable[..., Any]


def subclasses_are_heard() -> bool:
    """False while a subclass's `__torch_function__` hands a call on to PyTorch."""
    return bool(torch._C._is_torch_function_enabled())


@contextmanager
def with_function_modes(*, subclasses: bool) -> Iterator[None]:
    with torch._C._EnableTorchFunction(), nullcontext() if subclasses else torch._C.DisableTorchFunctionSubclass():
        yield


def is_on(function_mode: object) -> bool:
    return any(mode is function_mode for mode in torch.overrides._get_current_function_mode_stack())


def full_name(operator: Any) -> str:
    """Such as `aten::add.Tensor`. Empty for what is no operator of the dispatcher's."""
    return str(operator._name) if isinstance(operator, torch._ops.OpOverload) else ""


def is_foreign(function: Any) -> bool:
    """Whether it is an operator from outside PyTorch."""
    name = getattr(function, "_qualified_op_name", "") if isinstance(function, torch._ops.OpOverloadPacket) else ""
    return (name or full_name(function) or "aten").partition("::")[0] not in ("aten", "prims", "profiler")


def registered_name(library: torch.library.Library, operator: Any) -> str:
    name = full_name(operator) or str(operator)
    return (name if "::" in name else f"{library.ns}::{name}").removesuffix(".default")


def is_alive(library: torch.library.Library | None) -> bool:
    return library is not None and library.m is not None


def register(library: torch.library.Library, name: str, key: str, kernel: Kernel) -> None:
    """It lasts as long as the library. The kernel is given the key set first."""
    assert library.m is not None
    with warnings.catch_warnings(action="ignore"):  # that it replaces a kernel
        library.m.impl(name, key, kernel, True)


def python_registrations() -> Iterator[tuple[str, str]]:
    """Each operator's name and dispatch key."""
    for entry in sorted(torch.library._impls):
        namespace, name, key = entry.split("/")
        yield f"{namespace}::{name}", key


def has_kernel(name: str, key: str) -> bool:
    try:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(name, key))
    except RuntimeError:  # it is not defined yet
        return False


def present_kernel(name: str, key: str) -> Kernel | None:
    """What the operator runs for that key now, whatever is registered later. It takes the key set first."""
    try:
        return torch._C._dispatch_get_computed_kernel_for_dispatch_key(name, key).call_boxed
    except RuntimeError:
        return None


@functools.cache
def only_decomposes(operator: Any) -> bool:
    name = full_name(operator)
    return bool(name) and has_kernel(name, IMPLICIT) and not has_kernel(name, "CPU")


def decomposed(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def _written_parameters(operator: Any) -> tuple[tuple[int, str], ...]:
    parameters = operator._schema.arguments if full_name(operator) else ()
    return tuple((index, p.name) for index, p in enumerate(parameters) if p.alias_info and p.alias_info.is_write)


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [args[index] if index < len(args) else kwargs.get(name) for index, name in _written_parameters(operator)]


def takes_shape_from_values(operator: Any) -> bool:
    return torch.Tag.dynamic_output_shape in getattr(operator, "tags", ())


def own_handlers(types: Iterable[type], hook: str) -> list[Kernel]:
    """The `__torch_function__` or `__torch_dispatch__` of those tensor subclasses that are not PyTorch's own."""
    inherited = (torch._C._disabled_torch_function_impl, torch.Tensor.__torch_dispatch__, None)
    handlers = [getattr(each, hook, None) for each in types if not each.__module__.startswith("torch.")]
    default = torch.Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    return [each for each in handlers if each not in inherited and getattr(each, "__func__", None) is not default]


def around_wrapper_subclasses(make: Callable[..., torch.Tensor]) -> None:
    """No mode sees them being made. `make` is given PyTorch's own function, and then its arguments."""
    real = torch.Tensor._make_wrapper_subclass
    torch.Tensor._make_wrapper_subclass = staticmethod(functools.partial(make, real))  # type: ignore[assignment]


def before_cuda_starts(action: Callable[[], None]) -> None:
    """Whatever really needs a GPU passes through here first, from Python or from C++."""
    torch.cuda._lazy_init = action


def is_missing_from_this_build(error: BaseException) -> bool:
    return isinstance(error, AttributeError) and error.obj is torch._C


def triton_probes() -> Any:
    """The module of `has_triton()`."""
    from torch.utils import _triton

    return _triton
