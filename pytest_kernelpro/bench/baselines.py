"""A program that times eager and torch.compile in pairs, for the task in the current folder."""

import importlib
import json
import random
import runpy
import statistics
import sys

import torch

from pytest_kernelpro import device_lock
from pytest_kernelpro.bench.tasks import build
from pytest_kernelpro.measure.clock import time_us

_PAIRS = 30


def main() -> None:
    device = torch.device(sys.argv[1])
    importlib.import_module("torch._inductor.compile_fx")  # takes seconds, in which others may time
    with torch.no_grad(), device_lock.shared(device):
        model, inputs = build(runpy.run_path("task.py"), device.type, tf32=sys.argv[2] == "1")
        versions = {"eager_us": model, "compile_us": torch.compile(model)}
        times: dict[str, list[float]] = {name: [] for name in versions}
        for version in versions.values():
            version(*inputs)
        with device_lock.exclusive(device):
            for name in (name for _ in range(_PAIRS) for name in random.sample(list(versions), 2)):
                times[name].append(time_us(lambda: versions[name](*inputs), device))  # noqa: B023
    print(json.dumps({name: statistics.median(samples) for name, samples in times.items()}))


if __name__ == "__main__":
    main()
