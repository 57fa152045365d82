"""What is said of where a result is wrong."""

import pytest
import torch

from pytest_kernelpro.verify.tolerance import Policy, calibrated
from pytest_kernelpro.verify.wrong_places import where_wrong

ALL = slice(None)


@pytest.mark.parametrize(
    ("shape", "place", "value", "said"),
    [
        ((100, 16), slice(96, None), 0, "wrong and zero: only the tail, rows 96 to 99, after the last multiple of 32"),
        ((8, 1000), (ALL, slice(768, None)), torch.nan, "NaN, as if never written: only the tail, columns 768 to 999"),
        ((100, 16), (slice(2, 6), 3), 9, "(4 of its 100×16 values are wrong: rows 2 to 5 and columns 3)"),
        ((4, 6, 8), (slice(1, None),), 9, ": dimension 0 at 1 to 3)"),
        ((100,), slice(1, None, 2), 9, ": elements 1 to 99, 50 of those)"),
        ((4, 4), ALL, 9, "(16 of its 4×4 values are wrong)"),
    ],
)
@pytest.mark.parametrize("policy", [Policy(), Policy(atol=0.1)])
def test_the_place_is_named(shape, place, value, said, policy):
    truth = torch.rand(shape, dtype=torch.float64) + 1
    result = truth.float()
    expected = calibrated(result.clone(), truth, policy)
    result[place] = value
    assert expected.mismatch(result) and said in where_wrong(expected, result)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64, torch.bfloat16, torch.float8_e4m3fn])
def test_any_type_has_places_and_another_shape_has_none(dtype):
    truth = torch.ones(3, 3).to(dtype)
    expected = calibrated(truth, truth, Policy())
    assert (
        where_wrong(expected, (1 - torch.eye(3)).to(dtype)) == " (3 of its 3×3 values are wrong and zero: all over it)"
    )
    assert where_wrong(expected, truth[0]) == ""
