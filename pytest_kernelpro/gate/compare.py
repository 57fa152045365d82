"""Comparing what a test ran with its baseline, by meaning."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pytest_kernelpro.diagnose.rulebook import NOT_REACHED, Rulebook, Subject
from pytest_kernelpro.gate.entry import READER, Entry, Form, Recorded
from pytest_kernelpro.gate.gaps import Gap, GapKind
from pytest_kernelpro.model import CallLaunches, Finding, Kernel, Reading, Upgrade, Value

# No other configuration would change these.
_OF_EVERY_BUILD = ("sizes", "copies")
# The first release took a bulk store for a load, so what it recorded of these is no yardstick for such a kernel.
_OF_ACCESSES = ("load_bits", "store_bits", "async_copies", "async_sites", "tile_copies", "wide_loops", "narrow_loops")


@dataclass
class GateResult:
    findings: list[Finding] = field(default_factory=list)
    improvements: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Why something has not been compared.
    gaps: list[Gap] = field(default_factory=list)
    # Kernels of the baseline that this run could not have seen, which an update must keep.
    out_of_sight: list[str] = field(default_factory=list)
    compared: int = 0
    # Notes on what the baseline lacks and can do without. An update makes them void.
    unrecorded: list[str] = field(default_factory=list)
    # For each kernel that was compared.
    verdicts: dict[str, Literal["worse", "better", "same"]] = field(default_factory=dict)
    upgrades: list[Upgrade] = field(default_factory=list)


@dataclass(frozen=True)
class Gate:
    """For one test on one architecture."""

    rules: Rulebook
    arch: str
    # Why this run could not have seen a recorded kernel; empty if it would have.
    excuse: Callable[[str, Recorded], str]
    # What an autotuned kernel's other configurations compile to.
    alternatives: Callable[[str], Iterator[Reading]]

    def compare(
        self, baseline: Entry, kernels: Sequence[Kernel], calls: Sequence[CallLaunches], toolchain: dict[str, str]
    ) -> GateResult:
        result = GateResult()
        current: dict[str, list[Kernel]] = {}
        for kernel in kernels:
            current.setdefault(kernel.name, []).append(kernel)
        new = [name for name in current if name not in baseline.kernels]
        for name, recorded in baseline.kernels.items():
            if name not in current and (excuse := self.excuse(name, recorded)):
                result.gaps.append(Gap.of(GapKind.OUT_OF_SIGHT, f"{name} is in the baseline, but {excuse}", name))
                result.out_of_sight.append(name)
        gone = [name for name in baseline.kernels if name not in current and name not in result.out_of_sight]
        successors = self._successors({name: baseline.kernels[name] for name in gone}, {n: current[n] for n in new})
        for name, recorded in baseline.kernels.items():
            if (now := successors.get(name, name)) in current:
                worse, better = len(result.findings), len(result.improvements)
                self._compare_kernel(recorded, current[now], result)
                result.verdicts[now] = (
                    "worse" if result.findings[worse:] else "better" if result.improvements[better:] else "same"
                )
                if now != name:
                    result.notes.append(f"{now} was compared with {name}, which it seems to replace")
            elif name in gone and not all(_is_incidental(recorded.origin, form.traits) for form in recorded.forms):
                message = f"{name} is in the baseline for {self.arch}, but the test no longer runs it"
                result.findings.append(self.rules.failure(NOT_REACHED, message, kind="regression", subject=name))
        for name in new:
            first = current[name][0]
            if name not in successors.values():
                # The first reader passed over templates and ifuncs, which must not make an old baseline incomplete.
                unseen_before = first.origin == "cpu" and READER not in baseline.toolchain
                minor = first.origin == "library" or unseen_before or _is_incidental(first.origin, first.reading.traits)
                text = f"{name} is not in the baseline for {self.arch}; add it with --kernelpro-update"
                if minor:
                    result.unrecorded.append(text)
                else:
                    result.gaps.append(Gap.of(GapKind.UNRECORDED, text, name))
        self._compare_calls(baseline, calls, result)
        if changes := _toolchain_changes(baseline.toolchain, toolchain):
            note = f"the toolchain has changed since the baseline: {changes}"
            result.findings = [dataclasses.replace(finding, note=note) for finding in result.findings]
            result.upgrades = [Upgrade(changes, name, self.arch, verdict) for name, verdict in result.verdicts.items()]
        return result

    def _regressions(self, name: str, was: Form | Reading, now: Form | Reading) -> list[Finding]:
        """A trait that one side lacks, because an earlier release recorded it, counts as unchanged."""
        seen = now if isinstance(now, Reading) else Reading({})
        was_misread = now.traits.get("bulk_stores") and "bulk_stores" not in was.traits
        known = {name: value for name, value in was.traits.items() if not (was_misread and name in _OF_ACCESSES)}
        before, after = Reading(now.traits | known), dataclasses.replace(seen, traits=was.traits | now.traits)
        return self.rules.regressions(Subject.of(name, self.arch, before), Subject.of(name, self.arch, after))

    def _successors(self, gone: dict[str, Recorded], new: dict[str, list[Kernel]]) -> dict[str, str]:
        """Pair vanished names with new ones, most alike first. A fall back to library kernels is no rename."""
        pairs = sorted(
            (_difference(recorded.forms[0], kernels[0].reading), old, name)
            for old, recorded in gone.items()
            for name, kernels in new.items()
            if kernels[0].origin != "library"
            and not _is_empty(kernels[0].origin, kernels[0].reading.traits)
            and not _is_empty(recorded.origin, recorded.forms[0].traits)
        )
        successors: dict[str, str] = {}
        for _, old, name in pairs:
            if old not in successors and name not in successors.values():
                successors[old] = name
        return successors

    def _compare_kernel(self, recorded: Recorded, builds: list[Kernel], result: GateResult) -> None:
        name, readings = builds[0].name, [build.reading for build in builds]
        result.compared += 1
        if len(readings) == len(recorded.forms) == 1 and self._is_unchanged(name, recorded.forms[0], readings[0]):
            return
        # Every recorded form must live on in some build. Unless builds were added, none may be worse than all forms.
        forms = list({str(sorted(form.traits.items())): form for form in recorded.forms}.values())
        # A GPU shows only those builds of an extension's kernel that ran.
        lost = [] if recorded.origin == "extension" != builds[0].origin else [(form, readings) for form in forms]
        if len(builds) <= recorded.builds:
            lost += [
                (min(forms, key=lambda form: _difference(form, reading)), [reading])
                for reading in readings
                if all(self._regressions(name, form, reading) for form in forms)
            ]
        findings = {finding.code: finding for finding in self._by_signature(recorded, builds)}
        for form, options in lost:
            if all(self._regressions(name, form, reading) for reading in options) and not self._could_win(
                builds[0], form
            ):
                nearest = min(options, key=lambda reading: _difference(form, reading))
                findings |= {finding.code: finding for finding in self._regressions(name, form, nearest)}
        result.findings += findings.values()
        if not findings:
            for reading in readings:
                self._note_improvement(name, forms, reading, result)

    def _by_signature(self, recorded: Recorded, builds: list[Kernel]) -> Iterator[Finding]:
        """A build that is launched as before may not become worse, even if another one has always been as bad."""
        for build in builds if len(builds) > 1 else ():
            own = (form for form in recorded.forms if form.signature and form.signature == build.signature)
            verdicts = [self._regressions(build.name, form, build.reading) for form in own]
            # Builds that differ only in what a signature leaves out cannot be told apart.
            if verdicts and all(verdicts) and sum(each.signature == build.signature for each in builds) == 1:
                yield from verdicts[0]

    def _is_unchanged(self, name: str, form: Form, reading: Reading) -> bool:
        """The usual case, for which the rules need to run only once."""
        return form.traits == reading.traits and not self._regressions(name, form, reading)

    def _could_win(self, kernel: Kernel, form: Form) -> bool:
        """Another autotune winner is no regression while a configuration as good as the old one is still offered."""
        of_all = {name: value for name, value in kernel.reading.traits.items() if name in _OF_EVERY_BUILD}
        others = (Reading(reading.traits | of_all) for reading in self.alternatives(kernel.name))
        return any(not self._regressions(kernel.name, form, reading) for reading in others)

    def _note_improvement(self, name: str, forms: Sequence[Form], reading: Reading, result: GateResult) -> None:
        undone = [self._regressions(name, reading, form) for form in forms]
        if all(undone):
            better = f"{name} is better than its baseline on {self.arch} ({', '.join(f.name for f in undone[0])})"
            result.improvements.append(f"{better}; lock that in with --kernelpro-update")

    def _compare_calls(self, baseline: Entry, calls: Sequence[CallLaunches], result: GateResult) -> None:
        gone = [name for name in baseline.calls if name not in {call.name for call in calls}]
        for call in sorted(calls, key=lambda call: not call.reading.traits["launches"]):  # these are the likelier heirs
            name = call.name if call.name in baseline.calls or not gone else gone.pop(0)
            if name not in baseline.calls:
                result.unrecorded.append(
                    f"the launches of {call.name} are not in the baseline; add them with --kernelpro-update"
                )
                continue
            result.compared += 1
            form = Form(baseline.calls[name])
            findings = self._regressions(call.name, form, call.reading)
            result.findings += findings
            if not findings and form.traits != call.reading.traits:
                self._note_improvement(call.name, [form], call.reading, result)


def _is_incidental(origin: str, traits: dict[str, Value]) -> bool:
    """Library kernels come and go with harmless edits; only their matrix work has to stay.

    So do a built file's functions that have no loop, and kernels that do nothing.
    """
    if origin == "cpu":
        return not (traits.get("vector_loops") or traits.get("scalar_loops"))
    return (origin == "library" and traits.get("tensor_cores") == "none") or _is_empty(origin, traits)


def _is_empty(origin: str, traits: dict[str, Value]) -> bool:
    """As the kernel that CUB's header adds to every file."""
    does_nothing = {"load_bits": 0, "store_bits": 0, "tensor_cores": "none"}
    return origin == "cuda" and does_nothing.items() <= traits.items() and traits.get("atomics", "none") == "none"


def _difference(form: Form, reading: Reading) -> int:
    return sum(reading.traits.get(trait) != value for trait, value in form.traits.items())


def _toolchain_changes(was: dict[str, str], now: dict[str, str]) -> str:
    changes = [
        f"{tool} {was[tool]} -> {now[tool]}" for tool in sorted(was.keys() & now.keys()) if was[tool] != now[tool]
    ]
    return ", ".join(changes)
