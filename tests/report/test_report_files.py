import dataclasses
import json
from pathlib import Path

import pytest
from report_samples import BLOCKED, WON, with_every_text, with_everything, with_win

from pytest_kernelpro import model
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.measure.gaps import MAX_SPANS
from pytest_kernelpro.report import claims, plots
from pytest_kernelpro.report.files import read_results, write_report

KEY = "not-a-real-key-0123456789"


def test_a_field_that_a_later_release_adds_is_ignored(tmp_path):
    written = write_report(tmp_path, [BLOCKED], [])
    document = json.loads((tmp_path / "results.json").read_text())
    document["tests"][0]["added"] = document["tests"][0]["findings"][0]["added"] = 1
    (tmp_path / "results.json").write_text(json.dumps(document))
    assert read_results(tmp_path) == (written, [])


def test_a_timeline_that_was_cut_says_so(tmp_path):
    spans = tuple(model.Span("add", start, 1) for start in range(MAX_SPANS))
    write_report(
        tmp_path, [dataclasses.replace(WON, profiles=(dataclasses.replace(WON.profiles[0], timeline=spans),))], []
    )
    assert f"Timeline of the first {MAX_SPANS} events" in (tmp_path / "index.html").read_text(encoding="utf-8")


def test_results_read_back_as_written(tmp_path):
    written = write_report(tmp_path, [with_everything(), BLOCKED], ["sm_90"])
    assert read_results(tmp_path) == (written, ["sm_90"])
    win = written[0].searches[0].win
    assert (tmp_path / win.patch_file).read_text() == win.diff


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{", "not a kernelpro results file"),
        (json.dumps({"format": 99}), "Upgrade"),
        (json.dumps({"format": 1, "tests": [], "targets": None}), "'targets' cannot be None"),
    ],
)
def test_unreadable_results_name_the_cause(tmp_path, text, complaint):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(ConfigError, match=complaint):
        read_results(tmp_path)


def test_the_manual_names_every_field_of_the_schema():
    manual = (Path(__file__).parents[2] / "docs/report.md").read_text()
    for kind in filter(dataclasses.is_dataclass, vars(model).values()):
        section = manual.partition(f"### {kind.__name__}\n")[2].partition("\n#")[0]
        assert [field.name for field in dataclasses.fields(kind) if f"`{field.name}`" not in section] == [], kind


def test_no_file_holds_a_key_and_a_patch_with_one_is_withheld(tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    [result] = write_report(tmp_path, [with_every_text(WON, KEY)], [])
    assert {path.name: KEY in path.read_text() for path in tmp_path.rglob("*")} == {
        "index.html": False,
        "results.json": False,
    }
    assert "holds the value of a key" in result.searches[0].notes[-1]


def test_source_that_is_not_utf8_is_reported_and_its_patch_kept_exact(tmp_path):
    [result] = write_report(tmp_path, [with_win(WON, diff="+# caf\udce9\n")], [])
    assert "+# caf?" in (tmp_path / "index.html").read_text(encoding="utf-8")
    assert (tmp_path / result.searches[0].win.patch_file).read_bytes() == b"+# caf\xe9\n"


def test_the_check_command_names_the_patch_from_the_root(tmp_path):
    [result] = write_report(tmp_path / "out", [WON], [], tmp_path)
    page = (tmp_path / "out/index.html").read_text()
    assert f"--kernelpro-candidate=out/{result.searches[0].win.patch_file} {WON.id}" in page


@pytest.mark.parametrize(
    ("changes", "tone"),
    [({}, "good"), ({"outcome": "new"}, "warn"), ({"outcome": "not-checked"}, "warn"), ({"passed": False}, "bad")],
)
def test_only_a_fully_checked_run_is_called_clean(changes, tone):
    clean = model.TestResult("t", "checked")
    assert claims.verdict([clean, dataclasses.replace(clean, **changes)]).tone == tone


@pytest.mark.parametrize("samples", [(5.0,), (5.0, 5.0), (0.0, 1e-3, 1e9), (*[2.0] * 99, 4e6)])
def test_a_histogram_stays_inside_its_frame(samples):
    plot = plots.distribution("Times", {"before": ("now", samples)})
    [(_, points)] = plot.lines
    assert all(plots.LEFT <= x <= plots.RIGHT and plots.TOP <= y <= plots.BOTTOM for x, y in points)
    assert any(y < plots.BOTTOM for _, y in points)
    assert plot.x_ticks


def test_a_kernel_at_its_floor_is_drawn_on_the_roof():
    roof = model.Roofline("compute-bound", 1e12, 1e8, 1e14, 1e12, 10_000.0)
    plot = plots.roofline(model.Profile("k", "gpu", 20_000.0, (), roof), speedup=2.0)
    (_, (_, before), _), (_, (_, after), _) = plot.dots
    assert after == plot.lines[0][1][-1][1] < before


def test_what_was_not_measured_is_not_drawn():
    assert plots.roofline(model.Profile("k", "gpu", 1.0, ()), None) is None
    assert plots.distribution("Times", {"before": ("now", ())}) is None
    assert plots.progress([]) is None
