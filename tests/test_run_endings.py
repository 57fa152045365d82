"""However a run ends, what it has found is kept, and no report calls it clean unless it was."""

import dataclasses
import errno
import json
import os
import signal
from pathlib import Path

import pytest
from test_faults import started, status_of

from pytest_kernelpro import storage
from pytest_kernelpro.cli import main
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.model import TestResult
from pytest_kernelpro.report import files

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
CLEAN = [TestResult("a::b", "checked")]
GOOD = "import pytest\n\n@pytest.mark.kernelpro\ndef test_a(request): pass\n\n"


@pytest.fixture(autouse=True)
def elsewhere(project, monkeypatch):
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")


@pytest.mark.parametrize(
    ("old", "new", "flags", "said"),
    [
        ("import pytest", "import absent", [], "test_k.py could not be collected"),
        ("import pytest", "import absent", ["-n", "1"], "test_k.py could not be collected"),
        ("pass", "pass\ndef test_b(): raise KeyboardInterrupt", [], "the run was interrupted"),
        ("pass", "pass\ndef test_b(): pytest.exit('enough', 0)", [], "the run was interrupted: enough"),
        ("pass", "pass\ndef test_b(): 1 / 0\ndef test_c(): pass", ["-x"], "cut short: stopping after 1 failures"),
        ("pass", "request.addfinalizer(lambda: 1 / 0)", [], "its teardown failed"),
        ("pass", "\n    with request.getfixturevalue('subtests').test(): 1 / 0", [], "a subtest failed"),
        ("pass", "request.session.testsfailed = 1", [], "pytest exited with 1"),
    ],
    ids=["collection", "xdist", "interrupt", "exit", "maxfail", "teardown", "subtest", "plugin"],
)
def test_a_shard_that_did_not_end_well_fails_the_merge(project, capsys, old, new, flags, said):
    if "subtests" in new and pytest.version_tuple < (9,):
        pytest.skip("subtests came with pytest 9")
    files.write_report(Path("good"), CLEAN, [])
    outcome = project.write("test_k.py", GOOD.replace(old, new)).run("--kernelpro", *flags)

    assert main(["merge", "good", "reports/kernelpro", "--expect=2", "--report=all"]) == 1, outcome.output

    assert files.read_report(Path("reports/kernelpro")).ending.exit_status == outcome.status
    for text in (outcome.output, capsys.readouterr().out, project.read("all/index.html"), project.read("summary.md")):
        assert said in text and "No regression" not in text and "has the marker" not in text
    assert main(["merge", "all", "--report=again"]) == 1


def test_a_shard_that_selects_no_test_and_one_of_an_earlier_release_are_clean(project):
    assert project.write("test_k.py", GOOD).run("--kernelpro", "-k", "none").status == 5
    Path("old.json").write_text(json.dumps({"format": 1, "targets": [], "tests": [vars(CLEAN[0])]}))

    assert main(["merge", "old.json", "reports/kernelpro", "--report=all"]) == 0
    assert "No regression in 1 test" in project.read("all/index.html")


def test_ctrl_c_in_a_search_keeps_the_verdicts_the_update_and_the_searches_that_have_ended(project):
    source = """
        import os, signal, pytest, torch
        from pytest_kernelpro.model import Search
        from pytest_kernelpro.optimise.optimiser import Optimiser

        steps = iter([lambda: (Search("f", "it has ended"), []), lambda: os.kill(os.getpid(), signal.SIGINT)])
        Optimiser.run = lambda self: next(steps)()
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def a(x): return -x
        def b(x): return -x
        def c(x): return -x

        @pytest.mark.kernelpro(optimize=True)
        @pytest.mark.parametrize("function", [a, b, c])
        def test_k(kernelpro, function):
            kernelpro(function, torch.ones(4))
        """

    outcome = project.write("test_k.py", source).run("--kernelpro-update")

    summaries = sorted(test["searches"][0]["summary"][:23] for test in outcome.tests)
    assert (outcome.status, summaries) == (2, ["it has ended", *["the run was interrupted"] * 2]), outcome.output
    assert project.read("__kernelpro__/test_k.json").count('"test_k[') == 3 and "has the marker" not in outcome.output


@pytest.mark.parametrize(
    ("settings", "test", "flags"),
    [
        ("budjet = 1", GOOD, []),
        ("", GOOD, ["--no-such-flag"]),
        ("", GOOD.replace("kernelpro", "kernelpro(optimise=True)"), []),
        ("", GOOD.replace("pass", "__import__('os').kill(__import__('os').getpid(), 9)"), []),
    ],
    ids=["setting", "flag", "marker", "kill"],
)
def test_an_old_report_does_not_outlive_a_run_that_writes_none(project, settings, test, flags):
    files.write_report(folder := Path("out"), CLEAN, [])
    project.configure(f"report = 'out'\n{settings}").write("test_k.py", test)

    assert project.run("--kernelpro", *flags).status in (4, -signal.SIGKILL)

    assert [path.name for path in folder.iterdir()] == [files.PREVIOUS_RESULTS]
    assert files.read_results(folder / files.PREVIOUS_RESULTS) == (CLEAN, [])
    with pytest.raises(ConfigError, match="has not written its report"):
        files.read_results(folder)


def test_listing_tests_leaves_the_report_and_a_failed_merge_only_a_shard(project):
    files.write_report(folder := Path("out"), CLEAN, [])
    project.write("test_k.py", GOOD).run("--kernelpro", "--kernelpro-report=out", "--collect-only")
    assert main(["merge", "out", "absent", "--report=out"]) == 4 and (folder / files.PAGE).exists()

    assert main(["merge", "absent", "--report=out"]) == 4 and not (folder / files.PAGE).exists()


@pytest.mark.parametrize("failing", [files.RESULTS, files.PAGE])
def test_an_old_page_does_not_outlive_a_failed_write(tmp_path, monkeypatch, failing):
    def write(path, text):
        if path.name == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        storage.write_atomically(path, text)

    files.write_report(folder := tmp_path / "report", CLEAN, [])
    monkeypatch.setattr(files, "write_atomically", write)
    with pytest.raises(OSError, match="No space"):
        files.write_report(folder, [TestResult("a::b", "checked", passed=False)], [])

    assert [path.name for path in folder.iterdir()] == [
        files.RESULTS if failing == files.PAGE else files.PREVIOUS_RESULTS
    ]


def test_a_killed_runs_drafts_are_removed_and_a_living_runs_is_not(tmp_path):
    def die_writing(path):
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        storage.write_atomically(path, "half")

    folder = tmp_path / "report"
    for name in ("index.html", "patches/gone.patch"):
        assert status_of(started(die_writing, folder / name)) == -signal.SIGKILL
    (folder / f".results.json.{'0' * 32}").touch()
    assert len(list(folder.rglob(".*"))) == 3

    with storage._draft_in(folder) as living:
        files.write_report(folder, CLEAN, [])
        assert list(folder.rglob(".*")) == [living]


def test_a_full_or_damaged_cache_costs_no_report(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPRO_CACHE", str(tmp_path / "cache"))
    files.write_report(tmp_path / "first", CLEAN, [])
    compiled = list(tmp_path.glob("cache/templates/*"))
    for path in compiled:
        os.truncate(path, 20)

    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("jinja2.bccache.Bucket.write_bytecode", fill_the_disk)
    files.write_report(tmp_path / "second", CLEAN, [])

    assert compiled and "No regression" in (tmp_path / "second" / files.PAGE).read_text(encoding="utf-8")


def test_results_have_a_limit_and_a_large_report_keeps_its_patches_within_it(tmp_path, monkeypatch):
    won = files.read_results(Path(__file__).parent / "report/recorded_results.json")[0][0]
    loser = dataclasses.replace(won.candidates[0], id=2, verified=False, diff="+" * (1 << 20))
    monkeypatch.setattr(files, "MAX_BYTES", 1 << 20)
    files.write_report(tmp_path, [dataclasses.replace(won, candidates=(*won.candidates, loser))], [])

    (read,), _ = files.read_results(tmp_path)
    assert [candidate.diff for candidate in read.candidates] == [won.candidates[0].diff, ""]
    assert read.searches[0].win.diff == won.searches[0].win.diff and "the journal has them" in read.notes[-1]

    os.truncate(tmp_path / files.RESULTS, 1 << 36)  # sparse, and far too large to read
    with pytest.raises(ConfigError, match=r"results\.json is no file of at most 1 MiB"):
        files.read_results(tmp_path)
    (tmp_path / files.RESULTS).unlink()


@pytest.mark.parametrize("settings", ["", '"a\\n::error::b ##[error]c" = 1'], ids=["failure", "usage error"])
def test_a_users_text_is_no_command_in_the_log_of_actions(project, settings):
    rule = """
        code: KP900
        name: own
        severity: high
        cause: none
        fixes: ["a\\n  ::error::b ##[error]c"]
        expect: {name: own, holds: launches > 9}
        """
    project.configure(f"rules = 'rules'\n{settings}").write("rules/own.yaml", rule)
    test = "import pytest, torch\n@pytest.mark.kernelpro(expect='own')\n"
    project.write("test_k.py", f"{test}def test_k(kernelpro): kernelpro(torch.neg, torch.ones(4))")
    for env in (project.env, project._usual_env):
        env |= {"GITHUB_ACTIONS": "true", "CI": "true"}

    lines = project.run("--kernelpro").output.splitlines()

    own = [line for line in lines if not line.startswith("::error file=test_k.py")]
    assert any("error::b" in line for line in own), lines
    assert [line for line in own if line.lstrip().startswith("::") or "##[" in line] == []
