"""Timing several processes in turns, on inputs that change every round, with their results checked meanwhile."""

import dataclasses
import gc
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from pytest_kernelpro import device_lock
from pytest_kernelpro.capture.call import Inputs, device_of
from pytest_kernelpro.errors import Wrong
from pytest_kernelpro.measure import paired
from pytest_kernelpro.measure.clock import Clock
from pytest_kernelpro.measure.work import size_in_bytes
from pytest_kernelpro.verify import tolerance
from pytest_kernelpro.verify.judge import is_large, problem_with, side_effect
from pytest_kernelpro.verify.oracle import Answer, Oracle, Unusable, results
from pytest_kernelpro.verify.runner import Request, Run, Runner
from pytest_kernelpro.verify.times import Times as Times
from pytest_kernelpro.verify.widening import is_gradient

_WARM_UP_ROUNDS = 2
# On a GPU, one round in this many is on the wall clock.
_WALL_EVERY = 4
_HEADROOM = 1.25
_LOOK_EVERY = 16
Inspect = Callable[[int, Inputs, int, Mapping[str, Run]], None]


@dataclass(frozen=True)
class Arm:
    runner: Runner
    request: Request = Request()  # noqa: RUF009
    # False where only its time matters, so that its results need not be held until the round ends.
    is_checked: bool = True

    def run(self, inputs: Inputs, clock: Clock, seed: int, **options: bool) -> Run:
        request = dataclasses.replace(self.request, clock=clock, seed=seed, **options)  # type: ignore[arg-type]
        run = self.runner.run(inputs, request)
        run = dataclasses.replace(run, round_trip_us=run.round_trip_us / request.burst)
        return run if self.is_checked else dataclasses.replace(run, outputs={}, changed={})


@contextmanager
def one_thread() -> Iterator[None]:
    """This process's idle OpenMP threads would spin on the cores that are being timed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _fit_at_once(arms: Mapping[str, Arm], inputs: Inputs, runs: Mapping[str, Run]) -> bool:
    """Whether every process can keep its inputs, its results, the last results and what it needs meanwhile."""
    results = max(size_in_bytes(run.outputs.values()) for run in runs.values())
    peak = max(run.peak_bytes for run in runs.values())
    each = size_in_bytes(inputs.values()) + 2 * results + max(peak, results)
    return _HEADROOM * each * len({id(arm.runner) for arm in arms.values()}) < torch.cuda.mem_get_info()[0]


def race(
    arms: Mapping[str, Arm],
    fresh: Callable[[], Inputs],
    rounds: int,
    seconds: float,
    inspect: Inspect | None = None,
    is_enough: Callable[[Times], bool] = lambda _: False,
) -> Times:
    """Stops early once any one arm has run for `seconds`, or the whole for five times as long, or it `is_enough`."""
    order = random.Random()
    inputs = fresh()
    by_wall = all(arm.request.clock == "wall" for arm in arms.values())
    times = Times(device_of(inputs).type == "cuda" and not by_wall, {name: {} for name in arms}, includes_host=by_wall)
    times.times_backward = all(arm.request.backward for arm in arms.values())
    # Handing over many gigabytes takes far longer than the call, so such a race is kept to what the statistics need.
    large = is_large(inputs)
    wall_every, patience = (2, 1) if large else (_WALL_EVERY, 5)
    del inputs
    if large:
        gc.collect()
    least = paired.MIN_PAIRS * (wall_every if times.on_gpu else 1) + 1
    deadline, has_room = device_lock.clock() + patience * seconds, False
    with one_thread():
        for number in range(-_WARM_UP_ROUNDS, rounds):
            is_spent = times.longest_total_us > seconds * 1e6 or device_lock.clock() > deadline
            is_spent |= number > 0 and not number % _LOOK_EVERY and is_enough(times)
            is_last = number + 1 == rounds or (number + 1 >= least and is_spent)
            clock: Clock = "device" if times.on_gpu and number % wall_every else "wall"
            inputs, seed = fresh(), order.getrandbits(31)
            weighs = large and times.on_gpu and number == -_WARM_UP_ROUNDS
            runs = {
                name: arms[name].run(inputs, clock, seed, has_room=has_room and not is_last, measure_memory=weighs)
                for name in order.sample(list(arms), len(arms))
            }
            if weighs:
                has_room = _fit_at_once(arms, inputs, runs)
            if inspect:
                inspect(number + _WARM_UP_ROUNDS + 1, inputs, seed, runs)
            if number >= 0:
                times.add_round(clock, runs)
            del inputs, runs
            if is_last:
                break
    return times


class TimedCallCheck:
    """Compares every timed result and gradient with the original's of that round, and a doubtful one with the truth."""

    def __init__(self, oracle: Oracle, typical: Answer) -> None:
        self._oracle, self._may_change = oracle, typical.may_change
        self._typical = {name: dataclasses.replace(e, truth=torch.empty(0)) for name, e in typical.expected.items()}
        self._gradients = set(filter(is_gradient, typical.expected))

    def __call__(self, number: int, inputs: Inputs, seed: int, runs: Mapping[str, Run]) -> None:
        run, original = runs["candidate"], runs["original"]
        problem = side_effect(run, original, self._may_change | frozenset(original.changed))
        if not problem and not self._agrees(run, original, inputs):
            problem = self._against_truth(run, inputs, seed)
        if problem:
            raise Wrong(f"{problem}, on timed call {number}")

    def _agrees(self, run: Run, original: Run, inputs: Inputs) -> bool:
        got = results(run, inputs, self._may_change)
        return run.structure == original.structure and not any(
            name not in got or name not in self._typical or self._around(name, own).mismatch(got[name])
            for name, own in results(original, inputs, self._may_change).items()
        )

    def _around(self, name: str, own: torch.Tensor) -> tolerance.Expected:
        return dataclasses.replace(self._typical[name], truth=own)

    def _against_truth(self, run: Run, inputs: Inputs, seed: int) -> str | None:
        try:
            answer = self._oracle.answer(inputs, Request(seed=seed, gradients=bool(self._gradients)))
            if not self._gradients <= answer.expected.keys():
                raise Unusable("the original's backward pass failed")
        except Unusable as problem:
            return f"it differs from the original, and fp64 cannot settle that ({problem})"
        return problem_with(run, answer)
