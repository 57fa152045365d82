"""Whether the patch's answer to a probe is the original's.

Most are within rounding of it. Only the others cost a calibration against fp64.
"""

import functools
from dataclasses import dataclass

import torch

from pytest_kernelpro.capture.call import Inputs
from pytest_kernelpro.errors import WorkerError
from pytest_kernelpro.verify import tolerance, widening
from pytest_kernelpro.verify.judge import lost_format, missing, other_structure, side_effect
from pytest_kernelpro.verify.oracle import Answer, Oracle, Unusable, results
from pytest_kernelpro.verify.probes.probe import Probe, Results
from pytest_kernelpro.verify.runner import Request, Run
from pytest_kernelpro.verify.tolerance import Error, Policy
from pytest_kernelpro.verify.variants import HiddenInputs
from pytest_kernelpro.verify.wrong_places import where_wrong

_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}
# A change must move the result by this share, and by this many roundings, to count as having an effect.
_LEAST_EFFECT, _ROUNDINGS = 1e-3, 8
_FAR = 200.0


@dataclass(frozen=True)
class Difference:
    text: str
    # Whether a caller would get other values, with nothing to tell them so.
    is_silent: bool = True
    # Whether it leaves the result as good as the original's.
    is_harmless: bool = False
    is_raised: bool = False


# Only a global setting, which no patch may change, lifts this refusal. Without the exception no norm could be compiled.
_DONATED = "compiled with non-empty donated buffers"
_NO_SECOND_PASS = Difference(
    "`retain_graph=True` raises, as under any `torch.compile` whose backward pass reuses what was saved for it. "
    "Callers that need it can set `torch._functorch.config.donated_buffer = False`",
    is_silent=False,
    is_harmless=True,
)


@dataclass(frozen=True)
class Question:
    probe: Probe
    inputs: Inputs
    request: Request
    original: Run

    @property
    def own(self) -> Results:
        return results(self.original, self.inputs, frozenset(self.original.changed))


def has_nan(found: Results) -> bool:
    return any(
        tolerance.is_inexact(tensor) and bool(tensor.isnan().any()) for tensor in map(_computable, found.values())
    )


def nears_overflow(found: Results) -> bool:
    """There the order of a sum decides which values are finite."""
    halves = (tensor for tensor in found.values() if tensor.dtype == torch.float16)
    return any(bool((tensor.abs() > torch.finfo(torch.float16).max / 8).any()) for tensor in halves)


def _computable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _moved(result: torch.Tensor, other: torch.Tensor) -> bool:
    if result.shape != other.shape or result.dtype != other.dtype:
        return True
    if not tolerance.is_inexact(result):
        return not torch.equal(result, other)
    least = max(_LEAST_EFFECT, _ROUNDINGS * torch.finfo(result.dtype).eps) * tolerance.magnitude(other).largest
    return tolerance.error_of(result, other).largest > least or bool(tolerance.misplaced_specials(result, other))


def has_effect(own: Results, control: Results) -> bool:
    names = {name for name in (*own, *control) if not widening.is_gradient(name)}
    return any(name not in own or name not in control or _moved(own[name], control[name]) for name in names)


class Comparer:
    def __init__(self, oracle: Oracle, hidden: HiddenInputs, usual: Answer) -> None:
        """`usual` is the answer on the test's own inputs."""
        self._oracle, self._hidden = oracle, hidden
        self._usual_errors = {
            (name, each.dtype): Error(each.original_error.rms / size.rms, each.original_error.largest / size.largest)
            for name, each in usual.expected.items()
            if (size := each.scale).rms
        }

    def is_close(self, name: str, result: torch.Tensor, wanted: torch.Tensor) -> bool:
        """By the bound of the test's own inputs, at this result's scale."""
        expected = tolerance.from_dtype(wanted, self._oracle.policy)
        share, size = self._usual_errors.get((name, wanted.dtype), Error()), expected.scale
        return not widening.at_least(expected, Error(share.rms * size.rms, share.largest * size.largest)).mismatch(
            result
        )

    def answers_alike(self, question: Question, twin: Results) -> bool:
        """In any shape, and for the rule "type" in any precision."""
        for name, result in question.own.items():
            if name not in twin or twin[name].numel() != result.numel():
                return False
            other = twin[name].reshape(result.shape)
            if question.probe.rule != "type":
                if not self.is_close(name, result, other):
                    return False
            elif tolerance.is_inexact(result):
                error = tolerance.error_of(result, other).rms
                if error > tolerance.MOST_RELATIVE_ERROR * tolerance.magnitude(other).rms:
                    return False
        return True

    def difference(self, question: Question, run: Run) -> Difference | None:
        """The gravest. Raises Unusable if the original's answer turns out to be no yardstick."""
        old = question.original
        may_change = frozenset(old.changed) | self._oracle.changed_by_original.intersection(question.inputs)
        own, got = (results(each, question.inputs, may_change) for each in (old, run))
        if problem := side_effect(run, old, may_change) or other_structure(run, old) or self._lost_gradient(run, old):
            return Difference(problem)
        other_type = None
        for name, wanted in own.items():
            if name not in got:
                is_refused = question.request.second_backward and _DONATED in run.backward_error
                return _NO_SECOND_PASS if is_refused else Difference(missing(name, run))
            if got[name].shape != wanted.shape:
                return Difference(f"{name} has shape {tuple(got[name].shape)}, not {tuple(wanted.shape)}")
            if got[name].dtype != wanted.dtype:
                other_type = Difference(f"{name} has type {got[name].dtype}, not {wanted.dtype}", is_silent=False)
                got[name] = got[name].to(wanted.dtype)
        # Integers follow the order of values, which ties in a narrow type and NaN leave open.
        compared = (n for n in own if tolerance.is_inexact(own[n]) or question.probe.rule not in ("type", "nan"))
        far = [name for name in compared if not self.is_close(name, got[name], own[name])]
        wrong_values = self._calibrated(question, {name: got[name] for name in far}) if far else None
        layout = lost_format(run, old) if question.probe.rule == "format" else None
        return wrong_values or other_type or (Difference(layout, is_silent=False) if layout else None)

    def _lost_gradient(self, run: Run, old: Run) -> str | None:
        if lost := set(old.tracked) - set(run.tracked):
            return f"{min(lost)} has no gradient, and the original's has"
        # Compiled code that merely gives none has not chosen to stop it.
        if (added := set(run.tracked) - set(old.tracked)) and (old.tracked or not self._oracle.is_opaque):
            return f"{min(added)} has a gradient, and the original's has none"
        return None

    def _policy(self, probe: Probe) -> Policy:
        policy = self._oracle.policy
        if probe.dtype is None:
            return policy
        # What compiled code does inside is unknown, and may be TF32.
        own = "tf32" if self._oracle.is_opaque and probe.dtype.itemsize > 2 else _PRECISIONS.get(probe.dtype)
        return Policy(precision=max(own, policy.precision, key=lambda name: tolerance.PRECISION_EPS.get(name or "", 0)))

    def _calibrated(self, question: Question, got: Results) -> Difference | None:
        probe = question.probe
        oracle = self._oracle.for_a_probe(self._hidden, self._policy(probe))
        is_extreme = probe.is_extreme or (probe.dtype is not None and probe.dtype.itemsize == 2)
        answer = oracle.answer(question.inputs, question.request, kind="extreme" if is_extreme else "plain")
        spread, by_fp32 = None, functools.cache(functools.partial(oracle.by_fp32, answer))
        for name, result in got.items():
            if name not in answer.expected:
                continue
            expected, wanted = answer.expected[name], question.own.get(name)
            if probe.rule == "nan" and wanted is not None:
                if self._hides_nan(question, name, result):
                    return Difference(f"{name} hides NaN that the original passes on")
                if (wanted.isfinite() & ~result.isfinite()).any():
                    spread = Difference(f"{name} has NaN in more places than the original's", is_harmless=True)
                result = torch.where(wanted.isfinite() & result.isfinite(), result, expected.truth.to(result.dtype))
            small = answer.small_values.get(name)
            problem = expected.mismatch(result) or (small and small.mismatch(result))
            if problem and (name not in by_fp32() or by_fp32()[name].mismatch(result)):
                return Difference(f"{name} {problem}{where_wrong(expected, result)}")
        return spread

    def _hides_nan(self, question: Question, name: str, result: torch.Tensor) -> bool:
        """Not where the NaN only came through a weight of zero, and so no value in its place would matter."""
        hidden = question.own[name].isnan() & result.isfinite()
        if not hidden.any():
            return False
        low, high = (self._with_nan_as(question, value)[name] for value in (-_FAR, _FAR))
        return low.shape != hidden.shape or high.shape != hidden.shape or bool((hidden & (low != high)).any())

    def _with_nan_as(self, question: Question, value: float) -> Results:
        inputs = self._hidden.changed(self._hidden.data, lambda t: t.masked_fill(t.isnan(), value), question.inputs)
        try:
            run = self._oracle.original.run(inputs, question.request)
        except WorkerError as error:
            raise Unusable(f"the original {error}") from None
        return results(run, inputs, frozenset(question.original.changed))
