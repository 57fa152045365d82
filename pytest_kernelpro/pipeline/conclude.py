"""The stages that follow a passing test, in order: check, compare with another commit, search."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from pytest_kernelpro.diagnose.rulebook import NOT_CHECKED, Rulebook
from pytest_kernelpro.errors import NotChecked, PatchError
from pytest_kernelpro.model import Candidate, Search, TestResult
from pytest_kernelpro.patch import changed_paths, read_source
from pytest_kernelpro.pipeline.check import Check
from pytest_kernelpro.pipeline.kernel_call import KernelCall
from pytest_kernelpro.settings import Settings


def conclude(check: Check, other_commit: Callable[[], Path], *, may_search: bool) -> TestResult:
    result, settings = check.run(), check.watch.settings
    if settings.against:
        result = _with_other_commit(result, check, other_commit)
    is_sound = not any(finding.blocks for finding in result.findings)
    if may_search and (settings.optimize or settings.candidate):
        result = _with_searches(result, check) if is_sound else _unsearched(result, "its test fails")
    return result


def with_verdict(result: TestResult, settings: Settings, rules: Rulebook) -> TestResult:
    """Apply --kernelpro-strict, and list the rules that fail the test."""
    findings = list(result.findings)
    recording = settings.update and result.outcome == "new"
    if settings.strict and result.outcome != "checked" and result.passed and not recording:
        message = f"the test is {result.outcome}: {'; '.join(result.reasons)}"
        findings[:0] = rules.waived([rules.failure(NOT_CHECKED, message)], settings.waive)
    blocked_by = tuple(dict.fromkeys(finding.code for finding in findings if finding.blocks))
    return dataclasses.replace(
        result, findings=tuple(findings), blocked_by=blocked_by, passed=result.passed and not blocked_by
    )


def _with_other_commit(result: TestResult, check: Check, other_commit: Callable[[], Path]) -> TestResult:
    from pytest_kernelpro.pipeline.against import time_against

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


def _unsearched(result: TestResult, why: str) -> TestResult:
    return dataclasses.replace(result, searches=(Search(result.id.rpartition("::")[2], f"not searched: {why}"),))


def _with_searches(result: TestResult, check: Check) -> TestResult:
    watch, settings = check.watch, check.watch.settings
    if settings.budget == 0 and not settings.candidate:
        return _unsearched(result, "the budget is 0")
    records = _to_search(check)
    if not records and not settings.optimize:
        return result
    if not records:
        if watch.environment.stand_in:
            return _unsearched(result, "a search has to run the kernel, which --kernelpro-target does not")
        if watch.used_fixture:
            return _unsearched(
                result, "the candidate changes none of its sources" if watch.calls else "it could not be profiled"
            )
        return _unsearched(
            result, "without the fixture only Triton launches are tuned; call it as kernelpro(fn, *args)"
        )

    from pytest_kernelpro.pipeline.optimise import Optimiser

    searches: list[Search] = []
    candidates: list[Candidate] = []
    for record in records:
        search, tried = Optimiser(check, record).run()
        searches.append(search)
        candidates += tried
    return dataclasses.replace(result, searches=tuple(searches), candidates=tuple(candidates))


def _to_search(check: Check) -> list[KernelCall]:
    """Each function once, on its slowest call, and the slowest function first."""
    watch = check.watch
    timed = sorted(watch.calls, key=lambda record: record.profile.median_us if record.profile else 0)
    records = list({record.name: record for record in timed}.values())
    records.sort(key=timed.index, reverse=True)
    if not watch.settings.candidate:
        return records
    concerned = [record for record in records if _is_concerned(check, record)]
    return (concerned or (records if watch.settings.optimize else []))[:1]


def _is_concerned(check: Check, record: KernelCall) -> bool:
    from pytest_kernelpro.pipeline.optimise import source_names

    try:
        diff = read_source(check.watch.environment.cwd / str(check.watch.settings.candidate))
        return bool(set(changed_paths(diff)) & set(source_names(check, record)))
    except (PatchError, NotChecked):
        return False
