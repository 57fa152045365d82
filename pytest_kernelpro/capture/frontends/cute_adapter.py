"""The CuTe DSL frontend, and the only code that touches its private API."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from pytest_kernelpro.capture.frontends.frontend import AbsentGpu, Compiled
from pytest_kernelpro.capture.frontends.host_code import HostCode, remembered
from pytest_kernelpro.capture.import_hooks import when_imported
from pytest_kernelpro.capture.tensors import leaves
from pytest_kernelpro.targets import elf

_DLPACK_CUDA = 2
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _OnGpu:
    """CuTe gives a CPU's tensor generic addresses, and would write other instructions for it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        capsule = torch._C._to_dlpack(self.tensor)
        device_type = _pointer_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        ctypes.c_int32.from_address(device_type).value = _DLPACK_CUDA
        return capsule


class CuteDsl(HostCode):
    title, origin, module, distribution = "CuTe DSL", "cute", "cutlass.cute", "nvidia-cutlass-dsl"

    def __init__(self) -> None:
        # Any call may write to the tensors that CuTe has wrapped.
        self._wrapped: weakref.WeakKeyDictionary[Any, torch.Tensor] = weakref.WeakKeyDictionary()

    def install(self, absent_gpu: AbsentGpu | None) -> None:
        os.environ.setdefault("CUTE_DSL_LINEINFO", "1")
        super().install(absent_gpu)
        if absent_gpu and self.target.vendor == "nvidia":
            os.environ["CUTE_DSL_ARCH"] = self.target.build_name

    def patch(self) -> None:
        from cutlass.base_dsl.export.external_binary_module import ExternalBinaryModule
        from cutlass.base_dsl.jit_executor import JitCompiledFunction
        from cutlass.cute.runtime import _Tensor

        self._wrap_as_on_gpu(_Tensor)
        self._leave_out_calls_of(JitCompiledFunction)
        JitCompiledFunction.__init_subclass__ = classmethod(self._leave_out_calls_of)
        self._load_without_linking(ExternalBinaryModule)
        when_imported("cutlass.utils.hardware_info", self._answer_as_the_target)

    def _wrap_as_on_gpu(self, tensor_class: Any) -> None:
        wrap = tensor_class.__init__

        def wrap_as_on_gpu(wrapper: Any, tensor: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                tensor = wrapper._kernelpro_memory = _OnGpu(tensor)
                self._wrapped[tensor] = tensor.tensor.detach()
            wrap(wrapper, tensor, *args, **kwargs)

        tensor_class.__init__ = wrap_as_on_gpu

    def _leave_out_calls_of(self, compiled_class: Any, /) -> None:
        def instead_of(original: Callable[..., Any]) -> Callable[..., Any]:
            def method(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
                if not compiled.has_gpu_module:
                    return original(compiled, *args, **kwargs)
                if original.__name__ == "to":
                    return compiled
                return self._call(remembered(compiled, lambda: self._in_module(compiled.ir_module)), args, kwargs)

            return method

        for name in {"__call__", "run_compiled_program", "to"} & vars(compiled_class).keys():
            setattr(compiled_class, name, instead_of(vars(compiled_class)[name]))
        for subclass in compiled_class.__subclasses__():
            self._leave_out_calls_of(subclass)

    def _load_without_linking(self, module_class: Any) -> None:
        """Libraries keep exported functions as their cache."""

        def load(module: Any, file_path: str, *_: Any, **__: Any) -> None:
            module.content = Path(file_path).read_bytes()

        def function(module: Any, name: str) -> Callable[..., int]:
            if name.encode() not in vars(module)["content"]:
                raise AttributeError(f"the module has no function '{name}'")
            kernels = remembered(module, lambda: self.kernels_in(elf.embedded_cubins(module.content)))
            return lambda *args, **kwargs: self._call(kernels, args, kwargs)

        module_class.__init__, module_class.__getattr__ = load, function

    def _answer_as_the_target(self) -> None:
        from cutlass.utils.hardware_info import HardwareInfo

        card = self.target.card
        assert card
        HardwareInfo.__init__ = lambda *_, **__: None
        HardwareInfo.get_device_multiprocessor_count = lambda _: card.multiprocessors
        HardwareInfo.get_l2_cache_size_in_bytes = lambda _: card.l2_mib << 20
        HardwareInfo.get_max_active_clusters = lambda _, cluster_size, stream=None: card.multiprocessors // cluster_size

    def _in_module(self, module: Any) -> Sequence[Compiled]:
        constants = (op.attributes["value"] for op in module.body.operations if "value" in op.attributes)
        return self.kernels_in(elf.embedded_cubins(b"".join(getattr(each, "value_bytes", b"") for each in constants)))

    def _call(self, kernels: Callable[[], Sequence[Compiled]], args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        given = [each for each in leaves((args, kwargs), "").values() if isinstance(each, torch.Tensor)]
        # With no tensor in sight it writes through bare pointers.
        self.left_out(kernels, [*given, *self._wrapped.values()] or None)
        return 0
