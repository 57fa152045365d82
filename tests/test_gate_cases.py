"""Each edit in fixtures/gate is blocked by the rule that it names, or passes as checked.

A case's `device` is "absent" if it is about the gate with no GPU, even on a machine that has one.
"""

import importlib.util
import shutil
import tomllib
from pathlib import Path

import pytest

CASES = {
    path.parent.name: tomllib.loads(path.read_text())
    for path in sorted(Path(__file__).parents[1].glob("fixtures/gate/*/edits.toml"))
}
EDITS = [
    pytest.param(case, edit, id=f"{case}/{name}", marks=[pytest.mark.gpu] if table["device"] == "gpu" else [])
    for case, table in CASES.items()
    for name, edit in table.items()
    if isinstance(edit, dict)
]


def outcomes_of(outcome):
    return {test["outcome"] for test in outcome.tests}


@pytest.fixture(scope="session")
def recorded(new_project, target_flags):
    baselines = {}

    def baseline_of(case):
        flags = ["--kernelpro", *(target_flags if CASES[case]["device"] == "cuda" else [])]
        if CASES[case]["device"] == "absent":
            flags.append(f"--kernelpro-target={CASES[case].get('targets', 'sm_90')}")
        if case not in baselines:
            project = new_project().copy(f"gate/{case}")
            outcome = project.run(*flags, "--kernelpro-update")
            assert (outcome.status, outcomes_of(outcome)) == (0, {"new"}), outcome.output
            baselines[case] = project.root / "__kernelpro__"
        return baselines[case], flags

    return baseline_of


@pytest.mark.parametrize(("case", "edit"), EDITS)
def test_edit(project, recorded, gpu_present, case, edit):
    if (program := CASES[case].get("needs")) and not shutil.which(program):
        pytest.skip(f"needs {program}")
    if (module := CASES[case].get("imports")) and not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")
    if edit.get("without_gpu_only") and gpu_present:
        pytest.skip("a GPU would compile the PTX, or pick another configuration")
    baseline, flags = recorded(case)
    shutil.copytree(baseline, project.copy(f"gate/{case}").root / "__kernelpro__")
    for old, new in edit["swap"]:
        project.edit(edit.get("file", "kernel.py"), old, new)

    outcome = project.run(*flags)

    if code := edit.get("blocked_by"):
        assert outcome.status == 1 and any(code in test["blocked_by"] for test in outcome.tests), outcome.output
        assert f"{code} " in outcome.output and f"{edit.get('failures', 1)} failed" in outcome.output
        found = [finding for test in outcome.tests for finding in test["findings"] if finding["code"] == code]
        assert set(edit.get("on", ())) <= {finding["compared"]["arch"] for finding in found if finding.get("compared")}
        assert "at" not in edit or f"--> {edit['at']} " in outcome.output, outcome.output
    else:
        assert (outcome.status, outcomes_of(outcome)) == (0, {"checked"}), outcome.output
