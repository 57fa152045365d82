"""Inside a worker: which of the project's lines a call runs, and which names it uses."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from pytest_kernelpro.capture.project import Project


class Survey:
    """It adds up over all the calls that it watches."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._lines: dict[str, set[int]] = defaultdict(set)
        self._codes: set[CodeType] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        outer = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(outer)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        file = frame.f_code.co_filename
        role = self._project.role(file)
        if role != "other" or "/torch/nn/modules/" in file:
            self._codes.add(frame.f_code)
        return self._on_line if role == "project" else None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            self._lines[frame.f_code.co_filename].add(frame.f_lineno)
        return self._on_line

    @property
    def lines(self) -> dict[str, list[int]]:
        return {str(self._project.relative(file)): sorted(lines) for file, lines in self._lines.items()}

    @property
    def names(self) -> set[str]:
        """With strings, which `getattr` may take."""
        return {name for code in self._codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
