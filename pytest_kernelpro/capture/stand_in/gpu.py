"""Running GPU tests with no GPU: "CUDA" tensors live on the CPU, and their values are not judged."""

import functools
import math
import re
import sys
import unittest
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_kernelpro.capture import torch_adapter
from pytest_kernelpro.capture.frontends import triton_adapter
from pytest_kernelpro.capture.import_hooks import when_imported
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.capture.stand_in import skipped_work
from pytest_kernelpro.capture.stand_in.cuda_queries import answer_as, is_cuda, is_torch_itself
from pytest_kernelpro.capture.stand_in.unknown_values import UNITTEST_CHECKS, UnknownFloat, UnknownInt, passing_truth

_MARK = "_kernelpro_on_gpu"
_CUDA = torch.device("cuda", 0)
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_READS = ("item", "__bool__", "__int__", "__float__", "__index__", "tolist", "numpy", "__array__", "__contains__")
_VALUE_SHAPED = ("nonzero", "unique", "masked_select", "bincount", "repeat_interleave")
_HEALTHY = {"isnan": False, "isinf": False, "isposinf": False, "isneginf": False, "isfinite": True, "isclose": True}
_DIFFERENCES = ("sub", "__sub__", "eq", "__eq__", "ne", "__ne__")
_CHECK_NAME = re.compile(r"assert|check|close|compare|verify")
_NUMPY_CHECKS = ("assert_allclose", "assert_array_equal", "assert_almost_equal", "assert_array_almost_equal")
_NEEDS_A_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|CUDA (error|driver)|not implemented for|libcuda"
    r"|from the 'CPU' backend|(must be|expected) a CUDA tensor|must be on (a )?CUDA|module 'torch\._C' has no",
    re.IGNORECASE,
)
_FROM_VALUES = (AssertionError, ArithmeticError, IndexError, ValueError, RuntimeError)


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, torch.Tensor))


def _storage(tensor: torch.Tensor) -> object:
    """The mark is on the storage, which views and parameters share."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # sparse and wrapped tensors have none
        return tensor


def _on_gpu(tensor: torch.Tensor) -> bool:
    return hasattr(_storage(tensor), _MARK)


def _zeroed(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() >= skipped_work.LARGE_ELEMENTS and tensor.layout == torch.strided:
        return skipped_work.blank_like(tensor).requires_grad_(tensor.requires_grad)
    tensor.detach().zero_()
    return tensor


class StandInGpu(TorchFunctionMode):
    def __init__(self, targets: tuple[str, ...], project: Project) -> None:
        super().__init__()
        self.targets, self._project = targets, project
        self._in_backward = False
        self.start_test()

    def start_test(self) -> None:
        self.gpu_used = False
        # Set once a launch has been left out: from then on, values mean nothing.
        self.values_unknown = False
        self.values_read = False
        self.compile_skipped = False
        # Called in place of anything that needs the GPU, while a test runs that nobody asked to have gated.
        self.refuse: Callable[[], None] | None = None

    def install(self) -> None:
        answer_as(self.targets[0])
        torch_adapter.around_backward(self._backward)
        torch_adapter.bypass_compile(self._skip_compile)
        for name in ("assert_close", "assert_allclose"):
            self._let_through(torch.testing, name)
        self._let_through(math, "isclose")
        for name in UNITTEST_CHECKS:
            setattr(unittest.TestCase, name, self._lenient_method(getattr(unittest.TestCase, name)))
        when_imported("numpy", lambda: self._let_through(sys.modules["numpy"], "allclose", "array_equal"))
        when_imported("numpy.testing", lambda: self._let_through(sys.modules["numpy.testing"], *_NUMPY_CHECKS))
        self.__enter__()

    def sparing(self) -> AbstractContextManager[Any]:
        """Inside it, large computations on the pretended GPU are left out where their values cannot matter."""
        return torch_adapter.operator_mode(self._operate)

    def _operate(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch_adapter.without_function_modes():
            if self.gpu_used and skipped_work.is_large(operator, args):
                self.values_unknown = True
                if (result := skipped_work.left_out(operator, args, kwargs)) is not None:
                    return result
                self.values_read = True
            return operator(*args, **kwargs)

    def is_for_want_of_a_gpu(self, error: BaseException, *, native_launches: bool) -> bool:
        """Whether a test that ended with this error might have passed on a GPU."""
        if triton_adapter.raised_by_triton(error):
            return bool(triton_adapter.state.problem)
        if _NEEDS_A_GPU.search(str(error)):
            return True
        from_values = isinstance(error, _FROM_VALUES) or not isinstance(error, Exception)  # the last: pytest.fail
        bad_index = self.values_unknown and "out of" in str(error)
        return self.gpu_used and from_values and (self.values_read or native_launches or bad_index)

    def _skip_compile(self) -> None:
        """Inductor would write C++ for these tensors, which says nothing of what it writes for a GPU."""
        self.compile_skipped = True

    @contextmanager
    def _backward(self) -> Iterator[None]:
        outer, self._in_backward = self._in_backward, self.gpu_used
        try:
            with self:
                yield
        finally:
            self._in_backward = outer

    def _let_through(self, owner: object, *names: str) -> None:
        for name in names:
            if hasattr(owner, name):
                setattr(owner, name, self._lenient(getattr(owner, name)))

    def _lenient(self, check: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(check)
        def lenient(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            shapes = {tensor.shape for tensor in args[:2] if isinstance(tensor, torch.Tensor)}
            if not self.values_unknown or len(shapes) > 1:
                self.values_read |= self.gpu_used and len(shapes) <= 1
                return check(*args, **kwargs)
            if check.__name__.startswith("assert"):
                return None
            truth = passing_truth(sys._getframe(1))
            return check(*args, **kwargs) if truth is None and check.__name__ == "isclose" else truth is not False

        return lenient

    def _lenient_method(self, check: Callable[..., Any]) -> Callable[..., Any]:
        """unittest's checks also take shapes and types, which are known."""

        @functools.wraps(check)
        def lenient(case: unittest.TestCase, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            unknown = any(isinstance(value, torch.Tensor | UnknownFloat | UnknownInt) for value in args[:2])
            if not (self.values_unknown and unknown):
                check(case, *args, **kwargs)

        return lenient

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if torch_adapter.only_parses_a_device(function):
            return function(*args, **kwargs)
        on_gpu = self._in_backward or any(map(_on_gpu, _tensors((*args, *kwargs.values()))))
        if name == "__get__":
            return self._attribute(function, args[0], on_gpu)
        args, wanted = _move_to_cpu(function, name, args, kwargs)
        if name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], torch.Tensor) and not self._in_backward:
            on_gpu, wanted = _on_gpu(args[0]), _on_gpu(args[1])
        self.gpu_used |= on_gpu or bool(wanted)
        if self.refuse and (on_gpu or wanted):
            self.refuse()
        if name in ("cuda", "cpu"):
            function, args, kwargs = torch.Tensor.to, (args[0], "cpu"), {}
        if name in ("pin_memory", "record_stream"):
            return args[0]
        if name == "get_device" and on_gpu:
            return 0
        if self.values_unknown and (reply := self._unjudged(name, args, self._caller())) is not None:
            return reply
        self.values_read |= self.gpu_used and (name in (*_READS, "allclose", "equal") or name.startswith(_VALUE_SHAPED))
        result = function(*args, **kwargs)
        if wanted is not None and wanted != on_gpu and args and result is args[0]:
            result = result.clone()
        if on_gpu if wanted is None else wanted:
            if name in _ALLOCATIONS:  # so that every run sees the same garbage
                result = _zeroed(result)
            self._mark_new(result, args)
        return result

    def _mark_new(self, result: Any, args: tuple[Any, ...]) -> None:
        for tensor in _tensors([result]):
            if self._in_backward or not (args and tensor is args[0]):  # `host.copy_(gpu)` stays on the host
                setattr(_storage(tensor), _MARK, True)

    def _caller(self) -> FrameType:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_code.co_name in ("handle_torch_function", "__torch_function__"):
            frame = frame.f_back
        return frame

    def _attribute(self, getter: Any, tensor: torch.Tensor, on_gpu: bool) -> Any:
        name = getattr(getter.__self__, "__name__", "")
        if on_gpu and name in ("is_cuda", "is_cpu", "device") and not is_torch_itself(self._caller()):
            self.gpu_used = True
            return {"is_cuda": True, "is_cpu": False, "device": _CUDA}[name]
        result = getter(tensor)
        if on_gpu:
            self._mark_new(result, ())
        return result

    def _as_if_equal(self, name: str, args: tuple[Any, ...], caller: FrameType) -> torch.Tensor | None:
        """A test's own `assert_close` starts from the difference of two tensors of one shape."""
        pair = list(_tensors(args[:2]))
        is_check = _CHECK_NAME.search(caller.f_code.co_name) and not caller.f_code.co_name.startswith("test")
        if (
            not is_check
            or len(pair) < 2
            or pair[0].shape != pair[1].shape
            or self._project.role(caller.f_code.co_filename) != "test"
        ):
            return None
        finite = pair[0].detach().nan_to_num() if pair[0].is_floating_point() else pair[0]
        return getattr(torch, name.strip("_"))(finite, finite)  # type: ignore[no-any-return]

    def _unjudged(self, name: str, args: tuple[Any, ...], caller: FrameType) -> Any:
        """The answer that lets a check of unknown values pass, or None if this is no check."""
        if name in _DIFFERENCES:
            return self._as_if_equal(name, args, caller)
        if name not in ("allclose", "equal", "__bool__", "item", *_HEALTHY) or not args:
            return None
        truth = passing_truth(caller)
        in_test = self._project.role(caller.f_code.co_filename) == "test"
        if name in ("allclose", "equal"):
            return truth is not False if in_test or truth is not None else None
        if name in _HEALTHY:
            shape = torch.broadcast_shapes(*(tensor.shape for tensor in _tensors(args[:2])))
            return torch.tensor(_HEALTHY[name]).expand(shape) if in_test else None
        if args[0].numel() != 1:
            return None
        if name == "__bool__" or args[0].dtype == torch.bool:
            return truth
        if args[0].is_floating_point() and (in_test or truth is not None):
            self.values_read = True
            return UnknownFloat(args[0].item())
        return UnknownInt(args[0].item()) if truth is not None and not args[0].is_complex() else None


def _move_to_cpu(
    function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], bool | None]:
    """Rewrite the device. Also say whether the result is meant for the GPU; None if it follows the inputs."""
    kwargs.pop("pin_memory", None)
    if name in ("cuda", "cpu"):
        return args, name == "cuda"
    device = kwargs.get("device")
    device = torch_adapter.default_device_of(function) if device is None else device
    if name == "to" and len(args) > 1 and type(args[1]) in (str, int, torch.device):
        wanted = is_cuda(args[1]) or isinstance(args[1], int)
        return ((args[0], "cpu", *args[2:]) if wanted else args), wanted
    if is_cuda(device) or isinstance(device, int):
        kwargs["device"] = "cpu"
        return args, True
    return args, None if device is None else False
