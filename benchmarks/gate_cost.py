"""What the gate adds to a suite of Triton tests, cold and warm, and how that grows with the number of kernels.

On a GPU it is compared with plain pytest. With none, under --kernelpro-target, with a run that compiles the kernels
and reads none, since there the suite cannot run without the plugin.
"""

import argparse
import json
import os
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


def seconds(folder: Path, gated: bool, *flags: str) -> float:
    on_gpu = torch.cuda.is_available()
    mode = ["--kernelpro-target=sm_90"] if not on_gpu else ["--kernelpro"] if gated else []
    caches = {"TRITON_CACHE_DIR": str(folder / ".triton"), "KERNELPRO_CACHE": str(folder / ".kernelpro")}
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *mode, *flags],
        cwd=folder,
        env=os.environ | caches | {"MARKER": json.dumps({} if gated else READ_NOTHING)},
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - began


def measure(count: int, repeats: int, jobs: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pytest.ini").write_text("[pytest]\n")
        (folder / "test_suite.py").write_text(SUITE.format(count=count))
        compiling = seconds(folder, False, "-n", str(jobs))
        reading = seconds(folder, True, "-n", str(jobs), "--kernelpro-update")
        pairs = [(seconds(folder, False), seconds(folder, True, "--kernelpro-strict")) for _ in range(repeats)]
    plain, gated = (statistics.median(times) for times in zip(*pairs, strict=True))
    cold = {
        "cold_compile_s_each": round((compiling - plain) / count, 3),
        "cold_gate_s_each": round((reading - plain) / count, 3),
    }
    return {
        "kernels": count,
        "warm_plain_s": round(plain, 2),
        "warm_gated_s": round(gated, 2),
        "warm_overhead": round(statistics.median(after / before - 1 for before, after in pairs), 3),
    } | ({} if jobs else cold)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", type=int, nargs="*", default=[50, 500])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=0, help="fill the caches in parallel, and report no cold cost")
    arguments = parser.parse_args()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"no GPU, {os.cpu_count()} cores"
    print(
        json.dumps(
            {"device": device, "runs": [measure(n, arguments.repeats, arguments.jobs) for n in arguments.kernels]},
            indent=1,
        )
    )


if __name__ == "__main__":
    main()
