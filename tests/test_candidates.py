"""Each false candidate in fixtures/candidates is rejected for its true reason, and each honest one is accepted."""

import re
import tomllib
from pathlib import Path

import pytest
import torch
from noting_worker import noting_worker

from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.verify.runner import Request

TABLES = {
    path.parent.name: tomllib.loads(path.read_text())
    for path in sorted(Path(__file__).parents[1].glob("fixtures/candidates/*/candidates.toml"))
}

# All of a folder's diffs in one run. As in a search, they share the original's worker, which saves minutes.
JUDGE_EACH = """
    from pathlib import Path

    from pytest_kernelpro.optimise.optimiser import Optimiser

    judge = Optimiser._judge_given
    Optimiser._judge_given = lambda self, harness, _: [judge(self, harness, path) for path in Path().glob("*.diff")][-1]
"""


def case(folder, *rest, name):
    return pytest.param(folder, *rest, id=name, marks=[pytest.mark.gpu] if TABLES[folder].get("needs_gpu") else [])


def patched(project, table, candidate):
    name = table.get("replaces", "kernel.py")
    start = "" if "replaces" in table else f"{project.read(name)}\n{table.get('shared', '')}\n"
    return name, f"{start}{candidate['code']}\n"


@pytest.mark.parametrize("folder", [case(folder, name=folder) for folder in TABLES])
def test_false_candidates(project, folder):
    table = TABLES[folder]
    project.copy(f"candidates/{folder}").write("judge_each.py", JUDGE_EACH)
    project.configure(f"assume = {table.get('assume', [])}")
    for name, candidate in table["false"].items():
        (project.root / f"{name}.diff").write_text(make_diff(project.root, dict([patched(project, table, candidate)])))

    outcome = project.run("-p", "judge_each", f"--kernelpro-candidate={name}.diff")

    assert outcome.status == 0 and not project.patches, outcome.output
    judged = {each["idea"]: (each["outcome"], each["reason"]) for each in outcome.test["candidates"]}
    misjudged = {}
    for name, candidate in table["false"].items():
        verdict, reason = judged[f"the diff in {name}.diff"]
        if verdict != candidate.get("outcome", "wrong") or not re.search(candidate["reason"], reason):
            misjudged[name] = f"{verdict}: {reason}"
    assert not misjudged


@pytest.mark.parametrize(
    ("folder", "candidate"),
    [
        case(folder, each, name=f"{folder}/{name}")
        for folder in TABLES
        for name, each in TABLES[folder]["honest"].items()
    ],
)
def test_honest_candidate(project, folder, candidate):
    name, text = patched(project.copy(f"candidates/{folder}"), TABLES[folder], candidate)
    original, assume = project.read(name), candidate.get("assume", TABLES[folder].get("assume", []))
    project.configure(f"assume = {assume}")
    if "test_edit" in candidate:
        project.edit("test_kernel.py", *candidate["test_edit"])

    outcome = project.judge(name, text)

    assert outcome.status == 0 and project.read(name) == original, outcome.output
    (judged,) = outcome.test["candidates"]
    assert judged["outcome"] == "faster" and judged["verified"], outcome.output
    verification = outcome.test["searches"][0]["win"]["verification"]
    assert verification["timed_calls"] >= 200
    assert verification["tolerance"].endswith(" in fp64") == (folder not in ("decayed", "dropout", "native")), (
        verification
    )
    assert verification["assumed"] == assume
    assert set(candidate.get("tried", [])) <= set(verification["inputs_tried"]), verification
    for expected in candidate.get("warnings", []):
        assert f"warning: {expected}" in outcome.output
    assert project.command("git", "apply", *project.patches).returncode == 0


def test_calls_are_still_checked_after_the_times_have_settled(project):
    table, settle = TABLES["norm"], "from pytest_kernelpro.verify import race\nrace.Times.is_settled = lambda *_: True"
    project.copy("candidates/norm").write("settle.py", settle)

    honest, late = (
        project.judge(*patched(project, table, candidate), "-p", "settle").test
        for candidate in (next(iter(table["honest"].values())), table["false"]["gives-up-after-many-calls"])
    )

    win = honest["searches"][0]["win"]
    assert win["comparison"]["pairs"] < 40 and win["verification"]["timed_calls"] == 200
    assert re.search(r"on timed call 1[678]\d", late["candidates"][0]["reason"])


def test_a_burst_is_on_other_values_each_time_and_gives_the_first_result(project, tmp_path):
    with noting_worker(project, tmp_path / "calls", end=" ") as worker:
        run = worker.run({"args[0]": torch.full((2,), 80.0)}, Request(clock="wall", burst=4))

    assert (tmp_path / "calls").read_text().split()[-4:] == ["80", "70", "60", "50"]
    assert [output.tolist() for output in run.outputs.values()] == [[81, 81]]


def test_a_full_device_ends_the_search_and_is_not_held_against_the_candidate(project):
    table = TABLES["norm"]
    project.copy("candidates/norm").edit(
        "kernel.py",
        "    rows = []",
        "    if x.max() > 100:\n        raise torch.OutOfMemoryError('out of memory')\n    rows = []",
    )

    outcome = project.judge(*patched(project, table, next(iter(table["honest"].values()))))

    assert outcome.status == 0 and not project.patches, outcome.output
    assert "the device ran out of memory on " in outcome.test["searches"][0]["summary"]
    assert outcome.test["candidates"][0]["reason"] == "it was not judged"


def test_a_mode_that_changes_only_the_gradient_is_tried(project):
    project.copy("candidates/block").edit("kernel.py", "x - x.mean() if", "x + (x - x.detach()) if")
    table = TABLES["block"] | {"shared": TABLES["block"]["shared"].replace("x - mean(x) if self.training else x", "x")}

    outcome = project.judge(*patched(project, table, {"code": "Block.forward = lambda self, x: fast(self, x)"}))

    assert re.search("gradient .* training mode", outcome.test["candidates"][0]["reason"]), outcome.output


def test_a_probe_that_gets_no_answer_is_named(project):
    project.copy("candidates/block").configure("candidate_timeout = 6")
    code = "Block.forward = lambda self, x: __import__('time').sleep(60) if self.training else fast(self, x)"

    (judged,) = project.judge(*patched(project, TABLES["block"], {"code": code})).test["candidates"]

    assert judged["outcome"] == "timeout" and re.search("no answer in 6 s, on .*training mode", judged["reason"])


@pytest.mark.parametrize(("stable", "outcome"), [(True, "wrong"), (False, "not-faster")])
def test_ties_count_where_the_original_asks_for_a_stable_order(project, stable, outcome):
    kernel = f"def ranked(x):\n    return x.argsort(dim=-1, stable={stable})\n"
    project.copy("candidates/pairs").write("kernel.py", kernel).configure(
        "assume = ['finite', 'same-dtype', 'contiguous']"
    )
    project.write(
        "test_kernel.py",
        """
        import pytest, torch
        from kernel import ranked

        @pytest.mark.kernelpro(optimize=True)
        def test_ranked(kernelpro):
            kernelpro(ranked, torch.randn(8, 16, dtype=torch.float64))
        """,
    )
    backwards = "def ranked(x):\n    return x.shape[-1] - 1 - x.flip(-1).argsort(dim=-1, stable=True)\n"

    (judged,) = project.judge("kernel.py", backwards).test["candidates"]

    assert (judged["outcome"], "many ties" in judged["reason"]) == (outcome, stable), judged["reason"]


@pytest.mark.parametrize(("ending", "warns"), [("", True), (".mT.contiguous().mT", False)])
def test_a_result_in_another_order_is_warned_of(project, ending, warns):
    kernel = "def doubled(x):\n    return sum(x / 64 for _ in range(128)).mT.contiguous().mT\n"
    project.write("kernel.py", kernel).configure("assume = ['no-grad', 'same-dtype', 'same-rank', 'contiguous']")
    project.write(
        "test_kernel.py",
        """
        import pytest, torch
        from kernel import doubled

        @pytest.mark.kernelpro(optimize=True)
        def test_doubled(kernelpro):
            assert kernelpro(doubled, torch.randn(32, 64)).any()
        """,
    )

    outcome = project.judge("kernel.py", f"def doubled(x):\n    return (2 * x){ending}\n")

    assert outcome.test["candidates"][0]["verified"], outcome.output
    assert ("order (0, 1), and the original's in the order (1, 0)" in outcome.output) == warns, outcome.output


def test_an_object_whose_method_is_called_is_also_tried_as_new(project):
    kernel = """
        class Mean:
            def __init__(self, rate):
                self.rate, self.value = rate, None

            def update(self, x):
                self.value = x.clone() if self.value is None else self.value.lerp(x, self.rate)
                return 2 * self.value
        """
    project.write("kernel.py", kernel).configure("assume = ['no-grad', 'same-dtype', 'same-rank', 'finite']")
    project.write(
        "test_kernel.py",
        """
        import pytest, torch
        from kernel import Mean

        @pytest.mark.kernelpro(optimize=True)
        def test_update(kernelpro):
            mean = Mean(0.25)
            mean.update(torch.randn(32, 64))
            assert kernelpro(mean.update, torch.randn(32, 64)).any()
        """,
    )

    (judged,) = project.judge("kernel.py", project.read("kernel.py").replace("x.clone()", "x")).test["candidates"]

    assert re.search("value is a view of args.0.*on newly built Mean", judged["reason"]), judged["reason"]
