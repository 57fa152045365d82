"""Each false candidate in fixtures/candidates is rejected for its true reason, and each honest one is accepted."""

import re
import tomllib
from pathlib import Path

import pytest

TABLES = {
    path.parent.name: tomllib.loads(path.read_text())
    for path in sorted(Path(__file__).parents[1].glob("fixtures/candidates/*/candidates.toml"))
}


def candidates(kind):
    return [
        pytest.param(
            folder, candidate, id=f"{folder}/{name}", marks=[pytest.mark.gpu] if table.get("needs_gpu") else []
        )
        for folder, table in TABLES.items()
        for name, candidate in table[kind].items()
    ]


def judge(project, folder, candidate):
    table = TABLES[folder]
    name = table.get("replaces", "kernel.py")
    original = project.copy(f"candidates/{folder}").read(name)
    if "test_edit" in candidate:
        project.edit("test_kernel.py", *candidate["test_edit"])
    start = "" if "replaces" in table else f"{original}\n{table.get('shared', '')}\n"
    outcome = project.judge(name, f"{start}{candidate['code']}\n")
    assert outcome.status == 0 and project.read(name) == original, outcome.output
    (judged,) = outcome.test["candidates"]
    return judged, outcome


@pytest.mark.parametrize(("folder", "candidate"), candidates("false"))
def test_false_candidate(project, folder, candidate):
    judged, outcome = judge(project, folder, candidate)

    assert judged["outcome"] == candidate.get("outcome", "wrong"), outcome.output
    assert re.search(candidate["reason"], judged["reason"]), judged["reason"]
    assert not project.patches


@pytest.mark.parametrize(("folder", "candidate"), candidates("honest"))
def test_honest_candidate(project, folder, candidate):
    judged, outcome = judge(project, folder, candidate)

    assert judged["outcome"] == "faster" and judged["verified"], outcome.output
    verification = outcome.test["searches"][0]["win"]["verification"]
    assert verification["timed_calls"] >= 200
    assert verification["tolerance"].endswith(" in fp64") == (folder not in ("dropout", "native")), verification
    assert bool(verification["warnings"]) == ("warning" in candidate) == ("warning: On inputs" in outcome.output)
    assert all(candidate["warning"] in warning for warning in verification["warnings"])
    assert project.command("git", "apply", *project.patches).returncode == 0
