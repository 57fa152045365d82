"""The tuner and the fusion proposer write patches. Triton's launches are captured here with no GPU."""

import json
import textwrap

import pytest

from pytest_kernelpro.model import Finding, Profile
from pytest_kernelpro.patch import apply_diff
from pytest_kernelpro.proposers.fixes import Fixes
from pytest_kernelpro.proposers.fusion import Fusion
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.triton_knobs import Space, anatomy_of
from pytest_kernelpro.search.tree import Evaluation, Tree

# Has the tuner propose for the test's first launch, and writes the patch.
PROPOSE = """
import dataclasses, pathlib, pytest
from pytest_kernelpro.capture.frontends import triton_adapter
from pytest_kernelpro.capture.frontends.launch_site import site_of
from pytest_kernelpro.model import Profile
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.tuner import Tuner
from pytest_kernelpro.search.tree import Evaluation, Tree

def propose(request):
    site = site_of(request)
    name = pathlib.Path(site.file).name
    site = dataclasses.replace(site, file=name, kernel_file=name)
    sources = {name: pathlib.Path(name).read_text()}
    problem = Problem(pathlib.Path(), "k", sources, None, (), "sm_90", Profile("k", "H100", 1, ()))
    tuner, tree = Tuner(problem, site), Tree(Evaluation("not-faster", "", 1.0))
    pathlib.Path("tuned.diff").write_text(tuner.begin(tree.root, tree)().diff)
    triton_adapter.state.listener.on_request = None

@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_pyfunc_call():
    triton_adapter.state.listener.on_request = propose
    return (yield)
"""
TARGET = "--kernelpro-target=sm_90"


def tuned(project, folder):
    outcome = project.copy(folder).write("conftest.py", PROPOSE).run(TARGET)
    assert outcome.status == 0, outcome.output
    (project.root / "conftest.py").unlink()
    assert project.command("git", "apply", "tuned.diff").returncode == 0
    return project.read("tuned.diff")


def launched_with(project):
    outcome = project.run(TARGET)
    assert outcome.status == 0, outcome.output
    return outcome.test["kernels"][0]["signature"]["arguments"]


def test_new_tiles_apply_only_to_inputs_like_the_tests(project):
    tuned(project, "matmul")
    assert {"BM": 128, "BN": 256, "BK": 64, "num_warps": 8, "num_stages": 3}.items() <= launched_with(project).items()

    project.edit("test_matmul.py", "4096", "4160")
    assert {"BM": 32, "BN": 64, "BK": 32, "num_warps": 4, "num_stages": 2}.items() <= launched_with(project).items()


def test_literal_tiles_and_a_missing_option(project):
    assert "num_warps=8 if tuned else 4" in tuned(project, "gate/attention")


def test_an_autotuned_kernel_gets_one_more_configuration_within_its_old_sizes(project):
    (added,) = [line for line in tuned(project, "gate/autotuned").splitlines() if line.startswith("+ ")]

    config = json.loads(added[added.index("{") : added.index("}") + 1])
    assert config.keys() == {"BM", "BN"} and max(config.values()) <= 128


def test_a_block_that_must_cover_a_row_is_no_tile():
    source = (
        "def k(x, n, WIDE, TILE):\n    a = tl.program_id(0) * TILE + tl.arange(0, TILE)\n    b = tl.arange(0, WIDE)\n"
    )
    assert anatomy_of(source, {"WIDE": 1024, "TILE": 4}).tiles == ("TILE",)


IMPORT = (
    "try:\n    from _k_{0}_fast import _fast_{0}\nexcept ImportError:  # The function stays as it is.\n\n"
    "    def _fast_{0}(function):\n        return function\n\n\n"
)


@pytest.mark.parametrize(
    ("source", "line", "patched"),
    [
        (
            "import torch\r\n\r\ndef f(x):\r\n    return x\r\n",
            3,
            f"import torch\n\n{IMPORT.format('f')}@_fast_f\ndef f(x):\n    return x\n".replace("\n", "\r\n"),
        ),
        (
            '"É"\nclass M:\n\t@staticmethod\n\tdef f(x): ...\n',
            3,
            f'"É"\n{IMPORT.format("m_f")}class M:\n\t@staticmethod\n\t@_fast_m_f\n\tdef f(x): ...\n',
        ),
        ("\ufeffdef f(x): ...\n", 1, f"\ufeff{IMPORT.format('f')}@_fast_f\ndef f(x): ...\n"),
    ],
)
def test_fusion_changes_nothing_else(tmp_path, source, line, patched):
    (tmp_path / "k.py").write_bytes(source.encode())
    profile = Profile("f", "a CPU", 1.0, (), operators=3)
    fusion = Fusion(
        Problem(tmp_path, "f", {"k.py": source}, ("k.py", line), (), "x86_64", profile, is_plain_pytorch=True)
    )
    tree = Tree(Evaluation("not-faster", "", 1.0))

    assert apply_diff(tmp_path, fusion.begin(tree.root, tree)().diff)["k.py"] == patched


def test_fusions_wrapper_passes_every_kind_of_argument_on(tmp_path):
    source = (
        "def wrapper(a, /, original=2, *rest, choose: int = 3, **more):\n    return a, original, rest, choose, more\n"
    )
    (tmp_path / "k.py").write_text(source)
    problem = Problem(tmp_path, "f", {"k.py": source}, ("k.py", 1), (), "sm_90", Profile("f", "", 1.0, ()))
    tree, names = Tree(Evaluation("not-faster", "", 1.0)), {}
    exec(apply_diff(tmp_path, Fusion(problem).begin(tree.root, tree)().diff)["_k_wrapper_fast.py"] + source, names)
    names["_compiled"] = lambda function: function

    wrapped = names["_fast_wrapper"](names["wrapper"])

    assert (wrapped(1), wrapped(1, 4, 5, choose=6, z=7)) == ((1, 2, (), 3, {}), (1, 4, (5,), 6, {"z": 7}))


def fixed(project, name, *codes):
    findings = tuple(Finding(code, "", "high", "", ()) for code in codes)
    sources = {name: project.read(name)}
    fixes = Fixes(
        Problem(project.root, "k", sources, None, (), "sm_90", Profile("k", "H100", 1, ()), findings=findings)
    )
    tree = Tree(Evaluation("not-faster", "", 1.0))
    return apply_diff(project.root, fixes.begin(tree.root, tree)().diff)[name] if fixes.offers(tree.root) else None


def test_the_fixes_of_rules_bring_a_triton_kernel_back_to_its_baseline(project):
    assert project.copy("matmul").run(TARGET, "--kernelpro-update").status == 0
    project.edit("matmul.py", "tl.dot(a, b, total)", "tl.dot(a.to(tl.float32), b.to(tl.float32), total)")
    project.edit("matmul.py", "@triton.jit", '@triton.jit(do_not_specialize=["a_ptr", "b_ptr"])')
    project.edit("matmul.py", "N, K, BM", "N, K: tl.int64, BM")
    assert fixed(project, "matmul.py", "KP104") is None
    assert "do_not_specialize" in fixed(project, "matmul.py", "KP103")

    project.write("matmul.py", fixed(project, "matmul.py", "KP103", "KP105"))

    outcome = project.run(TARGET, "--kernelpro-strict")
    assert outcome.status == 0 and "K = tl.cast(K, tl.int64)" in project.read("matmul.py"), outcome.output


def test_float64_is_narrowed_only_inside_a_triton_kernel(project):
    source = "@triton.jit\ndef k(p):\n    tl.store(p, tl.load(p).to(tl.float{}) / 3)\n\nWIDE = torch.float64\n"

    assert fixed(project.write("k.py", source.format(64)), "k.py", "KP109") == source.format(32)


def test_stages_are_tuned_only_for_a_loop_with_a_product():
    start = {"num_warps": 4, "num_stages": 3}
    loop = "def k(p, n):\n    for i in range(n):\n        total += tl.{}(a, b)\n"
    spaces = (Space(anatomy_of(loop.format(step), {}), start, 2, 1 << 17, {}) for step in ("dot", "maximum"))

    assert [{config["num_stages"] for config in space.neighbours(start)} for space in spaces] == [{2, 3, 4}, {3}]


def test_only_the_double_literals_of_float_device_code_are_changed(project):
    source = """
        __device__ double exact(double x) { return x * 0.1; }
        __global__ void scale(float* x) {  // by 0.3 }
            if (x) { x[0] = x[1] * 0.3# + .5e-3# - 2.# * 1e3# + 0.25f + v2.x; printf("1.5"); }
        }
        float on_the_host() { return 0.7; }
    """
    project.write("kernel.cu", source.replace("#", ""))

    assert fixed(project, "kernel.cu", "KP109") == textwrap.dedent(source).replace("#", "f")
