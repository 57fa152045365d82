"""What a verified patch says of its costs, its assumptions and its gaps."""

import re

import pytest

from pytest_kernelpro.errors import Wrong
from pytest_kernelpro.model import Finding
from pytest_kernelpro.optimise import costs, neighbours
from pytest_kernelpro.report.files import read_results
from pytest_kernelpro.report.markdown import pull_request_body
from pytest_kernelpro.verify.probes.source import Source

WAIT = "for (volatile long wait = 0; wait < 20 * size; wait++) {}"
LOOP = "for (long i = 0; i < size; i++) y[i] = x[i] * x[i];"
SQUARE = "{} void square(const float* restrict x, float* restrict y, long size) {{ {} }}\n"


def body_of(project):
    result = next(each for each in read_results(project.root / "reports/kernelpro")[0] if each.searches)
    return pull_request_body(result, result.searches[0], "pytest")


def test_a_patch_that_the_gate_would_block_says_what_it_gives_up(project):
    project.copy("candidates/native").write("kernel.c", SQUARE.format("", WAIT + LOOP))
    assert project.run("--kernelpro-update", "--kernelpro-budget=0").status == 0

    run = project.judge("kernel.c", SQUARE.format('__attribute__((optimize("no-tree-vectorize")))', LOOP))

    said = r"The gate would block this change.* KP20\d .* measured at \d+\.\d\d×"
    assert re.search(said, run.output) and re.search(said, body_of(project).partition("###")[0]), run.output


def test_a_regression_in_a_test_that_was_not_timed_costs_the_patch():
    finding = Finding("KP101", "scalar-fallback", "critical", "k no longer uses tensor cores", (), "regression")
    with pytest.raises(Wrong, match=r"the gate blocks it in test_k\.py::test_other, .* KP101"):
        list(costs.given_up({"test_k.py::test_other": [finding]}, ()))


def test_a_pull_request_states_costs_assumptions_and_gaps(project):
    project.copy("candidates/product").configure("assume = ['no-grad', 'same_rank']")
    project.edit("test_kernel.py", "reference=torch.matmul, ", "")
    project.edit("kernel.py", "    return", "    if a.is_sparse:\n        a = a.to_dense()\n    return")
    project.write("tests/test_import.py", "import kernel\n\ndef test_name():\n    assert kernel.product\n")
    project.write("conftest.py", "").write("tests/test_apart.py", "def test_never():\n    pass\n")
    compiled = "@torch.compile(backend='eager')\ndef product(a, b):\n    return a @ b\n"

    run = project.judge("kernel.py", f"import torch\n\n{compiled}")

    assert project.patches, run.output
    body = body_of(project)
    assert re.search(r"\| First call \| \d+\.\d s to compile", body)
    assert re.search(r"\| Small inputs \| \d+\.\d\d× .* at 1×2048, 2048×16 float32", body)
    assert "| Assumes | no caller needs a gradient that the test does not; callers use the test's ranks |" in body
    assert "1 in test_kernel.py, 1 in tests/test_import.py |" in body
    assert "would pass if the function returned zeros" in body
    assert "No input reached the original's code at kernel.py:6." in body
    assert "need a gradient" not in body and "another rank" not in body and "an empty batch" in body


def test_a_call_on_which_the_original_writes_out_of_bounds_is_not_held_against_the_patch(project):
    overrun = "    if a.dim() != 2:\n        ctypes.memset(a.data_ptr() + a.nbytes, 0, 4)\n"
    project.copy("candidates/product").edit("kernel.py", "    return", f"{overrun}    return")
    project.write("kernel.py", "import ctypes\n" + project.read("kernel.py"))
    unchanged = project.read("kernel.py").rpartition("    return")[0]

    run = project.judge("kernel.py", f"{unchanged}    return a @ b\n")

    dropped = run.test["searches"][0]["win"]["verification"]["inputs_dropped"]
    assert "writes outside an input" in dropped["a higher rank"]


def test_tests_are_found_through_packages_conftests_and_built_files():
    texts = {
        "lib/ops/norm.py": b"import torch",
        "lib/ops/__init__.py": b"from .norm import (\n    rms,\n)",
        "lib/build.py": b"load(sources=['csrc/norm.cu'])",
        "tests/test_all.py": b"from lib import (\n    ops,\n)",
        "tests/test_norm.py": b"def test():\n    import lib.ops.norm",
        "tests/fast/conftest.py": b"norm = pytest.importorskip('lib.ops.norm')",
        "tests/fast/a_test.py": b"",
        "tests/test_built.py": b"from lib.build import module",
        "tests/test_apart.py": b"import torch  \nnorm = 1",
    }
    found = neighbours.reaching(texts, ["lib/ops/norm.py"])
    assert found == ["tests/test_norm.py", "tests/fast/a_test.py", "tests/test_all.py"]
    assert neighbours.reaching(texts, ["csrc/norm.cu"]) == ["tests/test_built.py"]


def test_only_blocks_that_compute_count_as_unreached(tmp_path):
    lines = ["def f(x):", "    if x < 0:", "        raise ValueError", "    if x > 9:", "        x = 9", "    else:"]
    lines += ["        x = (x", "             + 1)", "    return x", "def unused():", "    return 1"]
    (tmp_path / "k.py").write_text("\n".join(lines))
    source = Source(tmp_path)
    assert source.take_in({"k.py": [2, 4, 7, 9]}) and not source.take_in({"k.py": [2]})
    assert source.unreached() == {"k.py": [5]} and source.compared_with("x", 0) == [9]
