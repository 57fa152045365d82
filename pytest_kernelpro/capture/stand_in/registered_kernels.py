"""Operators that Python code registers: those for CUDA are dispatched, and all of them see CUDA tensors."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.library import Library

from pytest_kernelpro.capture import dispatcher_adapter as dispatcher
from pytest_kernelpro.capture.dispatcher_adapter import EXPLICIT, IMPLICIT, Kernel
from pytest_kernelpro.capture.stand_in.marks import ON_GPU, has_mark, set_mark, storage_of, tensors_among

_CPU_KEYS = {"CUDA": "CPU", "AutogradCUDA": "AutogradCPU", "SparseCUDA": "SparseCPU"}
_FOR_ANY_DEVICE = ("", IMPLICIT, EXPLICIT, f"{EXPLICIT}NonFunctional", "Autograd")


@dataclass(frozen=True)
class _Registration:
    library: "weakref.ref[Library]"
    kernel: Kernel


class RegisteredKernels:
    """The tensors are on the CPU, so each kernel for CUDA also gets the CPU's place, and passes host tensors on."""

    def __init__(self, pretending: Callable[[], AbstractContextManager[Any]]) -> None:
        self._pretending = pretending
        # By operator and the CPU's key.
        self._for_cuda: dict[tuple[str, str], list[_Registration]] = {}
        self._for_any_device: set[str] = set()
        self._last_to_override: weakref.ref[Library] | None = None
        self._libraries: dict[str, Library] = {}
        # Inside a call that the stand-in has seen: whether it is meant for the GPU, and its tensors on the host.
        self.on_gpu: bool | None = None
        self._on_host: Sequence[torch.Tensor] = ()

    def install(self) -> None:
        register = Library.impl

        @functools.wraps(register)
        def impl(library: Library, op_name: Any, fn: Kernel, dispatch_key: str = "", **options: Any) -> None:
            name, key = dispatcher.registered_name(library, op_name), dispatch_key or library.dispatch_key
            takes_keys = options.get("with_keyset", False)
            if callable(fn) and key in _FOR_ANY_DEVICE:
                fn = self._on_any_device(name, key, fn)
            register(library, op_name, fn, dispatch_key, **options)
            self._registered(library, name, key, fn if takes_keys else lambda _, *args, **kwargs: fn(*args, **kwargs))

        Library.impl = impl  # type: ignore[method-assign, assignment]
        self._adopt_earlier_ones()

    def _adopt_earlier_ones(self) -> None:
        """A plugin that pytest loaded before this one may have imported the project."""
        for name, key in dispatcher.python_registrations():
            namespace = name.partition("::")[0]
            if key in ("CUDA", EXPLICIT) and namespace not in ("aten", "prims"):
                if key == EXPLICIT and (dispatcher.has_kernel(name, "CUDA") or dispatcher.has_kernel(name, "CPU")):
                    continue
                if kernel := dispatcher.present_kernel(name, "CUDA"):
                    library = self._libraries.get(namespace) or Library(namespace, "FRAGMENT")
                    self._registered(self._libraries.setdefault(namespace, library), name, "CUDA", kernel)

    @contextmanager
    def calling(self, on_gpu: bool | None, on_host: Sequence[torch.Tensor] = ()) -> Iterator[None]:
        outer = self.on_gpu, self._on_host
        self.on_gpu, self._on_host = on_gpu, on_host
        try:
            yield
        finally:
            self.on_gpu, self._on_host = outer

    def runs_python(self, name: str) -> bool:
        return name in self._for_any_device or self._kernel_for_cuda(name, "CPU") is not None

    @property
    def overrides_pytorch(self) -> bool:
        return self._last_to_override is not None and dispatcher.is_alive(self._last_to_override())

    def _kernel_for_cuda(self, name: str, cpu_key: str) -> Kernel | None:
        registrations = self._for_cuda.get((name, cpu_key), [])
        while registrations and not dispatcher.is_alive(registrations[-1].library()):
            registrations.pop()
        return registrations[-1].kernel if registrations else None

    def _registered(self, library: Library, name: str, key: str, kernel: Kernel) -> None:
        cpu_key = _CPU_KEYS.get(key, key)
        if key in _CPU_KEYS:
            self._kernel_for_cuda(name, cpu_key)
            self._for_cuda.setdefault((name, cpu_key), []).append(_Registration(weakref.ref(library), kernel))
            if name.startswith("aten::"):
                self._last_to_override = weakref.ref(library)
        if self._kernel_for_cuda(name, cpu_key):
            dispatcher.register(library, name, cpu_key, self._switch(name, cpu_key))

    def _switch(self, name: str, cpu_key: str) -> Kernel:
        for_host = dispatcher.present_kernel(name, cpu_key)

        def switch(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_for_gpu(args, kwargs) and (for_cuda := self._kernel_for_cuda(name, cpu_key)):
                return self._run_on_gpu(functools.partial(for_cuda, keys), args, kwargs)
            # A kernel for any device may have been registered since, and a backend that nobody uses still leads to it.
            if kernel := for_host or dispatcher.present_kernel(name, "VE"):
                return kernel(keys, *args, **kwargs)
            raise NotImplementedError(f"{name} has a kernel for CUDA, but none for the CPU")

        return switch

    def _on_any_device(self, name: str, key: str, kernel: Kernel) -> Kernel:
        self._for_any_device |= set() if key == "Autograd" else {name}

        @functools.wraps(kernel)
        def on_any_device(*args: Any, **kwargs: Any) -> Any:
            return self._run_on_gpu(kernel, args, kwargs) if self._is_for_gpu(args, kwargs) else kernel(*args, **kwargs)

        return on_any_device

    def _is_for_gpu(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return has_mark(tensors_among((*args, *kwargs.values())), ON_GPU) if self.on_gpu is None else self.on_gpu

    def _run_on_gpu(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Its arguments may be ones that PyTorch made on the way here, which nothing has marked yet."""
        on_host = {id(storage_of(tensor)) for tensor in self._on_host}
        set_mark((t for t in tensors_among((*args, *kwargs.values())) if id(storage_of(t)) not in on_host), ON_GPU)
        with self.calling(None), self._pretending():
            return kernel(*map(_as_cuda, args), **{name: _as_cuda(value) for name, value in kwargs.items()})


def _as_cuda(value: Any) -> Any:
    return torch.device("cuda", 0) if isinstance(value, torch.device) and value.type == "cpu" else value
