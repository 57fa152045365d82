"""Timing several processes in turns, on inputs that change every round, with their results checked meanwhile."""

import dataclasses
import gc
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from pytest_kernelpro import device_lock
from pytest_kernelpro.capture.call import Inputs, device_of
from pytest_kernelpro.errors import Wrong
from pytest_kernelpro.measure import paired
from pytest_kernelpro.measure.clock import Clock
from pytest_kernelpro.measure.work import size_in_bytes
from pytest_kernelpro.model import Comparison
from pytest_kernelpro.verify import tolerance
from pytest_kernelpro.verify.judge import is_large, problem_with, side_effect
from pytest_kernelpro.verify.oracle import Answer, Oracle, Unusable, results
from pytest_kernelpro.verify.runner import Request, Run, Runner
from pytest_kernelpro.wording import duration

_WARM_UP_ROUNDS = 2
# On a GPU, one round in this many is on the wall clock.
_WALL_EVERY = 4
_HEADROOM = 1.25
# A coarser clock has to show this share of the saving that a finer one claims.
_LEAST_SHARE = 0.4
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


@dataclass
class Times:
    on_gpu: bool
    # By arm, then by clock. "judge" is the round trip of the wall-clock calls.
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    rounds: int = 0

    def add_round(self, clock: Clock, runs: Mapping[str, Run]) -> None:
        self.rounds += 1
        for name, run in runs.items():
            self.samples[name].setdefault(clock, []).append(run.time_us)
            if clock == "wall":
                self.samples[name].setdefault("judge", []).append(run.round_trip_us)

    @property
    def longest_total_us(self) -> float:
        return max(sum(arm.get("device", ())) + sum(arm.get("wall", ())) for arm in self.samples.values())

    def compare(self, old: str, new: str) -> Comparison:
        clock = "device" if self.on_gpu else "wall"
        return paired.compare(self.samples[old][clock], self.samples[new][clock])

    def doubt(self, old: str, new: str, in_bursts: Callable[[], "Times | None"] = lambda: None) -> str | None:
        """Why a gain on the main clock is not to be believed: a coarser clock, harder to fool, refutes it.

        A lone call waits for its launch, which calls in a row overlap. So a race `in_bursts` may yet bear the gain out.
        """
        doubts = {
            "wall": self._refutation(old, new, "device", "wall", "with all streams synchronised"),
            "judge": self._refutation(old, new, "wall", "judge", "on the judge's own clock"),
        }
        again = in_bursts() if self.on_gpu and any(doubts.values()) else None
        for witness, doubt in doubts.items():
            if doubt and again is None:
                return doubt
            if doubt and again and not again.shows(self._saving(old, new, "device")[1], old, new, witness):
                return f"{doubt}, and in a row each call {_in_words(again._saving(old, new, witness)[1])}"
        return None

    def _refutation(self, old: str, new: str, claimed: str, witness: str, name: str) -> str | None:
        if claimed in self.samples[new] and len(self.samples[new].get(witness, ())) >= paired.MIN_PAIRS:
            least_claimed, saving, _ = self._saving(old, new, claimed)
            _, seen, most_seen = self._saving(old, new, witness)
            if least_claimed > 0 and most_seen < _LEAST_SHARE * least_claimed:
                return f"it seems to save {duration(saving)} a call, but {name} it {_in_words(seen)}"
        return None

    def shows(self, saving_us: float, old: str, new: str, clock: str) -> bool:
        """Whether that clock confirms a saving, which is more than failing to refute it."""
        if len(self.samples[new].get(clock, ())) < paired.MIN_PAIRS:
            return False
        least_seen, seen, _ = self._saving(old, new, clock)
        return least_seen > 0 and seen >= _LEAST_SHARE * saving_us

    def is_settled(self, old: str, new: str) -> bool:
        """On a GPU: every ratio is as sharp as the timer can make it, and every clock confirms the gain."""
        if not self.on_gpu:
            return False
        ratios = [self.compare(other, new) for other in self.samples if other != new]
        saving = self._saving(old, new, "device")[1]
        is_sharp = all(ratio.high < (1 + paired.RESOLUTION) * ratio.low for ratio in ratios)
        return is_sharp and all(self.shows(saving, old, new, clock) for clock in ("device", "wall", "judge"))

    def _saving(self, old: str, new: str, clock: str) -> tuple[float, float, float]:
        pairs = zip(self.samples[old][clock], self.samples[new][clock], strict=True)
        return paired.median_interval([before - after for before, after in pairs])


def _in_words(saving_us: float) -> str:
    return f"saves only {duration(saving_us)}" if saving_us > 0 else f"takes {duration(-saving_us)} longer"


@contextmanager
def _one_thread() -> Iterator[None]:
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
    times = Times(device_of(inputs).type == "cuda", {name: {} for name in arms})
    # Handing over many gigabytes takes far longer than the call, so such a race is kept to what the statistics need.
    large = is_large(inputs)
    wall_every, patience = (2, 1) if large else (_WALL_EVERY, 5)
    del inputs
    if large:
        gc.collect()
    least = paired.MIN_PAIRS * (wall_every if times.on_gpu else 1) + 1
    deadline, has_room = device_lock.clock() + patience * seconds, False
    with _one_thread():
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
    """Compares every timed result with the original's of the same round, and a doubtful one with the truth."""

    def __init__(self, oracle: Oracle, typical: Answer) -> None:
        self._oracle, self._may_change = oracle, typical.may_change
        self._typical = {name: dataclasses.replace(e, truth=torch.empty(0)) for name, e in typical.expected.items()}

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
            return problem_with(run, self._oracle.answer(inputs, Request(seed=seed)))
        except Unusable as problem:
            return f"it differs from the original, and fp64 cannot settle that ({problem})"
