"""A candidate's last bits may vary only if the original's do."""

import itertools

import pytest
import torch
from in_this_process import InThisProcess

from pytest_kernelpro.errors import Wrong
from pytest_kernelpro.verify.judge import Judge
from pytest_kernelpro.verify.oracle import Oracle
from pytest_kernelpro.verify.tolerance import Policy
from pytest_kernelpro.verify.variants import HiddenInputs


def sums(reversed_every, gain=1.0):
    """As atomics that now and then meet in another order."""
    calls = itertools.count(1)
    return lambda x: x.sum(0) if next(calls) % reversed_every else x.flip(0).sum(0) * gain


def judged(original, candidate):
    hidden = HiddenInputs({"args[0]": torch.randn(64, 512)}, fixed_layout=True)
    oracle = Oracle(InThisProcess(original), hidden, Policy(), has_reference=False, opaque=False)
    return Judge(oracle).verify(InThisProcess(candidate))


def test_an_original_that_seldom_varies_does_not_pass_for_a_steady_one():
    assert "small values" in judged(sums(reversed_every=50), sums(reversed_every=2)).tried


def test_beside_a_steady_original_a_candidate_may_not_vary():
    with pytest.raises(Wrong, match="vary between repeats"):
        judged(lambda x: x.sum(0), sums(reversed_every=2))


def test_a_repeat_is_held_to_the_bound_even_if_the_original_varies():
    with pytest.raises(Wrong, match="error of"):
        judged(sums(reversed_every=50), sums(reversed_every=2, gain=1.01))
