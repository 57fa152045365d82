"""Entries of a baseline that the selected tests should have reached and did not: their verdicts, and their removal."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_kernelpro.diagnose.rulebook import NOT_REACHED, Rulebook
from pytest_kernelpro.gate import baseline
from pytest_kernelpro.gate.coverage import Coverage
from pytest_kernelpro.gate.entry import UNSETTLED, Baseline
from pytest_kernelpro.gate.gaps import Gap, GapKind
from pytest_kernelpro.gate.pairing import Pairing, function_of, launched
from pytest_kernelpro.hooks.message import Borrowed
from pytest_kernelpro.hooks.survey import FileSurvey
from pytest_kernelpro.hooks.verdict import with_verdict
from pytest_kernelpro.metrics import is_gpu
from pytest_kernelpro.model import TestResult
from pytest_kernelpro.settings import Settings

_GONE = "it is in the baseline, but its file has no such test; if that is intended, rerun with --kernelpro-update"
_UNMARKED = "it is in the baseline, but has no kernelpro marker or fixture; is the marker misspelt?"
_NEEDS_ALL = "it was recorded with --kernelpro-all, which this run lacks"
_MOST_NAMES = 3


@dataclass(frozen=True)
class Machine:
    gpu_arches: Sequence[str]
    cpu_arch: str

    @property
    def main_arches(self) -> Sequence[str]:
        return self.gpu_arches or [self.cpu_arch]

    @property
    def arches(self) -> list[str]:
        return [*self.gpu_arches, self.cpu_arch, UNSETTLED]


@dataclass(frozen=True)
class Unreached:
    """Of one file."""

    file: FileSurvey
    machine: Machine
    settings: Settings
    rules: Rulebook

    @cached_property
    def _pairing(self) -> Pairing:
        return Pairing(baseline.load(baseline.path_for(Path(self.file.path))), self.file.cases)

    def _gone(self, pairing: Pairing) -> list[tuple[str, str]]:
        """A file may have other cases on another machine, so only this one's are missed."""
        selected = set(self.file.selected)
        unclaimed = [(name, arch) for name, arch in pairing.unclaimed if name in selected]
        if self.file.is_orphan:
            return unclaimed
        if self.file.skipped:
            return []
        on_gpu = {function_of(name) for name, entries in pairing.stored.items() if any(map(is_gpu, entries))}
        return [
            (name, arch)
            for name, arch in unclaimed
            if arch in self.machine.arches and (arch != self.machine.cpu_arch or function_of(name) not in on_gpu)
        ]

    def _unmarked(self, pairing: Pairing) -> Iterator[tuple[str, str]]:
        for test in set(self.file.unwatched).intersection(self.file.selected):
            yield from pairing.places_of(test)

    def _skipped(self) -> Iterator[tuple[str, Coverage]]:
        gaps = [Gap.of(GapKind.SKIPPED, self.file.skipped)]
        names = {name for name, _ in self._pairing.unclaimed}.intersection(self.file.selected)
        for name in sorted(names) if self.file.skipped else ():
            yield name, Coverage(self._pairing.stored[name], self.machine.main_arches, gaps)

    def results(self, borrowed: Sequence[Borrowed]) -> Iterator[tuple[TestResult, bool]]:
        """One for each function and reason, and whether the baseline records it."""
        if self.file.skipped and self.settings.all and not self._pairing.stored:
            yield TestResult(self.file.id, "not-checked", reasons=(self.file.skipped,)), False
        skips: dict[bool, list[str]] = {True: [], False: []}
        for name, coverage in self._skipped():
            skips[self.settings.all and (self.settings.update or coverage.is_as_recorded)].append(name)
        for is_known, names in skips.items():
            reason = f"it is in the baseline, but was not collected: {self.file.skipped}"
            yield from ((result, is_known) for result in self._missed(names, reason, excused=is_known))
        if not self.settings.update:
            yield from ((result, False) for result in (*self._without_a_marker(), *self._without_a_case(borrowed)))

    def _without_a_marker(self) -> Iterator[TestResult]:
        entries = [(name, self._pairing.stored[name][arch]) for name, arch in self._unmarked(self._pairing)]
        for reason, unmarked in ((_UNMARKED, False), (_NEEDS_ALL, True)):
            yield from self._missed([name for name, e in entries if e.has_code and e.unmarked == unmarked], reason)

    def _without_a_case(self, borrowed: Sequence[Borrowed]) -> Iterator[TestResult]:
        heirs, lost = Counter(each.launches for each in borrowed), []
        for name, arch in self._gone(self._pairing):
            if (entry := self._pairing.stored[name][arch]).has_code:
                heirs[launches := launched(entry, arch)] -= 1
                lost += [name] if heirs[launches] < 0 else []
        # A new case that passed as another case's equal may be this one, fallen to the other's form.
        suspects = {each.function for each in borrowed}
        yield from self._missed([name for name in lost if function_of(name) in suspects], "", has_fallen=True)
        stored = baseline.path_for(Path(self.file.id)).as_posix()
        orphan = (
            f"{stored} is an orphan: there is no {self.file.id}. "
            "Move it along with its test file, or let --kernelpro-update remove it"
        )
        others = [name for name in lost if function_of(name) not in suspects]
        yield from self._missed(others, orphan if self.file.is_orphan else _GONE)

    def _missed(
        self, names: Sequence[str], reason: str, *, excused: bool = False, has_fallen: bool = False
    ) -> Iterator[TestResult]:
        by_function: dict[str, list[str]] = {}
        for name in sorted(set(names)):
            by_function.setdefault(function_of(name), []).append(name)
        for function, cases in by_function.items():
            more = f" and {len(cases) - _MOST_NAMES} more" if len(cases) > _MOST_NAMES else ""
            listed = ", ".join(cases[:_MOST_NAMES]) + more
            result = TestResult(
                f"{self.file.id}::{cases[0] if len(cases) == 1 else function}",
                "not-checked",
                reasons=(reason or _GONE,),
                notes=(f"this stands for {listed}",) if len(cases) > 1 else (),
            )
            if has_fallen:
                message = f"no case launches any more what the baseline has for {listed}"
                findings = [self.rules.failure(NOT_REACHED, message, kind="regression")]
                result = dataclasses.replace(result, findings=tuple(self.rules.waived(findings, self.settings.waive)))
            yield with_verdict(result, self.settings, self.rules, excused=excused or has_fallen)

    def recorded_skips(self) -> Baseline:
        """What an update adds."""
        skips = {name: coverage.updated({}, accept=True) for name, coverage in self._skipped() if self.settings.all}
        return {name: entries for name, entries in skips.items() if entries}

    def revised(self, stored: Baseline, dropped: list[str], *, is_finished: bool) -> Baseline:
        """With today's ids, and without the entries that a finished run misses, whose names go to `dropped`."""
        pairing = Pairing(stored, self.file.cases)
        if is_finished:
            unmarked = [(name, arch) for name, arch in self._unmarked(pairing) if not stored[name][arch].unmarked]
            places = {*self._gone(pairing), *unmarked}
            dropped += sorted({name for name, _ in places})
            kept = {
                name: {arch: entry for arch, entry in entries.items() if (name, arch) not in places}
                for name, entries in stored.items()
            }
            pairing = Pairing(kept, self.file.cases)
        return pairing.renamed(self.machine.arches)
