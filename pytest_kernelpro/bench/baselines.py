"""A program that times PyTorch's versions of the task in the current folder, where its search did not."""

import importlib
import json
import random
import runpy
import statistics
import sys
from pathlib import Path

import torch

from pytest_kernelpro import device_lock
from pytest_kernelpro.bench.tasks import TEST_FILE
from pytest_kernelpro.capture.call import Call
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.measure.backward import Backward, timed_call
from pytest_kernelpro.measure.clock import time_us
from pytest_kernelpro.measure.work import count_work
from pytest_kernelpro.optimise.rivals import convolves

_PAIRS = 30
# cuDNN keeps the first algorithm that it picks, so its benchmark needs another run of this program.
TUNE_CUDNN = "--tune-cudnn"


def main() -> None:
    device, torch.backends.cudnn.benchmark = torch.device(sys.argv[1]), TUNE_CUDNN in sys.argv
    importlib.import_module("torch._inductor.compile_fx")  # takes seconds, in which others may time
    sys.path.insert(0, "")
    test = runpy.run_path(TEST_FILE)
    with torch.set_grad_enabled(test["TRAINS"]), device_lock.steady(device):
        model, args, kwargs = test["call"]()
        call = Call(model, tuple(args), kwargs, Project(Path()))
        versions = {"eager_us": model, "compile_us": torch.compile(model)}
        backward = Backward.of(call, call.inputs)
        backward = backward and backward.drawn(0)

        def one_time(name: str) -> float:
            with timed_call(call, call.inputs, backward, versions[name]) as run:
                return time_us(run, device)

        operators = count_work(lambda: model(*args, **kwargs))[1].operators
        times: dict[str, list[float]] = {name: [] for name in versions}
        for name in versions:
            one_time(name)
        with device_lock.exclusive(device):
            for name in (name for _ in range(_PAIRS) for name in random.sample(list(versions), 2)):
                times[name].append(one_time(name))
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    print(json.dumps(medians | {"uses_cudnn": device.type == "cuda" and convolves(operators)}))


if __name__ == "__main__":
    main()
