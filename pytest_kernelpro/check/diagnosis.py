"""From a test's kernels, calls and profiles to its advice, and to the rules that could not be evaluated."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

from pytest_kernelpro.diagnose.rulebook import Rulebook, Subject, ranked
from pytest_kernelpro.measure.launch_class import class_and_floor
from pytest_kernelpro.metrics import COUNTERS, FLOOR, MEASURED, TIMELINE, is_gpu
from pytest_kernelpro.model import (
    CallLaunches,
    Finding,
    Kernel,
    Launch,
    Profile,
    Reading,
    TestResult,
    Unevaluated,
    Value,
)
from pytest_kernelpro.settings import Settings

# ncu replays each launch about ten times, so only the kernels that matter to a call are counted.
_LEAST_SHARE, _MOST_KERNELS, MOST_LAUNCHES = 0.05, 3, 24
_MOSTLY_BUSY = 0.8
NOT_PROFILED = "they need a call through the kernelpro fixture, on a device that runs it"


def diagnosed(result: TestResult, rules: Rulebook, waivers: Mapping[str, str]) -> TestResult:
    """With its advice made afresh. What can block stays as it is."""
    kept = [finding for finding in result.findings if finding.kind != "advice"]
    named = {(finding.code, finding.subject) for finding in kept}
    found = advice_on(rules, result.kernels, result.calls, result.profiles)
    advice = rules.waived((finding for finding in found if (finding.code, finding.subject) not in named), waivers)
    return dataclasses.replace(result, findings=(*kept, *advice), not_evaluated=tuple(_not_evaluated(rules, result)))


def advice_on(
    rules: Rulebook, kernels: Sequence[Kernel], calls: Sequence[CallLaunches], profiles: Sequence[Profile]
) -> list[Finding]:
    """Best first. A kernel that several calls launch is judged in each, and named once."""
    # A rule that needs only the call's measurements would fire for each of its kernels too.
    about_calls = {rule.code for rule in rules if rule.advice and rule.advice.when.metrics <= {*MEASURED, "bottleneck"}}
    found: list[tuple[Finding, Value]] = []
    for subject, bottleneck, is_call in _subjects(kernels, calls, profiles):
        advice = rules.advice(subject, bottleneck)
        found += [(each, subject.metrics["arch"]) for each in advice if is_call or each.code not in about_calls]
    arches, best = dict(found), dict[tuple[str, str, Value], Finding]()
    for finding in ranked(arches):
        best.setdefault((finding.code, finding.subject, arches[finding]), finding)
    return list(best.values())


def _subjects(
    kernels: Sequence[Kernel], calls: Sequence[CallLaunches], profiles: Sequence[Profile]
) -> Iterator[tuple[Subject, str | None, bool]]:
    for kernel in (*kernels, *(each for profile in profiles for each in profile.backward_kernels)):
        own = [profile for profile in profiles if kernel.name in profile.kernels]
        own = own or list(profiles if len(profiles) == 1 else ())
        yield from ((*_kernel_subject(kernel, profile), False) for profile in own)
        if not own:
            yield Subject.of(kernel.name, kernel.arch, kernel.reading, origin=kernel.origin), None, False
    for profile in profiles:
        reading = next((call.reading for call in calls if call.name == profile.name), Reading({}))
        measured, placed = _measured(profile), class_and_floor(profile)
        measured |= {"floor_us": placed[1]} if placed else {}
        subject = Subject.of(profile.name, str(profile.metrics.get("arch", "")), reading, **measured)
        yield subject, placed[0] if placed else None, True
    profiled = {profile.name for profile in profiles}
    yield from (
        (Subject.of(call.name, call.arch, call.reading), None, True) for call in calls if call.name not in profiled
    )


def _measured(profile: Profile, *left_out: str) -> dict[str, Value]:
    return {name: value for name, value in profile.metrics.items() if name not in ("arch", *left_out)}


def _kernel_subject(kernel: Kernel, profile: Profile) -> tuple[Subject, str | None]:
    subject = Subject.of(
        kernel.name, kernel.arch, kernel.reading, origin=kernel.origin, **_measured(profile, *TIMELINE)
    )
    bottleneck = profile.roofline.bottleneck if profile.roofline else None
    launch = next((launch for launch in profile.launches if launch.name == kernel.name), None)
    if launch is None:
        return subject, bottleneck
    metrics = {name: value for name, value in subject.metrics.items() if name != "headroom"}
    metrics |= {"launch_us": launch.total_us / launch.count} | launch.counters
    if launch.floor_us:
        metrics["headroom"] = max(1.0, launch.total_us / launch.floor_us)
    evidence = {**subject.evidence, **launch.evidence}
    return Subject(kernel.name, metrics, evidence, _share(launch, profile)), launch.bottleneck or bottleneck


def _share(launch: Launch, profile: Profile) -> float:
    """A call that keeps the GPU busy hides its host's time behind the last call's kernels, as it did for the timer."""
    length, busy = (float(profile.metrics.get(name, 0)) for name in ("timeline_us", "busy_us"))
    if not busy or busy < _MOSTLY_BUSY * length:
        return launch.share
    return min(1.0, launch.share * length / max(busy, min(length, profile.median_us)))


def why_not_counted(profile: Profile, settings: Settings, rules: Rulebook, *, asked: bool) -> str:
    """Empty if ncu is to be run for this call on a GPU. `asked` is for a call through the fixture."""
    if not settings.counters:
        return "the setting counters is false"
    if rules.metrics_used.isdisjoint(COUNTERS):
        return "no rule that is switched on uses them"
    if settings.candidate or not (asked or settings.optimize):
        return "they are read for the fixture and for optimize=True, and not under --kernelpro-candidate"
    if not profile.launches:
        return f"the timeline of {profile.name} shows no kernel"
    chosen = launches_to_count(profile)
    if not any(launch.name in profile.kernels for launch in chosen):
        return f"{profile.name} spends its time in a library's or Inductor's kernels; name them with kernels="
    if (launches := sum(launch.count for launch in chosen)) > MOST_LAUNCHES:
        return f"{profile.name} launches its main kernels {launches} times, and ncu is run for up to {MOST_LAUNCHES}"
    return ""


def launches_to_count(profile: Profile) -> Sequence[Launch]:
    return [launch for launch in profile.launches[:_MOST_KERNELS] if launch.share >= _LEAST_SHARE] or profile.launches[
        :1
    ]


def _not_evaluated(rules: Rulebook, result: TestResult) -> Iterator[Unevaluated]:
    on_gpu = any(map(is_gpu, (*(kernel.arch for kernel in result.kernels), *(call.arch for call in result.calls))))
    gaps: dict[str, set[str]] = {}
    if not result.profiles and (result.kernels or result.calls):
        gaps[NOT_PROFILED] = {*MEASURED, *((*TIMELINE, *COUNTERS) if on_gpu else ())}
    for profile in result.profiles:
        for reason, metrics in _missing(profile):
            gaps.setdefault(reason, set()).update(metrics)
    for reason, missing in gaps.items():
        if codes := rules.needing(missing):
            yield Unevaluated(codes, reason)


def _missing(profile: Profile) -> Iterator[tuple[str, Collection[str]]]:
    if "floor_us" not in profile.metrics:
        yield f"{profile.name} has no roofline; if it multiplies matrices, a reference= gives its FLOPs", FLOOR
    if not is_gpu(str(profile.metrics.get("arch"))):
        return
    if "timeline_us" not in profile.metrics:
        yield "CUPTI recorded no timeline, as when another profiler holds it", TIMELINE
    if profile.why_no_counters:
        yield f"no counters: {profile.why_no_counters}", COUNTERS
    for launch in profile.launches:
        if launch.counters and (absent := [name for name in COUNTERS if name not in launch.counters]):
            yield f"ncu did not give all the counters of {launch.name}", absent
