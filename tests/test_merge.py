"""`kernelpro merge`. tests/test_plugin.py compares it with a whole run."""

import dataclasses
import json
from pathlib import Path

import pytest

from pytest_kernelpro.cli import main
from pytest_kernelpro.model import TestResult
from pytest_kernelpro.report.files import read_results, write_report

RECORDED, TARGETS = read_results(Path(__file__).parents[1] / "reports/example")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))


def shard(name, results, targets=TARGETS):
    write_report(Path(name), results, targets)
    return name


def test_shards_give_the_whole_runs_report_with_its_patches_and_its_failure(capsys):
    whole = write_report(Path("whole"), sorted(RECORDED, key=lambda result: result.id), TARGETS)
    skipped = [TestResult(result.id, "not-checked", reasons=("skipped",)) for result in whole]
    hiding = [dataclasses.replace(result, passed=True, blocked_by=(), searches=()) for result in whole]
    shards = [shard("skips", skipped), shard("é 1", whole[::2]), shard("hides", hiding), shard("2", whole[1::2])]

    assert main(["merge", *shards, "2/results.json", "--expect=4"]) == 1

    assert read_results(Path("reports/kernelpro")) == (whole, TARGETS)
    patches = [
        {path.name: path.read_bytes() for path in Path(f).glob("patches/*")} for f in ("whole", "reports/kernelpro")
    ]
    assert patches[0] and patches[0] == patches[1]
    assert "1 blocked" in capsys.readouterr().out and "KP101" in Path("summary.md").read_text()


def test_the_status_is_0_only_if_something_ran_and_all_of_it_passed():
    assert main(["merge", shard("1", [TestResult("a::b", "checked")]), shard("empty", [])]) == 0
    assert main(["merge", "empty"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["1", "absent"], "absent/results.json: No such file"),
        (["1", "./1", "--expect=2"], "--expect is 2"),
        (["1", "ampere"], "1 is for sm_90, and ampere for sm_80"),
        (["1", "newer"], "format 99 is newer"),
        (["1", "mistyped"], "'passed' cannot be 'no'"),
        (["1", "--report=1/index.html/x"], "cannot be written"),
    ],
)
def test_a_bad_shard_is_a_usage_error_and_no_report_is_written(capsys, arguments, message):
    for name, target in {"1": "sm_90", "ampere": "sm_80", "newer": "sm_90", "mistyped": "sm_90"}.items():
        shard(name, [TestResult("a::b", "checked")], [target])
    good = json.loads(Path("1/results.json").read_text())
    Path("newer/results.json").write_text(json.dumps(good | {"format": 99}))
    Path("mistyped/results.json").write_text(json.dumps(good | {"tests": [good["tests"][0] | {"passed": "no"}]}))

    assert main(["merge", *arguments]) == 4

    assert message in capsys.readouterr().err and not Path("reports").exists()
