"""--kernelpro-target: ordinary GPU tests on a machine with no GPU."""

import pytest

from pytest_kernelpro.gate import baseline

TARGET = "--kernelpro-target=sm_90"
HEADER = """import numpy, pytest, torch, triton, unittest
from kernel import Square

pytestmark = pytest.mark.kernelpro

"""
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
    "library_verdict": "assert comparing.agree(y, x * x) and comparing.has_small_error(y, x * x)",
    "library_verdict_negated": "assert not comparing.agree(y, x)",
    "library_outliers": "comparing.no_outliers(y, x * x)",
    "library_returns_a_number": "assert comparing.similarity(y, x * x) > 0.99",
    "float": "assert float((y - x * x).abs().max()) < 1e-5",
    "float_from_below": "assert float(y.abs().max()) > 0.5",
    "stored_bool": "same = torch.equal(y, x)\n    assert not same",
    "stored_int": "positive = int((y > 0).sum())\n    assert positive == 4096",
    "list": "assert y.tolist() == (x * x).tolist() and y.tolist() == pytest.approx((x * x).tolist())",
    "numpy_arithmetic": "a, b = y.data.cpu().numpy(), (x * x).data.cpu().numpy(); assert abs(a / b).min() > 0.9",
    "finite_and_not_nan": "assert torch.isfinite(y / y).all() and not torch.isnan(y / y).any()",
    "index": "x[(y.detach() - 5000).long()]",
    "subtest": "with subtests.test(): assert float(y.sum()) > 1",
    "version": "assert torch.version.cuda and torch.backends.cuda.is_built() and torch.cuda.get_arch_list()",
    "has_triton": "from torch.utils._triton import has_triton; assert has_triton()",
    "triton_driver": "assert triton.backends.backends['nvidia'].driver.is_active()",
    "nvml": "import pynvml as n; n.nvmlInit(); comparing.is_hopper(n, n.nvmlDeviceGetHandleByIndex(0))",
    "autocast": "with torch.autocast('cuda', torch.bfloat16): comparing.Halved.apply(x)",
    "clean_up": "torch.accelerator.empty_host_cache(), torch.cuda.memory.reset_peak_memory_stats()",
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
# Its path says nothing of tests.
COMPARING = """
import torch, triton.testing
from kernel import Square

def agree(a, b):
    if not torch.allclose(a, b):
        return False
    return True

def has_small_error(a, b):
    error = float((a - b).norm() / a.norm())
    return error < 1e-5

def no_outliers(a, b):
    wrong = [index for index in (a - b).abs().gt(1e-5).nonzero()]
    if wrong:
        raise AssertionError(wrong)

def similarity(a, b):
    return float(torch.cosine_similarity(a, b, 0))

class Halved(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.half)
    def forward(context, x):
        assert (x.dtype, torch.get_autocast_dtype("cuda")) == (torch.half, torch.bfloat16)
        return x

def is_hopper(nvml, device):
    assert nvml.nvmlDeviceGetCudaComputeCapability(device) == (9, 0) and "H100" in nvml.nvmlDeviceGetName(device)

def steers_by_a_result(x):
    if Square.apply(x).max() > 1:
        Square.apply(x.half())

def sizes_by_a_result(x):
    count = int((Square.apply(x) > 0).sum())
    assert count >= 0
    for _ in range(count // 4096):
        Square.apply(x.half())

def steers_by_an_input(x):
    Square.apply(x)
    if x.max() > 1:
        Square.apply(x.half())

def tunes(x):
    try:
        took = triton.testing.do_bench(lambda: Square.apply(x), warmup=1, rep=1)
    except Exception:
        took = 0
    open("winner.txt", "w").write(str(took))
"""
GAPS = {
    "steered": ("comparing.steers_by_a_result(x)", "may depend on values that no kernel computed, at comparing.py:"),
    "sized": ("comparing.sizes_by_a_result(x)", "may depend on values that no kernel computed"),
    "compiled": ("torch.compile(torch.neg, options={'max_autotune': True})(x)", "what torch.compile generates"),
    "compiled_once": ("seen = []; torch.compile(abs, backend=seen.append)(x); assert seen", "stopped early"),
    "own_tuner": ("comparing.tunes(x)", "the library times kernels itself"),
    "stopped_subtest": ("with subtests.test(): assert str(y.tolist()) == ''", "a subtest stopped early"),
    "real_gpu": ("torch.cuda.current_blas_handle()", "stopped early"),
}
ERRORS = {
    "wrong_shape": "assert y.shape == (1,)",
    "typo": "y.shpae",
    "unittest_shape": "unittest.TestCase().assertEqual(y.shape, (1,))",
    "operator_shape": "y + y[:5]",
    "words_of_a_gpu": "raise NotImplementedError('not implemented for this CUDA driver')",
}


def one_test(name, set_up="x = torch.randn(4096, device='cuda', requires_grad=True)", check="pass"):
    lines = [
        set_up,
        "assert x.is_cuda and x.device.type == 'cuda' and not x.detach().cpu().is_cuda" if name != "huge" else "pass",
    ]
    lines += ["y = Square.apply(x)", check, "y.backward(y.detach())"]
    return f"def test_{name}(subtests):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.fixture(scope="module")
def suite(new_project):
    tests = [one_test(name, check=check) for name, check in CHECKS.items()]
    tests += [one_test(name, set_up=set_up) for name, set_up in SET_UPS.items()]
    tests += [one_test(name, check=check) for name, (check, _) in GAPS.items()]
    tests += [one_test(name, check=check) for name, check in ERRORS.items()]
    tests += [one_test("known_input", check="comparing.steers_by_an_input(x)")]
    project = (
        new_project()
        .copy("gate/backward")
        .write("test_kernel.py", HEADER + "import comparing\n" + HELPER + "\n".join(tests))
    )
    outcome = project.write("comparing.py", COMPARING).run(TARGET)
    assert not (project.root / "winner.txt").exists()
    return {test["id"].partition("::test_")[2]: test for test in outcome.tests}, outcome.output


@pytest.mark.parametrize("name", [*CHECKS, *SET_UPS])
def test_it_reaches_its_later_launches(suite, name):
    test, output = suite[0][name], suite[1]
    assert [kernel["name"] for kernel in test["kernels"]] == ["forward_kernel", "backward_kernel"], output
    assert test["outcome"] == "new" and "results were not checked" in test["notes"][-1]


@pytest.mark.parametrize("name", ERRORS)
def test_a_real_error_still_fails(suite, name):
    assert not suite[0][name]["passed"]


@pytest.mark.parametrize("name", GAPS)
def test_what_may_hide_a_kernel_is_a_gap(suite, name):
    test = suite[0][name]
    assert test["passed"] and test["outcome"] == "partly-checked" and GAPS[name][1] in test["reasons"][0], suite[1]


def test_what_a_kernel_only_reads_stays_known(suite):
    test = suite[0]["known_input"]
    assert (test["outcome"], len(test["kernels"])) == ("new", 3), suite[1]


OPERATORS = """
import pytest, torch
from kernel import Square

pytestmark = pytest.mark.kernelpro

def square(x):
    assert x.is_cuda and torch.empty_like(x).device.type == "cuda"
    return Square.apply(x)

@pytest.fixture(params=[8, 1 << 20])
def x(request):
    return torch.ones(request.param, device="cuda")

@pytest.mark.parametrize("name", ["square", "neg"])  # the first is made of other operators
def test_override(x, name):
    library = torch.library.Library("aten", "IMPL")
    library.impl(name, square, "CUDA")
    getattr(torch, name)(x)
    assert getattr(torch, name)(torch.tensor(-2.0)).tolist() in (2, 4)
    library._destroy()
    getattr(torch, name)(x.half())

def test_a_kernel_for_each_device(x):
    with torch.library._scoped_library("each", "DEF") as library:
        library.define("square(Tensor x) -> Tensor")
        library.impl("square", square, "CUDA")
        library.impl("square", lambda x: x + 7, "CPU")
        torch.ops.each.square(x)
        assert torch.ops.each.square(torch.zeros(1)).tolist() == [7]

def test_registered_by_an_earlier_plugin(x):
    torch.ops.early.square(x)

class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

class ByOperator(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs):
        return square(args[0].inner)

class ByFunction(ByOperator):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return square(args[0].inner)

class HandsOn(ByOperator):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

@pytest.mark.parametrize("kind", [ByOperator, ByFunction, HandsOn])
def test_subclass(x, kind):
    kind(x).sin()
"""
EARLY = """
import torch

@torch.library.custom_op("early::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    from kernel import Square
    return Square.apply(x) if x.is_cuda else x * x
"""


def test_code_that_pytorch_calls_back_sees_cuda_tensors(project):
    project.copy("gate/backward").write("test_kernel.py", OPERATORS).write("early.py", EARLY)

    outcome = project.run("-p", "early", TARGET)

    assert outcome.status == 0 and len(outcome.tests) == 14, outcome.output
    assert {(test["outcome"], len(test["kernels"])) for test in outcome.tests} == {("new", 1)}, outcome.output


def test_a_call_that_launched_nothing_is_blocked_when_it_falls_to_eager_operators(project):
    project.write("kernel.py", "import torch\ndef flat(x):\n    return x.view(-1)\n")
    project.write(
        "test_kernel.py",
        "import torch, kernel\ndef test_flat(kernelpro):\n    kernelpro(kernel.flat, torch.ones(4, 4))\n",
    )
    assert project.run("--kernelpro-update").test["outcome"] == "partly-checked"

    project.edit("kernel.py", "x.view(-1)", "torch.cat([row.clone() for row in x])")

    assert project.run("--kernelpro").test["blocked_by"] == ["KP301"]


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
    project.write(
        "test_kernel.py", HEADER + one_test("square", check="assert str(y.tolist()) == str((x * x).tolist())")
    )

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
