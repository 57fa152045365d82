"""Which of a run's kernels are searched, and in what order."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NoReturn

import torch

from pytest_kernelpro.capture.call import tensors_in
from pytest_kernelpro.capture.tensors import duplicate
from pytest_kernelpro.check.gating import Check
from pytest_kernelpro.check.kernel_call import KernelCall
from pytest_kernelpro.diagnose.rulebook import WRONG_RESULT
from pytest_kernelpro.errors import NotChecked, PatchError
from pytest_kernelpro.keys import without_parameters
from pytest_kernelpro.model import Candidate, Search, TestResult
from pytest_kernelpro.optimise.callers import Callers, Usage, function_of, recorded_usage
from pytest_kernelpro.optimise.given_diff import read_given
from pytest_kernelpro.optimise.run_budget import RunBudget, winnable_us
from pytest_kernelpro.patch import changed_paths
from pytest_kernelpro.report.files import slug
from pytest_kernelpro.wording import exception_line

# Of a function's calls, the one that ranks highest is searched: whether it has a journal, the time to win, its test.
Rank = tuple[bool, float, str]


@dataclass(frozen=True)
class Announcement:
    """What one of xdist's workers tells the others once its tests have run."""

    worker: str
    usage: dict[str, Usage]
    ranks: dict[str, Rank]


class _Waiting:
    """Meanwhile its inputs lie on the host, and leave the GPU to the later tests."""

    def __init__(self, check: Check, record: KernelCall, rank: Rank) -> None:
        self.check, self.record, self.rank = check, record, rank
        self._devices = {name: tensor.device for name, tensor in tensors_in(record.inputs).items() if tensor.is_cuda}
        record.inputs |= {name: duplicate(record.inputs[name], torch.device("cpu")) for name in self._devices}

    def search(
        self, run_budget: RunBudget, share: tuple[float, float], callers: Callers
    ) -> tuple[Search, list[Candidate]]:
        from pytest_kernelpro.optimise.optimiser import Optimiser

        record = self.record
        try:
            record.inputs |= {name: duplicate(record.inputs[name], device) for name, device in self._devices.items()}
        except RuntimeError as error:  # a later test has filled the GPU, or broken its context
            return Search(record.name, f"the search failed: {exception_line(error)}", ending="failed"), []
        try:
            return Optimiser(self.check, record, run_budget, share, callers).run()
        finally:
            record.inputs = {}


class Searches:
    """They wait until every test has run, so that each function is searched once and judged on all its tests."""

    # On a cluster's node, what serves another machine's search in place of one of its own.
    taken_over_by: ClassVar[Callable[[Check], NoReturn] | None] = None

    def __init__(self, run_budget: RunBudget) -> None:
        self._run_budget = run_budget
        self._usage: dict[str, Usage] = {}
        self._waiting: dict[str, _Waiting] = {}
        self._results: dict[str, TestResult] = {}
        # By test: the name of each function that it wants searched.
        self._wanted: dict[str, dict[str, str]] = {}

    @property
    def are_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, result: TestResult, check: Check) -> TestResult:
        """The result as it stands until `run_waiting`."""
        if Searches.taken_over_by:
            Searches.taken_over_by(check)
        settings, test = check.watch.settings, without_parameters(result.id)
        self._usage[test] = Usage.of(check) | self._usage.get(test, Usage())
        if not (settings.optimize or settings.candidate):
            return result
        records = _to_search(check)
        if why := _obstacle(result, check, records):
            search = Search(result.id.rpartition("::")[2], f"not searched: {why}", ending="not-searched")
            return dataclasses.replace(result, searches=(search,)) if settings.optimize else result
        self._results[result.id] = result
        self._wanted[result.id] = {function_of(check, record): record.name for record in records}
        for record in check.watch.calls:
            function, rank = function_of(check, record), _rank(check, record)
            rival = self._waiting.get(function)
            if any(record is each for each in records) and (rival is None or rank > rival.rank):
                self._waiting[function] = _Waiting(check, record, rank)
            else:
                record.inputs = {}
        return result

    def announcement(self, worker: str) -> Announcement:
        return Announcement(worker, self._usage, {function: each.rank for function, each in self._waiting.items()})

    def run_waiting(self, worker: str = "", others: Sequence[Announcement] = ()) -> Iterator[TestResult]:
        """Those with the most time to win go first, and get the most. Ctrl-C is raised after the last result."""
        everyone = [self.announcement(worker), *others]
        leads = {
            function: max((each.ranks[function], each.worker) for each in everyone if function in each.ranks)
            for function in self._waiting
        }
        own = {function: each for function, each in self._waiting.items() if leads[function][1] == worker}
        queue = sorted(own.items(), key=lambda item: -item[1].rank[1])
        usage = [pair for each in everyone for pair in each.usage.items()]
        usage += recorded_usage(queue[0][1].check.watch.environment.project.root) if queue else []
        self._waiting = {}
        interruption: KeyboardInterrupt | None = None
        while queue:
            share = self._run_budget.share([waiting.rank[1] for _, waiting in queue])
            function, waiting = queue.pop(0)
            summary = "the run was interrupted; the next resumes from what was judged"
            search, candidates = Search(waiting.record.name, summary, ending="failed"), list[Candidate]()
            try:
                if not interruption:
                    callers = Callers.of(waiting.check, waiting.record, usage)
                    search, candidates = waiting.search(self._run_budget, share, callers)
            except KeyboardInterrupt as error:
                interruption = error
            self._note(waiting.check.test_id, dataclasses.replace(search, function=function), candidates)
        for test, wanted in self._wanted.items():
            for function, name in wanted.items():
                if (lead := leads[function][0][2]) != test:
                    summary = f"searched once for all its tests, under {lead}"
                    self._note(test, Search(name, summary, function=function, led_by=lead))
            # Under --dist=each, only the worker that has searched speaks for a test.
            if self._results[test].searches:
                yield self._results[test]
        self._wanted, self._results = {}, {}
        if interruption:
            raise interruption

    def _note(self, test: str, search: Search, candidates: Sequence[Candidate] = ()) -> None:
        result = self._results[test]
        self._results[test] = dataclasses.replace(
            result, searches=(*result.searches, search), candidates=(*result.candidates, *candidates)
        )


def _rank(check: Check, record: KernelCall) -> Rank:
    """Times vary from run to run, and a search must find its journal and its prompts again."""
    journals = check.watch.environment.report_folder / "journal"
    has_journal = not check.watch.settings.candidate and any(journals.glob(f"{slug(check.test_id, record.name)}-*"))
    return has_journal, winnable_us(record.profile) if record.profile else 0.0, check.test_id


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
    from pytest_kernelpro.optimise.problem import source_names

    environment = check.watch.environment
    try:
        diff = read_given(environment.project.root, environment.cwd, str(check.watch.settings.candidate))
        return bool(set(changed_paths(diff)) & set(source_names(check, record)))
    except (PatchError, NotChecked):
        return False
