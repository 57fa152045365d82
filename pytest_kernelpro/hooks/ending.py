"""How a run ended: all that went wrong and that no test's own result shows."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import pytest

from pytest_kernelpro.model import RunEnding, TestResult
from pytest_kernelpro.wording import counted

_CLEAN = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class Ending:
    def __init__(self) -> None:
        self._uncollected: dict[str, None] = {}
        # By test, the first phase that failed.
        self.failures: dict[str, str] = {}
        self._interruption = ""
        # By Ctrl-C, after which nothing more should be sent anywhere.
        self.is_cancelled = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._uncollected[report.nodeid or "the root folder"] = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.failures.setdefault(report.nodeid, report.when or "call")

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """Also for pytest.exit, whose status may be 0."""
        self.is_cancelled = excinfo.type is KeyboardInterrupt
        why = " ".join(str(excinfo.value).split())
        self._interruption = f"the run was interrupted: {why}" if why else "the run was interrupted"

    def with_late_failure(self, result: TestResult) -> TestResult:
        """A result is made when the test's function returns, and knows of no subtest or teardown."""
        if not result.passed or result.id not in self.failures:
            return result
        what = "its teardown" if self.failures[result.id] == "teardown" else "a subtest"
        return dataclasses.replace(result, passed=False, reasons=(*result.reasons, f"{what} failed"))

    def of(self, session: pytest.Session, results: Mapping[str, TestResult], errors: Sequence[str]) -> RunEnding:
        status, problems = int(session.exitstatus), [*errors, *self._problems(session, results)]
        is_explained = bool(problems) or not all(result.passed for result in results.values())
        if status == pytest.ExitCode.INTERNAL_ERROR or not (status in _CLEAN or is_explained):
            problems.append(f"pytest exited with {status}; its output says why")
        return RunEnding(status, tuple(problems))

    def _problems(self, session: pytest.Session, results: Mapping[str, TestResult]) -> Iterator[str]:
        if self._uncollected:
            yield f"{_some(list(self._uncollected))} could not be collected"
        if others := sorted(self.failures.keys() - results.keys() - self._uncollected.keys()):
            yield f"{counted(len(others), 'test')} with no result here failed: {_some(others)}"
        if self._interruption:
            yield self._interruption
        elif session.shouldfail:
            yield f"the run was cut short: {session.shouldfail}"
