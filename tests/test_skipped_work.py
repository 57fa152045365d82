"""Large computations that are left out with no GPU."""

import torch

from pytest_kernelpro.capture.stand_in import skipped_work

aten = torch.ops.aten


def test_a_blank_tensor_may_be_larger_than_the_machines_memory():
    assert skipped_work.blank_like(torch.empty(1 << 20, 1 << 18, device="meta"))[-1, -1] == 0


def test_a_remembered_shape_is_only_given_for_the_same_kind_of_call():
    whole, real = torch.ones(4, 6, dtype=torch.int32), torch.ones(4, 6)
    calls = [
        *((aten.mul.Scalar, (whole, number), {}) for number in (1, 1.0, True)),
        *((aten.neg.default, (tensor,), {}) for tensor in (real, real.half(), real[:2], torch.ones(6, 4).T)),
        *((aten.sum.dim_IntList, (real, [axis]), {"dtype": kind}) for axis in (0, 1) for kind in (None, torch.half)),
        (aten.cat.default, ([real, real],), {}),
    ]
    for operator, args, kwargs in calls * 2:
        blank, wanted = skipped_work.blank_result(operator, args, kwargs), operator(*args, **kwargs)
        assert (blank.shape, blank.stride(), blank.dtype) == (wanted.shape, wanted.stride(), wanted.dtype)
        assert not blank.any()
        blank.fill_(1)  # the next result must not share its memory
