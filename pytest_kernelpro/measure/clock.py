"""Timing one call."""

import functools
from collections.abc import Callable
from time import perf_counter_ns
from typing import Literal, TypeVar

import torch

from pytest_kernelpro.measure.hold import CYCLES_PER_NS, driver, hold_stream
from pytest_kernelpro.measure.stack import with_room

T = TypeVar("T")
Clock = Literal["device", "wall"]

# About 150 µs.
HEAD_START_CYCLES = 300_000
# Bound here, so that code under test cannot swap them.
_synchronize, _record, _elapsed_ms = torch.cuda.synchronize, torch.cuda.Event.record, torch.cuda.Event.elapsed_time


class _HeadStart:
    """How long the GPU is held up, so that the host has queued the whole call before its first kernel starts."""

    _MOST_CYCLES = 4_000_000
    _TIMES_THE_CALL, _MOST_EARNED_CYCLES = 4, 30_000_000

    def __init__(self) -> None:
        self.cycles = HEAD_START_CYCLES
        self.was_outlasted = False

    def learn(self, host_ns: int, device_ns: float = 0.0) -> None:
        """A call that waits for the GPU outlasts any head start, so there is a limit. A long call has a higher one."""
        self.was_outlasted = CYCLES_PER_NS * host_ns > self.cycles
        wanted = max(2 * CYCLES_PER_NS * host_ns, 0.9 * self.cycles, HEAD_START_CYCLES)
        earned = min(self._TIMES_THE_CALL * CYCLES_PER_NS * device_ns, self._MOST_EARNED_CYCLES)
        self.cycles = int(min(wanted, max(self._MOST_CYCLES, earned)))


_head_start = _HeadStart()


def counts_the_host(clock: Clock) -> bool:
    """The device's clock does too, for a call that waits for the GPU. It goes by the last call that it timed."""
    return clock == "wall" or _head_start.was_outlasted


@functools.cache
def _cache_filler(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(4 * torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.int8, device=device)


def _unpin_cache() -> None:
    """What a kernel loaded with `evict_last` would outlast the filler, and be there for its next call."""
    if cuda := driver():
        cuda.cuCtxResetPersistingL2Cache()  # a card that cannot pin lines returns an error, and has none to unpin


def start_call(run: Callable[[], T], device: torch.device, clock: Clock) -> tuple[T, Callable[[], float]]:
    """Make the call, on a GPU with a cold L2. The second value waits for it, and gives its microseconds.

    The device clock is a pair of events on the current stream. The wall clock runs until every stream is idle.
    """
    on_gpu = device.type == "cuda"
    if on_gpu and clock == "device":
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        _cache_filler(device).zero_()
        hold_stream(_head_start.cycles)
        began = perf_counter_ns()
        _record(start)
        result = run()
        _record(end)
        host_ns = perf_counter_ns() - began

        def elapsed_us() -> float:
            _synchronize()
            _unpin_cache()
            taken_us = float(_elapsed_ms(start, end)) * 1e3
            _head_start.learn(host_ns, taken_us * 1e3)
            return taken_us

        return result, elapsed_us
    if on_gpu:
        _cache_filler(device).zero_()
        _synchronize()
    began = perf_counter_ns()
    result = run()
    if on_gpu:
        _synchronize()
    wall_us = (perf_counter_ns() - began) / 1e3
    if on_gpu:
        _unpin_cache()
    return result, lambda: wall_us


def time_us(run: Callable[[], object], device: torch.device) -> float:
    return start_call(run, device, "device")[1]()


def sample_times(one_time: Callable[[], float], seconds: float, most: int = 200, least: int = 5) -> list[float]:
    deadline = perf_counter_ns() + seconds * 1e9
    samples: list[float] = []

    def take() -> list[float]:
        while len(samples) < least or (len(samples) < most and perf_counter_ns() < deadline):
            samples.append(one_time())
        return samples

    return with_room(take)
