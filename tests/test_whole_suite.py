"""--kernelpro-all: a suite with no marker, with skips and gaps of its own."""

TARGET = "--kernelpro-target=sm_90"
SUITE = """
import pytest, torch
from kernel import Square

def square():
    return Square.apply(torch.randn(4096, device="cuda"))

def test_square():
    square()

def test_on_the_host():
    assert torch.ones(1 << 18).mul(2).sum() == 1 << 19

@pytest.mark.skip(reason="not today")
def test_skipped():
    square()

def test_with_a_gap():
    square(), torch.cuda.current_blas_handle()
"""


def verdicts(outcome):
    return {test["id"].partition("::test_")[2]: (test["outcome"], *test["blocked_by"]) for test in outcome.tests}


def test_strict_fails_on_lost_coverage_only(project):
    project.copy("gate/backward").write("test_kernel.py", SUITE)
    unrecorded = project.run(TARGET, "--kernelpro-all", "--kernelpro-strict")
    assert unrecorded.status == 1 and "NOTHING WAS CHECKED" in unrecorded.output, unrecorded.output

    project.configure("all = true\nstrict = true")
    assert project.run(TARGET, "--kernelpro-update").status == 0
    project.write("test_kernel.py", SUITE + "\ndef test_added():\n    square()\n")
    again = project.run(TARGET)
    assert again.status == 0 and "records a skip or a gap for 2 tests" in again.output, again.output
    assert verdicts(again) == {
        "square": ("checked",),
        "added": ("new",),
        "skipped": ("not-checked",),
        "with_a_gap": ("partly-checked",),
    }

    project.edit("test_kernel.py", "def test_square", "@pytest.mark.skip\ndef test_square")
    project.edit("test_kernel.py", "square(), torch.cuda.current_blas_handle()", "pytest.skip()")
    lost = verdicts(project.run(TARGET))
    assert lost["square"] == lost["with_a_gap"] == ("not-checked", "KP003")
