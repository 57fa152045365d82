"""What is known of one version of a kernel besides its speed: its machine code, its launches and their times."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_kernelpro.check.kernel_call import KernelCall
from pytest_kernelpro.diagnose.rulebook import Rulebook
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.measure.gaps import launches_of, length_us
from pytest_kernelpro.measure.launch_class import classified
from pytest_kernelpro.model import CallLaunches, Kernel, Profile, Span, Value
from pytest_kernelpro.optimise.feedback import feedback_on
from pytest_kernelpro.search.tree import Evaluation, Times

_MOST_TIMES = 12


@dataclass(frozen=True)
class Observation:
    kernels: Sequence[Kernel]
    calls: Sequence[CallLaunches]
    measured: Mapping[str, Value]
    profile: Profile
    times: Times = field(default_factory=dict)
    sites: tuple[dict[str, Any], ...] = ()
    # By symbol, what nvdisasm printed.
    listings: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_a_candidate(cls, record: KernelCall, arch: str, trace: Mapping[str, Any], time_us: float) -> "Observation":
        """`trace` is a worker's, with its machine code and its timeline."""
        assert record.profile
        kernels = [from_json(Kernel, kernel) for kernel in trace["kernels"]]
        spans = _back_to_back([from_json(Span, span) for span in trace["timeline"]])
        measured = record.metrics() | {"time_us": time_us, "operator_bytes": trace["operator_bytes"]}
        launches = launches_of(spans)
        busy = dict.fromkeys(("busy_us", "timeline_us"), length_us(spans)) if launches else {}
        profile = Profile(
            record.name,
            record.profile.device,
            time_us,
            (),
            record.profile.roofline,
            kernels=tuple(kernel.name for kernel in kernels),
            metrics={**measured, **busy, "arch": arch},
            launches=launches,
        )
        calls = [from_json(CallLaunches, call) for call in trace["calls"]]
        sites, listings = tuple(trace["sites"]), trace.get("listings", {})
        return cls(kernels, calls, measured, classified(profile), times_in(spans), sites, listings)

    def added_to(self, evaluation: Evaluation, rules: Rulebook, *, energy: bool = False) -> Evaluation:
        diagnoses, raw = feedback_on(
            rules, self.kernels, self.calls, self.measured, self.profile.roofline, self.profile, energy=energy
        )
        return dataclasses.replace(evaluation, diagnoses=diagnoses, raw_metrics=raw, times=self.times, sites=self.sites)


def times_in(spans: Sequence[Span]) -> Times:
    times: Times = {}
    for span in _back_to_back(spans):
        count, total_us = times.get(span.name, (0, 0.0))
        times[span.name] = count + 1, round(total_us + span.duration_us, 3)
    return dict(sorted(times.items(), key=lambda item: -item[1][1])[:_MOST_TIMES])


def _back_to_back(spans: Sequence[Span]) -> list[Span]:
    """Only the device's work. A worker's timeline has no warm-up, so its gaps are CUPTI's own."""
    work = [span for span in spans if span.kind in ("launch", "copy", "transfer")]
    starts = itertools.accumulate((span.duration_us for span in work), initial=0.0)
    return [dataclasses.replace(span, start_us=start) for span, start in zip(work, starts, strict=False)]
