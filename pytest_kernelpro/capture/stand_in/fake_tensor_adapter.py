"""Letting compilers trace "CUDA" tensors, through PyTorch's private API.

They trace with fake tensors, which have a device and no memory. C++ would ask the driver about a CUDA one, so it is
told that they are on the meta device, while Python is told "cuda".
"""

import dataclasses
import functools
from typing import Any
from unittest import mock

import torch

from pytest_kernelpro.capture.stand_in.callers import is_compiling
from pytest_kernelpro.capture.stand_in.marks import ON_GPU, has_mark

CUDA, META = torch.device("cuda", 0), torch.device("meta")


def _for_cpp(device: Any) -> Any:
    return META if isinstance(device, torch.device) and device.type == "cuda" else device


@functools.cache
def install() -> None:
    from torch._subclasses import fake_tensor, functional_tensor, meta_utils
    from torch.fx.experimental import proxy_tensor

    _describe_as_on_gpu(meta_utils.MetaTensorDescriber)
    _keep_from_cpp(fake_tensor.FakeTensor)
    make = torch.Tensor._make_wrapper_subclass
    functional: Any = functional_tensor.FunctionalTensor

    def make_on_meta(cls: type, *args: Any, **kwargs: Any) -> Any:
        return make(cls, *(map(_for_cpp, args) if cls is functional else args), **kwargs)

    torch.Tensor._make_wrapper_subclass = staticmethod(make_on_meta)  # type: ignore[method-assign]
    functional.device = property(lambda tensor: torch._from_functional_tensor(tensor.elem).device)
    for kind in (fake_tensor.FakeTensor, functional):
        kind.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
        kind.is_meta = property(lambda tensor: tensor.device.type == "meta")
    for mode in (
        fake_tensor.FakeTensorMode,
        functional_tensor.FunctionalTensorMode,
        proxy_tensor.ProxyTorchDispatchMode,
    ):
        _make_on_gpu(mode)
    _fold_no_constants_on_gpu(proxy_tensor)
    _keep_values_of_constants(fake_tensor.FakeTensorMode)


def _make_on_gpu(mode_class: Any) -> None:
    """C++ makes new tensors on the device of its inputs, as it knows them."""
    dispatch = mode_class.__torch_dispatch__

    @functools.wraps(dispatch)
    def dispatch_on_gpu(mode: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("device") == META and is_compiling() and not getattr(mode, "in_kernel_invocation", False):
            kwargs = {**kwargs, "device": CUDA}
        result = dispatch(mode, operator, types, args, kwargs)
        return _for_cpp(result) if operator is torch.ops.prim.device.default else result

    mode_class.__torch_dispatch__ = dispatch_on_gpu


def _fold_no_constants_on_gpu(tracing: Any) -> None:
    """The tracer works out small constants as it goes, which would move real ones to the GPU."""
    trace_call = tracing.proxy_call

    @functools.wraps(trace_call)
    def trace_without_folding(mode: Any, operator: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        if all(_for_cpp(each) is each for each in (*args, *kwargs.values())):
            return trace_call(mode, operator, pre_dispatch, args, kwargs)
        with mock.patch.object(tracing, "CONSTANT_NUMEL_LIMIT", -1):
            return trace_call(mode, operator, pre_dispatch, args, kwargs)

    tracing.proxy_call = trace_without_folding


def _keep_values_of_constants(mode_class: Any) -> None:
    """With no driver, a fake constant forgets its value on the way to the GPU. Inductor reads such values back."""
    dispatch = mode_class.__torch_dispatch__

    @functools.wraps(dispatch)
    def dispatch_with_values(mode: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten._local_scalar_dense.default:
            constant, version = getattr(args[0], "kernelpro_constant", (None, None))
            if constant is not None and version == args[0]._version:
                return dispatch(mode, operator, types, (constant,), kwargs)
        result = dispatch(mode, operator, types, args, kwargs)
        is_moved = operator is torch.ops.aten._to_copy.default and getattr(args[0], "constant", None) is not None
        if is_moved and result.dtype == args[0].dtype and not result.is_inference():
            result.kernelpro_constant = args[0], result._version
        return result

    mode_class.__torch_dispatch__ = dispatch_with_values


def _describe_as_on_gpu(describer: Any) -> None:
    describe = describer.describe_tensor

    @functools.wraps(describe)
    def describe_as_on_gpu(self: Any, tensor: torch.Tensor, **kwargs: Any) -> Any:
        described = describe(self, tensor, **kwargs)
        return (
            dataclasses.replace(described, device=CUDA) if is_compiling() and has_mark([tensor], ON_GPU) else described
        )

    describer.describe_tensor = describe_as_on_gpu


def _keep_from_cpp(tensor_class: Any) -> None:
    dispatch = tensor_class.__torch_dispatch__.__func__

    def answer(cls: type, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = dispatch(cls, operator, types, args, kwargs or {})
        return _for_cpp(result) if operator is torch.ops.prim.device.default else result

    tensor_class.__torch_dispatch__ = classmethod(answer)
