"""Under `assume=["same-sign"]` a patch need not cover gates that grow, and still has to cover the rest."""

import pytest
import torch

from pytest_kernelpro.verify.variants import HiddenInputs, signs_in

KERNEL = """
import time

def gated(x, log_gate):
    time.sleep(0.003)
    return x * log_gate.exp()
"""
TEST = """
import pytest, torch
from kernel import gated

@pytest.mark.kernelpro(optimize=True)
def test_gated(kernelpro):
    assert kernelpro(gated, torch.randn(64, 32), -torch.rand(64, 32)).any()
"""
FOR_DECAYS = "def gated(x, log_gate):\n    return x * (-log_gate.abs()).exp()\n"


@pytest.mark.parametrize(("assume", "outcome"), [(["no-grad"], "wrong"), (["no-grad", "same-sign"], "faster")])
def test_a_patch_for_gates_that_decay_needs_the_promise(project, assume, outcome):
    project.write("kernel.py", KERNEL).write("test_kernel.py", TEST).configure(f"assume = {assume}")

    judged = project.judge("kernel.py", FOR_DECAYS)

    assert judged.test["candidates"][0]["outcome"] == outcome, judged.output
    assert ("or never positive, stays so" in project.read("reports/kernelpro/index.html")) == (outcome == "faster")
    if win := judged.test["searches"][0]["win"]:
        tried = set(win["verification"]["inputs_tried"])
        assert {"infinity in args[0]", "minus infinity in args[1]"} <= tried and "infinity in args[1]" not in tried


def test_only_arguments_of_one_sign_keep_it():
    inputs = {
        "args[0]": torch.randn(40, 8),
        "args[1]": -torch.rand(40, 8),
        "args[2]": torch.rand(8).expand(40, 8),
        "args[3]": torch.zeros(8),
        "args[4]": torch.arange(8),
        "parameter weight": torch.ones(8),
    }
    signs = signs_in(inputs)
    made = [variant.make() for variant in HiddenInputs(inputs, signs=signs).all()]

    assert signs == {"args[1]": -1, "args[2]": 1}
    assert all(each["args[1]"].max() <= 0 <= each["args[2]"].min() for each in made)
    assert min(each["args[1]"].min() for each in made) < -1000
    assert any(each["args[0]"].max() < 0 for each in made) and any(each["parameter weight"].min() < 0 for each in made)
