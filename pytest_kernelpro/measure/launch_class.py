"""Each launch's class and floor: from the call's roofline, cross-checked with the counters."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from pytest_kernelpro.machine_code.listing import Instruction
from pytest_kernelpro.measure.counters import counter_metrics, hot_lines
from pytest_kernelpro.measure.ncu_output import CountedLaunch
from pytest_kernelpro.model import Bottleneck, Evidence, Launch, Location, Profile, Roofline

# A launch that is shorter than this spends its time starting and ending.
_LATENCY_US = 8.0
# A kernel with this share of the time on the GPU does the work that the call's roofline counts.
_DOMINANT = 0.9


def classified(launches: Sequence[Launch], roofline: Roofline | None, busy_us: float) -> tuple[Launch, ...]:
    """Before any counter is read."""

    def place(launch: Launch) -> Launch:
        if roofline and launch.total_us >= _DOMINANT * busy_us:
            launch = dataclasses.replace(launch, bottleneck=roofline.bottleneck, floor_us=round(roofline.floor_us, 3))
        is_short = launch.total_us / launch.count < _LATENCY_US
        return dataclasses.replace(launch, bottleneck="latency-bound") if is_short else launch

    return tuple(map(place, launches))


def with_counters(
    profile: Profile,
    counted: Sequence[CountedLaunch],
    listings: Mapping[str, Sequence[Sequence[Instruction]]],
    localise: Callable[[str, Location | None], Location | None],
) -> Profile:
    """`listings` are the builds of each symbol, with their source lines."""

    def complete(launch: Launch) -> Launch:
        own = [each for each in counted if each.symbol == launch.symbol]
        if not own:
            return launch
        longest = max(own, key=lambda each: each.values.get("duration_ns", 0))
        evidence = {
            topic: Evidence(seen.text, localise(launch.symbol, seen.location))
            for topic, seen in hot_lines(longest, listings.get(launch.symbol, ())).items()
        }
        return dataclasses.replace(launch, counters=counter_metrics(longest), evidence=evidence)

    return dataclasses.replace(profile, launches=tuple(map(complete, profile.launches)), why_no_counters="")
