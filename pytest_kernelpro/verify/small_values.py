"""Errors in a result's small values, which a bound that follows its large ones cannot see."""

from dataclasses import dataclass

import torch

from pytest_kernelpro.verify.tolerance import PRECISION_EPS, Expected

_SAMPLE = 1 << 18
# Values are grouped by size, each group spanning this many powers of two.
_OCTAVES, _GROUPS = 3, 128
# A value is lost if it is off by this share of itself, and by this many times the original's error in its group.
_SHARE, _ROUNDINGS, _TIMES_THE_ORIGINALS = 3e-3, 32, 30
# Any order of operations loses the few values that cancel by chance.
_MOST_LOST, _FEW = 5e-4, 3
_LEAST = 1e-30


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLE | 1].double()


@dataclass(frozen=True)
class SmallValues:
    truth: torch.Tensor
    limit: torch.Tensor

    @classmethod
    def of(cls, expected: Expected, own: torch.Tensor) -> "SmallValues | None":
        if expected.uncalibrated or expected.policy.explicit or not own.is_floating_point() or own.element_size() < 2:
            return None
        kind, truth = torch.finfo(own.dtype), _sample(expected.truth)
        error = (_sample(own) - truth).nan_to_num(0.0, 0.0, 0.0)
        group = (truth.abs().log2() / _OCTAVES + _GROUPS / 2).nan_to_num(0.0, 0.0, 0.0).clamp(0, _GROUPS - 1).long()
        counts = group.bincount(minlength=_GROUPS).clamp(min=1)
        # On a GPU a weighted bincount raises in a suite that asks for deterministic algorithms.
        typical = (error.new_zeros(_GROUPS).index_add_(0, group, error.square()) / counts).sqrt()
        allowed = PRECISION_EPS.get(expected.policy.precision or "", 0.0)
        limit = max(_SHARE, _ROUNDINGS * max(kind.eps, allowed)) * truth.abs() + _TIMES_THE_ORIGINALS * typical[group]
        if allowed > kind.eps:  # terms that may be rounded further leave their error in a sum that cancels
            limit += 2 * allowed * expected.scale.rms
        # Zeros, values near underflow, and those on which the original overflows have no digits to lose.
        has_none = (truth.abs() < max(_LEAST, kind.tiny)) | ~_sample(own).isfinite()
        return cls(truth, limit.masked_fill(has_none, torch.inf))

    def mismatch(self, result: torch.Tensor) -> str | None:
        error = (_sample(result) - self.truth).abs()
        lost = error > self.limit
        if (count := int(lost.sum())) <= max(_FEW, _MOST_LOST * len(error)):
            return None
        size, off = float(self.truth[lost].abs().median()), float(error[lost].median())
        share = f"{count / len(error):.1%} of them"
        return f"has errors of about {off:.3g} in values of about {size:.3g} ({share}), which its larger ones hide"
