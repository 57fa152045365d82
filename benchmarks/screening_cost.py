"""What screening one candidate costs, beyond compiling and running it. Needs a GPU.

A command offers rewrites that launch one and the same tiny compiled kernel, so nothing else is left in the time.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CANDIDATES = 20
KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x_ptr, y_ptr, size):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y_ptr + index, 2 * tl.load(x_ptr + index, mask=index < size), mask=index < size)

def double(x):
    y = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 1024) + 0,)](x, y, x.numel())
    return y
"""
TEST = """
import pytest, torch, kernel

@pytest.mark.kernelpro(optimize=True)
def test(kernelpro):
    kernelpro(kernel.double, torch.randn(1 << 20, device="cuda"))
"""
# Each reply launches a few more idle blocks, so that none is dropped as a duplicate.
AGENT = """
import os, pathlib
source = pathlib.Path("kernel.py").read_text().replace("+ 0,", f"+ {os.getpid() % 997 + 1},")
print(f"CHOSEN: more blocks\\n```python\\n{source}```")
"""
SETTINGS = f"""
[tool.pytest.ini_options]
[tool.kernelpro]
proposers = ["command"]
command = [{json.dumps(sys.executable)}, "agent.py"]
max_candidates = {CANDIDATES}
min_gain = 0.5
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        files = {"kernel.py": KERNEL, "test_kernel.py": TEST, "agent.py": AGENT, "pyproject.toml": SETTINGS}
        for file, text in files.items():
            Path(name, file).write_text(text)
        subprocess.run([sys.executable, "-m", "pytest", "-q", "--kernelpro"], cwd=name, check=True, capture_output=True)
        (test,) = json.loads(Path(name, "reports/kernelpro/results.json").read_text())["tests"]
    screened = [candidate for candidate in test["candidates"] if "in screening" in candidate["reason"]]
    if len(screened) < CANDIDATES // 2:
        raise SystemExit(f"too few candidates were screened: {test['searches']} {test['candidates'][:1]}")
    gaps = [after["at_s"] - before["at_s"] for before, after in itertools.pairwise(test["candidates"])]
    result = {
        "device": test["profiles"][0]["device"],
        "candidates": len(screened),
        "first_s_with_process_start": test["candidates"][0]["at_s"],
        "mean_s": round(statistics.mean(gaps), 2),
        "longest_s": round(max(gaps), 2),
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
