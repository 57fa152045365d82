"""The cheap judgement that every candidate gets, in a worker that stays warm from one to the next."""

import ast
from collections.abc import Collection, Mapping

from pytest_kernelpro.errors import KernelProError, NotChecked, PatchError, WorkerError, WorkerTimeout, Wrong
from pytest_kernelpro.model import CandidateOutcome, Comparison
from pytest_kernelpro.patch import apply_diff, read_source
from pytest_kernelpro.pipeline.rig import Rig
from pytest_kernelpro.proposers.source_edits import parse
from pytest_kernelpro.search.tree import Evaluation, Proposal
from pytest_kernelpro.verify.race import Arm, race
from pytest_kernelpro.worker.client import Worker

_ROUNDS, _SECONDS = 16, 0.5


class SameCode(KernelProError):
    """The patch changes only comments or layout."""


def rejection(error: KernelProError) -> Evaluation:
    """What an error in judging a candidate says about it."""
    outcomes: list[tuple[type | tuple[type, ...], CandidateOutcome]] = [
        (Wrong, "wrong"),
        (WorkerTimeout, "timeout"),
        (WorkerError, "crashed"),
        (SameCode, "not-faster"),
        ((PatchError, NotChecked), "invalid"),
    ]
    outcome = next((outcome for kind, outcome in outcomes if isinstance(error, kind)), "invalid")
    return Evaluation(outcome, f"it {error}" if isinstance(error, WorkerError) else str(error))


def patched_files(rig: Rig, diff: str, sources: Collection[str]) -> dict[str, str]:
    """Raises PatchError or SameCode for a diff that is not worth running."""
    files = apply_diff(rig.root, diff)
    if outside := sorted(files.keys() - set(sources)):
        raise PatchError(
            f"it changes {outside[0]}, and may change only {', '.join(sources)}; see the marker's sources="
        )
    if all(_same_code(name, read_source(rig.root / name), text) for name, text in files.items()):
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
    return f"{comparison.speedup:.2f}× (99% interval {comparison.low:.2f} to {comparison.high:.2f})"


class Screener:
    def __init__(self, rig: Rig, sources: Collection[str]) -> None:
        self._rig, self._sources = rig, sources
        self._worker: Worker = rig.worker("candidates")

    def __call__(self, proposal: Proposal, seconds_left: float) -> Evaluation:
        try:
            files = patched_files(self._rig, proposal.diff, self._sources)
        except KernelProError as error:
            return rejection(error)
        try:
            with self._worker.time_limit(seconds_left):
                return self._screen(files)
        except KernelProError as error:
            # Whatever it did to its process must not be held against the next candidate.
            if isinstance(error, Wrong):
                self._worker.discard_process()
            return rejection(error)

    def _screen(self, files: Mapping[str, str]) -> Evaluation:
        rig, worker = self._rig, self._worker.load(files)
        rig.judge.screen(worker)
        times = race(
            {"original": Arm(rig.original), "candidate": Arm(worker)},
            rig.fresh,
            _ROUNDS,
            _SECONDS,
            rig.check_timed_call,
        )
        comparison = times.compare("original", "candidate")
        is_faster = comparison.speedup > 1 + rig.settings.min_gain and comparison.low > 1
        return Evaluation(
            "faster" if is_faster else "not-faster", f"{in_words(comparison)} in screening", comparison.speedup
        )

    def close(self) -> None:
        self._rig.release(self._worker)
