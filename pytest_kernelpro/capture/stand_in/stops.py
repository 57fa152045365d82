"""Telling a test that stopped for want of a GPU from one that failed."""

import dis
import traceback
from types import TracebackType

import torch

from pytest_kernelpro.capture import dispatcher_adapter
from pytest_kernelpro.capture.frontends import triton_adapter
from pytest_kernelpro.capture.stand_in.callers import users_frame
from pytest_kernelpro.capture.stand_in.progress import Progress
from pytest_kernelpro.errors import NeedsGpu, NeedsTimings

_FROM_VALUES = (AssertionError, ArithmeticError, IndexError, ValueError, RuntimeError)
_DRIVER_FILE = "libcuda"
_PYTEST_RAISES = ("_pytest.raises", "_pytest.python_api")


def is_for_want_of_a_gpu(progress: Progress, error: BaseException, *, native_launches: bool) -> bool:
    """Whether a test that ended with this error might have passed on a GPU."""
    if triton_adapter.raised_by_triton(error):
        return bool(triton_adapter.state.problem)
    if isinstance(error, NeedsGpu | NeedsTimings | torch.AcceleratorError) or error is progress.excused:
        return True
    if dispatcher_adapter.is_missing_from_this_build(error) or _is_from_cuda_itself(error):
        return True
    # It may be about what was compiled, or say that nothing was.
    if progress.compile_skipped and (
        isinstance(error, AssertionError) or type(error).__module__ == "torch._dynamo.exc"
    ):
        return True
    if progress.host_code_left_out and _is_from_pytest_raises(error):
        return True
    if isinstance(error, OSError | ImportError):
        return _DRIVER_FILE in str(error)
    from_values = isinstance(error, _FROM_VALUES) or not isinstance(error, Exception)  # the last: pytest.fail
    return progress.gpu_used and from_values and (progress.values_read or native_launches or _is_from_extension(error))


def _is_from_cuda_itself(error: BaseException) -> bool:
    module = str(last.tb_frame.f_globals.get("__name__")) if (last := _raised_at(error)) else ""
    return isinstance(error, AssertionError | RuntimeError) and module.startswith(("torch.cuda", "torch.accelerator"))


def _is_from_pytest_raises(error: BaseException) -> bool:
    """The test waited for an error that did not come."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(
        frame.f_globals.get("__name__") in _PYTEST_RAISES and frame.f_code.co_name == "__exit__" for frame in frames
    )


def _raised_at(error: BaseException) -> TracebackType | None:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last


def is_from_native_code(error: BaseException) -> bool:
    last = _raised_at(error)
    return last is not None and "CALL" in dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]


def _is_from_extension(error: BaseException) -> bool:
    """C++ that the user's code called, and that found its tensors on the CPU or no device to launch on."""
    last = _raised_at(error)
    is_users = last is not None and users_frame(last.tb_frame) is last.tb_frame
    return type(error) is RuntimeError and is_users and is_from_native_code(error)
