"""How often the paired timer and do_bench cry wolf, and how often they find a planted slowdown. Needs a GPU."""

import argparse
import json
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import torch
import triton

from pytest_kernelpro import device_lock
from pytest_kernelpro.measure.paired import RESOLUTION
from pytest_kernelpro.verify.race import Arm, race
from pytest_kernelpro.verify.variants import HiddenInputs
from pytest_kernelpro.worker import sandbox
from pytest_kernelpro.worker.client import Job, Worker

SIZE = 1 << 22
ROUNDS = 60
COMPARISONS_FOR_EACH_SET_OF_PROCESSES = 25
KERNEL = """
import torch, triton, triton.language as tl

@triton.jit(do_not_specialize=["steps"])
def kernel(x_ptr, y_ptr, steps):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(x_ptr + index)
    for _ in range(steps):
        x = x * 0.999 + 0.001
    tl.store(y_ptr + index, x)

def run(x, steps={steps}):
    y = torch.empty_like(x)
    kernel[(x.numel() // 1024,)](x, y, steps)
    return y
"""
TEST = f"import torch, kernel\ndef test(kernelpro): kernelpro(kernel.run, torch.randn({SIZE}, device='cuda'))\n"


def do_bench_us(run, x: torch.Tensor, steps: int) -> float:
    return 1e3 * triton.testing.do_bench(lambda: run(x, steps), return_mode="median")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comparisons", type=int, default=100)
    count = parser.parse_args().comparisons
    with tempfile.TemporaryDirectory() as name:
        root, scratch = Path(name, "project"), Path(name, "scratch")
        for folder in (root, scratch):
            folder.mkdir()
        (root / "kernel.py").write_text(KERNEL.format(steps=0))
        (root / "test_kernel.py").write_text(TEST)
        run, x = runpy.run_path(str(root / "kernel.py"))["run"], torch.randn(SIZE, device="cuda")
        # The time is linear in the steps, so two points give the steps for 100 µs and for 103.
        with device_lock.exclusive(x.device):
            low, high = (do_bench_us(run, x, steps) for steps in (400, 800))
        usual, slow = (4 * round((400 + (target - low) * 400 / (high - low)) / 4) for target in (100, 103))
        steps = {"original": usual, "copy": usual, "slow": slow}
        job = Job(root, "test_kernel.py::test", None, root, {"call": 0}, {}, (), scratch, sandbox.choose("auto"), 120)
        fresh = HiddenInputs({"args[0]": x}).refreshed
        ours, theirs, seconds, workers = [], [], [], {}
        for number in range(count):
            if number % COMPARISONS_FOR_EACH_SET_OF_PROCESSES == 0:
                for worker in workers.values():
                    worker.close()
                workers = {
                    arm: Worker(job, "all").load({"kernel.py": KERNEL.format(steps=n)}) for arm, n in steps.items()
                }
                with device_lock.shared(x.device):
                    race({arm: Arm(worker) for arm, worker in workers.items()}, fresh, 1, 60)
            with device_lock.exclusive(x.device):
                began = time.perf_counter()
                times = race({arm: Arm(worker) for arm, worker in workers.items()}, fresh, ROUNDS, 60)
                ours.append((times.compare("original", "copy"), times.compare("original", "slow")))
                seconds.append(time.perf_counter() - began)
                first, second, third = (do_bench_us(run, x, n) for n in steps.values())
            theirs.append((first / second, first / third))
        for worker in workers.values():
            worker.close()
    result = {
        "device": torch.cuda.get_device_name(),
        "versions": {"torch": torch.__version__, "triton": triton.__version__},
        "comparisons": count,
        "kernel_us": round(statistics.median(same.old_us for same, _ in ours), 1),
        "planted_slowdown": round(statistics.median(1 / planted.speedup - 1 for _, planted in ours), 4),
        "paired": {
            "false_alarms": sum(same.verdict in ("faster", "slower") for same, _ in ours),
            "found": sum(planted.verdict == "slower" for _, planted in ours),
            "worst_self_ratio": round(max(abs(same.speedup - 1) for same, _ in ours), 4),
            "longest_s_for_both_comparisons": round(max(seconds), 3),
        },
        "do_bench": {
            "false_alarms": sum(abs(same - 1) > RESOLUTION for same, _ in theirs),
            "found": sum(planted < 1 / (1 + RESOLUTION) for _, planted in theirs),
            "worst_self_ratio": round(max(abs(same - 1) for same, _ in theirs), 4),
        },
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
