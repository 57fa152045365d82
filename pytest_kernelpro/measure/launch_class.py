"""Each launch's class and floor: from the call's roofline, cross-checked with the counters."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from pytest_kernelpro.measure.counters import counter_metrics
from pytest_kernelpro.measure.hot_lines import hot_lines
from pytest_kernelpro.measure.ncu_output import CountedLaunch
from pytest_kernelpro.metrics import headroom
from pytest_kernelpro.model import Bottleneck, Evidence, Launch, Location, Profile, Roofline
from pytest_kernelpro.targets.listing import Instruction

# A launch that is shorter than the first spends its time starting and ending. None is shorter than the second.
_LATENCY_US, _SHORTEST_US = 8.0, 1.0
# A kernel with this share of the time on the GPU does the work that the call's roofline counts.
_DOMINANT = 0.9
# Shares of a unit's peak: from which it limits a kernel, and which the best kernels reach.
_BUSY, _REACHABLE = 0.6, 0.9
_NEEDED = ("dram_busy", "l1_busy", "l2_busy", "issue_busy", "tensor_busy", "fma_busy", "slow_pipe_busy", "active_lanes")


def dominant(profile: Profile) -> Launch | None:
    busy_us = float(profile.metrics.get("busy_us", 0))
    return next((launch for launch in profile.launches if launch.total_us >= _DOMINANT * busy_us), None)


def class_and_floor(profile: Profile) -> tuple[Bottleneck, float] | None:
    """Of the whole call. Its one main kernel's counters also show scalar arithmetic, which the roofline leaves out."""
    if profile.roofline is None:
        return None
    launch, roof = dominant(profile), profile.roofline
    if launch and launch.counters and launch.bottleneck:
        return launch.bottleneck, max(roof.floor_us, launch.floor_us or 0)
    return roof.bottleneck, roof.floor_us


def classified(profile: Profile) -> Profile:
    """From the roofline, the launches' lengths, and whatever counters they have."""
    main = dominant(profile)
    roof = profile.roofline if headroom(profile.metrics) else None
    launches = (_placed(launch, roof if launch is main else None) for launch in profile.launches)
    return dataclasses.replace(profile, launches=tuple(launches))


def _placed(launch: Launch, roof: Roofline | None) -> Launch:
    bottleneck, floor_us = (roof.bottleneck, roof.floor_us) if roof else (None, None)
    if all(name in launch.counters for name in _NEEDED):
        busy = {name.removesuffix("_busy"): float(launch.counters[name]) for name in _NEEDED}
        bottleneck = _cross_checked(bottleneck if roof and roof.flops else None, busy)
        # Scalar multiply-adds are work, unless they stand in for a matrix product.
        math = max(busy["tensor"], 0.0 if roof and roof.flops else busy["fma"] * busy["active_lanes"])
        needed_us = (launch.total_us * share / _REACHABLE for share in (math, 0.0 if roof else busy["dram"]))
        floor_us = max(floor_us or 0.0, *needed_us, launch.count * _SHORTEST_US)
    if launch.total_us / launch.count < _LATENCY_US:
        bottleneck = "latency-bound"
    return dataclasses.replace(launch, bottleneck=bottleneck, floor_us=floor_us and round(floor_us, 3))


def _cross_checked(by_intensity: Bottleneck | None, busy: Mapping[str, float]) -> Bottleneck:
    """The intensity says what should limit the kernel, and the counters what does. Where they differ, it is mixed."""
    is_matrix_code = by_intensity is not None or busy["tensor"] > 0.01  # constants are moved through that pipe too
    math = max(busy["tensor"], busy["fma"], busy["slow_pipe"])
    if by_intensity is None:
        by_intensity = "compute-bound" if math > 1.5 * busy["dram"] else "mixed"
        by_intensity = "memory-bound" if busy["dram"] > 1.5 * math else by_intensity
    computing, moving = max(math, busy["issue"]), max(busy["dram"], busy["l2"], busy["l1"])
    if max(computing, moving) < _BUSY:
        return "mixed" if is_matrix_code and by_intensity in ("compute-bound", "mixed") else "latency-bound"
    if by_intensity == "compute-bound":
        return by_intensity if computing >= _BUSY else "mixed"
    if by_intensity == "memory-bound":
        return by_intensity if moving >= computing else "mixed"
    return "mixed"


def with_counters(
    profile: Profile,
    counted: Sequence[CountedLaunch],
    builds: Mapping[str, Sequence[Sequence[Instruction]]],
    localise: Callable[[str, Location | None], Location | None],
) -> Profile:
    """`builds` holds the listings of each symbol, with their source lines."""

    def complete(launch: Launch) -> Launch:
        own = [each for each in counted if each.symbol == launch.symbol]
        if not own:
            return launch
        longest = max(own, key=lambda each: each.values.get("duration_ns", 0))
        evidence = {
            topic: Evidence(seen.text, localise(launch.symbol, seen.location))
            for topic, seen in hot_lines(longest, builds.get(launch.symbol, ())).items()
        }
        return dataclasses.replace(launch, counters=counter_metrics(longest), evidence=evidence)

    return classified(dataclasses.replace(profile, launches=tuple(map(complete, profile.launches)), why_no_counters=""))
