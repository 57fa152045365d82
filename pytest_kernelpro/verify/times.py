"""The times of a race on each clock, and how far the clocks bear each other out."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pytest_kernelpro.measure import paired
from pytest_kernelpro.measure.clock import Clock
from pytest_kernelpro.model import Comparison
from pytest_kernelpro.verify.runner import Run
from pytest_kernelpro.wording import duration

# A coarser clock has to show this share of the saving that a finer one claims.
_LEAST_SHARE = 0.4
_LARGE_GAIN = 1.5
# A race may end after so many rounds, if each interval spans only this share of the gain's logarithm.
_LEAST_ROUNDS, _SHARE_OF_THE_GAIN = 32, 0.1


@dataclass
class Times:
    # Whether the device's clock is the main one.
    on_gpu: bool
    # By arm, then by clock. "judge" is the round trip of the wall-clock calls.
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    rounds: int = 0
    times_backward: bool = False
    includes_host: bool = False

    def add_round(self, clock: Clock, runs: Mapping[str, Run]) -> None:
        self.rounds += 1
        for name, run in runs.items():
            self.samples[name].setdefault(clock, []).append(run.time_us)
            if clock == "wall":
                self.samples[name].setdefault("judge", []).append(run.round_trip_us)

    def extend(self, later: "Times") -> None:
        self.rounds += later.rounds
        for name, clocks in later.samples.items():
            for clock, samples in clocks.items():
                self.samples[name].setdefault(clock, []).extend(samples)

    @property
    def longest_total_us(self) -> float:
        return max(sum(arm.get("device", ())) + sum(arm.get("wall", ())) for arm in self.samples.values())

    def compare(self, old: str, new: str, clock: Clock | None = None) -> Comparison:
        comparison = paired.compare(*(self.samples[name][clock or self._main_clock] for name in (old, new)))
        return dataclasses.replace(comparison, times_backward=self.times_backward, includes_host=self.includes_host)

    @property
    def _main_clock(self) -> str:
        return "device" if self.on_gpu else "wall"

    def doubt(self, old: str, new: str, in_bursts: Callable[[], "Times | None"] = lambda: None) -> str | None:
        """Why a gain on the main clock is not to be believed: a coarser clock, harder to fool, refutes it.

        A lone call waits for its launch, which calls in a row overlap. So a race `in_bursts` may yet bear the gain out.
        """
        doubts = {
            "wall": self._refutation(old, new, "device", "wall", "with all streams synchronised"),
            "judge": self._refutation(old, new, "wall", "judge", "on the judge's own clock"),
        }
        unconfirmed = None if doubts["judge"] else self._unconfirmed(old, new)
        doubts["judge"] = doubts["judge"] or unconfirmed
        again = in_bursts() if unconfirmed or (self.on_gpu and any(doubts.values())) else None
        for witness, doubt in doubts.items():
            if doubt and again is None:
                return doubt
            if doubt and again and not again.shows(self._saving(old, new, self._main_clock)[1], old, new, witness):
                return f"{doubt}, and in a row each call {_in_words(again._saving(old, new, witness)[1])}"
        return None

    def _refutation(self, old: str, new: str, claimed: str, witness: str, name: str) -> str | None:
        if claimed in self.samples[new] and len(self.samples[new].get(witness, ())) >= paired.MIN_PAIRS:
            least_claimed, saving, _ = self._saving(old, new, claimed)
            _, seen, most_seen = self._saving(old, new, witness)
            if least_claimed > 0 and most_seen < _LEAST_SHARE * least_claimed:
                return f"it seems to save {duration(saving)} a call, but {name} it {_in_words(seen)}"
        return None

    def _unconfirmed(self, old: str, new: str) -> str | None:
        """On a busy machine the judge's clock refutes nothing, so it has to confirm a gain that is large."""
        if len(self.samples[new].get("judge", ())) < paired.MIN_PAIRS:
            return None
        is_large = paired.compare(self.samples[old]["wall"], self.samples[new]["wall"]).low > _LARGE_GAIN
        saving = self._saving(old, new, "wall")[1]
        if is_large and not self.shows(saving, old, new, "judge"):
            return f"it seems to save {duration(saving)} a call, but on the judge's own clock that is not confirmed"
        return None

    def shows(self, saving_us: float, old: str, new: str, clock: str) -> bool:
        """Whether that clock confirms a saving, which is more than failing to refute it."""
        if len(self.samples[new].get(clock, ())) < paired.MIN_PAIRS:
            return False
        least_seen, seen, _ = self._saving(old, new, clock)
        return least_seen > 0 and seen >= _LEAST_SHARE * saving_us

    def is_settled(self, old: str, new: str) -> bool:
        """Every ratio is as sharp as the timer can make it or the gain needs, and every clock confirms the gain."""
        if self.rounds < _LEAST_ROUNDS:
            return False
        ratios = {other: self.compare(other, new) for other in self.samples if other != new}
        widest = max(1 + paired.RESOLUTION, ratios[old].speedup ** _SHARE_OF_THE_GAIN)
        clocks = ("device", "wall", "judge") if self.on_gpu else ("wall", "judge")
        saving = self._saving(old, new, clocks[0])[1]
        is_sharp = all(ratio.high < widest * ratio.low for ratio in ratios.values())
        return is_sharp and all(self.shows(saving, old, new, clock) for clock in clocks)

    def _saving(self, old: str, new: str, clock: str) -> tuple[float, float, float]:
        pairs = zip(self.samples[old][clock], self.samples[new][clock], strict=True)
        return paired.median_interval([before - after for before, after in pairs])


def _in_words(saving_us: float) -> str:
    return f"saves only {duration(saving_us)}" if saving_us > 0 else f"takes {duration(-saving_us)} longer"
