"""What travels from a test to the controller, as a JSON string on its report, so that xdist can carry it."""

import json
from dataclasses import dataclass, field
from typing import Any

import pytest

from pytest_kernelpro.gate.entry import Entry
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.model import TestResult

# In an xdist worker's output: results whose searches ran after the last test.
LATE_RESULTS = "kernelpro_late_results"


@dataclass(frozen=True)
class Borrowed:
    """The entry that a case with none of its own was compared with."""

    function: str
    launches: str


@dataclass(frozen=True)
class Message:
    result: TestResult
    test_file: str
    # By architecture; empty unless the baseline is to be updated.
    entries: dict[str, Entry] = field(default_factory=dict)
    params: dict[str, Any] | None = None
    usage_error: str = ""
    # Whether it has a skip or a gap, and the baseline records that.
    has_known_gaps: bool = False
    # In its file's baseline.
    name: str = ""
    borrowed: tuple[Borrowed, ...] = ()

    def attach_to(self, report: pytest.TestReport) -> None:
        report.kernelpro = json.dumps(self, default=vars)  # type: ignore[attr-defined]

    @classmethod
    def take_from(cls, report: pytest.TestReport) -> "Message | None":
        text = getattr(report, "kernelpro", None)
        return from_json(cls, json.loads(text)) if text else None
