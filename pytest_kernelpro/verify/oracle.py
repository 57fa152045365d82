"""What a call must give on some inputs, worked out from the original and its reference."""

import dataclasses
import functools
import itertools
import random
from dataclasses import dataclass, field
from typing import Literal

import torch

from pytest_kernelpro import device_lock
from pytest_kernelpro.capture.call import Inputs, tensors_in
from pytest_kernelpro.capture.tensors import same_bits
from pytest_kernelpro.errors import KernelProError, WorkerError
from pytest_kernelpro.verify import tolerance, widening
from pytest_kernelpro.verify.full_device import retried
from pytest_kernelpro.verify.reference import expectation
from pytest_kernelpro.verify.runner import POISONS, Request, Run, Runner
from pytest_kernelpro.verify.small_values import SmallValues
from pytest_kernelpro.verify.tolerance import Error, Expected, Policy
from pytest_kernelpro.verify.variants import HiddenInputs, Kind

Source = Literal["reference", "kernel"]
# With fewer values than this, one call says little about the original's typical error.
_FEW_VALUES, _EXTRA_DRAWS = 256, 5
# Code whose results in two types lie further apart than this computes something else in one of them.
_MOST_ROUNDINGS = 4
# Of the original, before a candidate alone is held to vary.
_MOST_REPEATS, _MOST_SECONDS_OF_REPEATS = 200, 30.0


class Unusable(KernelProError):
    """The original itself gives no trustworthy answer on these inputs."""


class _Disagrees(Unusable):
    pass


class _Unfit(Unusable):
    pass


@dataclass(frozen=True)
class Answer:
    inputs: Inputs
    request: Request
    # The original's run, without its tensors.
    original: Run
    expected: dict[str, Expected]
    may_change: frozenset[str]
    repeats_exactly: bool
    small_values: dict[str, SmallValues] = field(default_factory=dict)


def results(run: Run, inputs: Inputs, may_change: frozenset[str]) -> dict[str, torch.Tensor]:
    after = inputs | run.changed
    return run.outputs | {f"{name} after the call": after[name] for name in sorted(may_change)}


def _is_16_bit(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def same_results(first: Run, second: Run) -> bool:
    one, other = first.outputs | first.changed, second.outputs | second.changed
    return one.keys() == other.keys() and all(same_bits(one[name], other[name]) for name in one)


class Oracle:
    def __init__(
        self, original: Runner, hidden: HiddenInputs, policy: Policy, *, has_reference: bool, opaque: bool
    ) -> None:
        """`opaque` is for Triton and native code, which gains no precision from fp64 inputs."""
        self.original, self.hidden, self.policy = original, hidden, policy
        self._has_reference, self.is_opaque, self._is_for_a_probe = has_reference, opaque, False
        self._source: Source | None = "reference" if has_reference else None if opaque else "kernel"
        self._why_not_fp64 = "it is not PyTorch code and has no reference"
        self.changed_by_original: frozenset[str] = frozenset()
        self._random: bool | None = None
        self._seldom_varies = False
        self._cancelled: set[str] | None = None
        # For results that cancel on the test's own values only, their size on others.
        self._usual_sizes: dict[str, Error] | None = None

    def for_a_probe(self, hidden: HiddenInputs, policy: Policy) -> "Oracle":
        """For one call of another kind, of which the reference knows nothing."""
        oracle = Oracle(self.original, hidden, policy, has_reference=False, opaque=self.is_opaque)
        oracle._is_for_a_probe, oracle.changed_by_original = True, self.changed_by_original
        oracle._usual_sizes = self._usual_sizes or {}
        return oracle

    def describe(self) -> str:
        if self._source:
            return f"{self.policy.describe()}, against the {self._source.replace('kernel', 'original')} in fp64"
        bound = self.policy.describe() if self.policy.explicit else "a bound from the data type"
        allowed = f", with {self.policy.precision} allowed" if self.policy.precision else ""
        return f"{bound}{allowed}, against the original's own output, since {self._why_not_fp64}"

    def answer(self, inputs: Inputs, request: Request | None = None, *, kind: Kind = "plain") -> Answer:
        """The first call must be for the test's own inputs: it settles where the truth comes from."""
        request = request or Request(seed=random.SystemRandom().getrandbits(31), poison=POISONS[0], gradients=True)
        try:
            return self._answer(inputs, request, kind)
        except WorkerError as error:
            raise Unusable(f"the original {error}") from None

    def ignores_surplus(self, answer: Answer, dim: int, old: int, new: int) -> bool:
        """Whether the original gives the same once the longer tensors are cut down to match."""
        cut = {
            name: tensor.detach().narrow(dim, 0, new).contiguous()
            for name, tensor in tensors_in(answer.inputs).items()
            if tensor.dim() > max(dim, 0) and tensor.shape[dim] == old
        }
        request = dataclasses.replace(answer.request, gradients=False)
        try:
            whole, part = (self.original.run(inputs, request) for inputs in (answer.inputs, answer.inputs | cut))
        except WorkerError:
            return False
        trimmed = {name: t.narrow(dim, 0, new) if name in cut else t for name, t in whole.changed.items()}
        return same_results(dataclasses.replace(whole, changed=trimmed), part)

    def varies_after_all(self, answer: Answer) -> bool:
        """Atomics may nearly always meet in the same order, so two runs that are alike prove little."""
        if not self._seldom_varies:
            deadline = device_lock.clock() + _MOST_SECONDS_OF_REPEATS
            first = self.original.run(answer.inputs, answer.request)
            repeats = itertools.takewhile(lambda _: device_lock.clock() < deadline, range(_MOST_REPEATS))
            runs = (self.original.run(answer.inputs, answer.request) for _ in repeats)
            self._seldom_varies = not all(same_results(first, run) for run in runs)
        return self._seldom_varies

    def by_fp32(self, answer: Answer) -> dict[str, Expected]:
        """For compiled code with 16-bit results, calibrated on the same code in fp32. Empty if that is no truth.

        A sum that such code keeps in the narrow type moves by several roundings with the mere order of its terms.
        """
        narrow = {name: t for name, t in tensors_in(answer.inputs).items() if _is_16_bit(t.dtype)}
        if not self.is_opaque or not narrow:
            return {}
        wide = {name: t.detach().float().requires_grad_(t.requires_grad) for name, t in narrow.items()}
        try:
            run = self.original.run(answer.inputs | wide, answer.request)
            self._refuse_if_faulty(run)
        except (WorkerError, Unusable):
            return {}
        found = {}
        for name, truth in results(run, answer.inputs | wide, answer.may_change).items():
            own = answer.expected.get(name)
            if own and _is_16_bit(own.dtype) and truth.dtype == torch.float32 and truth.shape == own.truth.shape:
                expected = tolerance.calibrated(own.truth, truth, self.policy)
                if expected.original_error.rms <= _MOST_ROUNDINGS * torch.finfo(own.dtype).eps * expected.scale.rms:
                    found[name] = expected
        return found

    def _answer(self, inputs: Inputs, request: Request, kind: Kind) -> Answer:
        run = self.original.run(
            inputs, dataclasses.replace(request, survey="no" if request.poison is None else "lines")
        )
        self._refuse_if_faulty(run)
        may_change = self.changed_by_original | frozenset(run.changed)
        own = results(run, inputs, may_change)
        repeats_exactly = self._repeats_exactly(run, inputs, request, may_change)
        first_call = self._random is None
        if first_call:
            self.changed_by_original = may_change
            self._random = repeats_exactly and self._follows_the_seed(run, inputs, request)
            if self._random:
                self._source, self._why_not_fp64 = None, "it draws random numbers, which a candidate must draw alike"
        calibrate = functools.partial(self._calibrate, own, inputs, request, may_change, kind)
        try:
            # A first failure gives up fp64 for the whole proof, so a moment's want of memory must not cause one.
            expected = self._finite(own) if kind == "degenerate" else retried(calibrate) if first_call else calibrate()
        except (Unusable, WorkerError) as problem:
            # In its other mode a module may draw random numbers, and no longer be what the reference computes.
            if kind == "mode" or (kind == "default" and not isinstance(problem, _Disagrees)):
                expected = self._bounds(own, {}, inputs, request, may_change, kind)
            elif first_call and self._source and not (self._is_for_a_probe and isinstance(problem, _Unfit)):
                self._source, self._why_not_fp64 = None, f"fp64 gives no answer ({problem})"
                expected = calibrate()
            else:
                raise Unusable(str(problem) if isinstance(problem, Unusable) else f"in fp64 it {problem}") from None
        without_tensors = dataclasses.replace(run, outputs={}, changed={})
        # A fused backward pass loses small values to cancellation, and an exponential to the rounding that is allowed.
        keeps_them = request.poison is not None and not (kind == "extreme" and self.policy.precision)
        exempt = {*filter(widening.is_gradient, expected), *(self._usual_sizes or ())}
        forward = (name for name in expected if keeps_them and name not in exempt)
        small = {name: each for name in forward if (each := SmallValues.of(expected[name], own[name]))}
        return Answer(inputs, request, without_tensors, expected, may_change, repeats_exactly, small)

    def _refuse_if_faulty(self, run: Run) -> None:
        if fault := run.faults.get("out-of-bounds") or run.faults.get("unreadable-output"):
            self.original.discard_process()
            raise Unusable(f"the original {fault}")

    def _follows_the_seed(self, run: Run, inputs: Inputs, request: Request) -> bool:
        """Without the gradients, whose weighting follows the seed whatever the kernel does."""
        other = self.original.run(inputs, dataclasses.replace(request, seed=request.seed + 1, gradients=False))
        outputs = {name: tensor for name, tensor in run.outputs.items() if name in other.outputs}
        return not same_results(dataclasses.replace(run, outputs=outputs), other)

    def _repeats_exactly(self, run: Run, inputs: Inputs, request: Request, may_change: frozenset[str]) -> bool:
        """Atomics may move the last bits. More than that comes from the poison."""
        again = self.original.run(inputs, dataclasses.replace(request, poison=POISONS[1]))
        self._refuse_if_faulty(again)  # an index that is read from beyond its tensor is the poison itself
        if same_results(run, again):
            return True
        second = results(again, inputs, may_change)
        for name, first in results(run, inputs, may_change).items():
            if name not in second or tolerance.differs_grossly(second[name], first):
                raise Unusable("the original's result changes when memory is poisoned")
        return False

    def _calibrate(
        self, own: dict[str, torch.Tensor], inputs: Inputs, request: Request, may_change: frozenset[str], kind: Kind
    ) -> dict[str, Expected]:
        truths = self._truths(own, inputs, request, may_change)
        if self._has_reference and not self._random:
            self._check_reference(own, truths, inputs, request, may_change)
        return self._bounds(own, truths, inputs, request, may_change, kind)

    def _bounds(
        self,
        own: dict[str, torch.Tensor],
        truths: dict[str, torch.Tensor],
        inputs: Inputs,
        request: Request,
        may_change: frozenset[str],
        kind: Kind,
    ) -> dict[str, Expected]:
        if not self.is_opaque:  # poison slows each operator, and the repeat has shown that it changes nothing
            request = dataclasses.replace(request, poison=None)
        expected = {name: self._expected(result, truths.get(name)) for name, result in own.items()}
        gradients = set(filter(widening.is_gradient, truths))
        if self._cancelled is None:  # on the test's own inputs
            self._cancelled = {name for name in gradients if widening.is_cancelled(expected[name])}
        expected |= {name: widening.for_noise(expected[name]) for name in gradients & self._cancelled}
        if self._usual_sizes is None:
            lost = {name for name in truths.keys() - self._cancelled if self._unfit(expected[name], own[name])}
            self._usual_sizes = self._sizes_on_new_values(lost, request, may_change) if lost else {}
        for name in truths.keys() & self._usual_sizes.keys():
            expected[name] = widening.at_a_size_of(expected[name], self._usual_sizes[name])
        may_be_unfit = gradients if kind == "extreme" else self._cancelled
        for name in truths:
            if name not in may_be_unfit and (problem := self._unfit(expected[name], own[name])):
                raise _Unfit(f"the original's {name.removeprefix('the ')} {problem}")
        inexact = [name for name, result in own.items() if tolerance.is_inexact(result)]
        few = any(own[name].numel() < _FEW_VALUES for name in inexact)
        draws = range(_EXTRA_DRAWS if few else 1)
        if few and truths:
            for _ in draws:
                self._widen_by_draw(expected, self.hidden.rescaled(inputs), request, may_change)
        # With no truth, or with leave to round more, how much the function magnifies rounding has to be measured.
        allowed_eps = tolerance.PRECISION_EPS.get(self.policy.precision or "")
        touchy = set(filter(widening.is_gradient, own)) if kind == "extreme" else set()
        unknown = [name for name in inexact if allowed_eps or name not in truths or name in touchy]
        for _ in draws if unknown else ():
            nudged = self.hidden.nudged(inputs, allowed_eps)
            moved = results(self.original.run(nudged, request), nudged, may_change)
            for name in unknown:
                if moved[name].shape != own[name].shape:
                    continue
                error = tolerance.error_of(moved[name], own[name])
                if name in touchy:
                    expected[name] = widening.with_error(expected[name], error)
                elif kind == "extreme" and allowed_eps:
                    expected[name] = _next_to_a_step(expected[name], error)
                else:
                    expected[name] = widening.at_least(expected[name], error)
        if kind != "extreme":
            return expected
        for name in inexact:
            if name not in truths and tolerance.has_specials(own[name]):
                expected[name] = dataclasses.replace(expected[name], overflows=True)
        return widening.for_extreme_gradients(expected, own, inputs)

    def _sizes_on_new_values(self, names: set[str], request: Request, may_change: frozenset[str]) -> dict[str, Error]:
        """Without those that fp64 has no answer to there either, such as the rounding error that Kahan's sum keeps."""
        inputs = self.hidden.signed()
        own = results(self.original.run(inputs, request), inputs, may_change)
        truths = self._truths(own, inputs, request, may_change)
        found = {name: self._expected(own[name], truths[name]) for name in names & truths.keys()}
        return {name: each.scale for name, each in found.items() if not self._unfit(each, own[name])}

    def _finite(self, own: dict[str, torch.Tensor]) -> dict[str, Expected]:
        inexact = {name: result for name, result in own.items() if tolerance.is_inexact(result)}
        if not inexact or any(map(tolerance.has_specials, inexact.values())):
            raise Unusable("the original gives NaN or infinity on them" if inexact else "ties leave its integers open")
        return {name: widening.only_finite(result) for name, result in inexact.items()}

    def _expected(self, result: torch.Tensor, truth: torch.Tensor | None) -> Expected:
        return (
            tolerance.from_dtype(result, self.policy)
            if truth is None
            else tolerance.calibrated(result, truth, self.policy)
        )

    def _unfit(self, expected: Expected, result: torch.Tensor) -> str | None:
        if expected.original_error.rms > max(
            tolerance.MOST_RELATIVE_ERROR * expected.scale.rms, torch.finfo(result.dtype).tiny
        ):
            return "is itself far from the answer in fp64"
        return expected.mismatch(result)

    def _paired(self, own: dict[str, torch.Tensor], other: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """By name, or in order where a reference returns what the kernel writes in place."""
        spare = [tensor for name, tensor in other.items() if name not in own]
        paired = {name: other[name] for name in own if name in other}
        for name, result in own.items():
            if name not in paired and spare and spare[0].shape == result.shape and not widening.is_gradient(name):
                paired[name] = spare.pop(0)
        return {name: tensor for name, tensor in paired.items() if tensor.shape == own[name].shape}

    def _run_source(self, inputs: Inputs, request: Request, may_change: frozenset[str]) -> dict[str, torch.Tensor]:
        run = self.original.run(inputs, request)
        return results(run, inputs, may_change & frozenset(run.changed))

    def _truths(
        self, own: dict[str, torch.Tensor], inputs: Inputs, request: Request, may_change: frozenset[str]
    ) -> dict[str, torch.Tensor]:
        if self._source is None:
            return {}
        is_wide = any(tensor.dtype in (torch.float64, torch.complex128) for tensor in own.values())
        # A probe in fp64 still needs the truth, to show what the original's own casts to float32 cost.
        if (
            is_wide
            and self.policy.precision != "fp64"
            and all(
                tensor.element_size() >= 8 for tensor in tensors_in(inputs).values() if tolerance.is_inexact(tensor)
            )
        ):
            raise Unusable("the kernel is in fp64 already")
        precise = dataclasses.replace(request, function=self._source, precise=True, poison=None)
        try:
            found = self._run_source(inputs, precise, may_change)
        except torch.OutOfMemoryError:
            raise Unusable("fp64 copies do not fit in memory") from None
        wide = (torch.float64, torch.complex128)
        truths = {
            name: t
            for name, t in self._paired(own, found).items()
            if t.dtype in wide and tolerance.is_inexact(own[name])
        }
        if not truths and any(map(tolerance.is_inexact, own.values())):
            raise Unusable("it returns no fp64 result")
        return truths

    def _check_reference(
        self,
        own: dict[str, torch.Tensor],
        truths: dict[str, torch.Tensor],
        inputs: Inputs,
        request: Request,
        may_change: frozenset[str],
    ) -> None:
        plain = dataclasses.replace(request, function="reference", poison=None)
        for name, result in self._paired(own, self._run_source(inputs, plain, may_change)).items():
            if expectation(own[name], result, truths.get(name), self.policy).mismatch(own[name]):
                raise _Disagrees("the original disagrees with the reference")

    def _widen_by_draw(
        self, expected: dict[str, Expected], inputs: Inputs, request: Request, may_change: frozenset[str]
    ) -> None:
        own = results(self.original.run(inputs, request), inputs, may_change)
        for name, truth in self._truths(own, inputs, request, may_change).items():
            if name in expected:
                expected[name] = widening.at_least(expected[name], tolerance.error_of(own[name], truth))


def _next_to_a_step(expected: Expected, error: Error) -> Expected:
    """There the allowed rounding alone moves a few values by the step's whole height. The RMS still has to hold."""
    if error.rms > tolerance.MOST_RELATIVE_ERROR * expected.scale.rms:
        raise Unusable("rounding them to the allowed precision makes the result unrecognisable")
    return widening.with_error(expected, error)
