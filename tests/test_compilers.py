"""Compilers other than Triton, other vendors and upgrades, with no GPU. fixtures/gate has their blocked edits."""

import importlib.util
import shutil
import sys
import sysconfig
import types

import pytest

from pytest_kernelpro.capture.frontends import extension_build
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.gate import baseline
from pytest_kernelpro.model import Location
from pytest_kernelpro.target import Target
from pytest_kernelpro.worker import raised

TARGET = "--kernelpro-target=sm_90"
BASELINE = "__kernelpro__/test_kernel.json"
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

COMPILED = """
import pytest, torch

pytestmark = pytest.mark.kernelpro

def loss(x, weight):
    return torch.nn.functional.gelu(x @ weight).square().mean()

def inputs():
    return [torch.randn(256, 256, device="cuda", requires_grad=True) for _ in range(2)]

def test_forward():
    torch.compile(loss)(*inputs())

def test_backward():
    x, weight = inputs()
    torch.compile(loss)(x, weight).backward()
    assert weight.grad.is_cuda and weight.grad.shape == weight.shape

def test_chosen_by_time():
    torch.compile(loss, mode="max-autotune-no-cudagraphs")(*inputs())
"""


def by_name(outcome):
    return {test["id"].partition("::test_")[2]: test for test in outcome.tests}


def test_inductors_backward_kernels_are_seen_and_a_choice_by_time_is_a_gap(project):
    outcome = project.write("test_kernel.py", COMPILED).run(TARGET, "--kernelpro-update")
    tests = by_name(outcome)

    assert outcome.status == 0, outcome.output
    forward, both = (tests[name]["kernels"][0]["reading"]["traits"] for name in ("forward", "backward"))
    assert 0 < forward["generated_kernels"] < both["generated_kernels"]
    assert {kernel["origin"] for kernel in tests["backward"]["kernels"]} == {"inductor"}
    assert [test["outcome"] for test in tests.values()] == ["new", "partly-checked", "new"]
    assert "a GPU picks kernels by their times" in tests["chosen_by_time"]["reasons"][0]


CONSTANTS = """
import pytest, torch

@pytest.mark.kernelpro
@pytest.mark.parametrize("make", [
    lambda x: torch.as_tensor(2.5, dtype=x.dtype, device=x.device),
    lambda x: torch.tensor(2.5, device="cuda"),
    lambda x: torch.tensor(2.5).to(x.device),
    lambda x: torch.tensor([2.5, 1.0], device=x.device).sum(),
    lambda x: x.new_tensor(2.5),
])
def test_constant(make):
    torch.compile(lambda x: x.sin() / make(x))(torch.randn(64, 64, device="cuda"))
"""


def test_a_compiled_function_may_make_constants_on_the_gpu(project):
    outcome = project.write("test_kernel.py", CONSTANTS).run(TARGET, "--kernelpro-update")

    assert [test["outcome"] for test in outcome.tests] == ["new"] * 5, outcome.output


OWN_CACHE = """
import pytest
from torch._inductor.utils import fresh_cache

@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call():
    with fresh_cache():
        return (yield)
"""


def test_helion_is_gated_where_a_test_removes_the_generated_code(project):
    pytest.importorskip("helion")
    outcome = project.copy("gate/helion").write("conftest.py", OWN_CACHE).run(TARGET, "--kernelpro-update")

    assert outcome.test["outcome"] == "new", outcome.output


def test_helion_may_compare_a_narrow_tensor_with_a_number(project):
    pytest.importorskip("helion")
    project.copy("gate/helion").edit("kernel.py", "a[down, step],", "a[down, step] * (a[down, step] > 0),")

    outcome = project.run(TARGET, "--kernelpro-update")

    assert outcome.test["outcome"] == "new", outcome.output


INLINE = '''
import pytest, torch
from torch.utils.cpp_extension import load_inline

CUDA = """
__global__ void halve_kernel(float* x) { x[threadIdx.x] *= 0.5f; }
void launch(float* x) { halve_kernel<<<1, 32>>>(x); }
"""
HOST = """
#include <torch/extension.h>
void launch(float* x);
void halve(torch::Tensor x) { TORCH_CHECK(x.dim() == 1); launch(x.data_ptr<float>()); }
int64_t count(torch::Tensor x) { halve(x); return x.numel(); }
TORCH_LIBRARY(halving, m) {
  m.def("halve(Tensor(a!) x) -> ()");
}
TORCH_LIBRARY_IMPL(halving, CUDA, m) { m.impl("halve", &halve); }
"""
native = load_inline("halving", HOST, CUDA, functions=["halve", "count"], no_implicit_headers=True)
pytestmark = pytest.mark.kernelpro

def test_function():
    x = torch.ones(32, device="cuda")
    native.halve(x)
    assert x.sum() == 16

def test_operator():
    torch.ops.halving.halve(torch.ones(32, device="cuda"))

def test_refusal():
    with pytest.raises(RuntimeError):
        native.halve(torch.ones(2, 32, device="cuda"))

def test_number():
    assert native.count(torch.ones(32, device="cuda")) == 32
'''


@needs_nvcc
def test_an_inline_extension_is_gated_through_its_functions_and_operators(project):
    outcome = project.write("test_kernel.py", INLINE).run(TARGET, "--kernelpro-update")
    tests = by_name(outcome)

    assert outcome.status == 0, outcome.output
    assert all("halve_kernel" in test["kernels"][0]["name"] for test in tests.values())
    assert {name: test["outcome"] for name, test in tests.items()} == {
        "function": "new",
        "operator": "new",
        "refusal": "partly-checked",
        "number": "partly-checked",
    }


@needs_nvcc
def test_the_first_of_many_errors_in_an_extension_is_kept(tmp_path):
    (source := tmp_path / "broken.cu").write_text("".join(f"int f{n}() {{ return missing_{n}; }}\n" for n in range(20)))

    with pytest.raises(RuntimeError) as error:
        extension_build.device_code("broken", source, [], [], [Target("sm_90")])

    found = raised.described(error.value, Project(tmp_path))
    assert found.is_build_error and '"missing_0" is undefined' in found.line


def test_without_nvcc_an_extension_is_not_checked_and_says_what_to_install(project):
    project.copy("gate/extension").env["KERNELPRO_NVCC"] = "no-such-program"

    outcome = project.run(TARGET, "--kernelpro-update", "--kernelpro-strict")

    assert outcome.status == 1 and outcome.test["outcome"] == "not-checked"
    assert "install the CUDA toolkit" in outcome.output


BUILT = """
#include <Python.h>
__global__ void scale_kernel(float* x) { x[threadIdx.x] = x[threadIdx.x] * 0.3f + 0.1f; }
static PyObject* scale(PyObject*, PyObject*) { scale_kernel<<<1, 32>>>(nullptr); Py_RETURN_NONE; }
static PyMethodDef methods[] = {{"scale", scale, METH_O, "scale(x: torch.Tensor) -> None"}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_native() { return PyModule_Create(&definition); }
"""


@needs_nvcc
def test_an_extension_that_was_built_in_the_project_is_found(project):
    def build(source):
        project.write("native.cu", source)
        options = ["-arch=sm_90", "-lineinfo", "-shared", "-Xcompiler=-fPIC", f"-I{sysconfig.get_path('include')}"]
        assert project.command("nvcc", *options, "native.cu", "-o", "native.so").returncode == 0

    project.write("test_kernel.py", "import native, torch\ndef test_scale(): native.scale(torch.ones(32).cuda())")
    build(BUILT)
    recorded = project.run(TARGET, "--kernelpro-all", "--kernelpro-update")
    assert recorded.test["outcome"] == "new", recorded.output

    build(BUILT.replace("0.3f", "0.3"))
    assert project.run(TARGET, "--kernelpro-all").test["blocked_by"] == ["KP109"]


@pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="needs CuTe DSL")
def test_a_target_that_a_compiler_does_not_build_for_is_a_gap(project):
    outcome = project.copy("gate/cute").run(TARGET, "--kernelpro-target=sm_80", "--kernelpro-update")

    assert outcome.test["outcome"] == "partly-checked" and "sm_80 needs its own" in outcome.output


@needs_nvcc
@pytest.mark.skipif(not importlib.util.find_spec("tilelang"), reason="needs TileLang")
def test_tilelang_is_told_of_the_target_and_no_winner_is_picked_by_a_made_up_time(project):
    project.copy("gate/tilelang").write(
        "test_kernel.py",
        """
        import pytest, tilelang.testing, torch
        from kernel import build_product

        pytestmark = pytest.mark.kernelpro

        @tilelang.testing.requires_cuda
        @tilelang.testing.requires_cuda_compute_version_ge(9, 0)
        def test_prints_a_time():
            a = torch.randn(256, 256, device="cuda").half()
            print(f"{2 / tilelang.profiler.do_bench(lambda: build_product(256, 256)(a, a)):.2f}")

        def test_compares_times():
            a = torch.randn(256, 256, device="cuda").half()
            min(tilelang.profiler.do_bench(lambda: build_product(256, 256)(a, a)) for _ in range(2))
        """,
    )

    outcome = project.run(TARGET, "--kernelpro-update")

    outcomes = {name: test["outcome"] for name, test in by_name(outcome).items()}
    assert outcomes == {"prints_a_time": "new", "compares_times": "partly-checked"}, outcome.output


def test_a_launch_that_another_vendor_refuses_is_a_gap(project):
    project.copy("gate/backward").edit("kernel.py", "x.numel(), 1024)\n", "x.numel(), 1024, waves_per_eu=2)\n")

    outcome = project.run("--kernelpro-target=gfx942,sm_90", "--kernelpro-update")

    assert outcome.status == 0 and outcome.test["outcome"] == "partly-checked", outcome.output
    assert {kernel["arch"] for kernel in outcome.test["kernels"]} == {"gfx942"}


def with_triton(project, change):
    project.write("pretend.py", f"import triton\n{change}\n")
    project.env["PYTHONPATH"] = f"{project.root}:{project.env.get('PYTHONPATH', '')}"
    return project.run("-p", "pretend", TARGET, "--kernelpro-strict")


def test_a_newer_triton_is_judged_by_its_kernels(project):
    project.copy("gate/backward").run(TARGET, "--kernelpro-update")
    (entries,) = baseline.load(project.root / BASELINE).values()
    change = f"with triton {entries['sm_90'].toolchain['triton']} -> 9.0.0 on sm_90: "

    unchanged = with_triton(project, "triton.__version__ = '9.0.0'")
    assert unchanged.status == 0 and f"{change}2 kernels unchanged" in unchanged.output, unchanged.output

    project.edit("kernel.py", "2 * x * dy", "2 * x.to(tl.float64) * dy")
    worse = with_triton(project, "triton.__version__ = '9.0.0'")
    assert worse.status == 1 and f"{change}worse: backward_kernel; 1 kernel unchanged" in worse.output, worse.output


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("triton.__version__ = '3.2.0'", "Triton 3.2.0 is too old"),
        ("del triton.JITFunction._do_compile", "has changed inside"),
    ],
)
def test_a_triton_that_breaks_the_contract_is_not_a_pass(project, change, reason):
    project.copy("gate/backward").run(TARGET, "--kernelpro-update")

    outcome = with_triton(project, change)

    assert outcome.status == 1 and reason in outcome.output, outcome.output


def test_doctor_lists_the_compilers(project):
    project.env["KERNELPRO_NVCC"] = "no-such-program"

    lines = project.command(sys.executable, "-c", "import pytest_kernelpro.cli as c; c.main(['doctor'])").stdout

    assert "ok Inductor " in lines and "for NVIDIA and AMD" in lines and "no CUDA extensions " in lines
    for title, module in {"Helion": "helion", "CuTe DSL": "cutlass", "TileLang": "tilelang"}.items():
        assert f"{'ok' if importlib.util.find_spec(module) else 'no'} {title} " in lines


def test_a_line_is_found_in_the_project_if_the_cached_build_came_from_a_checkout_that_is_gone(tmp_path, monkeypatch):
    (source := tmp_path / "kernels/gemm.py").parent.mkdir()
    source.write_text("first\nsecond\n")
    monkeypatch.setitem(sys.modules, "gemm", types.SimpleNamespace(__file__=str(source)))

    found = Project(tmp_path).localise(Location("/no/such/checkout/kernels/gemm.py", 2))

    assert found == Location("kernels/gemm.py", 2, "second")
