"""The cheap judgement that every candidate gets, in a worker that stays warm from one to the next."""

import ast
import dataclasses
import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pytest_kernelpro import device_lock
from pytest_kernelpro.errors import (
    KernelProError,
    KernelRaised,
    OutOfTime,
    PatchError,
    WorkerError,
    WorkerTimeout,
    Wrong,
    details_of,
    tells_of_full_memory,
)
from pytest_kernelpro.model import CandidateOutcome, Comparison
from pytest_kernelpro.optimise import races
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.optimise.observation import Observation
from pytest_kernelpro.patch import apply_diff, check_paths, read_source
from pytest_kernelpro.proposers.source_edits import parse
from pytest_kernelpro.report import claims
from pytest_kernelpro.search.tree import Evaluation, Proposal, Tree
from pytest_kernelpro.verify.full_device import once_it_fits
from pytest_kernelpro.verify.times import Times
from pytest_kernelpro.worker.client import Worker

_ROUNDS, _SECONDS = 16, 0.5
_LARGE_GAIN = 1.2
# A graph is captured at the third call with the same addresses, and a worker takes turns among three.
CALLS_TO_REPLAY = 9
_FULL_BELOW_BYTES = 256 << 20


class SameCode(KernelProError):
    """The patch changes only comments or layout."""


def likely_gain(race: Callable[[], Times], min_gain: float) -> tuple[Comparison, bool]:
    """With whether it is worth verifying. Among so few pairs one stall hides a gain, so an unclear one races twice."""
    times = race()
    comparison = times.compare("original", "candidate")
    if comparison.speedup > 1 + min_gain and not _is_likely(comparison):
        times.extend(race())
        comparison = times.compare("original", "candidate")
    return comparison, comparison.speedup > 1 + min_gain and _is_likely(comparison)


def _is_likely(comparison: Comparison) -> bool:
    """A busy machine gives a wide interval. A large gain goes on anyway, and the verifier decides."""
    return comparison.low > 1 or comparison.speedup > _LARGE_GAIN


def _disk_is_full() -> bool:
    return shutil.disk_usage(tempfile.gettempdir()).free < _FULL_BELOW_BYTES


def rejection(error: KernelProError) -> Evaluation:
    """What an error in judging a candidate says about it."""
    if isinstance(error, WorkerError) and os.strerror(errno.ENOSPC) in str(error) and _disk_is_full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), tempfile.gettempdir())  # or the journal would blame it
    if isinstance(error, OutOfTime):
        return Evaluation("invalid", f"it {error}", is_cut_short=True)
    outcomes: list[tuple[type, CandidateOutcome]] = [
        (Wrong, "wrong"),
        (WorkerTimeout, "timeout"),
        (WorkerError, "crashed"),
        (SameCode, "not-faster"),
    ]
    outcome: CandidateOutcome = next((outcome for kind, outcome in outcomes if isinstance(error, kind)), "invalid")
    reason = f"it {error}" if isinstance(error, WorkerError) else str(error)
    return Evaluation(outcome, reason, details=details_of(error))


def patched_files(harness: Harness, diff: str, sources: Collection[str]) -> dict[str, str]:
    """Raises PatchError or SameCode for a diff that is not worth running."""
    files = apply_diff(harness.root, diff)
    check_paths(harness.root, files, sources)
    before = {name: read_source(harness.root / name) if name in sources else "" for name in files}
    unchanged = [name for name, text in files.items() if _same_code(name, before[name], text)]
    if len(unchanged) == len(files):
        raise SameCode("it changes only comments or layout, so it is the same code")
    return files


def _same_code(name: str, old: str, new: str) -> bool:
    if not name.endswith(".py"):
        return old == new
    try:
        return ast.dump(parse(old)) == ast.dump(parse(new))
    except (SyntaxError, ValueError) as error:
        raise PatchError(f"{name} is not valid Python: {error}") from None


def in_words(comparison: Comparison) -> str:
    return claims.interval(comparison)


class Screener:
    """With `diagnose`, each working candidate's machine code is read too, for the next prompt."""

    def __init__(self, harness: Harness, sources: Collection[str], tree: Tree, *, diagnose: bool) -> None:
        self._harness, self._sources, self._tree, self._diagnose = harness, sources, tree, diagnose
        self._worker: Worker | None = None
        # The files that the last candidate added to the worker's tree.
        self._added: set[str] = set()

    def __call__(self, proposal: Proposal, seconds_left: float) -> Evaluation:
        with device_lock.shared(self._harness.record.device):
            return self._evaluate(proposal, device_lock.clock() + seconds_left)

    def _evaluate(self, proposal: Proposal, deadline: float) -> Evaluation:
        harness = self._harness
        try:
            files = patched_files(harness, proposal.diff, self._sources)
        except KernelProError as error:
            return rejection(error)
        self._make_way_for(files)
        self.warm_up()
        try:
            return once_it_fits(lambda: self._loaded_and_screened(files, deadline), "a candidate", self._run_original)
        except KernelProError as error:
            return rejection(error)

    def _loaded_and_screened(self, files: Mapping[str, str], deadline: float) -> Evaluation:
        worker = self._started()
        try:
            with worker.time_limit(deadline - device_lock.clock()):
                _load_warm_or_afresh(worker, files)
                return self._screen(worker)
        except KernelProError as error:
            # Whatever it did to its process must not be held against the next candidate, or the next attempt.
            if isinstance(error, Wrong) or tells_of_full_memory(str(error)):
                worker.discard_process()
            raise

    def _run_original(self) -> None:
        """In a new process, as a candidate has."""
        self._make_way_for({})
        self._started().load({}).run(self._harness.hidden.base, self._harness.timed())

    def observe(self, proposal: Proposal, time_us: float, deadline: float) -> Observation:
        """A candidate that has been screened, or the original, now with its listings."""
        harness = self._harness
        files = patched_files(harness, proposal.diff, self._sources) if proposal.diff else {}
        self._make_way_for(files)
        with (
            device_lock.shared(harness.record.device),
            (worker := self._started()).time_limit(deadline - device_lock.clock()),
        ):
            _load_warm_or_afresh(worker, files)
            worker.run(harness.hidden.base, harness.timed())  # a first call may tune or compile
            return self._observation(
                worker, worker.run(harness.hidden.base, harness.timed(trace="disassemble")).trace, time_us
            )

    def _make_way_for(self, files: Mapping[str, str]) -> None:
        if self._added - files.keys():  # a worker can only put back files that the project has
            self.close()
        self._added = files.keys() - set(self._sources)

    def _started(self) -> Worker:
        harness = self._harness
        self._worker = self._worker or harness.worker("candidates", job=dataclasses.replace(harness.job, traces=True))
        return self._worker

    def warm_up(self) -> Worker:
        """Raises NotChecked if the original gives nothing to judge candidates by."""
        worker = self._started()
        self._harness.set_up()
        return worker

    def _screen(self, worker: Worker) -> Evaluation:
        harness = self._harness
        harness.judge.screen(worker)
        trace = worker.run(harness.hidden.base, harness.timed(trace="read" if self._diagnose else "fingerprint")).trace
        # On the wall clock, the same kernels can take another time.
        fingerprint = trace["fingerprint"] if harness.clock == "device" else ""
        if twin := self._tree.compiled_alike(fingerprint):
            return dataclasses.replace(
                twin.evaluation, outcome="not-faster", reason=f"it compiles to the same code as #{twin.id}"
            )
        arms = {"original": harness.arm(harness.original), "candidate": harness.arm(worker)}
        for _ in range(CALLS_TO_REPLAY if harness.clock == "wall" else 0):
            worker.run(harness.hidden.base, arms["candidate"].request)
        comparison, is_faster = likely_gain(
            lambda: races.alone(harness, arms, _ROUNDS, _SECONDS), harness.settings.min_gain
        )
        evaluation = Evaluation(
            "faster" if is_faster else "not-faster",
            f"{in_words(comparison)} in screening",
            comparison.speedup,
            fingerprint=fingerprint,
        )
        if not self._diagnose:
            return evaluation
        return self._observation(worker, trace, comparison.new_us).added_to(evaluation, harness.watch.environment.rules)

    def _observation(self, worker: Worker, trace: dict[str, Any], time_us: float) -> Observation:
        harness, record = self._harness, self._harness.record
        with device_lock.exclusive(record.device):
            timeline = worker.run(harness.hidden.base, harness.timed(trace="timeline")).trace
        return Observation.of_a_candidate(
            record, harness.watch.environment.arch_of(record.device), trace | timeline, time_us
        )

    def close(self) -> None:
        self._harness.release(self._worker)
        self._worker = None


def _load_warm_or_afresh(worker: Worker, files: Mapping[str, str]) -> None:
    worker.load(files)
    try:
        worker.wait_until_ready()
    except KernelRaised:
        if worker.loads == 1:
            raise
        worker.discard_process()  # some modules cannot be imported twice, such as those that register operators
        worker.load(files)
