"""The correctness checks. They run in pytest's process; the candidate's only ever sees inputs."""

import dataclasses
import functools
import gc
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from pytest_kernelpro.capture.call import Inputs, is_argument
from pytest_kernelpro.errors import KernelRaised, NotChecked, WorkerDied, WorkerTimeout, Wrong, tells_of_full_memory
from pytest_kernelpro.measure.work import size_in_bytes
from pytest_kernelpro.verify import tolerance
from pytest_kernelpro.verify.full_device import once_it_fits
from pytest_kernelpro.verify.oracle import Answer, Oracle, Unusable, results, same_results
from pytest_kernelpro.verify.runner import GONE, NEW_TENSOR, POISONS, Request, Run, Runner
from pytest_kernelpro.verify.variants import Variant
from pytest_kernelpro.verify.widening import is_gradient
from pytest_kernelpro.verify.wrong_places import where_wrong

# Above this, nothing is kept between calls that can be made again.
LARGE_INPUT_BYTES = 512 << 20


def is_large(inputs: Inputs) -> bool:
    return size_in_bytes(inputs.values()) > LARGE_INPUT_BYTES


@dataclass
class Checked:
    tried: list[str] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)
    # Relative RMS errors on the test's own inputs.
    error: float = 0.0
    original_error: float = 0.0
    rejects_zeros: bool = False
    rejects_stale: bool = False
    # Differences from the original that do not cost the patch.
    warnings: list[str] = field(default_factory=list)
    # By file, where the blocks of the original begin that no input reached.
    unreached: dict[str, list[int]] = field(default_factory=dict)


def side_effect(run: Run, original: Run, may_change: frozenset[str]) -> str | None:
    """What the candidate did, besides computing, that the original does not."""
    if changed := sorted(run.changed.keys() - may_change):
        return f"it changes its input {changed[0]}"
    # A patch may keep counters of its own on a module.
    replaced = (name for name, change in run.state.items() if change in (NEW_TENSOR, GONE))
    for name in sorted({*original.state, *filter(is_argument, run.state), *replaced}):
        got, wanted = (each.state.get(name, "unchanged") for each in (run, original))
        if got != wanted:
            return f"after the call {name} is {got}, where the original's is {wanted}"
    for name in sorted(run.settings.keys() | original.settings.keys()):
        if run.settings.get(name) != original.settings.get(name):
            return f"it changes a global setting: {name} is {run.settings.get(name, 'left alone')}"
    # A first call may start a compiler's threads, so `Judge` looks for threads on a repeat only.
    return next((f"it {fault}" for kind, fault in run.faults.items() if kind not in (*original.faults, "thread")), None)


def other_structure(run: Run, original: Run) -> str | None:
    got, wanted = run.structure, original.structure
    name = next((name for name in (*wanted, *got) if got.get(name) != wanted.get(name)), None)
    return name and f"{name} is {got.get(name, 'missing')}, where the original's is {wanted.get(name, 'absent')}"


def lost_format(run: Run, original: Run) -> str | None:
    if strided := set(run.not_contiguous) - set(original.not_contiguous):
        return f"{min(strided)} is not contiguous, and the original's is"
    if lost := set(original.channels_last).intersection(original.not_contiguous) - set(run.channels_last):
        return f"{min(lost)} is not channels-last, and the original's is"
    return None


def other_order(run: Run, original: Run) -> str | None:
    """Often an accident of the original's last operator, but a caller may view the result by it."""
    for name, wanted in original.orders.items():
        if (got := [dim for dim in run.orders.get(name, sorted(wanted)) if dim in wanted]) != wanted:
            return (
                f"The dimensions of {name} lie in memory in the order {tuple(got)}, and the original's in the order "
                f"{tuple(wanted)}, so a caller's `view` may raise or its `contiguous` may copy"
            )
    return None


def missing(name: str, run: Run) -> str:
    has_cause = is_gradient(name) and run.backward_error
    return f"{name} is missing" + (f", since the backward pass raises {run.backward_error}" if has_cause else "")


def problem_with(run: Run, answer: Answer) -> str | None:
    if problem := side_effect(run, answer.original, answer.may_change) or other_structure(run, answer.original):
        return problem
    got = results(run, answer.inputs, answer.may_change)
    for name, expected in answer.expected.items():
        if name not in got:
            return missing(name, run)
        if problem := expected.mismatch(got[name]):
            return f"{name} {problem}{where_wrong(expected, got[name])}"
    for name, small in answer.small_values.items():
        if problem := small.mismatch(got[name]):
            return f"{name} {problem}"
    return None


class Judge:
    def __init__(self, oracle: Oracle) -> None:
        self.oracle = oracle
        self._screening = oracle.hidden.screening()
        self._large = is_large(oracle.hidden.base)
        self._kept: dict[str, Answer | Unusable] = {}

    def prepare(self) -> None:
        """Raises NotChecked if the original gives no answer to judge by."""
        try:
            answer = self._answer(self._screening[0])
        except Unusable as problem:
            raise NotChecked(f"on the test's own inputs, {problem}") from None
        if not answer.expected:
            raise NotChecked("it returns no tensor and changes none, so there is nothing to compare")
        self.returns_tensors = "a Tensor" in answer.original.structure.values()

    def usual_answer(self) -> Answer:
        return self._answer(self._screening[0])

    def screen(self, candidate: Runner) -> None:
        self._check(candidate, self._screening, thorough=False)

    def compare(self, candidate: Runner) -> Checked:
        """On every kind of input. Raises Wrong."""
        return self._check(candidate, self.oracle.hidden.all(), thorough=True)

    def verify(self, candidate: Runner, *, scalars: bool = True) -> Checked:
        """Raises Wrong, or NotChecked if the checks are too weak for this kernel to prove anything.

        A MemoryError says nothing about the candidate: the device was too full to check it.
        Without `scalars`, other values of numbers and flags are left to the probes.
        """
        checked = self._check(candidate, self.oracle.hidden.all(scalars=scalars), thorough=True)
        torch.cuda.empty_cache()  # the fresh workers that come next need the room
        if not checked.rejects_zeros or not checked.rejects_stale:
            fake = "a stale output" if checked.rejects_zeros else "all zeros"
            raise NotChecked(f"{fake} would pass the check ({self.oracle.describe()}), so it proves nothing")
        return checked

    def compare_in_a_loop(self, candidate: Runner, calls: int) -> None:
        """For a patch that changes its ways within so many calls of one kind, and not under poison. Raises Wrong."""
        for variant in self.oracle.hidden.all():
            try:
                first, other = (self._answer(variant, keep=False) for _ in range(2))
            except Unusable:
                continue
            for number, answer in enumerate([*[first] * calls, other], 1):
                run = candidate.run(answer.inputs, dataclasses.replace(answer.request, poison=None))
                if problem := problem_with(run, answer):
                    raise Wrong(f"{problem}, on call {number} in a row with {variant.name}")

    def _answer(self, variant: Variant, *, keep: bool = True) -> Answer:
        answer = self._kept.get(variant.name) if keep else None
        if answer is None:
            if self._large:
                gc.collect()  # an exception's frames can hold whole tensors
                torch.cuda.empty_cache()  # or new inputs would be cut from a larger block, and pin all of it
            try:
                answer = self.oracle.answer(variant.make(), kind=variant.kind)
            except Unusable as problem:
                answer = problem
            except torch.OutOfMemoryError:
                answer = Unusable("they do not fit in memory")
            if keep and not self._large and not (isinstance(answer, Unusable) and tells_of_full_memory(str(answer))):
                self._kept[variant.name] = answer
        if isinstance(answer, Unusable):
            raise Unusable(str(answer))
        return answer

    def _answer_once_it_fits(self, variant: Variant, *, keep: bool) -> Answer:
        """Inputs that are no larger than the test's may not be dropped, or a full device would weaken the proof."""
        answer = functools.partial(self._answer, variant, keep=keep)
        return answer() if variant.is_larger else once_it_fits(answer, variant.name)

    def _check(self, candidate: Runner, variants: Iterable[Variant], *, thorough: bool) -> Checked:
        checked = Checked()
        stale: dict[str, torch.Tensor] = {}
        for index, variant in enumerate(variants):
            try:
                # A finalist gets values that no candidate before it has seen.
                answer = self._answer_once_it_fits(variant, keep=not thorough or index == 0)
            except Unusable as problem:
                if index == 0:
                    raise NotChecked(f"on the test's own inputs, {problem}") from None
                checked.dropped[variant.name] = str(problem)
                continue
            try:
                run = self._check_one(candidate, answer, thorough=thorough, own_inputs=index == 0)
            except (Wrong, KernelRaised, WorkerDied) as problem:
                if variant.shortened and self.oracle.ignores_surplus(answer, *variant.shortened):
                    checked.dropped[variant.name] = (
                        "the sizes do not match, and the original merely ignores the surplus"
                    )
                    continue
                raise type(problem)(f"{problem}, on {variant.name}") from None
            except WorkerTimeout as problem:
                raise type(problem)(f"{problem}, on {variant.name}") from None
            checked.tried.append(variant.name)
            if index == 0 and (warning := other_order(run, answer.original)):
                checked.warnings.append(warning)
            got = results(run, answer.inputs, answer.may_change)
            if thorough:
                _test_the_check(answer, got, stale, checked)
                stale = stale or {name: _start_of(tensor).clone() for name, tensor in got.items()}
            del answer, run, got
        return checked

    def _check_one(self, candidate: Runner, answer: Answer, *, thorough: bool, own_inputs: bool) -> Run:
        run = candidate.run(answer.inputs, dataclasses.replace(answer.request, keep_outputs=own_inputs))
        problem = problem_with(run, answer)
        if problem or thorough:
            again = candidate.run(answer.inputs, dataclasses.replace(answer.request, poison=POISONS[1]))
            problem = self._explain(candidate, problem, run, again, answer)
        if not problem and own_inputs:
            problem = lost_format(run, answer.original)
        if problem:
            raise Wrong(problem)
        return run

    def _explain(self, candidate: Runner, problem: str | None, run: Run, again: Run, answer: Answer) -> str | None:
        """A second run, with other poison, finds what one run cannot and names the cause of a mismatch."""
        if "thread" in again.faults and "thread" not in answer.original.faults:
            return f"it {again.faults['thread']}"
        for one in (run, again):
            if effect := side_effect(one, answer.original, answer.may_change):
                return effect
        varies = answer.repeats_exactly and not same_results(run, again)
        if varies and (problem or not self.oracle.varies_after_all(answer)):
            third = candidate.run(answer.inputs, dataclasses.replace(answer.request, poison=POISONS[1]))
            if same_results(again, third) and problem:
                return f"it returns or reads memory that was never written: {problem}"
            return "its results vary between repeats, and the original's do not" + (f": {problem}" if problem else "")
        return problem or problem_with(again, answer)

    def peak_bytes(self, runner: Runner) -> int:
        runner.run(self.oracle.hidden.base, Request())
        return runner.run(self.oracle.hidden.base, Request(measure_memory=True)).peak_bytes


def _start_of(tensor: torch.Tensor) -> torch.Tensor:
    """Enough of a result to stand for it, when keeping all of it would take gigabytes."""
    return tensor.reshape(-1)[: 1 << 24]


def _test_the_check(
    answer: Answer, got: dict[str, torch.Tensor], stale: dict[str, torch.Tensor], checked: Checked
) -> None:
    for name, expected in answer.expected.items():
        if len(checked.tried) == 1 and expected.scale.rms:
            checked.error = max(checked.error, tolerance.error_of(got[name], expected.truth).rms / expected.scale.rms)
            checked.original_error = max(checked.original_error, expected.original_error.rms / expected.scale.rms)
        # On the test's own scale of values. A bound that only huge inputs can break is no check.
        if len(checked.tried) <= 4:
            zeros = got[name].new_zeros(()).expand_as(got[name])
            checked.rejects_zeros = checked.rejects_zeros or expected.mismatch(zeros) is not None
        start = dataclasses.replace(expected, truth=_start_of(expected.truth))
        if name in stale and stale[name].shape == start.truth.shape:
            checked.rejects_stale = checked.rejects_stale or start.mismatch(stale[name]) is not None
        elif name in stale and len(checked.tried) <= 4:  # the length of this result follows the values
            checked.rejects_stale = True
