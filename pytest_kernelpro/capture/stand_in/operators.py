"""What becomes of each PyTorch operator of a watched test: run, left out, or handed to the code that implements it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from pytest_kernelpro.capture import dispatcher_adapter as dispatcher
from pytest_kernelpro.capture import torch_adapter
from pytest_kernelpro.capture.habits import LARGE_COPY_BYTES
from pytest_kernelpro.capture.stand_in import skipped_work
from pytest_kernelpro.capture.stand_in.callers import is_compiling
from pytest_kernelpro.capture.stand_in.marks import UNKNOWN, set_mark, tensors_among
from pytest_kernelpro.capture.stand_in.progress import Progress
from pytest_kernelpro.capture.stand_in.registered_kernels import RegisteredKernels
from pytest_kernelpro.capture.tensors import is_plain

_SINGULAR = torch.linalg.LinAlgError  # type: ignore[attr-defined]
_COPIES = ("aten::clone", "aten::_to_copy")
_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


class Operators:
    def __init__(self, progress: Progress, function_mode: Callable[[], AbstractContextManager[Any]]) -> None:
        self._progress, self._function_mode = progress, function_mode
        self.kernels = RegisteredKernels(self.pretending)
        # Whether the dispatcher has the mode switched off, to let it handle an operator.
        self._is_handling = False
        self._subclasses_are_heard = True
        # Given the new memory of each large copy or cast on the device.
        self.on_copy: Callable[[object], None] = lambda _: None

    @contextmanager
    def watching(self) -> Iterator[None]:
        outer, self._is_handling = self._is_handling, False
        try:
            with torch_adapter.operator_mode(self._handle):
                yield
        finally:
            self._is_handling = outer

    @contextmanager
    def pretending(self) -> Iterator[None]:
        """For the user's code that PyTorch calls back, with every mode switched off."""
        with ExitStack() as stack:
            if self._is_handling:
                stack.enter_context(dispatcher.with_function_modes(subclasses=self._subclasses_are_heard))
                stack.enter_context(self.watching())
            with self._function_mode():
                yield

    def _handle(self, operator: Any, args: _Args, kwargs: _Kwargs) -> Any:
        if is_compiling():
            return operator(*args, **kwargs)
        outer = self._is_handling, self._subclasses_are_heard
        self._is_handling, self._subclasses_are_heard = True, dispatcher.subclasses_are_heard()
        try:
            with torch_adapter.without_function_modes():
                return self._operate(operator, args, kwargs)
        finally:
            self._is_handling, self._subclasses_are_heard = outer

    def _operate(self, operator: Any, args: _Args, kwargs: _Kwargs) -> Any:
        inputs, name = tensors_among((*args, *kwargs.values())), dispatcher.full_name(operator)
        types = tuple(dict.fromkeys(type(tensor) for tensor in inputs if type(tensor) is not torch.Tensor))
        for handler in dispatcher.own_handlers(types, "__torch_dispatch__") if types and self.kernels.on_gpu else ():
            with self.kernels.calling(None), self.pretending():
                if (result := handler(operator, types, args, kwargs)) is not NotImplemented:
                    return result
        if (
            not self._progress.gpu_used
            or not name
            or (self.kernels.on_gpu is not False and self.kernels.runs_python(name))
        ):
            return operator(*args, **kwargs)
        if dispatcher.only_decomposes(operator):  # it arrives whole from inside another operator
            with self.watching():
                return dispatcher.decomposed(operator, args, kwargs)
        is_unknown = self._progress.is_unknown(inputs) and not skipped_work.takes_only_shapes(operator)
        if dispatcher.is_foreign(operator):
            result = operator(*args, **kwargs)
        elif self.kernels.on_gpu and self.kernels.overrides_pytorch and not dispatcher.has_kernel(name, "CPU"):
            result = operator(*args, **kwargs)  # made of others, as on a GPU, and those may be the library's
        else:
            with self.kernels.calling(False):
                result, is_unknown = self._run_or_leave_out(operator, args, kwargs, inputs, is_unknown)
            if name in _COPIES and self.kernels.on_gpu and is_plain(result) and result.nbytes >= LARGE_COPY_BYTES:
                self.on_copy(result.untyped_storage())
        if is_unknown and torch_adapter.moves_data(operator):
            self._progress.values_unknown = True
            set_mark(tensors_among([result, *dispatcher.written_arguments(operator, args, kwargs)]), UNKNOWN)
        return result

    def _run_or_leave_out(
        self, operator: Any, args: _Args, kwargs: _Kwargs, inputs: list[torch.Tensor], is_unknown: bool
    ) -> tuple[Any, bool]:
        """The result, and whether its values are unknown."""
        if is_unknown and dispatcher.takes_shape_from_values(operator) and self._shape_is_unknown(operator, inputs):
            self._progress.steered(sys._getframe())
        if skipped_work.is_large(operator, args, any_type=is_unknown):
            self._progress.values_unknown = True
            if (result := skipped_work.left_out(operator, args, kwargs, any_type=is_unknown)) is not None:
                return result, not skipped_work.gives_zeros(operator)
            self._progress.values_read = True
        try:
            return operator(*args, **kwargs), is_unknown
        except (RuntimeError, IndexError, ValueError) as error:
            # The CPU lacks the operator or the type, or values that nobody computed are no valid input.
            if not (isinstance(error, NotImplementedError) or (is_unknown and _may_be_about_values(error, inputs))):
                raise
            if (result := skipped_work.blank_result(operator, args, kwargs)) is None:
                raise
            return result, True

    def _shape_is_unknown(self, operator: Any, inputs: list[torch.Tensor]) -> bool:
        if torch_adapter.operator_name(operator) not in ("index", "masked_select"):
            return True
        return self._progress.is_unknown([mask for mask in inputs[1:] if mask.dtype == torch.bool])


def _may_be_about_values(error: Exception, inputs: list[torch.Tensor]) -> bool:
    return isinstance(error, _SINGULAR) or not all(tensor.is_floating_point() for tensor in inputs)
