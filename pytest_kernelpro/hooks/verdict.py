"""From a passing test to its verdict."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from pytest_kernelpro import device_lock
from pytest_kernelpro.check.gating import Check
from pytest_kernelpro.diagnose.rulebook import NOT_CHECKED, Rulebook
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.model import TestResult
from pytest_kernelpro.settings import Settings


def result_of(check: Check, other_commit: Callable[[], Path]) -> TestResult:
    result = check.run()
    result = dataclasses.replace(result, notes=(*result.notes, *device_lock.notes_on_unlocked()))
    return _with_other_commit(result, check, other_commit) if check.watch.settings.against else result


def with_verdict(result: TestResult, settings: Settings, rules: Rulebook, *, excused: bool = False) -> TestResult:
    """Apply --kernelpro-strict unless its gaps are `excused`, and list the rules that fail the test."""
    findings = list(result.findings)
    recording = settings.update and result.outcome == "new"
    if settings.strict and result.outcome != "checked" and result.passed and not (recording or excused):
        message = f"the test is {result.outcome}: {'; '.join(result.reasons)}"
        findings[:0] = rules.waived([rules.failure(NOT_CHECKED, message)], settings.waive)
    blocked_by = tuple(dict.fromkeys(finding.code for finding in findings if finding.blocks))
    return dataclasses.replace(
        result, findings=tuple(findings), blocked_by=blocked_by, passed=result.passed and not blocked_by
    )


def _with_other_commit(result: TestResult, check: Check, other_commit: Callable[[], Path]) -> TestResult:
    from pytest_kernelpro.optimise.against import time_against

    watch = check.watch
    comparisons, findings = [], []
    gaps = [] if watch.calls else [f"it made no call that can be timed against {watch.settings.against}"]
    for record in watch.calls:
        try:
            comparison, finding = time_against(check, record, other_commit())
        except NotChecked as gap:
            gaps.append(str(gap))
            continue
        comparisons.append(comparison)
        findings += watch.environment.rules.waived([finding] if finding else [], watch.settings.waive)
    return dataclasses.replace(
        result,
        outcome="partly-checked" if gaps and result.outcome == "checked" else result.outcome,
        reasons=(*result.reasons, *gaps),
        against=tuple(comparisons),
        findings=(*findings, *result.findings),
    )
