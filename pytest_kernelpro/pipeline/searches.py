"""Which of a run's kernels are searched, and in what order."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NoReturn

from pytest_kernelpro.diagnose.rulebook import WRONG_RESULT
from pytest_kernelpro.errors import NotChecked, PatchError
from pytest_kernelpro.model import Search, TestResult
from pytest_kernelpro.patch import changed_paths, read_diff
from pytest_kernelpro.pipeline.allowance import Allowance, winnable_us
from pytest_kernelpro.pipeline.check import Check
from pytest_kernelpro.pipeline.kernel_call import KernelCall


@dataclass
class _Waiting:
    check: Check
    record: KernelCall

    @property
    def winnable_us(self) -> float:
        return winnable_us(self.record.profile) if self.record.profile else 0.0


class Searches:
    """With a limit on the whole run, searches wait until every kernel is profiled, so that it can be shared out."""

    # On a cluster's node, what serves another machine's search in place of one of its own.
    taken_over_by: ClassVar[Callable[[Check], NoReturn] | None] = None

    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._waiting: list[_Waiting] = []
        self._results: dict[str, TestResult] = {}

    def add(self, result: TestResult, check: Check) -> TestResult:
        """The result, with its searches unless they have to wait."""
        if Searches.taken_over_by:
            Searches.taken_over_by(check)
        settings = check.watch.settings
        if not (settings.optimize or settings.candidate):
            return result
        records = _to_search(check)
        if why := _obstacle(result, check, records):
            search = Search(result.id.rpartition("::")[2], f"not searched: {why}")
            return dataclasses.replace(result, searches=(search,)) if settings.optimize else result
        self._results[result.id] = result
        self._waiting += [_Waiting(check, record) for record in records]
        return result if self._allowance.is_limited else next(self.run_waiting())

    def run_waiting(self) -> Iterator[TestResult]:
        """Those with the most time to win go first, and get the most."""
        if not self._waiting:
            return
        from pytest_kernelpro.pipeline.optimise import Optimiser

        self._waiting.sort(key=lambda waiting: -waiting.winnable_us)
        while self._waiting:
            share = self._allowance.share([waiting.winnable_us for waiting in self._waiting])
            waiting = self._waiting.pop(0)
            search, candidates = Optimiser(waiting.check, waiting.record, self._allowance, share).run()
            result = self._results.pop(waiting.check.test_id)
            result = dataclasses.replace(
                result, searches=(*result.searches, search), candidates=(*result.candidates, *candidates)
            )
            if any(other.check is waiting.check for other in self._waiting):
                self._results[result.id] = result
            else:
                yield result


def _obstacle(result: TestResult, check: Check, records: list[KernelCall]) -> str:
    watch = check.watch
    if WRONG_RESULT in result.blocked_by:
        return "it is wrong as it is"
    if watch.settings.budget == 0 and not watch.settings.candidate:
        return "the budget is 0"
    if records:
        return ""
    if watch.environment.stand_in:
        return "a search has to run the kernel, which --kernelpro-target does not"
    if watch.used_fixture:
        return "it could not be profiled"
    return "without the fixture only Triton launches are tuned; call it as kernelpro(fn, *args)"


def _to_search(check: Check) -> list[KernelCall]:
    """Each function once, on its slowest call."""
    watch = check.watch
    timed = sorted(watch.calls, key=lambda record: record.profile.median_us if record.profile else 0)
    records = list({record.name: record for record in timed}.values())[::-1]
    if not watch.settings.candidate:
        return records
    concerned = [record for record in records if _is_concerned(check, record)]
    return (concerned or (records if watch.settings.optimize else []))[:1]


def _is_concerned(check: Check, record: KernelCall) -> bool:
    from pytest_kernelpro.pipeline.problem import source_names

    try:
        diff = read_diff(check.watch.environment.cwd / str(check.watch.settings.candidate))
        return bool(set(changed_paths(diff)) & set(source_names(check, record)))
    except (PatchError, NotChecked):
        return False
