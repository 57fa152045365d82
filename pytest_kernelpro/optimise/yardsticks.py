"""What PyTorch takes for the same work, which tells a model how good is good enough."""

import dataclasses
import statistics

from pytest_kernelpro import device_lock
from pytest_kernelpro.errors import KernelProError
from pytest_kernelpro.measure.clock import sample_times
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.proposers.fusion import MAX_OPERATORS
from pytest_kernelpro.verify.race import one_thread
from pytest_kernelpro.verify.runner import Request
from pytest_kernelpro.worker.client import Worker

_SECONDS, _MOST_CALLS, _LEAST_CALLS = 1.0, 15, 3
_ORIGINAL_COMPILED, _REFERENCE_COMPILED = "the original under torch.compile", "the reference under torch.compile"


def time_yardsticks(
    harness: Harness, notes: list[str], *, compiles_original: bool, compiles_reference: bool
) -> dict[str, float]:
    """Microseconds, by a description of each version."""
    requests = {_ORIGINAL_COMPILED: harness.timed(function="compiled")} if compiles_original else {}
    if harness.has_reference:
        requests["the reference"] = harness.timed(function="reference")
    if harness.has_reference and compiles_reference:
        requests[_REFERENCE_COMPILED] = harness.timed(function="compiled-reference")
    if not requests:
        return {}
    # Of its own, since a compiler may change settings that candidates are compared with the original's worker on.
    worker = harness.worker("original", {}, dataclasses.replace(harness.job, traces=True))
    times = {}
    try:
        for name, request in requests.items():
            try:
                if name != _REFERENCE_COMPILED or _is_short(harness, worker):
                    times[name] = _median_us(harness, worker, request)
            except KernelProError as error:
                notes.append(f"the prompts lack the time of {name}: it {error}")
    finally:
        harness.release(worker)
    return times


def _is_short(harness: Harness, worker: Worker) -> bool:
    """A reference often loops in Python, which torch.compile would take minutes to unroll."""
    run = worker.run(harness.hidden.base, Request(function="reference", trace="timeline"))
    return len(run.trace["timeline"]) <= MAX_OPERATORS


def _median_us(harness: Harness, worker: Worker, request: Request) -> float:
    def one_time() -> float:
        return worker.run(harness.hidden.base, request).time_us

    one_time()
    with device_lock.exclusive(harness.record.device), one_thread():
        return statistics.median(sample_times(one_time, _SECONDS, _MOST_CALLS, _LEAST_CALLS))
