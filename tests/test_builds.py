"""A patch that builds native code works with no compiler, and builds once."""

import json

from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.proposers.prompt import BUILD_EXAMPLE

KERNEL = "def square(x):\n    return x * x\n"
TEST = """
    import torch
    from kernel import square

    def test_square(kernelpro):
        kernelpro(square, torch.randn(4096))
"""
PATCHED = """\
from kernel_native import _library


def square(x):
    if _library() is None:
        return x * x
    return x * x * _library().one()
"""
# The prompt's example, for the C compiler.
NATIVE = (
    "import ctypes, functools, hashlib, os, subprocess, tempfile, warnings\nfrom pathlib import Path\n\n"
    '_SOURCE = "int one(void) { return 1; }"\n\n'
    + BUILD_EXAMPLE.replace('"nvcc", "-O3", "-arch=sm_90"', '"cc", "-xc"').replace('"-Xcompiler", ', "")
    + "\n"
)
CHECK_EACH = """
    import json
    from pathlib import Path

    from pytest_kernelpro.errors import Wrong
    from pytest_kernelpro.optimise.builds import check_builds
    from pytest_kernelpro.optimise.optimiser import Optimiser
    from pytest_kernelpro.optimise.screening import patched_files

    def check_each(self, harness, _):
        verdicts = {}
        for path in Path().glob("*.diff"):
            try:
                verdicts[path.stem] = check_builds(harness, patched_files(harness, path.read_text(), ["kernel.py"]))
            except Wrong as error:
                verdicts[path.stem] = str(error)
        Path("verdicts.json").write_text(json.dumps(verdicts))
        return ""

    Optimiser._judge_given = check_each
"""


def test_the_prompts_example_passes_and_one_that_needs_a_compiler_or_builds_again_does_not(project):
    project.write("kernel.py", KERNEL).write("test_kernel.py", TEST).write("check_each.py", CHECK_EACH)
    natives = {
        "example": NATIVE,
        "needs": NATIVE.replace("except OSError", "except KeyError"),
        "again": NATIVE.replace("if not library.exists()", "if True"),
    }
    for name, text in natives.items():
        (project.root / f"{name}.diff").write_text(
            make_diff(project.root, {"kernel.py": PATCHED, "kernel_native.py": text})
        )

    outcome = project.run("-p", "check_each", "--kernelpro-candidate=example.diff")

    assert (project.root / "verdicts.json").exists(), outcome.output
    verdicts = json.loads(project.read("verdicts.json"))
    assert verdicts["example"] == [], verdicts
    assert "with no compiler" in verdicts["needs"] and "FileNotFoundError" in verdicts["needs"]
    assert "again in each process" in verdicts["again"]
