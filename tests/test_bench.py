"""`kernelpro bench`: what a result counts as, how parts add up, and what is refused."""

import dataclasses
import json
import math
import re
from pathlib import Path

import pytest

from pytest_kernelpro import settings
from pytest_kernelpro.bench import rows, stored, table
from pytest_kernelpro.bench.jobs import Memory
from pytest_kernelpro.bench.suite import Suite
from pytest_kernelpro.bench.tasks import Outlook, find_tasks, look_ahead
from pytest_kernelpro.cli import main
from pytest_kernelpro.model import Comparison
from pytest_kernelpro.report.files import read_results

ROOT = Path(__file__).parents[1]
TASK = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, width)

    def forward(self, x):
        return {body}

def get_inputs():
    return [torch.rand(64, 32)]

def get_init_inputs():
    return [32]
"""
TERMS = {"device": "H100", "torch": "2.11", "tf32": True}


def counted(**changes):
    """The row for the example report's first win, with these fields of it changed."""
    result = next(r for r in read_results(ROOT / "reports/example")[0] if r.searches and r.searches[0].win)
    win = dataclasses.replace(result.searches[0].win, **changes) if changes else None
    result = dataclasses.replace(result, searches=(dataclasses.replace(result.searches[0], win=win),))
    return rows.with_result(rows.Row("level/1_task", "", TERMS), result)


def over(speedup, verdict="faster"):
    return Comparison(verdict, speedup, speedup, speedup, 100 * speedup, 100, 200)


def test_a_task_counts_against_the_faster_baseline_and_only_as_far_as_the_timer_can_tell():
    found = [
        counted(proposer="structure", comparison=over(6), against_compile=over(2)),
        counted(proposer="structure", comparison=over(4), against_compile=over(9)),
        counted(proposer="structure", comparison=over(3), against_compile=over(0.5, "slower")),
        counted(proposer="structure", comparison=over(3), against_compile=over(1.01, "same")),
        counted(proposer="structure", comparison=over(3), against_compile=None),
        counted(proposer="fusion", comparison=over(3), against_compile=None, diff="+ torch.compile(function)\n"),
        counted(),
    ]

    assert [row.speedup for row in found] == [2, 4, 0.5, 1, 1, 1, 1]
    summary = table.summary(found)
    assert "7 tasks, over the faster of eager and torch.compile: 1.22×. fast_1 29%" in summary
    assert summary.count("- level/1_task: ") == 4 and "the patch is torch.compile alone" in summary


def test_a_task_with_no_win_takes_its_baselines_from_the_screening_of_torch_compile():
    result = next(r for r in read_results(ROOT / "reports/example")[0] if r.searches and r.searches[0].win)
    screened = dataclasses.replace(result.candidates[0], proposer="fusion", diff="+@torch.compile\n", speedup=0.5)
    search = dataclasses.replace(result.searches[0], win=None)

    row = rows.with_result(
        rows.Row("", "", TERMS), dataclasses.replace(result, searches=(search,), candidates=(screened,))
    )

    assert (row.speedup, row.eager_us, row.compile_us) == (1, result.profiles[0].median_us, 2 * row.eager_us)
    refused = dataclasses.replace(result, searches=(search,), candidates=(dataclasses.replace(screened, speedup=1.0),))
    assert rows.with_result(rows.Row("", "", TERMS), refused).compile_us is None


def test_a_suite_runs_in_parts_that_add_up_and_a_broken_task_is_tried_again(project, monkeypatch, capsys):
    project.write("suite/1_good.py", TASK.format(body="self.layer(x)")).write("suite/notes.py", "WIDTH = 3\n")
    project.write("suite/2_bröken one.py", TASK.format(body="self.missing(x)"))
    monkeypatch.chdir(project.root)
    monkeypatch.setattr(Suite, "_with_baselines", lambda self, folder, row: row)  # compiling takes a CPU 20 s

    assert main(["bench", "suite/1_good.py", "--budget=5"]) == 0
    assert "Geometric mean of 1 task" in capsys.readouterr().out
    assert main(["bench", "suite", "--budget=5"]) == 1

    output = capsys.readouterr().out
    assert "1 of 2 tasks are done already" in output and "Geometric mean of 2 tasks" in output
    assert "the test itself failed; see " in output and "it runs 1 operator," in project.read("reports/bench/bench.md")
    ran = []
    monkeypatch.setattr(
        Suite, "_run", lambda self, task, _: (ran.append(task.name) or rows.Row("", "", self.terms), False)
    )
    main(["bench", "suite", "--budget=5"])
    project.edit("suite/1_good.py", "64", "65")
    main(["bench", "suite/1_good.py", "--budget=5"])
    assert ran == ["suite/2_bröken one", "suite/1_good"]


def test_the_largest_task_that_fits_goes_first():
    memory = Memory("cpu")
    shares = {"small": 0.1, "large": 0.7, "middle": 0.4, "unknown": math.inf}
    waiting = {name: share * memory.total for name, share in shares.items()}

    with memory.holding_largest(waiting) as alone:
        pass
    with memory.holding_largest(waiting) as first, memory.holding_largest(waiting) as beside_it:
        assert (alone, first, beside_it, *waiting) == ("unknown", "large", "small", "middle")


def test_the_memory_that_a_task_needs_on_the_way_is_foreseen(project):
    bodies = ("x.sum()", "x.flatten()[:1].repeat(1 << 28).sum()", "x[x > 0].sum()")
    for number, body in enumerate(bodies):
        project.write(f"suite/{number}.py", TASK.format(body=body))

    lean, wide, reading_values = (look_ahead(task).device_bytes for task in find_tasks([project.root / "suite"]))

    assert 4 << 30 < wide - lean < 16 << 30
    assert lean < reading_values < wide


def test_a_task_that_ran_out_of_memory_beside_others_runs_again_alone(project, monkeypatch):
    tasks = find_tasks([project.write("suite/1.py", TASK.format(body="self.layer(x)")).root / "suite"])
    assert look_ahead(tasks[0]).has_products
    suite, answers = Suite(project.root / "out", {}), [(1.0, True), (2.0, False)]

    def run(task, outlook):
        suite.write_project(task, outlook)
        speedup, was_cramped = answers.pop(0)
        return rows.Row(task.name, task.digest, suite.terms, speedup), was_cramped

    monkeypatch.setattr(suite, "_run", run)
    monkeypatch.setattr("pytest_kernelpro.bench.tasks._CONTEXT_BYTES", 0)
    assert [row.speedup for row in (*suite.run(tasks, jobs=2), *suite.stored())] == [2.0, 2.0]


@pytest.mark.parametrize("blamed", [False, True])
def test_a_full_card_costs_the_journal_only_if_it_blames_a_candidate(project, monkeypatch, blamed):
    (task,) = find_tasks([project.write("suite/1.py", TASK.format(body="self.layer(x)")).root / "suite"])
    suite = Suite(project.root / "out", {"counters": False})
    monkeypatch.setattr(rows, "ran_out_of_memory", lambda _: True)
    monkeypatch.setattr(rows, "blames_a_candidate_for_memory", lambda _: blamed)

    suite.run([task])

    assert any(suite.project_of(task).rglob("*.jsonl")) != blamed


def test_a_task_that_lost_its_candidates_to_a_full_card_is_not_done(project, monkeypatch):
    tasks = find_tasks([project.write("suite/1.py", TASK.format(body="self.layer(x)")).root / "suite"])
    monkeypatch.setattr(rows, "ran_out_of_memory", lambda _: True)

    (row,) = Suite(project.root / "out", {"counters": False}).run(tasks)

    assert row.failed and row.note.startswith("it ran out of memory; see ")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py"], "missing.py does not exist"),
        (["empty"], "empty holds no task"),
        (["half.py"], "does not define get_inputs or get_init_inputs"),
        (["torn.py"], "cannot be read as Python"),
        (["task.py", "--set", "max_candidate=3"], "did you mean 'max_candidates'"),
        (["task.py", "--set", "pr=true"], "unknown setting 'pr'"),
        (["task.py", "--set", "report=elsewhere"], "use --out"),
        (["task.py", "--budget=-1"], "0 or more"),
        (["task.py", "--out=newer"], "newer format"),
    ],
)
def test_bad_input_is_a_usage_error_that_names_the_cause(project, monkeypatch, capsys, arguments, cause):
    project.write("empty/notes.txt", "").write("half.py", "class Model: ...\n").write("torn.py", "class Model(\n")
    project.write("task.py", TASK.format(body="x")).write("newer/tasks/a/row.json", json.dumps({"format": 2}))
    monkeypatch.chdir(project.root)

    assert main(["bench", *arguments]) == 4
    assert cause in capsys.readouterr().err


def test_a_tasks_project_holds_the_settings_and_is_no_task_itself(project):
    project.write("task.py", TASK.format(body="x")).write(".venv/old.py", "print 'not Python 3'\n")
    (task,) = find_tasks([project.root])
    chosen = {"waive": {"KP301": 'it is "meant" 🙂'}, "proposers": ["tuner"], "counters": False}

    written = Suite(project.root / "out", chosen).write_project(task, Outlook(0, has_products=False))

    assert settings.from_project(written) == settings.with_flags(settings.Settings(), chosen)
    assert find_tasks([project.root]) == [task]


def test_a_stored_row_of_format_1_opens():
    row = stored.load(rows.Row, ROOT / "fixtures/formats/bench-row-1.json")

    assert (row.found_by, round(row.speedup, 2), row.terms["device"]) == ("structure", 3.88, "NVIDIA H200")


def test_an_agents_reply_becomes_a_finished_tasks_result(project, monkeypatch, capsys):
    reference = "\ndef reference(x):\n    return 2 * x\n"
    # A wait, so that the gain stands out on a busy machine too.
    project.write("suite/1_slow.py", "import time\n" + TASK.format(body="time.sleep(0.005) or 2 * x") + reference)
    monkeypatch.chdir(project.root)
    monkeypatch.setattr(Suite, "_with_baselines", lambda self, folder, row: row)
    command = ["bench", "suite", "--set", "proposers=fixes", "--set", "against_compile=false"]

    assert main([*command, "--ask", "1"]) == pytest.ExitCode.USAGE_ERROR
    assert "suite/1_slow has no result" in capsys.readouterr().err
    assert (main(command), main([*command, "--ask", "1"])) == (0, 0)
    prompt = Path(capsys.readouterr().out.split()[-1])
    assert "# The reference" in prompt.read_text()
    reply = f"FILE: task.py\n```python\n{TASK.format(body='2 * x')}{reference}```\n"
    answer = prompt.with_name(prompt.name.replace(".prompt.", ".reply."))
    for text, verdict in ((reply.replace("2 * x", "2 * y"), "does-not-compile"), (reply, "compiles")):
        answer.write_text(text)
        assert main(["check", "--suite", "reports/bench"]) == (verdict != "compiles")
        assert re.match(rf"reports/bench/tasks/\S+/{answer.name} on \w+: {verdict}", capsys.readouterr().out)
    assert main([*command, "--tell"]) == 0

    assert "| agent |" in project.read("reports/bench/bench.md")

    monkeypatch.setattr("pytest_kernelpro.bench.suite.run_pytest", lambda *_: 3)
    assert main([*command, "--ask", "1"]) == 1
    assert "suite/1_slow: pytest exited with 3" in capsys.readouterr().out
    assert main(command) == 0 and "| agent |" in project.read("reports/bench/bench.md")
