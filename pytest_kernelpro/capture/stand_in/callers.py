"""Who is asking: PyTorch hears the truth about the GPU, and checks are looked for in the user's own code."""

from types import FrameType

# These parts of PyTorch only ask on the user's behalf, and start no GPU.
_PROBES = ("torch.testing._internal", "torch.utils._triton", "torch.amp.autocast_mode")
_MACHINERY = {"torch", "triton", "numpy", "_pytest", "unittest", "contextlib", "pytest_kernelpro"}


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_torch_itself(frame: FrameType) -> bool:
    module = _module(frame)
    return module.partition(".")[0] == "torch" and not module.startswith(_PROBES)


def users_frame(frame: FrameType) -> FrameType:
    """The innermost that is a test's or a library's."""
    while frame.f_back and _module(frame).partition(".")[0] in _MACHINERY:
        frame = frame.f_back
    return frame
