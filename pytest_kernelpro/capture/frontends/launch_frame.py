"""Which call on the stack is the launch that a maintainer would edit."""

import ast
import functools
import inspect
import itertools
import linecache
from dataclasses import dataclass
from types import FrameType

_MACHINERY = ("torch", "triton", "pytest_kernelpro")
# What `kernel.run` takes beside the kernel's own arguments.
RUN_KEYWORDS = ("grid", "warmup")


@dataclass(frozen=True)
class LaunchFrame:
    frame: FrameType
    call: ast.Call | None
    # Whether PyTorch made the launch on the call's behalf, as it does for `wrap_triton`.
    through_torch: bool


def call_ending_at(tree: ast.AST, end: tuple[int, int] | None) -> ast.Call | None:
    """No two calls end at one place, while the start that Python gives for a method's call is not the node's."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return next((call for call in calls if (call.end_lineno, call.end_col_offset) == end), None)


def launch_frame(innermost: FrameType) -> LaunchFrame:
    through_torch = False
    frame: FrameType | None = innermost
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        through_torch |= package == "torch"
        if package not in _MACHINERY:
            call = _running_call(frame)
            if call is None or not _only_forwards(call, frame):
                return LaunchFrame(frame, call, through_torch)
        frame = frame.f_back
    return LaunchFrame(innermost, None, through_torch)


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> ast.Module:
    return ast.parse(text)


def _running_call(frame: FrameType) -> ast.Call | None:
    _, line, _, column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    try:
        tree = _parsed("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):  # the file has changed since it was imported
        return None
    return call_ending_at(tree, (line, column)) if line and column else None


def _only_forwards(call: ast.Call, frame: FrameType) -> bool:
    """`anything(..., *args, **kwargs)` with the function's own `args` and `kwargs`."""
    _, varargs, keywords = inspect.getargs(frame.f_code)
    passed = [ast.unparse(word) for word in call.keywords if word.arg not in RUN_KEYWORDS]
    return bool(call.args) and ast.unparse(call.args[-1]) == f"*{varargs}" and passed == [f"**{keywords}"]
