"""Who is asking: PyTorch hears the truth about the GPU, and checks are looked for in the user's own code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

# These parts of PyTorch only ask on the user's behalf, and start no GPU.
_PROBES = ("torch.testing._internal", "torch.utils._triton", "torch.amp.autocast_mode")
_COMPILERS = ("torch._inductor", "torch._dynamo.device_interface", "torch._dynamo.variables.torch")
_is_compiling = ContextVar("is_compiling", default=False)
_MACHINERY = {"torch", "triton", "numpy", "_pytest", "unittest", "contextlib", "pytest_kernelpro"}


def _module(frame: FrameType) -> str:
    # Code that a compiler wrote for the user, as Helion does, is loaded as if it were a part of Inductor.
    return str(frame.f_globals.get("__name__")).removeprefix("torch._inductor.runtime.compile_tasks.")


def is_torch_itself(frame: FrameType) -> bool:
    module = _module(frame)
    told = (*_PROBES, *_COMPILERS) if is_compiling() else _PROBES
    return module.partition(".")[0] == "torch" and not module.startswith(told)


def is_compiling() -> bool:
    return _is_compiling.get()


@contextmanager
def compilers_hear_the_target() -> Iterator[None]:
    outer = _is_compiling.set(True)
    try:
        yield
    finally:
        _is_compiling.reset(outer)


def users_frame(frame: FrameType) -> FrameType:
    """The innermost that is a test's or a library's."""
    while frame.f_back and _module(frame).partition(".")[0] in _MACHINERY:
        frame = frame.f_back
    return frame
