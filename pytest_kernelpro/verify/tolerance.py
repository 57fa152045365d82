"""How far a result may be from the true one, calibrated on the original's own error."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from pytest_kernelpro.capture.call import Inputs, tensors_in
from pytest_kernelpro.capture.tensors import same_bits
from pytest_kernelpro.settings import Settings

_CHUNK = {"cuda": 1 << 24, "cpu": 1 << 16}
# Below this, the squares that matter to a sum could vanish in fp32.
_LEAST_TO_SQUARE = 1e-12
_FP32_EPS = torch.finfo(torch.float32).eps
# A result that is further off than this is no yardstick for others.
MOST_RELATIVE_ERROR = 0.08
_FRINGE = 0.25
# For fp64 there is no wider truth, so its entry has to cover any order of operations.
PRECISION_EPS = {"fp64": 2.0**-36, "fp32": _FP32_EPS, "tf32": 2.0**-10, "fp16": 2.0**-10, "bf16": 2.0**-7}


@dataclass(frozen=True)
class Error:
    """The root mean square and the largest of some magnitudes."""

    rms: float = 0.0
    largest: float = 0.0


@dataclass(frozen=True)
class Policy:
    rtol: float | None = None
    atol: float | None = None
    precision: str | None = None

    @classmethod
    def of(cls, settings: Settings, *, uses_tf32: bool = False) -> "Policy":
        return cls(settings.rtol, settings.atol, settings.precision or ("tf32" if uses_tf32 else None))

    @property
    def explicit(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def describe(self) -> str:
        if self.explicit:
            return f"rtol={self.rtol or 0:g} and atol={self.atol or 0:g}, as the test chooses"
        return f"calibrated, with {self.precision} allowed" if self.precision else "calibrated"


def worst(errors: Sequence[Error]) -> Error:
    return Error(max((e.rms for e in errors), default=0.0), max((e.largest for e in errors), default=0.0))


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _chunks(*tensors: torch.Tensor, narrow: bool = False) -> Iterator[tuple[torch.Tensor, ...]]:
    """A piece at a time, so that a result of many gigabytes needs no copy of its own.

    In fp64, or with `narrow` in fp32 where that holds all their values.
    """
    flat = [(torch.view_as_real(t) if t.is_complex() else t).detach().reshape(-1) for t in tensors]
    fits = narrow and all(tensor.is_floating_point() and tensor.element_size() <= 4 for tensor in flat)
    size, dtype = _CHUNK[flat[0].device.type], torch.float32 if fits else torch.float64
    for start in range(0, flat[0].numel(), size):
        yield tuple(tensor[start : start + size].to(flat[0].device, dtype) for tensor in flat)


def _summarise_if_ordinary(pieces: Iterator[torch.Tensor]) -> Error | None:
    """In few passes and with one wait for the device. None if a value is not finite, or its square is out of range."""
    rows, count = [], 0
    for piece in pieces:
        rows.append(torch.stack([piece @ piece, *piece.aminmax()]))
        count += piece.numel()
    if not rows:
        return Error()
    table = torch.stack(rows).cpu().double()
    squares, largest = float(table[:, 0].sum()), float(table[:, 1:].abs().max())
    is_ordinary = math.isfinite(squares) and not 0 < largest < _LEAST_TO_SQUARE
    return Error(math.sqrt(squares / count), largest) if is_ordinary else None


def _differences(result: torch.Tensor, truth: torch.Tensor, *, narrow: bool = False) -> Iterator[torch.Tensor]:
    return (got - true for got, true in _chunks(result, truth, narrow=narrow))


def _summarise(pieces: Iterator[torch.Tensor]) -> Error:
    """Over finite values only; the places of the others are compared exactly."""
    squares = largest = 0.0
    count = 0
    for piece in pieces:
        finite = piece.nan_to_num(0.0, 0.0, 0.0)
        squares, largest = squares + float(finite @ finite), max(largest, float(finite.abs().max()))
        count += piece.numel()
    return Error(math.sqrt(squares / max(count, 1)), largest)


def magnitude(tensor: torch.Tensor) -> Error:
    ordinary = _summarise_if_ordinary(piece for (piece,) in _chunks(tensor, narrow=True))
    return ordinary or _summarise(piece for (piece,) in _chunks(tensor))


def error_of(result: torch.Tensor, truth: torch.Tensor) -> Error:
    return _summarise_if_ordinary(_differences(result, truth, narrow=True)) or _summarise(_differences(result, truth))


def has_specials(tensor: torch.Tensor) -> bool:
    return any(not piece.isfinite().all() for (piece,) in _chunks(tensor, narrow=True))


def misplaced_specials(result: torch.Tensor, truth: torch.Tensor) -> int:
    """How many NaNs and infinities differ from the truth's, once that is rounded to the result's type."""
    overflow = torch.finfo(result.dtype).max * (1 + torch.finfo(result.dtype).eps / 4)
    count = 0
    for got, true in _chunks(result, truth):
        if not (math.isfinite(float(got.sum())) and float(true.abs().max()) < overflow):
            true = torch.where(true.abs() > overflow, true * math.inf, true)
            special = ~(got.isfinite() & true.isfinite())
            count += int((special & (got != true) & ~(got.isnan() & true.isnan())).sum())
    return count


def _overflows_elsewhere(result: torch.Tensor, truth: torch.Tensor) -> int:
    """How many values are finite in only one of them, or 0 if those are a mere fringe of the truth's overflow."""
    differing = overflowed = 0
    for got, true in _chunks(result, truth, narrow=True):
        differing += int((got.isfinite() != true.isfinite()).sum())
        overflowed += int((~true.isfinite()).sum())
    return differing if differing > _FRINGE * overflowed else 0


@dataclass(frozen=True)
class Expected:
    """One result that a call must give."""

    truth: torch.Tensor
    dtype: torch.dtype
    policy: Policy
    original_error: Error = Error()
    scale: Error = Error()
    # The truth is only the original's own result, which has an error of unknown size.
    uncalibrated: bool = False
    # For checking a kernel against a reference that is written quite differently.
    slack: float = 1.0
    # The original has overflowed, and just where it does so follows the order of its operations.
    overflows: bool = False

    @property
    def limit(self) -> Error:
        return Error(
            self._limit(self.original_error.rms, self.scale.rms),
            1.5 * self._limit(self.original_error.largest, self.scale.largest),
        )

    def _limit(self, error: float, scale: float) -> float:
        kind = torch.finfo(self.dtype)
        narrow = kind.bits < 32
        # Another order of an fp32 sum costs up to about ten times the error. Where the error is already far above
        # fp32 rounding (a 16-bit result, TF32), reordering adds little, and a loose bound would admit lower precision.
        reordering = min(9 * error, 256 * _FP32_EPS * scale)
        roundings = (1.0 if narrow else 32) if self.uncalibrated else (0.25 if narrow else 4)
        allowed = 1.5 * PRECISION_EPS.get(self.policy.precision or "", 0.0)
        # GPUs flush fp32 denormals, but not fp16's.
        smallest = kind.tiny * kind.eps if kind.tiny > 1e-30 else kind.tiny
        return self.slack * (3 * error + reordering + roundings * kind.eps * scale) + allowed * scale + smallest

    def mismatch(self, result: torch.Tensor) -> str | None:
        """What is wrong with the result, if anything."""
        if result.shape != self.truth.shape:
            return f"has shape {tuple(result.shape)}, not {tuple(self.truth.shape)}"
        if result.dtype != self.dtype:
            return f"has type {result.dtype}, not {self.dtype}"
        if result.device != self.truth.device:
            return f"is on {result.device}, not {self.truth.device}"
        if not is_inexact(result):
            exact = same_bits(result, self.truth)
            return None if exact else f"differs in {int((result != self.truth).sum())} of {result.numel()} exact values"
        ordinary = _summarise_if_ordinary(_differences(result, self.truth, narrow=True))
        all_finite = ordinary is not None and self.scale.largest <= torch.finfo(self.dtype).max
        misplaced = _overflows_elsewhere if self.overflows else misplaced_specials
        if not all_finite and (count := misplaced(result, self.truth)):
            return f"has NaN or infinity in other places ({count} of {result.numel()} values)"
        if self.overflows and self.scale.largest > math.sqrt(torch.finfo(self.dtype).max):
            return None  # what is still finite is mostly what was left of huge terms
        if self.policy.explicit:
            return self._outside_explicit_tolerance(result)
        error, limit = ordinary or _summarise(_differences(result, self.truth)), self.limit
        for word, got, bound, scale in (
            ("an RMS", error.rms, limit.rms, self.scale.rms),
            ("a largest", error.largest, limit.largest, self.scale.largest),
        ):
            if got > bound:
                return f"has {word} error of {got:.3g}, over the bound of {bound:.3g}, on values of about {scale:.3g}"
        return None

    def _outside_explicit_tolerance(self, result: torch.Tensor) -> str | None:
        rtol, atol = self.policy.rtol or 0.0, self.policy.atol or 0.0
        count = sum(
            int(((got - true).abs() > atol + rtol * true.abs()).sum()) for got, true in _chunks(result, self.truth)
        )
        return f"has {count} of {result.numel()} values outside rtol={rtol:g}, atol={atol:g}" if count else None


def calibrated(original: torch.Tensor, truth: torch.Tensor, policy: Policy, slack: float = 1.0) -> Expected:
    if not is_inexact(original):
        return Expected(original, original.dtype, policy)
    return Expected(truth, original.dtype, policy, error_of(original, truth), magnitude(truth), slack=slack)


def from_dtype(original: torch.Tensor, policy: Policy, slack: float = 1.0) -> Expected:
    scale = magnitude(original) if is_inexact(original) else Error()
    return Expected(original, original.dtype, policy, Error(), scale, uncalibrated=True, slack=slack)


def differs_grossly(result: torch.Tensor, other: torch.Tensor) -> bool:
    """By more than rounding in any type could explain."""
    return from_dtype(other, Policy(precision="bf16"), 4).mismatch(result) is not None


def wide_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else tensor.dtype


def widened(inputs: Inputs) -> Inputs:
    tensors = tensors_in(inputs).items()
    return inputs | {name: t.detach().to(wide_dtype(t)).requires_grad_(t.requires_grad) for name, t in tensors}
