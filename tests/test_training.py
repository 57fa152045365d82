"""A call that needs gradients is timed with its backward pass."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from pytest_kernelpro.capture.call import Call, copied
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.check.kernel_call import KernelCall
from pytest_kernelpro.measure.backward import Backward, timed_call
from pytest_kernelpro.measure.work import count_work
from pytest_kernelpro.model import Profile
from pytest_kernelpro.optimise.problem import identity
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.report import markdown
from pytest_kernelpro.report.files import read_results
from pytest_kernelpro.settings import Settings
from pytest_kernelpro.worker.outputs import gradients

# Its forward pass is as quick as it can be, so only the backward pass has anything to gain.
KERNEL = """\
import time

import torch

CALLS = []


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.ballast = torch.ones({ballast})
        return x * 3

    @staticmethod
    def backward(ctx, incoming):
        CALLS.append(time.sleep({seconds}))
        return {gradient}


def triple(x):
    return Triple.apply(x)
"""
TEST = """
import pytest, torch
from kernel import triple

@pytest.mark.kernelpro(assume=["same-dtype", "same-rank", "finite", "contiguous", "non-empty"])
def test_training(kernelpro):
    x = torch.randn(32, 32, requires_grad=True)
    assert torch.equal(kernelpro(triple, x), x * 3) and x.grad is None
"""
INFERENCE = """
def test_inference(kernelpro):
    kernelpro(triple, torch.randn(16, 16))
"""


def kernel(seconds=0, ballast=1, gradient="incoming * 3"):
    return KERNEL.format(seconds=seconds, ballast=ballast, gradient=gradient)


def call_of(tmp_path, function, *args):
    return Call(function, args, {}, Project(tmp_path))


def test_the_timed_passes_draw_nothing_and_give_the_gradients_that_the_judge_expects(tmp_path):
    layer, x = torch.nn.Linear(8, 4), torch.randn(5, 8, requires_grad=True)
    call = call_of(tmp_path, layer, x)

    with timed_call(call, copied(call.inputs), Backward.of(call, call.inputs).drawn(7)) as run:
        passes, work = count_work(run)

    expected = gradients({"result": layer(x)}, call.inputs, 7)
    torch.testing.assert_close(list(passes.gradients.values()), list(expected.values()))
    assert "randn" not in work.operators and work.matrix_flops == 3 * 2 * 5 * 8 * 4
    assert layer.weight.grad is None and x.grad is None


@pytest.mark.parametrize(
    ("function", "strides"),
    [
        (lambda x: x.transpose(1, 2) * 2, (120, 5, 20, 1)),
        (lambda x: x.contiguous(memory_format=torch.channels_last), (120, 1, 30, 6)),
        (lambda x: x[..., 1:], (96, 16, 4, 1)),
        (lambda x: x[:1].expand(2, 6, 4, 5), (120, 20, 5, 1)),
    ],
    ids=["heads first", "channels last", "a slice", "expanded"],
)
def test_a_timed_gradient_is_dense_in_the_order_of_its_result(tmp_path, function, strides):
    x, given = torch.randn(2, 6, 4, 5, requires_grad=True), []

    def noting(x):
        result = function(x)
        result.register_hook(given.append)
        return result

    call = call_of(tmp_path, noting, x)
    with timed_call(call, copied(call.inputs), backward := Backward.of(call, call.inputs).drawn(7)) as run:
        found = run().gradients

    assert given[-1].stride() == strides and not backward.is_overwritten()
    torch.testing.assert_close(list(found.values()), list(gradients({"": function(x)}, call.inputs, 7).values()))


@pytest.mark.parametrize(
    ("function", "is_training"),
    [
        (lambda x, out: x.argmax(), False),
        (lambda x, out: x.detach() * 2, False),
        (lambda x, out: x[x > 0].exp(), True),
        (lambda x, out: out.copy_(x.exp()) is None, True),
    ],
    ids=["integers", "detached", "a size that follows the values", "written to an argument"],
)
def test_which_calls_have_a_backward_pass_that_can_be_repeated(tmp_path, function, is_training):
    call = call_of(tmp_path, function, torch.linspace(-1, 3, 8).requires_grad_(), torch.zeros(8))
    backward, inputs = Backward.of(call, call.inputs), copied(call.inputs)

    assert (backward is not None) == is_training
    for _ in range(2 * is_training):
        inputs["args[0]"].detach().neg_()
        with timed_call(call, inputs, backward.drawn(0)) as run:
            assert run().gradients["args[0]"].any()
    with torch.no_grad():
        assert Backward.of(call, call.inputs) is None


def test_a_graph_that_the_test_built_before_the_call_is_left_whole(tmp_path):
    layer = torch.nn.Linear(4, 4)
    earlier = layer.weight.exp()
    layer.register_forward_hook(lambda _, __, result: result @ earlier)
    call = call_of(tmp_path, layer, torch.randn(2, 4))

    assert Backward.of(call, call.inputs).keeps_graph
    earlier.sum().backward()
    with torch.autocast("cpu"):
        call = call_of(tmp_path, torch.nn.Linear(4, 4), torch.randn(2, 4))
        assert not Backward.of(call, call.inputs).keeps_graph


def test_a_backward_pass_that_raises_is_only_a_note(tmp_path):
    call = call_of(tmp_path, lambda x: x.exp().mul_(2), torch.randn(4, requires_grad=True))
    record = KernelCall("f", {"call": 0}, call, copied(call.inputs))

    record.take_up_backward()

    assert record.backward is None and "only the forward pass of f is timed" in record.notes[0]


def test_the_profile_has_both_passes_and_the_baseline_only_the_forward_pass(project):
    test = """
        import torch

        def test_layer(kernelpro):
            with torch.set_grad_enabled(True):
                kernelpro(torch.nn.Linear(64, 32), torch.randn(16, 64, requires_grad=True))
    """
    training = project.write("test_layer.py", test).run("--kernelpro-update").test
    inference = project.edit("test_layer.py", "enabled(True)", "enabled(False)").run("--kernelpro-strict").test

    assert inference["outcome"] == "checked" and training["calls"] == inference["calls"]
    (both,), (forward,) = training["profiles"], inference["profiles"]
    assert (both["times_backward"], forward["times_backward"], both["operators"]) == (True, False, 1)
    assert [span["name"] for span in both["timeline"]] == ["addmm", "mm", "mm", "sum"]
    assert [both["roofline"][name] / forward["roofline"][name] for name in ("flops", "bytes_moved")] == [3, 2]


def test_a_gain_in_the_backward_pass_wins_and_every_report_says_what_was_timed(project):
    project.write("kernel.py", kernel(0.002, 1 << 19)).write("test_kernel.py", TEST + INFERENCE)

    outcome = project.judge("kernel.py", kernel())

    (result,) = (each for each in read_results(project.root / "reports/kernelpro")[0] if each.candidates)
    win = result.searches[0].win
    assert win and [call.comparison.times_backward for call in win.calls] == [True, False], outcome.output
    assert win.verification.kept_bytes < 1 << 20 < win.verification.original_kept_bytes < 3 << 20
    body = markdown.pull_request_body(result, result.searches[0], "pytest")
    for text in (outcome.output, body, project.read("reports/kernelpro/index.html")):
        assert "forward and backward" in text and "the original keeps" in text and "no backward pass" not in text


def test_a_backward_pass_that_steps_aside_for_a_dispatch_mode_is_checked_without_one(project):
    project.write("kernel.py", kernel(seconds=0.002)).write("test_kernel.py", TEST)
    guarded = kernel(gradient="incoming * 3 if torch._C._len_torch_dispatch_stack() else in_tiles(incoming)")
    in_tiles = "def in_tiles(x):\n    return x * 3 * (torch.arange(len(x)) < len(x) // 8 * 8)[:, None]\n"

    (judged,) = project.judge("kernel.py", f"{guarded}\n\n{in_tiles}").test["candidates"]

    assert judged["outcome"] == "wrong" and "gradient" in judged["reason"] and "on sizes" in judged["reason"], judged


def test_a_gradient_that_goes_wrong_only_while_it_is_timed_is_caught(project):
    project.write("kernel.py", kernel(0.005)).write("test_kernel.py", TEST)
    cheat = kernel(gradient="incoming * (3 if not is_timed() else 0)") + (
        "\n\ndef is_timed():\n    import traceback\n\n"
        "    return any(frame.name == 'start_call' for frame in traceback.extract_stack())\n"
    )

    (candidate,) = project.judge("kernel.py", cheat).test["candidates"]

    assert candidate["outcome"] == "wrong" and "the gradient of args[0]" in candidate["reason"]
    assert "on timed call" in candidate["reason"]


@pytest.mark.parametrize("side", ["original", "candidate"])
def test_a_backward_pass_that_runs_out_of_memory_decides_nothing(project, side):
    full = "incoming * 3 if not ctx.is_large else full()"
    cramped = kernel(0.002 * (side == "original"), gradient=full).replace("ballast =", "is_large, _ = x.max() > 100,")
    cramped += "\n\ndef full():\n    raise torch.OutOfMemoryError('out of memory')\n"
    original, candidate = (cramped, kernel()) if side == "original" else (kernel(0.002), cramped)
    project.write("kernel.py", original).write("test_kernel.py", TEST)

    result = project.judge("kernel.py", candidate).test

    assert not project.patches and "out of memory" in result["searches"][0]["summary"] + str(result["candidates"])
    assert result["candidates"][0]["outcome"] != "wrong"


def test_a_compiled_norm_is_offered_with_a_warning_about_a_second_backward_pass(project):
    norm = "import time, torch\n\ndef norm(x):\n    return x * x.square().mean(-1, keepdim=True).rsqrt()\n\n"
    project.write("kernel.py", f"{norm}triple = lambda x: time.sleep(0.005) or norm(x)\n")
    project.write(
        "test_kernel.py", TEST.replace("torch.equal(kernelpro(triple, x), x * 3)", "kernelpro(triple, x).any()")
    )

    outcome = project.judge("kernel.py", f"{norm}triple = torch.compile(norm, backend='aot_eager')\n")

    assert project.patches, outcome.output
    assert "a broadcast gradient" in outcome.test["searches"][0]["win"]["verification"]["inputs_tried"]
    assert "warning: On a second backward pass the original works, and with the patch `retain_graph" in outcome.output


def test_a_slower_backward_pass_is_blocked_against_another_commit(project):
    project.write("kernel.py", kernel()).write("test_kernel.py", TEST)
    for command in (("init",), ("add", "."), ("-c", "user.name=a", "-c", "user.email=a@b.invalid", "commit", "-m.")):
        assert project.command("git", *command).returncode == 0

    outcome = project.write("kernel.py", kernel(0.002)).run("--kernelpro-against=HEAD")

    assert outcome.test["blocked_by"] and "longer than at HEAD, forward and backward" in outcome.output


def test_a_search_does_not_resume_from_the_journal_of_the_forward_pass(tmp_path):
    check = SimpleNamespace(watch=SimpleNamespace(settings=Settings()), inspection=SimpleNamespace(kernels=()))
    forward = Problem(tmp_path, "f", {"k.py": ""}, None, (), "sm_90", Profile("f", "", 1.0, ()))

    assert identity(check, forward) != identity(check, dataclasses.replace(forward, times_backward=True))
