"""Operations in bf16: the search's verified patch beside Liger-Kernel and torch.compile, in turns in one process.

Each search starts from the plain PyTorch in fixtures/structure, with no model. It needs a GPU and `liger-kernel`.
"""

import argparse
import json
import random
import runpy
import shutil
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from liger_kernel.transformers import functional as liger

from pytest_kernelpro import device_lock
from pytest_kernelpro.bench.jobs import LOG, REPORT, run_pytest
from pytest_kernelpro.capture.tensors import leaves
from pytest_kernelpro.measure import paired
from pytest_kernelpro.measure.clock import time_us
from pytest_kernelpro.patch import apply_diff
from pytest_kernelpro.report.files import read_results

FIXTURE = Path(__file__).parents[1] / "fixtures/structure"
PAIRS, WARM_UPS = 100, 3
PATCHED = "patched_layers.py"
# Liger's forward kernels are near the roofline too, so that search goes on past it.
FORWARD_SETTINGS = '[tool.kernelpro]\nproposers = "structure"\nstop_early = false\nagainst_compile = false\n'
THEIRS: dict[str, Callable[..., Any]] = {
    "rms_norm": lambda x, weight: liger.liger_rms_norm(x, weight, 1e-6),
    "layer_norm": lambda x, weight, bias: liger.liger_layer_norm(x, weight, bias, 1e-6),
    "swiglu": liger.liger_swiglu,
    "softmax": liger.liger_softmax,
    "cross_entropy": liger.liger_cross_entropy,
    "linear_cross_entropy": liger.liger_fused_linear_cross_entropy,
    "rotary": liger.liger_rope,
}


def search(name: str, folder: Path, flags: list[str], *, trains: bool) -> dict[str, object]:
    """A folder whose search came to its end is not searched again."""
    if not (folder / PATCHED).exists():
        shutil.copytree(FIXTURE, folder, dirs_exist_ok=True)
        (folder / "pyproject.toml").write_text("[tool.pytest.ini_options]\n" + ("" if trains else FORWARD_SETTINGS))
        if run_pytest(folder, [f"test_llm_sizes.py::test_{'training' if trains else 'operation'}[{name}]", *flags]):
            sys.exit(f"the search for {name} failed; see {folder / LOG}")
    (found,) = read_results(folder / REPORT)[0][0].searches
    files = apply_diff(FIXTURE, found.win.diff) if found.win else {}
    for file, text in ({"layers.py": (FIXTURE / "layers.py").read_text()} | files).items():
        (folder / (PATCHED if file == "layers.py" else file)).write_text(text)
    return {"verified": bool(found.win), "search": found.summary}


def prepared(function: Callable[..., Any], inputs: list[torch.Tensor], incoming: list[torch.Tensor]) -> Any:
    """A call on copies, since Liger overwrites its inputs and the incoming gradients."""
    inputs = [each.detach().clone().requires_grad_(each.requires_grad) for each in inputs]
    incoming = [each.clone() for each in incoming]

    def call() -> Any:
        result = function(*inputs)
        if not incoming:
            return result
        return result, torch.autograd.grad(result, [each for each in inputs if each.requires_grad], incoming)

    return call


def peak_mib(call: Callable[[], Any]) -> int:
    """Beyond the inputs and the incoming gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) >> 20


def side_by_side(name: str, folder: Path, inputs: list[torch.Tensor], *, trains: bool) -> dict[str, object]:
    sys.path.insert(0, str(folder))
    plain, ours = (runpy.run_path(str(folder / file))[name] for file in ("layers.py", PATCHED))
    device, versions = torch.device("cuda"), {"ours": ours, "liger": THEIRS[name], "compile": torch.compile(plain)}
    times: dict[str, list[float]] = {who: [] for who in versions}
    with device_lock.shared(device):
        result = plain(*inputs)
        incoming = [torch.randn_like(each) for each in (result if isinstance(result, tuple) else [result]) if trains]
        results = {who: prepared(function, inputs, incoming)() for who, function in versions.items()}
        forward = (results[who][0] if trains else results[who] for who in ("ours", "liger"))
        torch.testing.assert_close(*forward, rtol=0.03, atol=0.05)
        # Gradients may lie far below that `atol`.
        for own, theirs in zip(*(leaves(results[who], "").values() for who in ("ours", "liger")), strict=True):
            assert (own.float() - theirs.float()).norm() < 0.03 * theirs.float().norm(), f"{name} differs"
        del result, results
        peaks = {who: peak_mib(prepared(function, inputs, incoming)) for who, function in versions.items()}
        with device_lock.exclusive(device):
            for who in (who for _ in range(PAIRS + WARM_UPS) for who in random.sample(list(versions), len(versions))):
                times[who].append(time_us(prepared(versions[who], inputs, incoming), device))
    ours_us = times.pop("ours")[WARM_UPS:]
    return {"peak_mib": peaks} | {who: vars(paired.compare(us[WARM_UPS:], ours_us)) for who, us in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("out", type=Path, help="a folder for the projects, and to resume from")
    parser.add_argument("--jobs", type=int, default=1, help="searches at a time")
    parser.add_argument("--train", action="store_true", help="forward and backward passes, with the default search")
    arguments, flags = parser.parse_known_args()
    out, trains = arguments.out.resolve(), arguments.train
    sys.path.insert(0, str(FIXTURE))
    inputs = runpy.run_path(str(FIXTURE / "test_llm_sizes.py"))["TRAINING_INPUTS" if trains else "INPUTS"]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        found = list(pool.map(lambda name: search(name, out / name, flags, trains=trains), inputs))
    results: dict[str, Any] = {
        name: own | side_by_side(name, out / name, list(inputs[name]()), trains=trains)
        for name, own in zip(inputs, found, strict=True)
    }
    means = {
        f"over_{who}": statistics.geometric_mean(each[who]["speedup"] for each in results.values())
        for who in ("liger", "compile")
    }
    print(json.dumps({"device": torch.cuda.get_device_name(), "new_is": "ours", **means, **results}, indent=1))


if __name__ == "__main__":
    main()
