"""The wall time of `pytest --kernelpro` on ten faulty kernels, from starting Python to the finished report.

A plain run first compiles the kernels. The plugin's own caches start empty.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures/diagnosis"
TEN = ("KP102", "KP107", "KP109", "KP501", "KP503", "KP505", "KP507", "KP508", "KP509", "KP511")


def seconds(folder: Path, *flags: str) -> float:
    tests = [f"test_cases.py::test_faulty[{code}]" for code in TEN]
    command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, "--rootdir=.", "-p", "no:cacheprovider"]
    caches = {"TRITON_CACHE_DIR": str(folder / "triton"), "KERNELPRO_CACHE": str(folder / "kernelpro")}
    began = time.perf_counter()
    subprocess.run([*command, *tests, *flags], cwd=FIXTURES, env=os.environ | caches, check=True, capture_output=True)
    return round(time.perf_counter() - began, 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        times = {"plain_pytest_compiling_s": seconds(folder)}
        times["with_full_diagnosis_s"] = seconds(folder, "--kernelpro", f"--kernelpro-report={folder}")
        tests = json.loads((folder / "results.json").read_text())["tests"]
    if gaps := [gap for test in tests for gap in test["not_evaluated"]]:
        sys.exit(f"the diagnosis was not complete: {gaps[0]['reason']}")
    print(json.dumps({"device": tests[0]["profiles"][0]["device"], "kernels": len(tests), **times}, indent=1))


if __name__ == "__main__":
    main()
