"""`kernelpro bench` on Atrex-Bench's format, and in training."""

import dataclasses
import runpy

import pytest
from test_bench import ROOT, TASK, TERMS, counted, over

from pytest_kernelpro.bench import projects, rows, table
from pytest_kernelpro.bench.suite import Suite
from pytest_kernelpro.bench.tasks import Outlook, find_tasks, look_ahead
from pytest_kernelpro.cli import main
from pytest_kernelpro.model import COMPILE, CUDNN, JudgedCall
from pytest_kernelpro.report.files import read_results


def test_an_operators_shapes_are_chosen_by_their_floors():
    (usual,), (whole,) = (find_tasks([ROOT / "fixtures/operators"], all_shapes=each) for each in (False, True))

    assert [shape.label for shape in usual.shapes] == ["1 (largest)", "0 (median)", "2 (smallest)"]
    assert [shape.id for shape in whole.shapes] == list("13042") and whole.digest != usual.digest
    assert usual.name == "operators/scaled_rows" and look_ahead(usual).device_bytes < float("inf")


def test_one_project_holds_an_operators_shapes(project, monkeypatch, capsys):
    monkeypatch.chdir(project.copy("operators").root)
    monkeypatch.setattr(Suite, "_with_baselines", lambda self, folder, row: row)  # compiling takes a CPU 20 s

    assert main(["bench", "scaled_rows", "--set", "proposers=tuner"]) == 0

    output = capsys.readouterr().out
    assert all(f"scaled_rows | {shape} |" in output for shape in ("1 (largest)", "0 (median)", "2 (smallest)")), output
    (report,) = project.root.glob("reports/bench/tasks/*/reports/kernelpro")
    operators = {result.id: result.profiles[0].operators for result in read_results(report)[0]}
    assert [operators[projects.id_of_test(number)] for number in range(3)] == [98, 18, 4]


def test_each_shape_counts_against_the_best_of_pytorchs_versions():
    result = next(r for r in read_results(ROOT / "reports/example")[0] if r.searches and r.searches[0].win)
    calls = (
        JudgedCall("a", "", over(6), rivals={COMPILE: over(3), CUDNN: over(2)}),
        JudgedCall("b", "", over(2), rivals={COMPILE: over(0.5, "slower")}),
        JudgedCall("c", "", over(2)),
    )
    win = dataclasses.replace(result.searches[0].win, comparison=over(6), against_compile=over(3), calls=calls)
    result = dataclasses.replace(result, searches=(dataclasses.replace(result.searches[0], win=win),))

    row = rows.with_shapes(rows.with_result(rows.Row("op", "", TERMS), result), {n: n for n in "abcd"}, [result])

    assert [shape.speedup for shape in row.shapes] == [2, 0.5, None, None] and row.cudnn_us == 200
    assert "A loss on 1 of 4 shapes, and 2 not timed." in table.summary([row])


def test_a_gain_by_algebra_is_reported_apart():
    ideas = {"fuse relu (warps=4)": 2, "fuse linear + sum (rewritten)": 50}
    found = [counted(idea=idea, comparison=over(gain), against_compile=over(gain)) for idea, gain in ideas.items()]

    summary = table.summary(found)

    assert "1 task, over the faster of eager and torch.compile: 2.00×" in summary
    assert "With them the mean is 10.00×:\n- level/1_task: 50.00×" in summary


def test_in_training_inputs_need_gradients_and_a_forward_time_does_not_count(project, monkeypatch):
    (task,) = find_tasks([project.write("suite/1.py", TASK.format(body="self.layer(x)")).root / "suite"])
    suite = Suite(project.root / "out", {}, train=True)
    monkeypatch.syspath_prepend(written := suite.write_project(task, Outlook(0, has_products=False)))
    monkeypatch.setattr("pytest_kernelpro.bench.tasks.set_precision", lambda *_, **__: None)
    result = next(r for r in read_results(ROOT / "reports/example")[0] if r.searches)

    test = runpy.run_path(str(written / "test_task.py"))

    assert test["TRAINS"] and test["call"]()[1][0].requires_grad
    assert suite.terms != Suite(project.root / "out", {}).terms
    assert rows.with_result(rows.Row("", "", suite.terms), result).note.startswith("it has no backward pass")


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("roofline.json", None, "it has no roofline.json"),
        ("roofline.json", '{"shapes": {"0": null}}', "does not give the bytes and FLOPs of shape '0'"),
        ("shapes.json", "{", "shapes.json cannot be read as JSON"),
        ("shapes.json", "[]", "at least one entry"),
        ("shapes.json", '{"0": {"input_kwargs": 3}}', "input_kwargs is an object or null"),
        ("input.py", "", "does not define _make_inputs"),
        ("notes.txt", "", "--train is for tasks in KernelBench's format"),
    ],
)
def test_a_bad_operator_is_a_usage_error_that_names_the_cause(project, monkeypatch, capsys, file, text, cause):
    path = project.copy("operators").root / "scaled_rows" / file
    path.unlink() if text is None else path.write_text(text)
    monkeypatch.chdir(project.root)

    assert main(["bench", "scaled_rows", "--train"]) == 4
    assert cause in capsys.readouterr().err
