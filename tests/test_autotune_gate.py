"""An autotuner may pick any configuration, so the gate does not depend on which."""

import itertools
import json

import pytest

from pytest_kernelpro.capture.frontends import config_sample

TARGET = "--kernelpro-target=sm_90"
KERNEL = """
import torch, triton, triton.language as tl

class OwnTuner(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        self.nargs, best = dict(zip(self.arg_names, args)), self.configs[0]
        if len(self.configs) > 1:
            best = min(self.prune_configs(kwargs), key=lambda config: self._bench(*args, config=config, **kwargs))
            open("winner.txt", "w").write(str(best))
        return self.fn.run(*args, **kwargs, **best.all_kwargs())

CONFIGS = [triton.Config({"A": a, "B": b, "C": c}) for a in range(5) for b in range(5) for c in range(4)]

@triton.jit
def scale_kernel(x_ptr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(x_ptr + index)
    if B != 1 or A != 3:  # so one pair of values gives wider accesses than any that is sampled
        x = tl.load(x_ptr + 2 * index)
    tl.store(x_ptr + index, x * x)

tuned, kept = OwnTuner(scale_kernel, scale_kernel.arg_names, CONFIGS, [], None, None), []

def scale(x):
    if kept:
        kept[0][1, 1, 1](x, 0, 0, 0)
    else:
        kept.append(tuned[(1,)](x))
"""
TEST = """
import pytest, torch, kernel

@pytest.mark.kernelpro
@pytest.mark.parametrize("turn", [1, 2])
def test_scale(turn):
    kernel.scale(torch.ones(2048, device="cuda"))
"""
# As on a GPU, where the winner is all that a run records or compares.
ONE_WINNER = """
import pytest
from pytest_kernelpro.capture.frontends.triton_adapter import autotuning
from pytest_kernelpro.check.watch import Watch

autotuning._first_that_fits = lambda call, arches: 3 * 20 + 1 * 4
Watch.inspect = lambda self: self.inspector.inspect(self.recorder.sightings, [], scoped=False)
"""


@pytest.fixture
def tuned(project):
    return project.write("kernel.py", KERNEL).write("test_kernel.py", TEST)


def verdicts(outcome):
    return [(test["outcome"], test["blocked_by"]) for test in outcome.tests]


def test_of_a_hundred_configurations_a_few_are_gated_and_none_is_timed(tuned):
    recorded = tuned.run(TARGET, "--kernelpro-update")

    assert [len(test["kernels"]) for test in recorded.tests] == [5, 5], recorded.output
    assert "5 autotune configurations are gated and 95 are left out; they use every value" in recorded.output
    assert not (tuned.root / "winner.txt").exists()

    tuned.edit("kernel.py", "    tl.store(", "    if C == 2:\n        x = x.to(tl.float64) / 3\n    tl.store(")
    assert verdicts(tuned.run(TARGET)) == [("checked", ["KP109"])] * 2


def test_a_baseline_of_one_winner_and_one_of_the_sample_hold_for_each_other(tuned):
    winner = tuned.write("one_winner.py", ONE_WINNER).run("-p", "one_winner", TARGET, "--kernelpro-update")
    assert [kernel["reading"]["traits"]["load_bits"] for kernel in winner.tests[0]["kernels"]] == [128], winner.output
    assert verdicts(tuned.run(TARGET, "--kernelpro-strict")) == [("checked", [])] * 2

    (kernel,) = winner.tests[0]["kernels"]
    form = {"load_bits": 128, "store_bits": 128, "signature": kernel["signature"]}
    entry = {"sm_90": {"kernels": {"scale_kernel": {"origin": "triton", "forms": [form]}}}}
    released = {"format": 1, "tests": {"test_scale[1]": entry, "test_scale[2]": entry}}
    tuned.write("__kernelpro__/test_kernel.json", json.dumps(released))
    assert verdicts(tuned.run(TARGET, "--kernelpro-strict")) == [("checked", [])] * 2

    tuned.run(TARGET, "--kernelpro-update")
    assert verdicts(tuned.run("-p", "one_winner", TARGET, "--kernelpro-strict")) == [("checked", [])] * 2


def test_the_sample_is_bounded_and_says_what_it_lacks():
    few = [{"TILE": tile, "num_warps": warps} for tile, warps in itertools.product((32, 64), (1, 2, 4, 8))]
    many, tried = [{"TILE": tile} for tile in range(500)], []

    assert config_sample.sample(few, 3, lambda index: index != 5) == ([3, 4, 1, 2, 0, 6, 7], set())
    assert len(config_sample.sample(many, 0, tried.append)[1]) == 484 and len(tried) == 15
    gated, left_out = config_sample.sample(many[:10], 0, lambda _: True)
    note = config_sample.what_is_left_out("k", [many[i] for i in gated], [many[i] for i in sorted(left_out)])
    assert note == "k: 8 autotune configurations are gated and 2 are left out; none of them has TILE=8, TILE=9"
