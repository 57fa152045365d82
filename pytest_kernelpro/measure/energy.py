"""The energy of a call in a steady loop, from NVML's counter. It only reads: clocks and power limits are left alone."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.model import Energy, EnergyVerdict, Estimate

# Waits for the calls that it queued last time, queues more, and says how many. The counter is read while they run.
Batch = Callable[[], int]
Loop = Callable[[], AbstractContextManager[Batch]]

WINDOW_S, PAIRS = 2.0, 6
# Student's t for 99% on both sides, with PAIRS - 1 degrees of freedom.
_T = 4.032
# The counter moves ten times a second, and its first steps still hold some of what ran before.
_SETTLING_TICKS = 2
_STUCK_S = 5.0


@dataclass(frozen=True)
class Window:
    millijoules: float
    seconds: float
    calls: int

    @property
    def watts(self) -> float:
        return self.millijoules / 1e3 / self.seconds

    @property
    def call_us(self) -> float:
        return self.seconds / self.calls * 1e6

    def millijoules_a_call(self, idle_watts: float) -> float:
        return (self.millijoules - 1e3 * idle_watts * self.seconds) / self.calls


@dataclass(frozen=True)
class Meter:
    read_millijoules: Callable[[], float]
    now: Callable[[], float] = time.perf_counter
    sleep: Callable[[float], None] = time.sleep

    @classmethod
    def of(cls, device: torch.device) -> "Meter":
        """Raises NotChecked, with the cause, if the device has no counter that can be read."""
        if device.type != "cuda":
            raise NotChecked("NVML measures only NVIDIA GPUs, and this call runs on the CPU")
        try:
            import pynvml
        except ImportError:
            raise NotChecked("nvidia-ml-py is not installed; install the plugin's 'cuda' extra") from None

        def asking(question: Callable[[], float]) -> float:
            try:
                return question()
            except pynvml.NVMLError as error:
                raise NotChecked(f"NVML cannot read this GPU's energy counter: {error}") from None

        asking(pynvml.nvmlInit)
        card = asking(lambda: pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}"))
        meter = cls(lambda: asking(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(card)))
        meter.read_millijoules()
        return meter

    def window(self, batch: Batch, seconds: float) -> Window:
        """From one step of the counter to another, since between steps it stands still."""
        ticks, calls = [(self.read_millijoules(), self.now(), 0)], 0
        while len(ticks) <= _SETTLING_TICKS + 1 or ticks[-1][1] - ticks[_SETTLING_TICKS][1] < seconds:
            calls += batch()
            if (millijoules := self.read_millijoules()) != ticks[-1][0]:
                ticks.append((millijoules, self.now(), calls))
            elif self.now() - ticks[-1][1] > _STUCK_S:
                raise NotChecked(f"NVML's energy counter stood still for {_STUCK_S:.0f} s")
        first, last = ticks[_SETTLING_TICKS], ticks[-1]
        return Window(last[0] - first[0], last[1] - first[1], last[2] - first[2])

    def idle_watts(self, seconds: float) -> float:
        def rest() -> int:
            self.sleep(1e-3)
            return 0

        return self.window(rest, seconds).watts

    def compare(self, old: Loop, new: Loop) -> Energy:
        """The order turns round in each pair, so that a card that is warming up favours neither."""
        idle = [self.idle_watts(WINDOW_S / 2)]
        windows: tuple[list[Window], list[Window]] = [], []
        for pair in range(PAIRS):
            for side in (1, 0) if pair % 2 else (0, 1):
                with (old, new)[side]() as batch:
                    windows[side].append(self.window(batch, WINDOW_S))
        idle.append(self.idle_watts(WINDOW_S / 2))
        return _summary(*windows, statistics.mean(idle))


def _estimate(values: Sequence[float]) -> Estimate:
    mean, margin = statistics.mean(values), _T * statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(mean, mean - margin, mean + margin)


def _summary(old: Sequence[Window], new: Sequence[Window], idle_watts: float) -> Energy:
    before, after = ([window.millijoules_a_call(idle_watts) for window in side] for side in (old, new))
    if min(*before, *after) <= 0:
        raise NotChecked(f"in a loop the GPU drew no more than its idle {idle_watts:.0f} W")
    saving = _estimate([1 - now / was for was, now in zip(before, after, strict=True)])
    verdict: EnergyVerdict = "less" if saving.low > 0 else "more" if saving.high < 0 else "inconclusive"
    old_us, new_us = (statistics.median(window.call_us for window in side) for side in (old, new))
    return Energy(verdict, saving, _estimate(before), _estimate(after), idle_watts, len(old), old_us, new_us)
