"""Where a bound must be wider than the original's error on one call would make it."""

import dataclasses
import math

import torch

from pytest_kernelpro.capture.call import Inputs, tensors_in
from pytest_kernelpro.verify import tolerance
from pytest_kernelpro.verify.runner import GRADIENT
from pytest_kernelpro.verify.tolerance import Error, Expected, Policy

# Where the truth is this much smaller than the original's error, it is zero.
_CANCELLED = 1e-6
# How many times the error of one rounding, or of the original's, another order of operations may reach.
_REORDERED = 4
# On extreme values a few near ties carry a whole gradient, and the original's error on them is a matter of luck.
_NEAR_A_TIE = 1e-3


def is_gradient(name: str) -> bool:
    return name.startswith(GRADIENT)


def with_error(expected: Expected, *errors: Error) -> Expected:
    return dataclasses.replace(expected, original_error=tolerance.worst([expected.original_error, *errors]))


def only_finite(result: torch.Tensor) -> Expected:
    return Expected(result, result.dtype, Policy(atol=math.inf))


def is_cancelled(expected: Expected) -> bool:
    """Zero but for rounding, as the gradient of a bias before a batch norm is."""
    return expected.scale.rms < _CANCELLED * expected.original_error.rms


def for_noise(expected: Expected) -> Expected:
    return dataclasses.replace(expected, slack=_REORDERED)


def at_a_size_of(expected: Expected, size: Error) -> Expected:
    """Terms that cancel leave the rounding of their own size, as in the mean of values that were just centred."""
    return dataclasses.replace(expected, scale=tolerance.worst([expected.scale, size]))


def at_least(expected: Expected, error: Error) -> Expected:
    """A jump in the function can make one measurement huge, which must not open the bound to anything."""
    cap, scale = tolerance.MOST_RELATIVE_ERROR, expected.scale
    return with_error(expected, Error(min(error.rms, cap * scale.rms), min(error.largest, cap * scale.largest)))


def for_extreme_gradients(
    expected: dict[str, Expected], own: dict[str, torch.Tensor], inputs: Inputs
) -> dict[str, Expected]:
    """A fused backward subtracts products of results and inputs, where the plain one may get an exact zero.

    A gradient that is lost in that noise only has to stay finite, and the other results are still compared.
    """
    kept = {name: each for name, each in expected.items() if not is_gradient(name)}
    if kept.keys() == expected.keys():
        return expected
    result = max(each.scale.largest for each in kept.values())
    given = max(tolerance.magnitude(t).largest for t in tensors_in(inputs).values() if tolerance.is_inexact(t))
    for name, each in expected.items():
        if not is_gradient(name) or tolerance.has_specials(own[name]):
            continue
        noise = 0.0 if each.policy.explicit else _REORDERED * tolerance.PRECISION_EPS["fp32"] * result * given
        eps, scale = max(_REORDERED * torch.finfo(each.dtype).eps, _NEAR_A_TIE), each.scale
        is_lost = max(noise, each.original_error.rms) > tolerance.MOST_RELATIVE_ERROR * scale.rms
        wider = with_error(each, Error(noise, noise), Error(eps * scale.rms, eps * scale.largest))
        kept[name] = only_finite(own[name]) if is_lost or each.mismatch(own[name]) else wider
    return kept
