"""Running GPU tests with no GPU: "CUDA" tensors live on the CPU, and their values are not judged."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_kernelpro.capture import dispatcher_adapter, torch_adapter
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.capture.stand_in import fake_tensor_adapter, lenient_checks, skipped_work, stops, value_reads
from pytest_kernelpro.capture.stand_in.callers import compilers_hear_the_target, is_compiling, is_torch_itself
from pytest_kernelpro.capture.stand_in.cuda_queries import answer_as, is_cuda
from pytest_kernelpro.capture.stand_in.marks import ON_GPU, has_mark, set_mark, tensors_among
from pytest_kernelpro.capture.stand_in.operators import Operators
from pytest_kernelpro.capture.stand_in.progress import Progress
from pytest_kernelpro.capture.tensors import is_plain

_CUDA = torch.device("cuda", 0)
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_VALUE_SHAPED = ("nonzero", "unique", "masked_select", "bincount", "repeat_interleave")
_TRANSFERS = ("to", "type_as", "cuda", "cpu", "copy_")


def _zeroed(tensor: torch.Tensor) -> torch.Tensor:
    if not is_plain(tensor):
        return tensor
    if tensor.numel() >= skipped_work.LARGE_ELEMENTS:
        return skipped_work.blank_like(tensor).requires_grad_(tensor.requires_grad)
    skipped_work.set_bytes(tensor, 0)
    return tensor


def _wrapper_on_cpu(make: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    if not is_cuda(kwargs.get("device")):
        return make(*args, **kwargs)
    wrapper = make(*args, **{**kwargs, "device": "cpu"})
    set_mark([wrapper], ON_GPU)
    return wrapper


class StandInGpu(Progress, TorchFunctionMode):
    def __init__(self, targets: tuple[str, ...], project: Project) -> None:
        super().__init__(project)
        self.targets = targets
        self._in_backward = False
        self._operators = Operators(self, self.switched_on)

    def install(self) -> None:
        answer_as(self.targets[0], self.is_test_code)
        torch_adapter.around_backward(self._backward)
        dispatcher_adapter.around_wrapper_subclasses(_wrapper_on_cpu)
        lenient_checks.install(self)
        self._operators.kernels.install()
        self.__enter__()

    def sparing(self, on_copy: Callable[[object], None] = lambda _: None) -> AbstractContextManager[Any]:
        """Inside it, large computations on the pretended GPU are left out where their values cannot matter."""
        self._operators.on_copy = on_copy
        return self._operators.watching()

    def is_for_want_of_a_gpu(self, error: BaseException, *, native_launches: bool) -> bool:
        """Whether a test that ended with this error might have passed on a GPU."""
        return stops.is_for_want_of_a_gpu(self, error, native_launches=native_launches)

    def allow_tracing(self) -> None:
        fake_tensor_adapter.install()

    def compiling(self) -> AbstractContextManager[None]:
        return compilers_hear_the_target()

    @contextmanager
    def switched_on(self) -> Iterator[None]:
        """PyTorch switches a mode off while it handles a call, also for the user's code that it calls back."""
        with nullcontext() if dispatcher_adapter.is_on(self) else self:
            yield

    @contextmanager
    def _backward(self) -> Iterator[None]:
        outer, self._in_backward = self._in_backward, self.gpu_used
        try:
            with self.switched_on():
                yield
        finally:
            self._in_backward = outer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if is_compiling() and name == "__get__":
            return self._attribute(function, args[0], has_mark(args[:1], ON_GPU))
        if is_compiling() or torch_adapter.only_parses_a_device(function):
            return function(*args, **kwargs)
        tensors = tensors_among((*args, *kwargs.values()))
        on_gpu = self._in_backward or has_mark(tensors, ON_GPU)
        if name == "__get__":
            return self._attribute(function, args[0], on_gpu)
        has_subclass = types and on_gpu and dispatcher_adapter.subclasses_are_heard()
        for handler in dispatcher_adapter.own_handlers(types, "__torch_function__") if has_subclass else ():
            with self.switched_on():
                if (result := handler(function, types, args, kwargs)) is not NotImplemented:
                    return result
        args, wanted = _move_to_cpu(function, name, args, kwargs)
        if name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], torch.Tensor) and not self._in_backward:
            on_gpu, wanted = has_mark(args[:1], ON_GPU), has_mark(args[1:2], ON_GPU)
        self.gpu_used |= on_gpu or bool(wanted)
        if self.refuse and (on_gpu or wanted):
            self.refuse()
        if name in ("cuda", "cpu"):
            function, args, kwargs = torch.Tensor.to, (args[0], "cpu"), {}
        if name in ("pin_memory", "record_stream"):
            return args[0]
        if name == "get_device" and on_gpu:
            return 0
        for_gpu = on_gpu if wanted is None else wanted
        on_host = [] if self._in_backward or not for_gpu else [t for t in tensors if not has_mark([t], ON_GPU)]
        is_transfer = name in _TRANSFERS and (bool(on_host) or for_gpu != on_gpu)
        with self._operators.kernels.calling(for_gpu and not is_transfer, on_host):
            result = self._run(function, args, kwargs)
        with self._operators.kernels.calling(False):
            if wanted is not None and wanted != on_gpu and args and result is args[0]:
                result = result.clone()
            if "out" not in kwargs:
                result = self._as_told(name, args, result)
            if for_gpu:
                if name in _ALLOCATIONS and "out" not in kwargs:  # so that every run sees the same garbage
                    result = _zeroed(result)
                self._mark_new(result, args)
        return result

    def _run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            lacks_a_kernel = isinstance(error, NotImplementedError) or dispatcher_adapter.is_foreign(function)
            if self.gpu_used and lacks_a_kernel and stops.is_from_native_code(error):
                self.excused = error
            raise

    def _as_told(self, name: str, args: tuple[Any, ...], result: Any) -> Any:
        if name in value_reads.READS:
            return value_reads.answer(self, name, args, result, self._caller())
        if name in value_reads.INSPECTIONS:
            value_reads.as_if_right(self, name, args, result)
        self.values_read |= self.gpu_used and name.startswith(_VALUE_SHAPED)
        return result

    def _mark_new(self, result: Any, args: tuple[Any, ...]) -> None:
        # `host.copy_(gpu)` stays on the host.
        set_mark((t for t in tensors_among([result]) if self._in_backward or not (args and t is args[0])), ON_GPU)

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
    if dispatcher_adapter.full_name(function) and any(
        isinstance(each, torch.device) and is_cuda(each) for each in args
    ):
        return tuple(torch.device("cpu") if isinstance(each, torch.device) else each for each in args), True
    if is_cuda(device) or isinstance(device, int):
        kwargs["device"] = "cpu"
        return args, True
    return args, None if device is None else False
