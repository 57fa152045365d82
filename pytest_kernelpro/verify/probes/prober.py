"""Putting probes to the original and the patch, and keeping account of what they showed."""

import copy
import dataclasses
import logging
import random
from collections.abc import Iterable
from pathlib import Path

import torch

from pytest_kernelpro.capture.call import Inputs
from pytest_kernelpro.errors import KernelRaised, WorkerDied, WorkerError, WorkerTimeout, Wrong, tells_of_full_memory
from pytest_kernelpro.verify import tolerance
from pytest_kernelpro.verify.full_device import once_it_fits
from pytest_kernelpro.verify.judge import Checked, is_large
from pytest_kernelpro.verify.oracle import Answer, Oracle, Unusable, results
from pytest_kernelpro.verify.probes.comparison import (
    Comparer,
    Difference,
    Question,
    has_effect,
    has_nan,
    nears_overflow,
)
from pytest_kernelpro.verify.probes.probe import Probe, Results
from pytest_kernelpro.verify.probes.source import Source
from pytest_kernelpro.verify.runner import POISONS, Request, Run, Runner
from pytest_kernelpro.verify.variants import HiddenInputs
from pytest_kernelpro.verify.widening import is_gradient

_log = logging.getLogger(__name__)


class _NoEffect(Unusable):
    def __init__(self) -> None:
        super().__init__("no value that was tried changes the original's result")


class _Crashed(Unusable):
    pass


class Prober:
    def __init__(
        self, oracle: Oracle, usual: Answer, candidate: Runner, inputs: Inputs, checked: Checked, root: Path
    ) -> None:
        """Every probe is a change to `inputs`. What comes of them is added to `checked`."""
        self._oracle, self._candidate, self._checked = oracle, candidate, checked
        self.inputs, self.is_opaque = inputs, oracle.is_opaque
        self.hidden = HiddenInputs(inputs, signs=oracle.hidden.signs)
        self.written = oracle.changed_by_original
        self.source = Source(root)
        # On the test's own inputs.
        self.result_shapes = [each.truth.shape for name, each in usual.expected.items() if not is_gradient(name)]
        self.gives_integers = not all(tolerance.is_inexact(each.truth) for each in usual.expected.values())
        # The test's own values may have what random ones seldom do, such as boxes that overlap.
        self.tested = self.hidden if is_large(oracle.hidden.base) else oracle.hidden
        self._words = ""
        self._changes: Inputs = {}
        self._comparer = Comparer(oracle, self.hidden, usual)
        self._seed = random.SystemRandom().getrandbits(31)
        self._gives_nan = has_nan({name: each.truth for name, each in usual.expected.items()})

    def under(self, words: str, changes: Inputs) -> "Prober":
        """For the same probes, on calls that have these other choices too."""
        other = copy.copy(self)
        other._words, other._changes = f", with {words}", changes
        return other

    def run_original(self, inputs: Inputs, request: Request) -> Run:
        """Raises Unusable."""
        try:
            # Poison slows each operator, and PyTorch's own need none until a difference has to be explained.
            poison = POISONS[0] if self.is_opaque else request.poison
            run = self._oracle.original.run(inputs, dataclasses.replace(request, seed=self._seed, poison=poison))
        except WorkerError as error:
            raise (Unusable if isinstance(error, KernelRaised) else _Crashed)(f"the original {error}") from None
        if fault := run.faults.get("out-of-bounds"):
            self._oracle.original.discard_process()
            raise _Crashed(f"the original {fault}")
        if fault := run.faults.get("unreadable-output"):
            raise Unusable(f"the original {fault}")
        return run

    def results_on(self, inputs: Inputs) -> Results:
        run = self.run_original(inputs, Request())
        return results(run, inputs, frozenset(run.changed))

    def _checking(self, request: Request) -> Request:
        return dataclasses.replace(request, seed=self._seed, poison=POISONS[0])

    def each(self, group: str, probes: Iterable[Probe]) -> list[Probe]:
        """Gives those that showed something. If none did, the group is reported as not tried. Raises Wrong."""
        return self.until_one_works(group, [probes])

    def first(self, group: str, probes: Iterable[Probe]) -> list[Probe]:
        return self.until_one_works(group, ([probe] for probe in probes))

    def until_one_works(self, group: str, rounds: Iterable[Iterable[Probe]]) -> list[Probe]:
        group += self._words
        reasons: list[Unusable] = []
        for probes in rounds:
            named = (dataclasses.replace(probe, name=probe.name + self._words) for probe in probes)
            if answered := self._ask_all(named, reasons):
                self._checked.dropped.pop(group, None)
                return self._account_for(answered)
            if any(isinstance(reason, _Crashed) for reason in reasons):  # each new process takes seconds
                break
        if reasons:
            self._checked.dropped[group] = str(max(reasons, key=lambda reason: isinstance(reason, _NoEffect)))
        return []

    def has_agreed(self, probe: Probe) -> bool:
        return probe.name in self._checked.tried

    def _ask_all(self, probes: Iterable[Probe], reasons: list[Unusable]) -> list[tuple[Probe, Difference | None]]:
        answered = []
        for probe in probes:
            try:
                answered.append((probe, self._ask_once_it_fits(probe)))
            except Unusable as reason:
                _log.debug("not tried with %s: %s", probe.name, reason)
                reasons.append(reason.with_traceback(None))  # its frames hold tensors
                if isinstance(reason, _Crashed):
                    break
        return answered

    def _ask_once_it_fits(self, probe: Probe) -> Difference | None:
        def usual_calls() -> None:
            for runner in (self._oracle.original, self._candidate):
                runner.run(self.inputs, self._checking(Request()))

        try:
            return once_it_fits(lambda: self._ask(probe), probe.name, usual_calls)
        except (torch.OutOfMemoryError, Unusable, KernelRaised) as error:
            if tells_of_full_memory(str(error)):
                raise Unusable("they do not fit in memory") from None
            raise

    def _account_for(self, answered: list[tuple[Probe, Difference | None]]) -> list[Probe]:
        differing = [(probe, difference) for probe, difference in answered if difference]
        if differing:
            probe, difference = differing[0]
            if len(differing) == len(answered) and all(each.weight == "guess" for each, _ in differing):
                raise Wrong(f"{difference.text}, on {probe.name}")
            self._checked.warnings.append(f"On {probe.name} the original works, and with the patch {difference.text}")
        self._checked.tried += [probe.name for probe, difference in answered if not difference]
        return [probe for probe, _ in answered]

    def _ask(self, probe: Probe) -> Difference | None:
        """Gives a difference that does not cost the patch."""
        question = self._question(probe)
        shows_nothing = probe.control is not None and not has_effect(question.own, probe.control)
        if shows_nothing and probe.weight != "strict":
            raise _NoEffect
        try:
            difference = self._comparer.difference(question, self._candidate.run(question.inputs, question.request))
        except KernelRaised as error:
            if tells_of_full_memory(str(error)):
                raise
            # An original that gives no gradient does not work on such a call either, but only fails quietly.
            gives_none = probe.request.tracked and not question.original.tracked
            difference = Difference(f"it {error}", is_silent=False, is_harmless=gives_none, is_raised=True)
        except (WorkerDied, WorkerTimeout) as error:
            raise type(error)(f"{error}, on {probe.name}") from None
        if difference and probe.shortened:
            answer = Answer(question.inputs, question.request, question.original, {}, frozenset(), True)
            if self._oracle.ignores_surplus(answer, *probe.shortened):
                raise Unusable("the sizes do not match, and the original merely ignores the surplus")
        if difference and _is_fatal(probe, difference):
            # Only this call may have led the original into compiled code, which writes out of bounds just the same.
            self.run_original(question.inputs, question.request)
            raise Wrong(f"{difference.text}, on {probe.name}")
        if shows_nothing:
            raise _NoEffect
        return difference

    def _question(self, probe: Probe) -> Question:
        inputs = self.inputs | probe.make() | self._changes
        run = self.run_original(inputs, dataclasses.replace(probe.request, survey="lines"))
        is_new_code = self.source.take_in(run.survey.get("lines", {}))
        question = Question(probe, inputs, self._checking(probe.request), run)
        if probe.rule != "nan" and not self._gives_nan and has_nan(question.own):
            raise Unusable("the original gives NaN on them")
        if probe.dtype == torch.float16 and nears_overflow(question.own):
            raise Unusable("the original's own result is too large for float16")
        # A branch of its own shows that the original was written for such a call.
        twin = self.results_on(probe.twin(inputs)) if probe.twin and not is_new_code else None
        if twin is not None and not self._comparer.answers_alike(question, twin):
            raise Unusable("the original does not treat them as it does the same values in the test's form")
        return question


def _is_fatal(probe: Probe, difference: Difference) -> bool:
    if difference.is_harmless or probe.weight == "inner":
        return False
    return difference.is_silent or probe.weight == "strict" or (difference.is_raised and probe.weight == "common")
