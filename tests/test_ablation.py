"""`kernelpro ablate`, and the kernels of the experiments."""

import itertools
import json
import math
import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from pytest_kernelpro.bench import ablation, stored
from pytest_kernelpro.bench.arms import AblationArm, Trial
from pytest_kernelpro.bench.contrasts import sign_flip_p, summary
from pytest_kernelpro.bench.projects import id_of_test
from pytest_kernelpro.bench.replies import answered_projects
from pytest_kernelpro.bench.tasks import Outlook, find_tasks, look_ahead
from pytest_kernelpro.cli import main
from pytest_kernelpro.model import Candidate, Search, TestResult
from pytest_kernelpro.patch import apply_diff
from pytest_kernelpro.report.files import read_results
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.tree import Evaluation, Proposal, Tree

ROOT = Path(__file__).parents[1]
TASKS = ROOT / "fixtures/ablation"


def test_p_is_that_of_trying_every_swap():
    differences = [0.4, -0.1, 0.25, 0.05, -0.3, 0.7, 0.1]
    sums = [sum(map(math.prod, zip(signs, differences, strict=True))) for signs in itertools.product((1, -1), repeat=7)]
    assert sign_flip_p(differences) == sum(abs(total) > sum(differences) - 1e-9 for total in sums) / 128
    assert (sign_flip_p([0.2] * 6), sign_flip_p([])) == (2 / 64, 1)


def test_the_table_shows_unequal_budgets_and_leaves_out_unfinished_pairs():
    tree, greedy = AblationArm(), AblationArm(search="greedy")
    trials = [
        Trial("a", "", tree, 3, speedups=(1.5, 1.0, 3.0), working=2),
        Trial("a", "", greedy, 3, speedups=(1.5,), working=1),
        Trial("b", "", tree, 3, speedups=(2.02, 1, 1)),
        Trial("b", "", greedy, 3, speedups=(2.0, 1, 1)),
        Trial("c", "", tree, 3, speedups=(9.0,)),
        Trial("c", "", greedy, note="pytest exited with 2", failed=True),
    ]
    text = summary(trials, [(tree, greedy)], "")
    assert "| a | 3.00× (2 of 3) | 1.50× (1 of 1) |" in text and "NOT verified" in text
    assert "greedy | 2 | 1.42× | 1, 1, 0 | 1 | 1 |" in text and "fewer candidates | 2 | 1.00× | 0, 2, 0 |" in text


def test_a_stored_trial_of_format_1_opens():
    trial = stored.load(Trial, ROOT / "fixtures/formats/ablation-trial-1.json")
    assert (trial.arm, round(trial.score, 2), len(trial.waiting), trial.is_complete) == (AblationArm(), 11.67, 1, False)


class Searches:
    """Stands for each project's pytest: a reply's text is its speed-up."""

    def __init__(self):
        self.runs = []

    def __call__(self, project, flags):
        settings = tomllib.loads((project / "pyproject.toml").read_text())["tool"]["kernelpro"]
        self.runs.append(settings)
        (folder := project / "reports/kernelpro/prompts").mkdir(parents=True, exist_ok=True)
        replies = [float(path.read_text()) for path in sorted(folder.glob("*.reply.md"))]
        asked = [folder / f"{settings['feedback']}-{len(replies)}.prompt.md" for flag in flags if "ask=1" in flag]
        for path in asked:
            path.write_text("a prompt")
        found = tuple(Candidate(1, 0, "f", "agent", "", "faster", "", "", speedup=each) for each in replies)
        awaited = tuple(path.name.removesuffix(".prompt.md") for path in asked)
        search = Search("f", "its time was spent", ending="out-of-time", awaited=awaited)
        result = TestResult(id_of_test(0), "new", searches=(search,), candidates=found)
        document = {"format": 1, "targets": [], "tests": [result]}
        (folder.parent / "results.json").write_text(json.dumps(document, default=vars))
        return 0


@pytest.fixture
def ablate(monkeypatch, tmp_path, capsys):
    def ablate(*flags):
        monkeypatch.setattr(ablation, "run_pytest", searches := Searches())
        status = main(["ablate", str(TASKS / "row_power.py"), "--out", str(tmp_path), *flags])
        return status, "".join(capsys.readouterr()), searches.runs

    return ablate


def test_rounds_through_files(ablate, tmp_path):
    flags = ("--files", "--compare", "feedback", "--candidates", "2", "--verify")
    _, output, runs = ablate(*flags)
    assert {run["feedback"]: run["counters"] for run in runs} == {"diagnoses": True, "raw": True, "none": False}
    assert str(tmp_path / "prompts/raw-0.prompt.md") in output and not ablate(*flags)[2]
    for number in (0, 1):
        for feedback in ("diagnoses", "raw", "none"):
            (tmp_path / f"prompts/{feedback}-{number}.reply.md").write_text("2")
        status, output, runs = ablate(*flags)
        # No ncu in the last round or for no feedback, and no verification before the last.
        assert len(runs) == 3
        assert [(run["counters"], run["screen_only"], run["stop_early"]) for run in runs] == [
            (not number and run["feedback"] != "none", not number, False) for run in runs
        ]
    assert status == 0 and output.count("(2 of 2) |") == 3 and "Answer each" not in output and not ablate(*flags)[2]
    assert "has gone to 2 candidates" in ablate(*flags, "--candidates", "1")[1]
    assert "was begun with settings" in ablate(*flags, "--set", "min_gain=0.1")[1]


def test_a_finalist_that_a_full_device_turned_down_is_verified_again_alone(ablate, tmp_path, monkeypatch):
    flags = ("--files", "--compare", "diagnoses", "--candidates", "1", "--verify", "--jobs", "2")
    ablate(*flags)
    for feedback in ("diagnoses", "none"):
        (tmp_path / f"prompts/{feedback}-0.reply.md").write_text("2")
    monkeypatch.setattr(ablation, "ran_out_of_memory", lambda _: True)
    monkeypatch.setattr(ablation, "look_ahead", lambda _: Outlook(1.0, has_products=False))

    status, output, runs = ablate(*flags)

    assert (status, len(runs), output.count("will run again alone")) == (1, 4, 2)
    assert "| failed | failed |" in output and "it ran out of memory" in output


def test_a_check_is_given_the_replies_in_the_shared_folder(ablate, tmp_path):
    ablate("--files", "--compare", "diagnoses")
    (tmp_path / "prompts/none-0.reply.md").write_text("2")

    ((project, written_in),) = answered_projects(tmp_path).items()

    assert (project / "reports/kernelpro/prompts/none-0.reply.md").read_text() == "2"
    assert written_in == tmp_path / "prompts"


def test_a_search_that_ran_out_of_time_is_no_result(ablate):
    status, output, runs = ablate()
    assert (status, [run["search"] for run in runs]) == (1, ["tree", "greedy"]) and "| failed | failed |" in output
    assert len(ablate()[2]) == 2


@pytest.mark.parametrize(
    ("flags", "said"), [(["--compare", "feedback"], "read no feedback"), (["--set", "search=greedy"], "use --compare")]
)
def test_what_cannot_be_compared_is_refused(ablate, flags, said):
    status, output, runs = ablate(*flags)
    assert (status, runs) == (4, []) and said in output


def test_the_fixtures_can_be_used():
    tasks = find_tasks([TASKS])
    assert len(tasks) >= 10 and all(math.isfinite(look_ahead(task).device_bytes) for task in tasks)
    diffs = (ROOT / "fixtures/energy").glob("*.diff")
    assert [list(apply_diff(diff.parent, diff.read_text())) for diff in diffs] == [["streams.py"]] * 3


def test_the_moe_kernel_in_the_interpreter():
    program = """
import torch
from moe import weight_gradient
from routing import reference, uneven_ends
x, g, ends = torch.randn(150, 136).half(), torch.randn(150, 40).half(), uneven_ends(5, 150)
for routing in (ends, torch.tensor([0, 0, 1, 150, 150], dtype=torch.int32)):
    torch.testing.assert_close(weight_gradient(x, g, routing), reference(x, g, routing), atol=0.02, rtol=2e-3)
"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-Bc", program], cwd=ROOT / "fixtures/moe", env=environment, check=True)


def test_the_recorded_moe_patch_is_the_verified_one_and_applies_to_the_fixture():
    (result,), _ = read_results(ROOT / "reports/moe")
    win = result.searches[0].win
    patched = apply_diff(ROOT / "fixtures/moe", (ROOT / "reports/moe" / win.patch_file).read_text())

    assert patched == apply_diff(ROOT / "fixtures/moe", win.diff) and "GMMA" in patched["moe.py"]


def test_the_moe_curve_comes_from_the_journal(tmp_path):
    benchmark, tree = runpy.run_path(str(ROOT / "benchmarks/moe.py")), Tree(Evaluation("not-faster", "", 1.0))
    with Journal(tmp_path / "reports/kernelpro/journal/f.jsonl", tree) as journal:
        for number, (outcome, speedup) in enumerate([("wrong", None), ("faster", 1.2), ("not-faster", 0.5)]):
            journal.add(tree.add(tree.nodes[-1], Proposal("agent", "", str(number)), Evaluation(outcome, "", speedup)))
    tree = benchmark["searched_tree"](tmp_path)
    assert [(row["speedup"], row["best"]) for row in benchmark["curve"](tree)] == [(None, None), (1.2, 1.2), (0.5, 1.2)]
    assert benchmark["best_patch"](tmp_path, tree) == ("1", {"round": 2, "verified": False})


def test_diagnoses_alone_are_compared_with_no_feedback_and_each_round_is_shown(ablate, tmp_path):
    flags = ("--files", "--compare", "diagnoses", "--candidates", "2")
    assert [run["feedback"] for run in ablate(*flags)[2]] == ["diagnoses", "none"]
    for number, speedups in enumerate(({"diagnoses": "2", "none": "3"}, {"diagnoses": "4", "none": "1.5"})):
        for feedback, speedup in speedups.items():
            (tmp_path / f"prompts/{feedback}-{number}.reply.md").write_text(speedup)
        output = ablate(*flags)[1]

    assert "| 2.00, 4.00 | 3.00, 3.00 |" in output and "diagnoses-tree over none-tree | 1 | 1.33×" in output
