"""What each cure in fixtures/diagnosis really gains over its faulty kernel: in time, and for KP6 rules in energy."""

import argparse
import dataclasses
import importlib
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from pytest_kernelpro.measure.clock import start_call
from pytest_kernelpro.measure.paired import compare
from pytest_kernelpro.measure.roofline import device_name

PAIRS = 40
WINDOW_TICKS = 7


def speedup(faulty: Callable, cured: Callable, device: torch.device, clock: str) -> dict:
    times: dict[Callable, list[float]] = {faulty: [], cured: []}
    for _ in range(PAIRS):
        for run in random.sample(list(times), 2):
            times[run].append(start_call(run, device, clock)[1]())
    return dataclasses.asdict(compare(times[faulty], times[cured]))


def watts_and_seconds(run: Callable) -> tuple[float, float]:
    """Power and the time of a call in a steady loop, between ticks of NVML's energy counter, which are 0.1 s apart."""
    import pynvml

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")
    ticks, calls = [(pynvml.nvmlDeviceGetTotalEnergyConsumption(card), 0.0, 0)], 0
    while len(ticks) < WINDOW_TICKS + 3:
        for _ in range(100):
            run()
        calls += 100
        millijoules = pynvml.nvmlDeviceGetTotalEnergyConsumption(card)
        torch.cuda.synchronize()
        if millijoules != ticks[-1][0]:
            ticks.append((millijoules, time.perf_counter(), calls))
    millijoules, seconds, calls = (last - first for first, last in zip(ticks[2], ticks[-1], strict=True))
    return millijoules / 1e3 / seconds, seconds / calls


def energy_saved(faulty: Callable, cured: Callable) -> dict:
    idle_watts = watts_and_seconds(lambda: time.sleep(1e-5))[0]
    joules: dict[Callable, list[float]] = {faulty: [], cured: []}
    for run in (faulty, cured, cured, faulty):
        watts, seconds = watts_and_seconds(run)
        joules[run].append((watts - idle_watts) * seconds)
    saved = 1 - statistics.mean(joules[cured]) / statistics.mean(joules[faulty])
    return {"energy_saved": saved, "faulty_joules": joules[faulty], "cured_joules": joules[cured]}


def measure(code: str, case, energy: bool) -> dict:
    inputs = case.inputs()
    device = inputs[0].device
    faulty, cured = (lambda: case.faulty(*inputs)), (lambda: case.cured(*inputs))
    wanted, given = faulty().double(), cured().double()
    error = float((given - wanted).norm() / wanted.norm())
    if not error < 0.01:
        raise AssertionError(f"the cure for {code} gives another result: relative error {error}")
    # The device's clock starts once the host has queued the whole call, which hides what timeline rules are about.
    row = speedup(faulty, cured, device, "wall" if code.startswith("KP3") else "device")
    return {"device": device_name(device), **row, **(energy_saved(faulty, cured) if energy else {})}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("codes", nargs="*", help="beginnings of the cases' names; all by default")
    arguments = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parents[1] / "fixtures/diagnosis"))
    torch.set_num_threads(1)
    rows = {}
    for code, case in (importlib.import_module("cases").CASES | importlib.import_module("fresh").CASES).items():
        if code.startswith(tuple(arguments.codes) or ""):
            try:
                rows[code] = measure(code, case, code.startswith("KP6"))
            except Exception as error:  # one broken case must not lose the others' figures
                rows[code] = {"error": repr(error)}
    print(json.dumps(rows, indent=1))
    sys.exit(any("error" in row for row in rows.values()))


if __name__ == "__main__":
    main()
