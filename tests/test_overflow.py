"""Where a recurrence overflows on hidden inputs, another way to sum it overflows in slightly other places."""

import pytest
import torch

from pytest_kernelpro.errors import Wrong
from pytest_kernelpro.verify.judge import Judge
from pytest_kernelpro.verify.oracle import Oracle
from pytest_kernelpro.verify.runner import Run
from pytest_kernelpro.verify.tolerance import Policy
from pytest_kernelpro.verify.variants import HiddenInputs


class Recurrence:
    def __init__(self, read_out):
        self._read_out = read_out

    def run(self, inputs, request):
        gates, keys, query = inputs.values()
        state, outputs = torch.zeros_like(query), []
        for gate, key in zip(gates, keys, strict=True):
            state = state * gate.exp() + key
            outputs.append(self._read_out(state, query))
        return Run({"the result": torch.stack(outputs)}, {})


def judge(read_out):
    inputs = {"gates": -torch.rand(8, 2048, 16), "keys": torch.randn(8, 2048, 16), "query": torch.randn(2048, 16)}
    hidden = HiddenInputs(inputs, fixed_layout=True)
    oracle = Oracle(Recurrence(torch.linalg.vecdot), hidden, Policy(), has_reference=False, opaque=True)
    return Judge(oracle).verify(Recurrence(read_out))


def test_a_wider_sum_is_accepted_on_every_kind_of_input():
    checked = judge(lambda state, query: (state.double() * query).sum(-1).float())

    assert "large values" in checked.tried and not checked.dropped


def test_hiding_the_overflow_is_not():
    with pytest.raises(Wrong, match=r"NaN or infinity in other places .* on large values"):
        judge(lambda state, query: torch.linalg.vecdot(state, query).nan_to_num())
