"""After a test has run: diagnose what it ran, and gate that against its baseline."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from pytest_kernelpro.capture.frontends import triton_adapter
from pytest_kernelpro.check.diagnosis import advice_on, diagnosed, why_not_counted
from pytest_kernelpro.check.environment import CPU_ARCH
from pytest_kernelpro.check.kernel_call import NOT_YET_READ
from pytest_kernelpro.check.watch import Watch
from pytest_kernelpro.diagnose.rulebook import NO_CODE, Subject, ranked
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.gate.compare import Gate, GateResult
from pytest_kernelpro.gate.entry import READER, READER_VERSION, Entry, Recorded, entry_of, with_launch_traits
from pytest_kernelpro.gate.gaps import Gap, GapKind, left_after_update
from pytest_kernelpro.metrics import is_gpu
from pytest_kernelpro.model import CallLaunches, Finding, Reading, TestOutcome, TestResult

_NOT_RECORDED = "what it runs is not in the baseline; record it with --kernelpro-update"
_LEFT_TO_THE_SEARCH = "`kernelpro tell --ask` reads them only for its prompts"
_NOTHING_SEEN = (
    "no kernel of the project was seen. For library kernels or PyTorch code use the kernelpro fixture or region(); "
    "for C or C++, name the built file with binaries="
)


@dataclass
class Check:
    """Run it once, with `run()`."""

    test_id: str
    watch: Watch
    baseline: dict[str, Entry]
    # Where and why the test stopped early, for want of a GPU.
    stopped: str = ""
    # Runs the test once more, and gives what its calls launched then.
    launches_when_warm: Callable[[], list[CallLaunches] | None] = lambda: None
    # By architecture: what --kernelpro-update records.
    entries: dict[str, Entry] = field(default_factory=dict)
    is_done: bool = False
    # The reasons for its outcome.
    gaps: list[Gap] = field(default_factory=list)
    # If given, the regressions that an update accepts stay among the findings, waived for this reason.
    accepted_because: str = ""
    # For a test with no baseline: given what it ran on an architecture, another case's entry that launched the same.
    lookalike: Callable[[Entry, str], Entry | None] = lambda *_: None

    def run(self) -> TestResult:
        watch, rules = self.watch, self.watch.environment.rules
        gaps = self._compile_unreached() if self.stopped and not triton_adapter.state.problem else []
        watch.profile_launches()
        self.inspection = inspection = watch.inspect()
        self.calls = [
            call for call in watch.recorder.calls() if call.reading.traits["launches"] or self._counts(call.arch)
        ]
        gaps += [Gap.of(GapKind.UNREAD, text) for text in (*watch.recorder.gaps, *inspection.gaps)]
        gaps += self._blind_spots()
        for record in watch.calls:
            record.place_on_roofline(inspection.kernels, may_round=watch.settings.precision not in (None, "fp32"))
            if record.profile and record.device.type == "cuda":
                why = why_not_counted(record.profile, watch.settings, rules, asked=watch.used_fixture)
                why = why or (_LEFT_TO_THE_SEARCH if watch.settings.is_a_later_round else NOT_YET_READ)
                record.profile = dataclasses.replace(record.profile, why_no_counters=why)

        if not self.baseline:
            found = {arch: self.lookalike(self._entry(arch), arch) for arch in dict.fromkeys(self._arches_seen())}
            self.baseline = {arch: entry for arch, entry in found.items() if entry}
        gates = self._gate()
        if not watch.used_fixture and any(
            f.subject in {c.name for c in self.calls} for g in gates.values() for f in g.findings
        ):
            # A first call may fill caches that an earlier test had filled when the baseline was recorded.
            self.calls = self.launches_when_warm() or self.calls
            gates = self._gate()
        regressions = [finding for gate in gates.values() for finding in gate.findings]
        gaps += [gap for gate in gates.values() for gap in gate.gaps]
        notes = [*watch.notes, *(note for record in watch.calls for note in record.notes)]
        notes += [note for gate in gates.values() for note in gate.notes]
        accepted: list[Finding] = []
        if watch.settings.update:
            if self.accepted_because:
                accepted = [dataclasses.replace(finding, waived=self.accepted_because) for finding in regressions]
            notes += [f"accepted: {finding.code} {finding.message}" for finding in regressions]
            regressions, gaps = [], left_after_update(gaps)
        else:
            notes += [note for gate in gates.values() for note in gate.unrecorded]

        failures = [*watch.findings, *self._missing_code(), *self._unmet_expectations(gaps), *regressions]
        findings = ranked([*rules.waived(failures, watch.settings.waive), *accepted])
        outcome, self.gaps = self._outcome(gates, gaps, bool(regressions))
        self._record(gates)
        self.is_done = True
        if (stand_in := watch.environment.stand_in) and stand_in.gpu_used:
            notes.append(f"compiled for {', '.join(stand_in.targets)} and not run: results were not checked")
        result = TestResult(
            id=self.test_id,
            outcome=outcome,
            reasons=tuple(dict.fromkeys(map(str, self.gaps))),
            notes=tuple(dict.fromkeys(notes)),
            improvements=()
            if watch.settings.update
            else tuple(dict.fromkeys(i for g in gates.values() for i in g.improvements)),
            upgrades=tuple(upgrade for gate in gates.values() for upgrade in gate.upgrades),
            findings=tuple(findings),
            kernels=tuple(inspection.kernels),
            calls=tuple(self.calls),
            profiles=tuple(record.profile for record in watch.calls if record.profile),
        )
        return diagnosed(result, rules, watch.settings.waive)

    def _compile_unreached(self) -> list[Gap]:
        recorder, gaps = self.watch.recorder, []
        for arch in self.watch.environment.gpu_arches[:1]:
            for name, recorded in self.baseline.get(arch, Entry()).kernels.items():
                reached = [s.signature for s in recorder.sightings if (s.symbol, s.arch) == (name, arch)]
                for form in recorded.forms if len(reached) < recorded.builds else ():
                    if form.signature and form.signature not in reached:
                        try:
                            scope = recorder.scope(name, counted=False) if recorder.has_scopes else nullcontext()
                            with recorder.recording(), scope:
                                triton_adapter.launch_from_signature(form.signature)
                        except NotChecked as gap:
                            gaps.append(Gap.of(GapKind.UNREAD, f"{name} was not reached, and {gap}", name))
        return gaps

    def _blind_spots(self) -> list[Gap]:
        environment, spots = self.watch.environment, []
        # Built files are read whole, so it does not matter how far the test got.
        all_from_files = self.inspection.has_cuda_binaries and not self.watch.recorder.sightings
        if self.stopped and not all_from_files:
            spots.append(Gap.of(GapKind.STOPPED, f"with no GPU the test stopped early, {self.stopped}"))
        if environment.stand_in and environment.stand_in.compile_skipped:
            why = environment.stand_in.why_not_compiled
            text = f"what torch.compile generates can only be checked on the device itself: {why}"
            spots.append(Gap.of(GapKind.BLIND, text, "torch.compile"))
        problems = {"triton": triton_adapter.state.problem, "cupti": environment.tracer_problem}
        return spots + [Gap.of(GapKind.BLIND, text, tool) for tool, text in problems.items() if text]

    def _counts(self, arch: str) -> bool:
        """Whether this run sees a call's launches. If not, a call with none says nothing."""
        return not (is_gpu(arch) and (self.watch.environment.stand_in or self.watch.environment.tracer_problem))

    def _arches_seen(self) -> list[str]:
        return [*(kernel.arch for kernel in self.inspection.kernels), *(call.arch for call in self.calls)]

    def _arches(self) -> list[str]:
        """Those that this run has seen code for, or that it would have."""
        seen = self._arches_seen()
        expected = [arch for arch in self.baseline if arch in (*self.watch.environment.gpu_arches, CPU_ARCH)]
        # A test that picks its device has an entry for each, and runs on only one.
        return list(dict.fromkeys([*seen, *(arch for arch in expected if is_gpu(arch) or not any(map(is_gpu, seen)))]))

    def _gate(self) -> dict[str, GateResult]:
        return {
            arch: Gate(
                self.watch.environment.rules, arch, functools.partial(self._excuse, arch), self._alternatives(arch)
            ).compare(
                self.baseline[arch],
                [kernel for kernel in self.inspection.gated if kernel.arch == arch],
                [call for call in self.calls if call.arch == arch],
                self._toolchain(arch),
            )
            for arch in self._arches()
            if arch in self.baseline and arch not in [arch for _, arch, _ in self.inspection.without_code]
        }

    def _alternatives(self, arch: str) -> Callable[[str], Iterator[Reading]]:
        return lambda name: (
            reading for each in self.inspection.alternatives.get((name, arch), ()) for reading in each()
        )

    def _excuse(self, arch: str, name: str, recorded: Recorded) -> str:
        environment, inspection = self.watch.environment, self.inspection
        if name in inspection.unread or "*" in inspection.unread:
            return "it could not be read"
        if recorded.origin == "triton":
            if triton_adapter.state.problem:
                return "this Triton cannot be watched"
            if environment.stand_in and environment.stand_in.compile_skipped:
                return "torch.compile does not run without the device"
            return "the test stopped before it" if self.stopped else ""
        if recorded.origin in ("cute", "tilelang", "extension", "inductor") and environment.stand_in and is_gpu(arch):
            if environment.stand_in.compile_skipped:
                return "torch.compile ran eagerly"
            if arch != environment.stand_in.targets[0] and recorded.origin != "extension":
                return "it is built only for a run's first target"
            if self.stopped:
                return "the test stopped before it"
            return "it could not be read" if self.watch.recorder.gaps else ""
        if recorded.origin == "extension":
            return "a GPU shows only those of an extension's kernels that run"
        if recorded.origin == "cpu" or (recorded.origin == "cuda" and inspection.has_cuda_binaries):
            return ""
        if environment.stand_in:
            return "only a GPU shows it" + (", or binaries= with its built file" if recorded.origin == "cuda" else "")
        return "CUPTI is not available" if environment.tracer_problem else ""

    def _toolchain(self, arch: str) -> dict[str, str]:
        origins = {kernel.origin for kernel in self.inspection.kernels if kernel.arch == arch}
        versions = {"torch": torch.__version__.partition("+")[0]} | self.inspection.compilers
        versions |= {READER: READER_VERSION} if "cpu" in origins else {}
        return versions | (
            {"triton": triton_adapter.version()} if is_gpu(arch) and origins & {"triton", "inductor"} else {}
        )

    def _missing_code(self) -> list[Finding]:
        failure = self.watch.environment.rules.failure
        return [
            failure(NO_CODE, f"{file} has no machine code for {arch}", now=available, subject=file)
            for file, arch, available in self.inspection.without_code
        ]

    def subjects(self) -> list[tuple[Subject, str | None]]:
        """All that an expectation looks at, each with its roofline class where that is known."""
        records, subjects = self.watch.calls, []
        for kernel in self.inspection.kernels:
            record = next(
                (r for r in records if kernel.name in r.kernel_names), records[0] if len(records) == 1 else None
            )
            measured = record.metrics() if record else {}
            subjects.append(
                (Subject.of(kernel.name, kernel.arch, kernel.reading, origin=kernel.origin, **measured), record)
            )
        for record in records:
            reading = next((call.reading for call in self.calls if call.name == record.name), Reading({}))
            subjects.append(
                (
                    Subject.of(record.name, self.watch.environment.arch_of(record.device), reading, **record.metrics()),
                    record,
                )
            )
        profiled = {record.name for record in records}
        subjects += [
            (Subject.of(call.name, call.arch, call.reading), None) for call in self.calls if call.name not in profiled
        ]
        return [(subject, record.bottleneck if record else None) for subject, record in subjects]

    def advice(self) -> list[Finding]:
        profiles = [record.profile for record in self.watch.calls if record.profile]
        return advice_on(self.watch.environment.rules, self.inspection.kernels, self.calls, profiles)

    def _unmet_expectations(self, gaps: list[Gap]) -> list[Finding]:
        rules, findings = self.watch.environment.rules, []
        for name in self.watch.settings.expect:
            unmet = rules.unmet(name, [subject for subject, _ in self.subjects()])
            if unmet is None and (gaps or self.watch.environment.stand_in):
                gaps.append(Gap.of(GapKind.UNEVALUATED, f"expect='{name}' could not be evaluated in this run", name))
            elif unmet is None:
                message = f"expect='{name}' is not met: the test ran nothing that it applies to"
                findings.append(rules.failure(rules.expecting(name).code, message, kind="expectation"))
            findings += unmet or []
        return findings

    def _outcome(self, gates: dict[str, GateResult], gaps: list[Gap], regressed: bool) -> tuple[TestOutcome, list[Gap]]:
        seen = set(self._arches_seen())
        if not seen and not regressed:
            no_gpu = "it launched no Triton kernel, and others need a GPU, or binaries= with their built file"
            stand_in = self.watch.environment.stand_in
            reasons = gaps or [
                Gap.of(GapKind.NOTHING_SEEN, no_gpu if stand_in and stand_in.gpu_used else _NOTHING_SEEN)
            ]
            return (
                "partly-checked" if self.watch.references_checked or self.inspection.without_code else "not-checked",
                reasons,
            )
        unrecorded = [] if self.watch.settings.update else sorted(seen - self.baseline.keys())
        new = [
            Gap.of(GapKind.UNRECORDED, f"no baseline for {arch}; record it with --kernelpro-update")
            for arch in unrecorded
        ]
        if not regressed and not any(gate.compared for gate in gates.values()):
            return "partly-checked" if gaps else "new", [*gaps, *new] or (
                [] if self.watch.settings.update else [Gap.of(GapKind.UNRECORDED, _NOT_RECORDED)]
            )
        return "partly-checked" if gaps or new else "checked", [*gaps, *new]

    def _entry(self, arch: str) -> Entry:
        kernels = [kernel for kernel in self.inspection.gated if kernel.arch == arch]
        return entry_of(kernels, [call for call in self.calls if call.arch == arch], self._toolchain(arch))

    def _record(self, gates: dict[str, GateResult]) -> None:
        """What this run could not have seen stays as it was recorded."""
        for arch in self._arches():
            old = self.baseline.get(arch, Entry())
            entry = self._entry(arch)
            unseen = {name: old.kernels[name] for name in gates[arch].out_of_sight} if arch in gates else old.kernels
            # A kernel that was compiled from its signature shows nothing of how it is launched.
            seen = {name: with_launch_traits(each, old.kernels.get(name)) for name, each in entry.kernels.items()}
            self.entries[arch] = dataclasses.replace(
                entry,
                kernels=unseen | (seen if self.stopped else entry.kernels),
                calls=entry.calls if self._counts(arch) else old.calls,
            )
