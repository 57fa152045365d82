"""Judging a finalist on the other calls that the tests make of its function. Any one of them can veto it."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

from pytest_kernelpro.capture.call import identity_of, shapes_in_words, tensors_in
from pytest_kernelpro.errors import KernelRaised, NotChecked, NotFaster, WorkerError, Wrong
from pytest_kernelpro.model import Comparison, JudgedCall
from pytest_kernelpro.optimise import races
from pytest_kernelpro.optimise.callers import Callers
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.optimise.patched_tests import TEST_TIMEOUTS
from pytest_kernelpro.optimise.rivals import Rivals, compared
from pytest_kernelpro.report.claims import interval
from pytest_kernelpro.verify.race import Arm
from pytest_kernelpro.verify.runner import Request
from pytest_kernelpro.verify.unwatched import BothWays, Unwatched, line_out_of_sight
from pytest_kernelpro.verify.widening import is_gradient
from pytest_kernelpro.worker.client import Worker
from pytest_kernelpro.worker.walker import FoundCall, Walker

MAX_CALLS, MAX_CALLS_OF_A_TEST = 100, 8
_ROUNDS, _SECONDS = 24, 0.5
# What a guard may cost a call that it leaves to the old code.
_GUARD_US = 25.0


class EveryCall:
    def __init__(
        self, harness: Harness, files: Mapping[str, str], callers: Callers, rivals: Sequence[str] = ()
    ) -> None:
        """`rivals` are timed on each call too, and veto nothing."""
        self._harness, self._files, self._callers, self._rivals = harness, files, callers, rivals
        self.calls: list[JudgedCall] = []
        self.left_out: list[str] = []
        self._best: tuple[float, FoundCall] | None = None

    def that_gains(self) -> Harness | None:
        return self._best and self._harness.for_call(self._best[1])

    def judge(self, passing_tests: Sequence[str]) -> None:
        """Raises the error that rejects the patch."""
        harness, watch = self._harness, self._harness.watch
        tests = tuple(test for test in passing_tests if test in self._callers)
        if tests == (harness.job.test_id,) and watch.times_called[harness.record.name] == 1:
            return
        subject = harness.record.subject | {
            "function": identity_of(harness.record.call.function, watch.environment.project)
        }
        job = dataclasses.replace(harness.job, subject=subject, tests=tests, shapes={}, traces=True)
        original = harness.adopt(Walker(job, "original", {}, TEST_TIMEOUTS * job.timeout_s))
        candidate = harness.adopt(Walker(job, "candidates", self._files, TEST_TIMEOUTS * job.timeout_s))
        try:
            self._walk(original, candidate)
        finally:
            harness.release(original, candidate)

    def _walk(self, original: Walker, candidate: Walker) -> None:
        harness = self._harness
        met: Counter[str] = Counter()
        while place := original.go_on():
            test = place[0]
            met[test] += 1
            if len(self.calls) == MAX_CALLS:
                self.left_out.append(f"After {MAX_CALLS} calls, from {test} on, only the tests' own assertions ran.")
                return
            if met[test] == MAX_CALLS_OF_A_TEST + 1:
                self.left_out.append(f"After {MAX_CALLS_OF_A_TEST} calls of {test}, only its own assertions ran.")
            if place == (harness.job.test_id, harness.record.number) or met[test] > MAX_CALLS_OF_A_TEST:
                continue
            harness.watch.environment.say(f"{harness.record.name}: judging it in {test}")
            try:
                if candidate.go_on(place) != place:
                    raise Wrong(f"the test no longer makes the same call{candidate.failure_of(test)}")
                self._judge(original.found_call(), original, candidate)
            except NotFaster as error:
                raise NotFaster(f"in {test} {error}", error.speedup) from None
            except (Wrong, WorkerError, NotChecked) as error:
                raise type(error)(f"{error}, in {test}") from None

    def _judge(self, found: FoundCall, original: Walker, candidate: Walker) -> None:
        try:  # a first call may tune or compile
            names = list(original.run(tensors_in(found.inputs), Request(gradients=True)).outputs)
        except KernelRaised:  # the test expects that, and has passed with the patch
            return
        found = dataclasses.replace(found, times_backward=any(map(is_gradient, names)))
        harness = self._harness.for_call(found)
        traced = harness.timed(trace="fingerprint")
        if candidate.shapes != original.shapes:
            raise Wrong("it is called on tensors of other shapes")
        candidate.run(harness.hidden.base, harness.timed())
        old, new = (worker.run(harness.hidden.base, traced).trace["fingerprint"] for worker in (original, candidate))
        is_unchanged = bool(old) and old == new
        try:
            harness.set_up(original)
        except NotChecked as why:
            if not is_unchanged:
                raise
            self.left_out.append(f"In {found.test_id} it launches the same kernels, but was not compared: {why}.")
            return
        both = BothWays(candidate)
        harness.judge.compare(candidate if harness.clock == "wall" else both)
        if both.differs or line_out_of_sight(candidate, harness.hidden.base, harness.timed()):
            harness.judge.compare(Unwatched(candidate))
        with contextlib.closing(Rivals(harness, self.left_out)) as rivals:
            arms = _arms(harness, original, candidate) | rivals.arms(self._rivals)
            times = races.alone(harness, arms, _ROUNDS * (2 if self._rivals else 1), _SECONDS)
        comparison = times.compare("original", "candidate")
        if _is_a_loss(harness, comparison, is_unchanged):
            comparison = self._in_fresh_processes(harness)
        if _is_a_loss(harness, comparison, is_unchanged):
            raise NotFaster(f"it runs at {interval(comparison)} of the original's speed", comparison.speedup)
        leads = compared(times, self._rivals)
        self.calls.append(JudgedCall(found.test_id, shapes_in_words(found.inputs), comparison, is_unchanged, leads))
        if comparison.low > (self._best[0] if self._best else 1 + harness.settings.min_gain):
            self._best = comparison.low, found

    def _in_fresh_processes(self, harness: Harness) -> Comparison:
        """One pair of processes can differ by chance, so a loss has to show in a second pair too."""
        pair = harness.worker("original", {}), harness.worker("candidates", self._files)
        try:
            for worker in pair:
                worker.run(harness.hidden.base, harness.timed())
            return races.short(harness, _arms(harness, *pair)).compare("original", "candidate")
        finally:
            harness.release(*pair)


def _arms(harness: Harness, original: Worker, candidate: Worker) -> dict[str, Arm]:
    return {"original": harness.arm(original), "candidate": harness.arm(candidate)}


def _is_a_loss(harness: Harness, comparison: Comparison, is_unchanged: bool) -> bool:
    if is_unchanged and comparison.new_us - comparison.old_us < _GUARD_US:
        return False
    return comparison.high < 1 / (1 + harness.settings.slowdown_threshold)
