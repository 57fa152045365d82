"""What the gate adds to a suite of Triton tests, cold and warm, and how that grows with the number of kernels.

On a GPU it is compared with plain pytest. With none, under --kernelpro-target, with a run that compiles the kernels
and reads none, since there the suite cannot run without the plugin. Its own suite is the worst case: one tiny kernel
in each test. With --suite, it measures a real project's marked tests on a GPU instead.
"""

import argparse
import json
import os
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

READ_NOTHING = {"kernels": "none", "waive": {"KP002": "nothing is read"}}
SUITE = """
import json, os, pytest, torch, triton, triton.language as tl

pytestmark = pytest.mark.kernelpro(**json.loads(os.environ["MARKER"]))

@triton.jit
def kernel(x_ptr, y_ptr, width, SHIFT: tl.constexpr):
    index = tl.program_id(0) * width + tl.arange(0, 512)
    weights = tl.exp(tl.load(x_ptr + index))
    tl.store(y_ptr + index, weights / tl.sum(weights) + SHIFT)

@pytest.mark.parametrize("shift", range({count}))
def test_softmax(shift):
    x = torch.randn(128, 512, device="cuda")
    y = torch.empty_like(x)
    kernel[(128,)](x, y, 512, shift)
    torch.testing.assert_close(y, x.softmax(-1) + shift)
"""


def seconds(folder: Path, caches: Path, gated: bool, *flags: str) -> float:
    on_gpu = torch.cuda.is_available()
    mode = ["--kernelpro-target=sm_90"] if not on_gpu else ["--kernelpro"] if gated else []
    places = {"TRITON_CACHE_DIR": str(caches / "triton"), "KERNELPRO_CACHE": str(caches / "kernelpro")}
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"--kernelpro-report={caches / 'report'}", *mode, *flags],
        cwd=folder,
        env=os.environ | places | {"MARKER": json.dumps({} if gated else READ_NOTHING)},
        check=False,
        capture_output=True,
        text=True,
    )
    if done.returncode not in (0, 1):  # a real suite may have a failing test, and "checked" below counts the others
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - began


def measure(folder: Path, caches: Path, flags: list[str], repeats: int, jobs: int) -> dict[str, object]:
    cold = {}
    if not caches.exists():
        compiling = 0.0 if jobs else seconds(folder, caches, False, *flags)
        reading = seconds(folder, caches, True, *flags, "-n", str(jobs), "--kernelpro-update")
        cold = {} if jobs else {"cold_compile_s_each": compiling, "cold_gate_s_each": reading}
    if not repeats:
        return {}
    pairs = [
        {gated: seconds(folder, caches, gated, *flags) for gated in order}
        for order in (random.sample([False, True], 2) for _ in range(repeats))
    ]
    if not torch.cuda.is_available():
        seconds(folder, caches, True, *flags)
    tests = json.loads((caches / "report/results.json").read_bytes())["tests"]
    kernels = len({json.dumps(kernel["signature"]) for test in tests for kernel in test["kernels"]})
    plain, gated = (statistics.median(pair[arm] for pair in pairs) for arm in (False, True))
    overheads = sorted(round(pair[True] / pair[False] - 1, 3) for pair in pairs)
    return {
        "tests": len(tests),
        "checked": sum(test["outcome"] == "checked" for test in tests),
        "kernels": kernels,
        "warm_plain_s": round(plain, 2),
        "warm_gated_s": round(gated, 2),
        "warm_overhead": round(statistics.median(overheads), 3),
        "warm_overhead_of_each_pair": overheads,
    } | {name: round((total - plain) / kernels, 3) for name, total in cold.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", type=int, nargs="*", default=[50, 500])
    parser.add_argument("--suite", nargs=2, metavar=("FOLDER", "PYTEST_ARGUMENTS"))
    parser.add_argument("--repeats", type=int, default=5, help="with 0, only fill the caches")
    parser.add_argument("--jobs", type=int, default=0, help="fill the caches in parallel, and report no cold cost")
    parser.add_argument("--keep", type=Path, help="a folder in which the caches stay filled for another run")
    arguments = parser.parse_args()
    runs = []
    with tempfile.TemporaryDirectory() as name:
        scratch, terms = (arguments.keep or Path(name)).resolve(), (arguments.repeats, arguments.jobs)
        if arguments.suite:
            runs.append(measure(Path(arguments.suite[0]), scratch / "suite", shlex.split(arguments.suite[1]), *terms))
        for count in () if arguments.suite else arguments.kernels:
            folder = scratch / str(count)
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / "pytest.ini").exists():
                (folder / "pytest.ini").write_text("[pytest]\n")
                (folder / "test_suite.py").write_text(SUITE.format(count=count))
            runs.append(measure(folder, folder / ".caches", [], *terms))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"no GPU, {os.cpu_count()} cores"
    print(json.dumps({"device": device, "runs": runs}, indent=1))


if __name__ == "__main__":
    main()
