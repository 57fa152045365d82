"""The kinds of race that a candidate runs on a harness."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import nullcontext

from pytest_kernelpro import device_lock
from pytest_kernelpro.capture.call import Inputs, is_argument
from pytest_kernelpro.errors import KernelRaised
from pytest_kernelpro.measure.work import size_in_bytes
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.verify.race import Arm, race
from pytest_kernelpro.verify.runner import Run
from pytest_kernelpro.verify.times import Times

_SHORT_ROUNDS, _SHORT_SECONDS = 60, 2.0
# Each call of a burst has its own copy of the inputs.
_SHORTEST_BURST, _LONGEST_BURST, _BURST_BYTES = 8, 32, 4 << 30


def alone(
    harness: Harness,
    arms: Mapping[str, Arm],
    rounds: int,
    seconds: float,
    is_enough: Callable[[Times], bool] = lambda _: False,
) -> Times:
    counts_the_host = any(arm.request.clock == "wall" or arm.request.burst > 1 for arm in arms.values())
    with device_lock.exclusive(harness.record.device), device_lock.quiet() if counts_the_host else nullcontext():
        return race(arms, harness.fresh, rounds, seconds, harness.check_timed_call, is_enough)


def short(harness: Harness, arms: Mapping[str, Arm]) -> Times:
    return alone(harness, arms, _SHORT_ROUNDS, _SHORT_SECONDS)


def unchecked(harness: Harness, arms: Mapping[str, Arm]) -> Times:
    """For PyTorch's own versions."""
    with device_lock.exclusive(harness.record.device):
        return race(arms, harness.fresh, _SHORT_ROUNDS // 2, _SHORT_SECONDS)


def until_settled(harness: Harness, arms: Mapping[str, Arm]) -> Times:
    return alone(harness, arms, _SHORT_ROUNDS, _SHORT_SECONDS, _is_settled)


def _is_settled(times: Times) -> bool:
    return times.is_settled("original", "candidate")


def full(
    harness: Harness,
    arms: Mapping[str, Arm],
    calls: int,
    seconds: float,
    is_decided: Callable[[Times], bool] = lambda _: True,
) -> tuple[Times, int]:
    """With the number of calls that were checked. Once the times have settled, others may use the device too."""
    began = device_lock.clock()
    times = alone(harness, arms, calls, seconds, lambda times: _is_settled(times) and is_decided(times))
    made, seconds_left = times.rounds, seconds - (device_lock.clock() - began)
    if made == calls or seconds_left <= 0:
        return times, made

    def check(number: int, inputs: Inputs, seed: int, runs: Mapping[str, Run]) -> None:
        harness.check_timed_call(made + number, inputs, seed, runs)

    # To the candidate, these are timed calls like the rest.
    checked = {name: arm for name, arm in arms.items() if arm.is_checked}
    return times, made + race(checked, harness.fresh, calls - made, seconds_left, check).rounds


def in_bursts(harness: Harness, arms: Mapping[str, Arm]) -> Times | None:
    size = size_in_bytes(value for name, value in harness.record.inputs.items() if is_argument(name))
    request = harness.timed(burst=max(_SHORTEST_BURST, min(_BURST_BYTES // max(size, 1), _LONGEST_BURST)))
    try:
        return short(harness, {name: dataclasses.replace(arm, request=request) for name, arm in arms.items()})
    except KernelRaised:  # so many copies of the inputs may not fit
        return None
