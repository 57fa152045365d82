"""A test that has a baseline cannot leave the gate unnoticed, and choosing tests still works."""

import shutil

import pytest

from pytest_kernelpro.gate import baseline

STRICT, UPDATE = "--kernelpro-strict", "--kernelpro-update"
SOURCE = """
import pytest, torch
from kernel import step
# top

@pytest.mark.kernelpro
@pytest.mark.parametrize("size", [4, 8])
def test_{}(request, size):
    request.getfixturevalue("kernelpro")(step, torch.ones(size))
"""
FILES = ("kept", "skipped", "misspelt", "ignored", "moved", "fewer", "folder")


@pytest.fixture(scope="module")
def recorded(new_project):
    project = new_project().write("kernel.py", "def step(x):\n    return x + x\n").write("conftest.py", "")
    for name in FILES:
        project.write(f"{'sub/' * (name == 'folder')}test_{name}.py", SOURCE.format(name))
    assert project.run(UPDATE).status == 0
    return project


@pytest.fixture
def suite(recorded, project):
    shutil.copytree(recorded.root, project.root, dirs_exist_ok=True)
    return project


@pytest.fixture
def dropped(suite):
    suite.edit("test_skipped.py", "# top", "pytest.importorskip('no_such_module')")
    suite.edit("test_misspelt.py", "mark.kernelpro", "mark.kernelpor").edit("test_fewer.py", "[4, 8]", "[4]")
    suite.write("conftest.py", "collect_ignore = ['test_ignored.py']")
    suite.write("sub/conftest.py", "import pytest\npytest.skip('not here', allow_module_level=True)")
    (suite.root / "test_moved.py").rename(suite.root / "moved.py")
    return suite


def blocked(outcome):
    return {test["id"].partition("::test_")[2]: test["reasons"][0] for test in outcome.tests if test["blocked_by"]}


def test_each_way_to_drop_out_fails_strict_with_its_reason(dropped):
    outcome = dropped.run(STRICT, "--junitxml=junit.xml")

    reasons = blocked(outcome)
    assert outcome.status == 1 and "6 failed" in outcome.output and dropped.read("junit.xml").count("<failure") == 6
    assert "no_such_module" in reasons["skipped"] and "not here" in reasons["folder"]
    assert "misspelt?" in reasons["misspelt"] and "ignores it" in reasons["ignored"]
    assert "__kernelpro__/test_moved.json is an orphan" in reasons["moved"] and "no such test" in reasons["fewer[8]"]
    assert blocked(dropped.run(STRICT, "-n", "1")) == reasons

    lenient = dropped.run("--kernelpro")
    assert lenient.status == 0 and "3 checked, 0 new, 6 not checked" in lenient.output


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["-k", "kept or (fewer and 4)"], []),
        (["-k", "skipped and not 4"], ["skipped[8]"]),
        (["test_kept.py", "test_fewer.py::test_fewer[4]"], []),
        (["--ignore=sub", "--ignore-glob=*_[im]*.py", "--deselect=test_skipped.py", "--deselect=test_fewer.py"], []),
    ],
)
def test_only_what_is_selected_is_missed(dropped, flags, expected):
    outcome = dropped.run(STRICT, *flags)

    assert (outcome.status, list(blocked(outcome))) == (int(bool(expected)), expected), outcome.output


def test_what_the_last_failed_flag_passes_over_is_not_missed(suite):
    suite.write(".pytest_cache/v/cache/lastfailed", '{"test_fewer.py::test_fewer[4]": true}')
    command = [word for word in suite.pytest_command(STRICT, "--lf") if word not in ("-p", "no:cacheprovider")]

    done = suite.command(*command)

    assert done.returncode == 0 and "1 checked, 0 new, 0 not checked" in done.stdout, done.stdout


def test_an_update_drops_what_is_gone_and_keeps_what_is_only_skipped(dropped):
    def stored():
        return sorted(test for path in dropped.root.rglob("__kernelpro__/*.json") for test in baseline.load(path))

    before = stored()
    assert dropped.run(UPDATE, "-k", "kept or (fewer and 4)").status == 0 and stored() == before

    outcome = dropped.run(UPDATE)
    gone = ["test_fewer[8]", *(f"test_{name}[{size}]" for name in ("misspelt", "moved") for size in (4, 8))]
    assert sorted(set(before) - set(stored())) == gone
    assert "baseline removed: __kernelpro__/test_moved.json" in outcome.output
    assert "no longer gated: test_misspelt[4] and 1 more" in outcome.output

    assert dropped.run(UPDATE, "--kernelpro-all").status == 0
    accepted = dropped.run(STRICT, "--kernelpro-all")
    assert accepted.status == 0 and "records a skip or a gap for 3 tests" in accepted.output, accepted.output
    assert "with --kernelpro-all" in blocked(dropped.run(STRICT, "test_misspelt.py"))["misspelt"]


def test_a_passing_xfail_hides_no_regression(suite):
    suite.edit("test_kept.py", "# top", "pytestmark = pytest.mark.xfail").edit("kernel.py", "x + x", "(x + 1) * 2 - 2")

    outcome = suite.run("--kernelpro", "test_kept.py")

    assert outcome.status == 1 and [test["blocked_by"] for test in outcome.tests] == [["KP301"]] * 2
    assert "No regression" not in suite.read("reports/kernelpro/index.html")


def test_strict_is_read_when_the_root_moves(project, tmp_path):
    project.write("tests/test_new.py", "import torch\ndef test_new(kernelpro): kernelpro(torch.neg, torch.ones(1))")
    (outside := tmp_path / "outside").mkdir()

    spaced = project.configure("strict = true").run("--kernelpro", "--kernelpro-report", str(outside))
    assert spaced.status == 1 and f"write --kernelpro-report={outside}" in spaced.output, spaced.output

    assert project.write("tests/pytest.ini", "[pytest]").run("--kernelpro", "tests").test["blocked_by"] == ["KP003"]
