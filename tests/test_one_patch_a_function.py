"""A function is searched once, and its patch is judged on every test that calls it."""

import dataclasses
import json
from pathlib import Path

import pytest

from pytest_kernelpro.model import JudgedCall, Search, TestResult
from pytest_kernelpro.publish.offer import offers_in
from pytest_kernelpro.report.files import read_results, write_report

LOOP = "torch.stack([(b - row).square().sum(-1) for row in a])"
AT_ONCE = "(b - a[:, None]).square().sum(-1)"
PADDED = "(b - torch.nn.functional.pad(a, (0, 0, 0, -len(a) % 32))[:, None]).square().sum(-1)[: len(a)]"
PREFILL, DECODE = (f"test_kernel.py::test_distances[{name}]" for name in ("prefill", "decode"))
ELSEWHERE = """
    import pytest, torch
    from kernel import distances

    def test_several(kernelpro):
        for rows in (2, 2, 3):
            kernelpro(distances, torch.randn(rows, 5), torch.randn(7, 5))

    @pytest.mark.parametrize("works", [False, pytest.param(True, marks=pytest.mark.skip)])
    def test_broken(kernelpro, works):
        kernelpro(distances, torch.randn(4, 5), torch.randn(7, 5))
        assert works
"""


@pytest.fixture
def shapes(project):
    return project.copy("shapes")


def judge(project, code, *flags):
    outcome = project.judge("kernel.py", project.read("kernel.py").replace(LOOP, code), *flags)
    assert outcome.tests, outcome.output
    return outcome, [candidate for test in outcome.tests for candidate in test["candidates"]]


def win_of(outcome):
    (win,) = (search["win"] for test in outcome.tests for search in test["searches"] if search["win"])
    return win


def test_one_patch_has_a_table_by_shape_and_updates_the_baselines_of_tests_that_did_not_run(shapes):
    shapes.write("more/test_elsewhere.py", ELSEWHERE).write("conftest.py", "")
    shapes.run("--kernelpro-update", "--kernelpro-budget=0")

    outcome, (candidate,) = judge(shapes, AT_ONCE, "test_kernel.py")

    assert candidate["verified"] and len(shapes.patches) == 1, outcome.output
    several = "more/test_elsewhere.py::test_several"
    assert [(call["test"], call["inputs"]) for call in win_of(outcome)["calls"]] == [
        (PREFILL, "512×32, 16×32 float32"),
        (several, "2×5, 7×5 float32"),
        (several, "3×5, 7×5 float32"),
        (DECODE, "1×32, 4096×32 float32"),
    ]
    (offer,) = offers_in(read_results(shapes.root / "reports/kernelpro")[0])
    assert offer.title.startswith("Speed up distances by up to ")
    for text in (outcome.output, offer.body, shapes.read("reports/kernelpro/index.html")):
        assert "1×32, 4096×32 float32" in text and "3×5, 7×5 float32" in text
    assert outcome.output.count(f"\n{PREFILL}\n") == 1
    assert "warning: On another rank (512×32, 2×8×32 float32) the original works" in outcome.output
    assert shapes.command("git", "apply", *shapes.patches).returncode == 0
    after = shapes.run("--kernelpro-strict", "--kernelpro-budget=0", "-k", "not broken")
    assert after.status == 0 and not any(test["improvements"] for test in after.tests), after.output


@pytest.mark.parametrize("has_baseline", [False, True])
def test_a_patch_starts_from_the_baseline_that_its_own_run_records(shapes, has_baseline):
    stored = "__kernelpro__/test_kernel.json"
    if has_baseline:
        shapes.run("--kernelpro-update", "--kernelpro-budget=0", "-k", "prefill")

    outcome, (candidate,) = judge(shapes, AT_ONCE, "--kernelpro-update")

    assert candidate["verified"] and f"--- a/{stored}" in win_of(outcome)["diff"], outcome.output
    assert shapes.command("git", "apply", *shapes.patches).returncode == 0
    patched = shapes.read(stored)
    shapes.run("--kernelpro-update", "--kernelpro-budget=0")
    assert shapes.read(stored) == patched


@pytest.mark.parametrize(
    ("code", "verdict", "reason"),
    [
        (PADDED, "not-faster", f"in {DECODE} it runs at 0."),
        # Its test's own values would pass.
        (f"{AT_ONCE}.clamp(max=1e3 if len(b) == 4096 else torch.inf)", "wrong", f"large values, in {DECODE}"),
        (f"{AT_ONCE} + (len(b) == 4096)", "wrong", f"{DECODE} fails on the patched tree"),
    ],
    ids=["slower", "wrong-on-hidden-inputs", "fails-its-test"],
)
def test_another_case_vetoes_even_if_this_run_left_it_out(shapes, code, verdict, reason):
    outcome, (candidate,) = judge(shapes, code, PREFILL)

    assert candidate["outcome"] == verdict and reason in candidate["reason"], outcome.output
    assert outcome.status == 0 and not shapes.patches


def test_a_diff_is_verified_on_the_call_that_it_speeds_up_and_may_leave_the_rest_alone(shapes):
    waits = "    time.sleep(0.004 if len(a) == 1 else 0.02)\n"
    shapes.edit("kernel.py", "import torch", "import time\n\nimport torch").edit(
        "kernel.py", "    a, b =", f"{waits}    a, b ="
    )
    shapes.edit("test_kernel.py", "(512, 16)", "(4, 16)").configure("min_gain = 0.2\nslowdown_threshold = 0.2")

    outcome = shapes.judge("kernel.py", shapes.read("kernel.py").replace("0.004", "0"))

    assert [(call["test"], call["is_unchanged"]) for call in win_of(outcome)["calls"]] == [
        (DECODE, False),
        (PREFILL, True),
    ], outcome.output


def test_a_test_of_another_function_in_the_file_vetoes_and_one_that_fails_anyway_is_named(shapes):
    shapes.write("test_more.py", ELSEWHERE.replace("def test_several", "def _"))
    shapes.edit("test_more.py", "[False,", "[True, False,")
    shapes.write("kernel.py", shapes.read("kernel.py") + "\n\ndef double(x):\n    return 2 * x\n")
    shapes.write(
        "test_double.py",
        "import torch, kernel\ndef test_double(kernelpro): assert kernelpro(kernel.double, torch.ones(1)) == 2",
    )
    faster = shapes.read("kernel.py").replace(LOOP, AT_ONCE)

    vetoed, passed = (shapes.judge("kernel.py", text) for text in (faster.replace("2 * x", "3 * x"), faster))

    assert "test_double.py::test_double fails on the patched tree" in vetoed.output and "git apply" not in vetoed.output
    (left_out,) = (text for text in passed.output.splitlines() if "not judged on test_more.py::test_broken" in text)
    assert left_out.endswith("is skipped or fails without it too, nor on 1 more.")


def test_under_xdist_one_worker_searches_and_judges_on_the_others_tests(shapes):
    shapes.write("test_more.py", ELSEWHERE.partition("@pytest")[0])

    outcome, (candidate,) = judge(shapes, AT_ONCE, "-n", "2", "--dist=loadfile")

    assert candidate["verified"] and len(shapes.patches) == 1, outcome.output
    assert {call["test"] for call in win_of(outcome)["calls"]} == {PREFILL, DECODE, "test_more.py::test_several"}
    assert [test["searches"][0]["led_by"] for test in outcome.tests] == [PREFILL, "", PREFILL]


def shard(test, speedup, tests):
    recorded = read_results(Path(__file__).with_name("report") / "recorded_results.json")[0][0].searches[0].win
    comparison = dataclasses.replace(recorded.comparison, speedup=speedup)
    calls = tuple(JudgedCall(each, "", comparison) for each in tests)
    win = dataclasses.replace(recorded, comparison=comparison, tests=tests, calls=calls, diff=f"+{speedup}\n")
    return TestResult(test, "checked", searches=(Search("f", "", win=win, function="kernel.py::f"),))


def test_of_the_shards_patches_the_best_that_every_test_has_seen_is_kept(tmp_path):
    every = ("a.py::t", "b.py::t", "c.py::t")
    shards = [shard(every[0], 2.0, every), shard(every[1], 3.0, every), shard(every[2], 9.0, every[1:])]

    merged = write_report(tmp_path, shards, [])

    assert [path.read_text() for path in tmp_path.glob("patches/*")] == ["+3.0\n"]
    assert "was not judged on a.py::t" in merged[2].searches[0].summary
    assert json.loads((tmp_path / "results.json").read_text())["tests"][0]["searches"][0]["win"] is None
    assert len({offers_in([each])[0].branch for each in shards[:2]}) == 1
