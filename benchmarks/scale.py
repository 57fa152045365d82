"""How a run's time and memory grow with its marked tests, and how a search's memory grows with its candidates."""

import argparse
import contextlib
import json
import os
import pstats
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from pytest_kernelpro.measure.roofline import device_name

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
# All in one file, and so in one baseline. Half launch one of ten Triton kernels, and half are profiled on the CPU.
SUITE = """
import pytest, torch, triton, triton.language as tl

pytestmark = pytest.mark.kernelpro

@triton.jit
def kernel(x_ptr, y_ptr, SHIFT: tl.constexpr):
    index = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(y_ptr + index, tl.exp(tl.load(x_ptr + index)) + SHIFT)

@pytest.mark.parametrize("number", range({half}))
def test_marked(number):
    x = torch.randn(128, 512, device="cuda")
    kernel[(128,)](x, torch.empty_like(x), number % 10)

@pytest.mark.parametrize("number", range({half}))
def test_profiled(kernelpro, number):
    kernelpro(lambda x: x.exp() + number, torch.randn(128, 128))
"""
SEARCH = {
    "kernel.py": "def double(x):\n    return x + x\n",
    "test_kernel.py": """
import pytest, torch, kernel

@pytest.mark.kernelpro(optimize=True)
def test_double(kernelpro):
    kernelpro(kernel.double, torch.randn(256, 1024))
""",
    # Every reply is right, and runs other operators than those before it, so that none is dropped as a duplicate.
    "agent.py": """
import pathlib
count = pathlib.Path("../count")
number = int(count.read_text()) + 1
count.write_text(str(number))
steps = "".join(".neg().neg()" if bit == "1" else ".clone()" for bit in f"{number:b}")
print(f"CHOSEN: number {number}\\n```python\\ndef double(x):\\n    return x{steps} * 2\\n```")
""",
    "../count": "0",
}
SETTINGS = """
[tool.pytest.ini_options]
[tool.kernelpro]
proposers = ["command"]
command = [{python}, "-S", "agent.py"]
parallel_requests = 1
budget = 36000
max_candidates = {count}
min_gain = 0.9
"""


def cost(folder: Path, flag: str, *prefix: str) -> tuple[float, float]:
    """CPU seconds and peak MiB of one run."""
    # In some runs glibc's heap does not reuse the tests' freed tensors, which would hide what the plugin itself keeps.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(128 << 10)}
    command = [PYTEST[0], *prefix, *PYTEST[1:], "--kernelpro-target=sm_90", flag]
    run = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(run.pid, 0)
    run.returncode = os.waitstatus_to_exitcode(status)
    if run.returncode:
        raise SystemExit(f"pytest {flag} exited with {run.returncode}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def suite(count: int, repeats: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pytest.ini").write_text("[pytest]\n")
        (folder / "test_suite.py").write_text(SUITE.format(half=count // 2))
        cost(folder, "--kernelpro-update")
        runs = [cost(folder, "--kernelpro-strict") for _ in range(repeats)]
        # Unlike a time, this does not depend on what else the machine is doing.
        cost(folder, "--kernelpro-strict", "-m", "cProfile", "-o", "calls")
        calls = pstats.Stats(str(folder / "calls")).total_calls
    seconds, mib = map(statistics.median, zip(*runs, strict=True))
    return {"tests": count, "cpu_s": round(seconds, 1), "million_calls": round(calls / 1e6, 1), "peak_mib": round(mib)}


def resident_mib(process: Path) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", (process / "status").read_text())[0]) / 1024


def workers_mib(scratch: Path) -> float:
    total = 0.0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            total += resident_mib(process) if (process / "cwd").readlink().is_relative_to(scratch) else 0
    return total


def search(count: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as name:
        folder, scratch = Path(name, "project"), Path(name, "scratch").resolve()
        folder.mkdir()
        scratch.mkdir()
        settings = SETTINGS.format(python=json.dumps(sys.executable), count=count)
        for file, text in (SEARCH | {"pyproject.toml": settings}).items():
            (folder / file).write_text(text)
        environment = os.environ | {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}
        samples = []
        with subprocess.Popen([*PYTEST, "--kernelpro"], cwd=folder, env=environment, stdout=subprocess.PIPE) as run:
            for line in run.stdout or ():
                if re.search(rb" #\d+ at ", line):
                    samples.append((resident_mib(Path(f"/proc/{run.pid}")), workers_mib(scratch)))
        (test,) = json.loads((folder / "reports/kernelpro/results.json").read_text())["tests"]
    timed = sum("in screening" in candidate["reason"] for candidate in test["candidates"])
    if timed < count:
        raise SystemExit(f"only {timed} candidates were timed: {test['searches']} {test['candidates'][-1:]}")
    fifths = [samples[start : start + count // 5] for start in range(0, count, count // 5)]
    return {
        "candidates": timed,
        "pytest_peak_mib_by_fifth": [round(max(own for own, _ in fifth)) for fifth in fifths],
        "workers_peak_mib_by_fifth": [round(max(workers for _, workers in fifth)) for fifth in fifths],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, nargs="*", default=[100, 400, 700, 1000])
    parser.add_argument("--candidates", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    result = {
        "device": f"{device_name(torch.device('cpu'))}, {os.cpu_count()} cores",
        "suites": [suite(count, arguments.repeats) for count in arguments.tests],
        "search": search(arguments.candidates) if arguments.candidates else None,
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
