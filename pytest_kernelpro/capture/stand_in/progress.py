"""How far one test has come on the pretended GPU, and what may have gone unseen."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.capture.stand_in.callers import users_frame
from pytest_kernelpro.capture.stand_in.marks import UNKNOWN, has_mark, set_mark


class Progress:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.start_test()

    def start_test(self) -> None:
        self.gpu_used = False
        # Set once a launch or a computation has been left out. The tensors that it concerns are marked.
        self.values_unknown = False
        self.values_read = False
        self.compile_skipped = self.host_code_left_out = False
        self.why_not_compiled = ""
        # Called in place of anything that needs the GPU, while a test runs that nobody asked to have gated.
        self.refuse: Callable[[], None] | None = None
        self.gaps: list[str] = []
        # The last error of an operator that a GPU might have had no trouble with.
        self.excused: BaseException | None = None
        self._anything_may_be_written = False
        self._call: FrameType | None = None
        self._call_launches, self._call_steered_at = False, ""

    def is_unknown(self, tensors: Sequence[Any]) -> bool:
        if self._anything_may_be_written and any(tensor.is_floating_point() for tensor in tensors):
            return True
        return has_mark(tensors, UNKNOWN)

    def launch_left_out(self, written: Sequence[Any] | None) -> None:
        self.values_unknown = self.gpu_used = True
        self._anything_may_be_written |= written is None
        set_mark(written or (), UNKNOWN)
        if self._enter_call(sys._getframe(1)):
            self._call_launches = True
            self._note_gap()

    def compile_left_out(self, why: str) -> None:
        self.compile_skipped, self.why_not_compiled = True, self.why_not_compiled or why

    def guessed(self, result: Any) -> Any:
        self.values_read = True
        return result

    def steered(self, frame: FrameType) -> None:
        """An unknown value has decided a branch or a size. In a call that launches, other launches may hang on it."""
        self.values_read = True
        frame = users_frame(frame)
        if self._enter_call(frame) and not self._call_steered_at:
            file = frame.f_code.co_filename
            self._call_steered_at = f"{self.project.relative(file) or file}:{frame.f_lineno}"
            self._note_gap()

    def is_test_code(self, frame: FrameType) -> bool:
        return self.project.role(frame.f_code.co_filename) == "test"

    def _enter_call(self, frame: FrameType) -> bool:
        """Find the call that the test is making. False in the test's own code."""
        call = None
        while not self.is_test_code(frame):
            if frame.f_back is None or frame.f_back.f_globals.get("__name__") in ("_pytest.python", "unittest.case"):
                break
            call, frame = frame, frame.f_back
        if call is not None and call is not self._call:
            self._call, self._call_launches, self._call_steered_at = call, False, ""
        return call is not None

    def _note_gap(self) -> None:
        if self._call_launches and self._call_steered_at:
            gap = f"what is launched may depend on values that no kernel computed, at {self._call_steered_at}"
            self.gaps += [] if gap in self.gaps else [gap]
