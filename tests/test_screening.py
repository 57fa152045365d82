"""Which candidates screening sends on to the verifier, given their times."""

import pytest

from pytest_kernelpro.optimise.screening import likely_gain
from pytest_kernelpro.verify.times import Times


@pytest.mark.parametrize(
    ("candidate_us", "pairs", "goes_on"),
    [
        pytest.param([[90] * 8], 8, True, id="a clear gain"),
        pytest.param([[99] * 8], 8, False, id="under min_gain"),
        pytest.param([[70] * 7 + [120]], 8, True, id="a large gain with a stall"),
        pytest.param([[90] * 7 + [120]] * 2, 16, True, id="a gain with a stall in each race"),
        pytest.param([[90] * 5 + [110] * 3, [90] * 3 + [110] * 5], 16, False, id="noise"),
    ],
)
def test_only_an_unclear_gain_races_twice(candidate_us, pairs, goes_on):
    races = (Times(True, {"original": {"device": [100] * 8}, "candidate": {"device": [*us]}}) for us in candidate_us)

    comparison, is_faster = likely_gain(lambda: next(races), min_gain=0.03)

    assert (comparison.pairs, is_faster) == (pairs, goes_on)
