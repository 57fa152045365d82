"""--kernelpro-target: ordinary GPU tests on a machine with no GPU."""

import pytest

from pytest_kernelpro.gate import baseline

TARGET = "--kernelpro-target=sm_90"
HEADER = (
    "import numpy, pytest, torch, triton, unittest\nfrom kernel import Square\n\npytestmark = pytest.mark.kernelpro\n\n"
)
CHECKS = {
    "assert_close": "torch.testing.assert_close(y, x * x)",
    "allclose": "assert y.allclose(x * x) and torch.allclose(y.cpu(), (x * x).cpu())",
    "negated": "assert not torch.equal(y, torch.zeros_like(y))",
    "largest_error": "assert (y - x * x).abs().max() < 1e-5",
    "relative_error": "ratio = (y - x * x).norm().item() / y.norm().item(); assert ratio < 1e-5",
    "count": "assert (y != x * x).sum().item() == 0",
    "approx": "assert y.sum().item() == pytest.approx((x * x).sum().item())",
    "numpy": "numpy.testing.assert_allclose(y.detach().cpu().numpy(), (x * x).detach().cpu().numpy())",
    "unittest_truth": "unittest.TestCase().assertTrue((y == x * x).all())",
    "unittest_count": "unittest.TestCase().assertEqual((y != x * x).sum().item(), 0)",
    "unittest_places": "unittest.TestCase().assertAlmostEqual(y.sum().item(), (x * x).sum().item())",
    "graph": "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), torch.cuda.nvtx.range('a'): graph.replay()",
    "timed": "assert triton.testing.do_bench(lambda: Square.apply(x), warmup=1, rep=1) > 0",
    "own_helper": "assert_near(y, x * x)",
}
SET_UPS = {
    "default_device": "with torch.device('cuda'): x = torch.randn(4096, requires_grad=True)",
    "module": "x = torch.nn.Linear(4096, 1).to('cuda:0').weight[0]",
    "generator": "x = torch.randn(4096, device=0, generator=torch.Generator('cuda').manual_seed(1)).requires_grad_()",
    "queries": "x = torch.ones(torch.cuda.get_device_properties(0).warp_size).cuda().requires_grad_()",
    "like": "x = torch.randn(4096).type_as(torch.ones(1).cuda()).requires_grad_()",
    "huge": "x = torch.randn(1 << 15, 1 << 15, device='cuda'); x = (x @ x).requires_grad_()",
}
HELPER = """
def assert_near(a, b):
    wrong = ((a - b).abs() > 1e-5).nonzero()
    if len(wrong):
        raise AssertionError(wrong)

"""


def one_test(name, set_up="x = torch.randn(4096, device='cuda', requires_grad=True)", check="pass"):
    lines = [
        set_up,
        "assert x.is_cuda and x.device.type == 'cuda' and not x.detach().cpu().is_cuda" if name != "huge" else "pass",
    ]
    lines += ["y = Square.apply(x)", check, "y.backward(y.detach())"]
    return f"def test_{name}():\n" + "".join(f"    {line}\n" for line in lines)


@pytest.fixture(scope="module")
def suite(new_project):
    tests = [one_test(name, check=check) for name, check in CHECKS.items()]
    tests += [one_test(name, set_up=set_up) for name, set_up in SET_UPS.items()]
    tests += [one_test("wrong_shape", check="assert y.shape == (1,)"), one_test("typo", check="y.shpae")]
    tests += [one_test("unittest_shape", check="unittest.TestCase().assertEqual(y.shape, (1,))")]
    project = new_project().copy("gate/backward").write("test_kernel.py", HEADER + HELPER + "\n".join(tests))
    outcome = project.run(TARGET)
    return {test["id"].partition("::test_")[2]: test for test in outcome.tests}, outcome.output


@pytest.mark.parametrize("name", [*CHECKS, *SET_UPS])
def test_it_reaches_its_later_launches(suite, name):
    test, output = suite[0][name], suite[1]
    assert [kernel["name"] for kernel in test["kernels"]] == ["forward_kernel", "backward_kernel"], output
    assert test["outcome"] == "new" and "results were not checked" in test["notes"][-1]


@pytest.mark.parametrize("name", ["wrong_shape", "typo", "unittest_shape"])
def test_a_real_error_still_fails(suite, name):
    assert not suite[0][name]["passed"]


def test_unmarked_gpu_tests_are_skipped_and_other_tests_run(project):
    source = (
        "import torch\nfrom kernel import Square\n" + one_test("gpu") + "def test_cpu(): assert torch.ones(1) == 2\n"
    )

    outcome = project.copy("gate/backward").write("test_kernel.py", source).run(TARGET)

    assert "1 failed, 1 skipped" in outcome.output and "FAILED test_kernel.py::test_cpu" in outcome.output


def test_a_kernel_that_does_not_compile_fails(project):
    outcome = project.copy("gate/backward").edit("kernel.py", "tl.arange(0, BLOCK)", "tl.arange(0, 1000)").run(TARGET)

    assert outcome.status == 1 and "power of 2" in outcome.output


def test_after_a_stop_the_rest_is_compiled_from_the_baseline(project):
    project.copy("gate/backward").write("test_kernel.py", HEADER + one_test("square"))
    project.run(TARGET, "--kernelpro-update")
    recorded = project.read("__kernelpro__/test_kernel.json")
    project.write("test_kernel.py", HEADER + one_test("square", check="assert str(y.tolist()) == str((x * x).tolist())"))

    stopped = project.run(TARGET, "--kernelpro-update")
    assert (stopped.status, stopped.test["outcome"]) == (0, "partly-checked"), stopped.output
    assert "stopped early, at test_kernel.py:10" in stopped.test["reasons"][0]
    assert project.read("__kernelpro__/test_kernel.json") == recorded

    project.edit("kernel.py", "2 * x * dy", "2 * x.to(tl.float64) * dy")
    assert project.run(TARGET).test["blocked_by"] == ["KP109"]


def test_each_target_has_its_own_entry_and_a_toolchain_change_is_named(project):
    targets = ["--kernelpro-target=8.0", "--kernelpro-target=SM_100,sm120"]
    project.copy("gate/autotuned").run(*targets, "--kernelpro-update")
    entries = baseline.load(project.root / "__kernelpro__/test_kernel.json")["test_square"]
    kinds = {arch: entry.kernels["square_kernel"].forms[0].traits["tensor_cores"] for arch, entry in entries.items()}
    assert kinds == {"sm_80": "HMMA bf16", "sm_100": "UTCHMMA 16-bit", "sm_120": "HMMA bf16"}

    project.edit("__kernelpro__/test_kernel.json", f'"{entries["sm_80"].toolchain["triton"]}"', '"3.5.1"')
    outcome = project.edit("kernel.py", "tl.dot(left, right,", "tl.dot(left.to(tl.float32), right.to(tl.float32),").run(
        *targets
    )

    assert {f["message"].rpartition(" ")[2] for f in outcome.test["findings"] if f["code"] == "KP103"} == set(entries)
    assert "the toolchain has changed since the baseline: triton 3.5.1 ->" in outcome.output


@pytest.mark.parametrize("version", ["3.2.0", "9.0.0"])
def test_an_unknown_triton_is_not_a_pass(project, version):
    project.copy("gate/backward").run(TARGET, "--kernelpro-update")
    project.write("pretend.py", f"import triton\ntriton.__version__ = '{version}'\n")
    project.env["PYTHONPATH"] = f"{project.root}:{project.env.get('PYTHONPATH', '')}"

    outcome = project.run("-p", "pretend", TARGET, "--kernelpro-strict")

    assert outcome.status == 1 and f"Triton {version} is unknown to this release" in outcome.output


@pytest.mark.parametrize(
    ("script", "reason"), [("exit 3", "nvdisasm exited with 3"), ("echo hello", "printed no instructions")]
)
def test_a_broken_disassembler_is_not_a_pass(project, script, reason):
    project.copy("gate/backward").run(TARGET, "--kernelpro-update")
    project.write("nvdisasm", f"#!/bin/sh\n{script}\n").root.joinpath("nvdisasm").chmod(0o755)
    project.env |= {
        "KERNELPRO_NVDISASM": str(project.root / "nvdisasm"),
        "KERNELPRO_CACHE": str(project.root / "cache"),
    }

    outcome = project.run(TARGET)

    assert outcome.test["outcome"] == "not-checked" and reason in outcome.output
