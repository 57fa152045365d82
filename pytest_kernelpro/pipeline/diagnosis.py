"""From a test's kernels, calls and profiles to its advice, and to the rules that could not be evaluated."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from pytest_kernelpro.capture.inspection import GROUPS
from pytest_kernelpro.diagnose.rulebook import Rulebook, Subject, ranked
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
    about_calls = {rule.code for rule in rules if rule.advice and rule.advice.when.metrics <= {*MEASURED, *FLOOR}}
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
    for kernel in kernels:
        own = [profile for profile in profiles if kernel.name in profile.kernels]
        for profile in own or (profiles if len(profiles) == 1 else [None]):
            yield *_kernel_subject(kernel, profile), False
    for profile in profiles:
        reading = next((call.reading for call in calls if call.name == profile.name), Reading({}))
        subject = Subject.of(profile.name, str(profile.metrics.get("arch", "")), reading, **_measured(profile))
        yield subject, profile.roofline.bottleneck if profile.roofline else None, True
    profiled = {profile.name for profile in profiles}
    yield from (
        (Subject.of(call.name, call.arch, call.reading), None, True) for call in calls if call.name not in profiled
    )


def _measured(profile: Profile, *left_out: str) -> dict[str, Value]:
    return {name: value for name, value in profile.metrics.items() if name not in ("arch", *left_out)}


def _kernel_subject(kernel: Kernel, profile: Profile | None) -> tuple[Subject, str | None]:
    metrics: dict[str, Value] = {"origin": kernel.origin}
    evidence, bottleneck, share = kernel.reading.evidence, None, 1.0
    if profile:
        metrics |= _measured(profile, *TIMELINE)
        bottleneck = profile.roofline.bottleneck if profile.roofline else None
        launch = next((launch for launch in profile.launches if launch.name == kernel.name), None)
        if launch and kernel.name not in GROUPS.values():
            metrics |= launch.counters
            evidence = evidence | launch.evidence
            bottleneck, share = launch.bottleneck or bottleneck, launch.share
    subject = Subject.of(kernel.name, kernel.arch, kernel.reading, **metrics)
    return dataclasses.replace(subject, evidence=evidence, share=share), bottleneck


def why_not_counted(profile: Profile, settings: Settings, rules: Rulebook, *, asked: bool) -> str:
    """Empty if ncu is to be run for this call on a GPU. `asked` is for a call through the fixture."""
    if not settings.counters:
        return "the setting counters is false"
    if not rules.metrics_used() & set(COUNTERS):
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
    on_gpu = any(is_gpu(each.arch) for each in (*result.kernels, *result.calls))  # type: ignore[attr-defined]
    gaps: dict[str, set[str]] = {}
    if not result.profiles and (result.kernels or result.calls):
        gaps[NOT_PROFILED] = {*MEASURED, *FLOOR, *((*TIMELINE, *COUNTERS) if on_gpu else ())}
    for profile in result.profiles:
        for reason, metrics in _missing(profile):
            gaps.setdefault(reason, set()).update(metrics)
    for reason, missing in gaps.items():
        if codes := rules.needing(missing):
            yield Unevaluated(codes, reason)


def _missing(profile: Profile) -> Iterator[tuple[str, Sequence[str]]]:
    if "floor_us" not in profile.metrics:
        yield f"the work of {profile.name} is unknown, so it has no roofline; a reference= gives its FLOPs", FLOOR
    if not is_gpu(str(profile.metrics.get("arch"))):
        return
    if "timeline_us" not in profile.metrics:
        yield "CUPTI recorded no timeline, as when another profiler holds it", TIMELINE
    if profile.why_no_counters:
        yield f"no counters: {profile.why_no_counters}", COUNTERS
    for launch in profile.launches:
        if launch.counters and (absent := [name for name in COUNTERS if name not in launch.counters]):
            yield f"ncu did not give all the counters of {launch.name}", absent
