"""The fused kernels give PyTorch's results."""

import json
import os
import subprocess
import sys
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from structure_cases import CASES, DEVICE

ROUNDED = ("attention", "residual", "convolution", "transposed", "half")


@pytest.fixture(scope="module")
def seen():
    program = Path(__file__).with_name("structure_cases.py")

    def run(names):
        done = subprocess.run([sys.executable, program, *names], capture_output=True, text=True, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    # On a GPU every setting of every kernel is compiled, which takes one core many minutes.
    count = min(os.cpu_count(), 12) if DEVICE == "cuda" else 1
    with ThreadPoolExecutor(count) as pool:
        return dict(ChainMap(*pool.map(run, (list(CASES)[start::count] for start in range(count)))))


def test_kernels_give_pytorchs_results_on_other_sizes_and_layouts_and_on_infinities(seen):
    assert {name: case["raised"] for name, case in seen.items() if "raised" in case} == {}
    bounds = {name: 2e-3 if any(word in name for word in ROUNDED) else 2e-6 for name in CASES}
    bounds |= {name: 2e-5 for name in CASES if name.startswith("trained")}  # second derivatives among them
    assert {name: max(seen[name]["errors"]) for name in CASES if not max(seen[name]["errors"]) < bounds[name]} == {}
    assert not (faults := {name: case["faults"] for name, case in seen.items() if case["faults"]}), json.dumps(faults)
    assert [name for name in CASES if not all(seen[name]["launches"])] == [
        "mean-of-a-linear-layer",
        "trained-projections",
    ]
    several = {name for name in CASES if len(seen[name]["regions"]) != 1}
    normed = {name for name in CASES if "-before-a" in name}
    assert several == {"residual-block-in-training", "writes-that-overlap-reads", *normed}
    # Two packings, the convolution, the joining of its tiles' moments and the norm's own step: no pass for statistics.
    assert {name: set(seen[name]["launches"]) for name in normed} == {name: {5} for name in normed}
    rotations = {name for name in CASES if seen[name]["regions"] == [["rotation"]]}
    assert rotations == {"rotary", "rotary-of-one-tensor", "trained-rotary"}


def test_a_backward_pass_and_a_step_in_place_each_take_one_kernel(seen):
    # One launch forward. Of three backward passes, the one that is differentiated again is PyTorch's.
    trained = {name: set(case["launches"]) for name, case in seen.items() if name.startswith("trained")}
    # In chunks it takes two for each, and one to scale each of three gradients. Its later passes are PyTorch's.
    chunks = (2, 3) if DEVICE == "cuda" else (2,)
    assert trained.pop("trained-linear-and-loss") == {3, *(2 * count + 3 for count in chunks)}
    assert trained.pop("trained-projections") == {0}
    # Where there are weights, one small kernel follows to add up the blocks' shares of their gradients.
    assert trained == {name: {5 if "norm" in name or "bias" in name else 3} for name in trained}
    assert {*seen["optimiser-step"]["launches"], *seen["writes-to-slices"]["launches"]} == {1}


def test_functions_of_rows_launch_the_same_kernels_at_every_rank(seen):
    folded = {name: case for name, case in seen.items() if case["launches_by_rank"]}
    assert {"rms-norm", "swiglu", "layer-norm-with-two-results", "half-product", "trained-rms-norm"} <= folded.keys()
    assert [name for name, case in folded.items() if case["launches_by_rank"] != case["launches"][:1] * 3] == []
