"""What a GPU timeline amounts to: each kernel's share of the call, and why the GPU stood idle in between."""

import bisect
import itertools
from collections.abc import Sequence

from pytest_kernelpro.model import Launch, Span, Value

# A profile keeps this many of a call's first events.
MAX_SPANS = 200
# Python and a framework take up to about this long to get from one launch to the next. The rest of a gap is other work.
_LONGEST_LAUNCH_US = 25.0


def length_us(spans: Sequence[Span]) -> float:
    """From the first event's start to the last one's end."""
    return max((span.start_us + span.duration_us for span in spans), default=0.0)


def _merged(spans: Sequence[Span], *kinds: str) -> list[tuple[float, float]]:
    """The stretches of time that such spans cover, as streams and threads may overlap."""
    stretches: list[tuple[float, float]] = []
    for start, end in sorted((s.start_us, s.start_us + s.duration_us) for s in spans if s.kind in kinds):
        if stretches and start <= stretches[-1][1]:
            stretches[-1] = stretches[-1][0], max(end, stretches[-1][1])
        else:
            stretches.append((start, end))
    return stretches


def _covered_us(stretches: Sequence[tuple[float, float]]) -> float:
    return sum(end - start for start, end in stretches)


def timeline_metrics(spans: Sequence[Span]) -> dict[str, Value]:
    """Each idle microsecond is put down to one cause. Empty if nothing ran on the GPU."""
    busy = _merged(spans, "launch", "copy", "transfer")
    if not busy:
        return {}
    length = length_us(spans)
    allocations = _merged(spans, "allocation")
    sync_ends = sorted(span.start_us + span.duration_us for span in spans if span.kind == "sync")
    idle = dict.fromkeys(("allocation_us", "sync_gap_us", "launch_gap_us", "host_gap_us"), 0.0)
    for (_, start), (end, _) in itertools.pairwise([(0.0, 0.0), *busy, (length, length)]):
        allocating = sum(max(0.0, min(end, last) - max(start, first)) for first, last in allocations)
        rest = end - start - allocating
        idle["allocation_us"] += allocating
        if bisect.bisect_right(sync_ends, end) > bisect.bisect_left(sync_ends, start):
            idle["sync_gap_us"] += rest
        else:
            idle["launch_gap_us"] += min(rest, _LONGEST_LAUNCH_US)
            idle["host_gap_us"] += max(0.0, rest - _LONGEST_LAUNCH_US)
    totals = idle | {
        "timeline_us": length,
        "busy_us": _covered_us(busy),
        "transfer_us": _covered_us(busy) - _covered_us(_merged(spans, "launch", "copy")),
    }
    counts: dict[str, Value] = {
        "device_operations": sum(span.kind in ("launch", "copy", "transfer") for span in spans),
        "transfer_bytes": sum(span.size_bytes for span in spans if span.kind == "transfer"),
        "allocations": sum(span.kind == "allocation" for span in spans),
    }
    return {**counts, **{name: round(value, 3) for name, value in totals.items()}}


def launches_of(spans: Sequence[Span]) -> tuple[Launch, ...]:
    """One for each kernel, the longest first."""
    groups: dict[tuple[str, str], list[float]] = {}
    for span in spans:
        if span.symbol:
            groups.setdefault((span.name, span.symbol), []).append(span.duration_us)
    length = length_us(spans) or 1.0
    launches = (
        Launch(name, symbol, len(times), round(sum(times), 3), round(min(1.0, sum(times) / length), 4))
        for (name, symbol), times in groups.items()
    )
    return tuple(sorted(launches, key=lambda launch: -launch.total_us))
