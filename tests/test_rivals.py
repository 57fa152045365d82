"""A patch has to beat what one line of PyTorch gives, and says what it leaves to PyTorch."""

import pytest

from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.measure.operator_times import attributed
from pytest_kernelpro.model import COMPILE, COMPILE_AND_CUDNN, CUDNN, JudgedCall, Span
from pytest_kernelpro.optimise import rivals
from pytest_kernelpro.verify.times import Times

KERNEL = """\
import time

import torch

IS_COMPILED = []


def shift(x):
    time.sleep(0 if IS_COMPILED else {seconds})
    return x * 2 + 1
"""
# Inductor takes a CPU half a minute, so a stand-in plays torch.compile. It has the kernel skip its wait.
CONFTEST = """
import torch

def stand_in(function):
    def compiled(*args):
        import kernel
        kernel.IS_COMPILED.append(True)
        try:
            return function(*args)
        finally:
            kernel.IS_COMPILED.pop()
    return compiled

torch.compile = stand_in
"""
TEST = """
import pytest, torch
from kernel import shift

@pytest.mark.kernelpro(optimize=True, assume=["no-grad", "same-dtype", "same-rank", "finite", "non-empty"])
def test_shift(kernelpro):
    assert kernelpro(shift, torch.randn(32, 32)).any()
"""


def test_torch_compile_is_raced_past_the_limits_and_offered_in_place_of_a_patch_that_it_outdoes(project):
    project.write("kernel.py", KERNEL.format(seconds=0.004)).write("conftest.py", CONFTEST).write(
        "test_kernel.py", TEST
    )
    project.write("reply.md", f"CHOSEN: wait less\nFILE: kernel.py\n```python\n{KERNEL.format(seconds=0.002)}```\n")
    project.configure("command = 'cat reply.md'\nproposers = ['command']\nmax_candidates = 1\nagainst_compile = true")
    # As when screening flatters a patch.
    project.write(
        "flatter.py",
        """
        from pytest_kernelpro.search.tree import Tree

        ranking = Tree.ranking
        Tree.ranking = lambda self: sorted(ranking(self), key=lambda node: node.id)
        """,
    )

    outcome = project.run("--kernelpro", "-p", "flatter")

    written, simple = outcome.test["candidates"]
    assert "of that of torch.compile, which it has to beat by 3%" in written["reason"], outcome.output
    assert (written["outcome"], simple["proposer"], simple["verified"]) == ("not-faster", "fusion", True)
    assert outcome.test["searches"][0]["win"]["left_to_pytorch"].keys() == {"mul", "add"}
    assert "left to PyTorch: " in outcome.output and "Left to PyTorch" in project.read("reports/kernelpro/index.html")


def test_without_offer_compile_a_note_stands_for_its_patch(project):
    project.write("kernel.py", KERNEL.format(seconds=0.004)).write("conftest.py", CONFTEST)
    outcome = (
        project.write("test_kernel.py", TEST)
        .configure("against_compile = true\noffer_compile = false")
        .run("--kernelpro")
    )

    assert outcome.test["candidates"][0]["outcome"] == "faster" and not project.patches, outcome.output
    assert "note: torch.compile runs at" in outcome.output


def test_a_finalist_that_met_a_full_device_is_verified_again_by_the_next_run(project):
    faster = KERNEL.format(seconds=0).replace("import time", "import os, time")
    full = "    if len(x) == 1 and 'FULL' in os.environ:\n        raise RuntimeError('CUDA out of memory')\n    return"
    project.write("kernel.py", KERNEL.format(seconds=0.004)).write("test_kernel.py", TEST)
    project.write("reply.md", f"FILE: kernel.py\n```python\n{faster.replace('    return', full)}```\n")
    project.configure("command = 'cat reply.md'\nproposers = ['command']\nmax_candidates = 1").env["FULL"] = "1"

    assert "turned down #1" in project.run("--kernelpro").output and not project.patches
    del project.env["FULL"]
    assert "resumed from its journal" in project.run("--kernelpro").output and project.patches


def raced(**times_us):
    names = {"compiled": COMPILE, "cudnn": CUDNN, "both": COMPILE_AND_CUDNN}
    return Times(True, {names.get(name, name): {"device": samples} for name, samples in times_us.items()})


def test_the_best_rival_sets_the_bar_and_a_race_goes_on_until_that_is_clear():
    times = raced(original=[300] * 9, candidate=[100] * 9, compiled=[102] * 9, cudnn=[200] * 9, both=[80] * 9)
    unclear = raced(original=[300] * 9, candidate=[100] * 9, compiled=[98, 106, 110] * 3)

    with pytest.raises(rivals.Outdone, match=f"3.00× of the original's speed, but at 0.80×.* of {COMPILE_AND_CUDNN}"):
        rivals.check_lead(times, (COMPILE, CUDNN, COMPILE_AND_CUDNN), 0.03, proven=False)
    rivals.check_lead(unclear, (COMPILE, CUDNN), 0.03, proven=False)
    with pytest.raises(rivals.Outdone):
        rivals.check_lead(unclear, (COMPILE,), 0.03, proven=True)
    assert rivals.is_decided(times, (COMPILE,), 0.03) and not rivals.is_decided(unclear, (COMPILE,), 0.03)
    (warning,) = rivals.warnings_about(rivals.compared(times, (COMPILE, CUDNN, COMPILE_AND_CUDNN)))
    assert "set torch.backends.cudnn.benchmark = True yourself" in warning


def test_a_loss_to_a_rival_on_another_call_is_a_warning():
    def call(test, rival_us):
        times = raced(original=[300] * 9, candidate=[100] * 9, compiled=[rival_us] * 9)
        return JudgedCall(test, "", times.compare("original", "candidate"), rivals=rivals.compared(times, [COMPILE]))

    assert not list(rivals.losses_in([call("level", 100), call("ahead", 150)]))
    (warning,) = rivals.losses_in([call("behind", 90), call("far_behind", 50), call("ahead", 150)])
    assert warning.startswith("In far_behind the patch runs at 0.50×") and warning.endswith("of torch.compile")


def test_with_no_patch_the_user_still_hears_of_a_faster_cudnn(project):
    slow_unless_tuned = KERNEL.format(seconds="0 if torch.backends.cudnn.benchmark else 0.005")
    project.write("kernel.py", slow_unless_tuned).write("test_kernel.py", TEST)
    project.write("conftest.py", "import torch\ntorch.compile = lambda function: function\n")
    project.write(
        "as_for_a_convolution.py",
        f"""
        from pytest_kernelpro.optimise import rivals

        rivals.names_for = lambda _: {(COMPILE, CUDNN, COMPILE_AND_CUDNN)}
        """,
    )

    outcome = project.configure("against_compile = true\nmin_gain = 0.5").run(
        "--kernelpro", "-p", "as_for_a_convolution"
    )

    found = outcome.test["searches"][0]["rivals"]
    assert found[COMPILE]["speedup"] < 2 < min(found[CUDNN]["speedup"], found[COMPILE_AND_CUDNN]["speedup"])
    assert "note: cudnn.benchmark runs at" in outcome.output and not project.patches


def test_a_gpus_kernels_are_put_down_to_the_operator_whose_marks_they_lie_between():
    mark = Span("spin_kernel", 0, 1, symbol="_Z11spin_kernell")
    gemm, fused = Span("gemm", 0, 30, symbol="gemm"), Span("fused", 0, 35, symbol="fused")
    spans = [mark, Span("memset", 0, 5, "copy"), gemm, mark, fused, Span("wait", 0, 9, "sync"), mark, mark]

    assert attributed([*spans, mark, gemm, mark], ["mm", "item", "mm"]) == ({"mm": 65}, 100)
    with pytest.raises(NotChecked, match="did not record"):
        attributed(spans, ["mm"])


@pytest.mark.gpu
def test_a_training_patch_for_a_convolution_meets_every_rival(project):
    kernel = """
        import torch

        def layer(x, weight):
            y = torch.conv2d(x, weight)
            return {}
    """
    project.copy("gate/backward").write("square.py", project.read("kernel.py"))
    project.write("kernel.py", kernel.format("sum(y * y / 8 for _ in range(8))")).configure("sanitizer = false")
    project.write(
        "test_kernel.py",
        """
        import pytest, torch
        from kernel import layer
        from square import Square

        @pytest.mark.kernelpro(precision="tf32", counters=False, assume=["same-dtype", "same-rank", "contiguous"])
        def test_layer(kernelpro):
            x, weight = torch.randn(16, 8, 130, 130, device="cuda"), torch.randn(32, 8, 3, 3, device="cuda")
            kernelpro(layer, x.requires_grad_(), weight.requires_grad_())

        @pytest.mark.kernelpro(counters=False)
        def test_square(kernelpro):
            kernelpro(Square.apply, torch.randn(1 << 20, device="cuda", requires_grad=True))
        """,
    )

    outcome = project.judge("kernel.py", project.read("kernel.py").replace("sum(y * y / 8 for _ in range(8))", "y * y"))

    layer, square = outcome.tests
    win = layer["searches"][0]["win"]
    assert win and win["comparison"]["times_backward"] and win["verification"]["kept_bytes"], outcome.output
    assert win["calls"][0]["rivals"].keys() == {COMPILE, CUDNN, COMPILE_AND_CUDNN}, outcome.output
    assert {"convolution", "convolution_backward", "mul"} <= win["left_to_pytorch"].keys(), outcome.output
    assert [kernel["name"] for kernel in square["kernels"]] == ["forward_kernel"]
    assert [kernel["name"] for kernel in square["profiles"][0]["backward_kernels"]] == ["backward_kernel"]
