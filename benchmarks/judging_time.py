"""How long one ready candidate takes to judge here and at another commit, in turns on one machine.

    python benchmarks/judging_time.py OTHER_CHECKOUT [ROUNDS]

The time is the search's own, from the start of its first worker to the verdict. A GPU is used if there is one.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import torch

from pytest_kernelpro.patch import make_diff

HERE = Path(__file__).parents[1]


def prepare(project: Path) -> None:
    """A fixture of the verifier's tests, with its first honest candidate."""
    shutil.copytree(HERE / "fixtures/candidates" / ("gpu" if torch.cuda.is_available() else "product"), project)
    table = tomllib.loads((project / "candidates.toml").read_text())
    code = next(iter(table["honest"].values()))["code"]
    patched = f"{(project / 'kernel.py').read_text()}\n{table.get('shared', '')}\n{code}\n"
    (project / "candidate.diff").write_text(make_diff(project, {"kernel.py": patched}))
    (project / "pyproject.toml").write_text("[tool.pytest.ini_options]\n[tool.kernelpro]\ncounters = false\n")


def judge(project: Path, checkout: Path) -> dict[str, float]:
    paths = os.pathsep.join(filter(None, (str(checkout), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-m", "pytest", "-q", "--kernelpro-candidate=candidate.diff"]
    began = time.monotonic()
    subprocess.run(command, cwd=project, env=environment, check=True, capture_output=True)
    whole_s = time.monotonic() - began
    (test,) = json.loads((project / "reports/kernelpro/results.json").read_text())["tests"]
    (search,) = test["searches"]
    if not search["win"]:
        raise SystemExit(f"{checkout} did not verify the candidate: {search['summary']}")
    print(checkout, search["seconds"], search["win"]["verification"]["isolation"], *search["notes"], file=sys.stderr)
    return {"judging_s": search["seconds"], "whole_run_s": round(whole_s, 1)}


def main(other: str, rounds: str = "3") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        prepare(project := Path(scratch, "project"))
        pairs = [(judge(project, Path(other).resolve()), judge(project, HERE)) for _ in range(int(rounds))]
    result: dict[str, object] = {"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"}
    for name in pairs[0][0]:
        times = [(old[name], new[name]) for old, new in pairs]
        result[name] = {"other_and_here": times, "share": round(statistics.median(new / old for old, new in times), 2)}
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
