"""What each cure in fixtures/diagnosis really gains over its faulty kernel: in time, and for KP6 rules in energy."""

import argparse
import dataclasses
import importlib
import json
import random
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from pytest_kernelpro.measure.clock import start_call
from pytest_kernelpro.measure.energy import Meter
from pytest_kernelpro.measure.paired import compare
from pytest_kernelpro.measure.roofline import device_name

PAIRS = 40
WINDOW_S = 0.7


def speedup(faulty: Callable, cured: Callable, device: torch.device, clock: str) -> dict:
    times: dict[Callable, list[float]] = {faulty: [], cured: []}
    for _ in range(PAIRS):
        for run in random.sample(list(times), 2):
            times[run].append(start_call(run, device, clock)[1]())
    return dataclasses.asdict(compare(times[faulty], times[cured]))


def joules_a_call(meter: Meter, run: Callable, idle_watts: float) -> float:
    def batch() -> int:
        torch.cuda.synchronize()
        for _ in range(100):
            run()
        return 100

    window = meter.window(batch, WINDOW_S)
    torch.cuda.synchronize()
    return window.millijoules_a_call(idle_watts) / 1e3


def energy_saved(faulty: Callable, cured: Callable) -> dict:
    meter = Meter.of(torch.device("cuda"))
    idle_watts = meter.idle_watts(WINDOW_S)
    joules: dict[Callable, list[float]] = {faulty: [], cured: []}
    for run in (faulty, cured, cured, faulty):
        joules[run].append(joules_a_call(meter, run, idle_watts))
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
