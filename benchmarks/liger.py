"""Five operations in bf16: the search's verified patch beside Liger-Kernel's forward pass, in pairs in one process.

Each search starts from the plain PyTorch in fixtures/structure, with no model. It needs a GPU and `liger-kernel`.
"""

import argparse
import json
import random
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from liger_kernel.transformers import functional as liger

from pytest_kernelpro import device_lock
from pytest_kernelpro.bench.jobs import LOG, REPORT, run_pytest
from pytest_kernelpro.measure import paired
from pytest_kernelpro.measure.clock import time_us
from pytest_kernelpro.patch import apply_diff
from pytest_kernelpro.report.files import read_results

FIXTURE = Path(__file__).parents[1] / "fixtures/structure"
PAIRS = 100
PATCHED = "patched_layers.py"
# Liger's kernels are near the roofline too, so the search goes on past it.
SETTINGS = """\
[tool.pytest.ini_options]
[tool.kernelpro]
proposers = "structure"
stop_early = false
against_compile = false
"""
THEIRS = {
    "rms_norm": lambda x, weight: liger.liger_rms_norm(x, weight, 1e-6),
    "swiglu": liger.liger_swiglu,
    "softmax": liger.liger_softmax,
    "cross_entropy": liger.liger_cross_entropy,
    "rotary": liger.liger_rope,
}


def search(name: str, folder: Path, flags: list[str]) -> dict[str, object]:
    """A folder whose search came to its end is not searched again."""
    if not (folder / PATCHED).exists():
        shutil.copytree(FIXTURE, folder, dirs_exist_ok=True)
        (folder / "pyproject.toml").write_text(SETTINGS)
        if run_pytest(folder, [f"test_llm_sizes.py::test_operation[{name}]", *flags]):
            sys.exit(f"the search for {name} failed; see {folder / LOG}")
    (found,) = read_results(folder / REPORT)[0][0].searches
    files = apply_diff(folder, found.win.diff) if found.win else {}
    (folder / PATCHED).write_text(files.get("layers.py") or (folder / "layers.py").read_text())
    return {"verified": bool(found.win), "search": found.summary}


def beside_liger(name: str, folder: Path, make_inputs) -> dict[str, object]:
    device, inputs = torch.device("cuda"), make_inputs()
    versions = {"liger": THEIRS[name], "ours": runpy.run_path(str(folder / PATCHED))[name]}
    times: dict[str, list[float]] = {who: [] for who in versions}
    with torch.no_grad(), device_lock.exclusive(device):
        # Ours first, since Liger's rotary embedding overwrites its inputs.
        torch.testing.assert_close(versions["ours"](*inputs), versions["liger"](*inputs), rtol=0.03, atol=0.05)
        for who in (who for _ in range(PAIRS + 3) for who in random.sample(list(versions), 2)):
            times[who].append(time_us(lambda who=who: versions[who](*inputs), device))
    return vars(paired.compare(times["liger"][3:], times["ours"][3:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("out", type=Path, help="a folder for the five projects, and to resume from")
    parser.add_argument("--jobs", type=int, default=1, help="searches at a time")
    arguments, flags = parser.parse_known_args()
    sys.path.insert(0, str(FIXTURE))
    inputs = runpy.run_path(str(FIXTURE / "test_llm_sizes.py"))["INPUTS"]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        found = list(pool.map(lambda name: search(name, arguments.out / name, flags), THEIRS))
    results = {
        name: own | beside_liger(name, arguments.out / name, inputs[name])
        for name, own in zip(THEIRS, found, strict=True)
    }
    print(json.dumps({"device": torch.cuda.get_device_name(), "old_is": "Liger-Kernel", **results}, indent=1))


if __name__ == "__main__":
    main()
