"""A result that is zero but for rounding is noise to one function, and the very point of another."""

import pytest
import torch
from in_this_process import InThisProcess

from pytest_kernelpro.errors import Wrong
from pytest_kernelpro.verify.judge import Judge
from pytest_kernelpro.verify.oracle import Oracle
from pytest_kernelpro.verify.tolerance import Policy
from pytest_kernelpro.verify.variants import HiddenInputs


def judged(original, candidate, second):
    hidden = HiddenInputs({"args[0]": torch.randn(64, 512), "parameter": second}, fixed_layout=True)
    oracle = Oracle(InThisProcess(original), hidden, Policy(), has_reference=False, opaque=False)
    return Judge(oracle).verify(InThisProcess(candidate)), oracle.describe()


def centred(mean):
    return lambda x, bias: (y := x - x.mean(0) + bias, mean(y))


def test_the_mean_of_centred_values_may_be_summed_in_another_order():
    backwards = centred(lambda y: sum(y.flip(0)) / len(y))

    checked, bound = judged(centred(lambda y: y.mean(0)), backwards, torch.zeros(512))

    assert "small values" in checked.tried and bound.endswith("in fp64")


@pytest.mark.parametrize(
    ("mean", "kind"),
    [(lambda y: torch.zeros_like(y[0]), "new values of both signs"), (lambda y: y.mean(0) + 1e-4, "the test's own")],
)
def test_it_must_still_be_computed(mean, kind):
    with pytest.raises(Wrong, match=rf"the result\[1\] has an RMS error .* on {kind}"):
        judged(centred(lambda y: y.mean(0)), centred(mean), torch.zeros(512))


def test_the_remainder_of_a_compensated_sum_is_no_noise():
    def compensated(x, step):
        return (total := x + step), step - (total - x)

    with pytest.raises(Wrong, match=r"the result\[1\] has an RMS error .* on the test's own"):
        judged(compensated, lambda x, step: (x + step, torch.zeros_like(x)), torch.randn(512) / 100)
