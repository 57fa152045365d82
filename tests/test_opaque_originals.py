"""What compiled code does badly itself is not held against a patch that only changes its launch."""

import pytest
import torch

from pytest_kernelpro.errors import Wrong
from pytest_kernelpro.verify.judge import Checked, Judge
from pytest_kernelpro.verify.oracle import Oracle
from pytest_kernelpro.verify.probes.probe import Probe
from pytest_kernelpro.verify.probes.prober import Prober
from pytest_kernelpro.verify.runner import POISONS, Run
from pytest_kernelpro.verify.tolerance import Policy
from pytest_kernelpro.verify.variants import HiddenInputs


class Compiled:
    def __init__(self, function, overruns=lambda x, poison: False):
        self._function, self._overruns = function, overruns

    def run(self, inputs, request):
        faults = {"out-of-bounds": "writes outside an input"} if self._overruns(inputs["x"], request.poison) else {}
        return Run({"the result": self._function(inputs["x"])}, {}, faults=faults)

    def discard_process(self):
        pass


def judge_of(original, x):
    return Judge(Oracle(original, HiddenInputs({"x": x}), Policy(), has_reference=False, opaque=True))


def test_sizes_on_which_the_original_overruns_under_either_poison_are_dropped():
    x = torch.randn(64, 32)
    overrunning = Compiled(torch.tanh, lambda given, poison: len(given) % 2 and poison == POISONS[1])

    checked = judge_of(overrunning, x).verify(overrunning)

    assert "the original writes outside an input" in checked.dropped.values()
    with pytest.raises(Wrong, match="writes outside an input"):
        judge_of(Compiled(torch.tanh), x).verify(overrunning)


def running_sum(x):
    return sum(x.unbind(1))


def probed(original, candidate, root):
    x = (torch.rand(4096, 32, generator=torch.Generator().manual_seed(0)) + 1).bfloat16()
    judge, checked = judge_of(Compiled(original), x), Checked()
    prober = Prober(judge.oracle, judge.usual_answer(), Compiled(candidate), {"x": x}, checked, root)
    prober.each("a branch", [Probe("a branch", dict)])
    return checked


def test_a_16_bit_sum_may_be_taken_in_another_order(tmp_path):
    assert probed(running_sum, lambda x: running_sum(x.flip(1)), tmp_path).tried == ["a branch"]


@pytest.mark.parametrize(
    ("original", "candidate"),
    [
        (lambda x: x.sum(1), running_sum),
        (running_sum, lambda x: running_sum(x[:, 1:])),
        (lambda x: running_sum(x) * (1 if x.itemsize == 2 else 1.5), lambda x: running_sum(x) * 1.5),
    ],
    ids=["a narrower sum", "a lost term", "an original that means something else in fp32"],
)
def test_the_run_in_fp32_admits_no_more_than_that(original, candidate, tmp_path):
    with pytest.raises(Wrong, match=r"error of .* on a branch"):
        probed(original, candidate, tmp_path)
