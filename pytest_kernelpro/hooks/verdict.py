"""From a passing test to its verdict."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_kernelpro import device_lock
from pytest_kernelpro.check.gating import Check
from pytest_kernelpro.check.watch import Watch
from pytest_kernelpro.diagnose.rulebook import NOT_CHECKED, Rulebook
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.gate.coverage import Coverage
from pytest_kernelpro.gate.entry import UNSETTLED
from pytest_kernelpro.gate.gaps import Gap, GapKind
from pytest_kernelpro.model import TestOutcome, TestResult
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


def is_left_alone(result: TestResult, gaps: Sequence[Gap], watch: Watch | None) -> bool:
    """Whether a test with no marker and no baseline has ended with no sign of a kernel."""
    if not result.passed:
        return not (watch and watch.recorder.sightings)
    return [gap.kind for gap in gaps] == [GapKind.NOTHING_SEEN] and not result.findings


def with_coverage(
    result: TestResult, coverage: Coverage, settings: Settings, rules: Rulebook, *, marked: bool, may_fail: bool
) -> tuple[TestResult, bool]:
    """Its verdict, and whether it has gaps that the baseline records. `may_fail` is for an xfail."""
    if UNSETTLED in coverage.recorded and not settings.update and result.passed:
        reason = "a merge has left two versions of its baseline, or only part of one; rerun with --kernelpro-update"
        outcome: TestOutcome = "not-checked" if result.outcome == "not-checked" else "partly-checked"
        result = dataclasses.replace(result, outcome=outcome, reasons=(reason,))
        return with_verdict(result, dataclasses.replace(settings, strict=True), rules), False
    # A fault of the plugin's, or a failure to time another commit, is no gap that a baseline can record.
    may_have_gaps = settings.all and bool(coverage.gaps) and set(result.reasons) <= set(coverage.gaps)
    is_known = may_have_gaps and (settings.update or coverage.is_as_recorded)
    has_lost_nothing = may_have_gaps and (may_fail or not marked) and not coverage.is_lost
    excused = is_known or has_lost_nothing or (may_fail and not may_have_gaps)
    return with_verdict(result, settings, rules, excused=excused), is_known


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
