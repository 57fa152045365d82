"""What a model is told about one version of a kernel: its diagnoses, or for comparison its raw measurements."""

import json
from collections.abc import Mapping, Sequence

from pytest_kernelpro.diagnose.rulebook import Rulebook, Subject, ranked
from pytest_kernelpro.model import CallLaunches, Kernel, Roofline, Value
from pytest_kernelpro.wording import duration


def feedback_on(
    rules: Rulebook,
    kernels: Sequence[Kernel],
    calls: Sequence[CallLaunches],
    measured: Mapping[str, Value],
    roofline: Roofline | None,
) -> tuple[tuple[str, ...], str]:
    subjects = [Subject.of(k.name, k.arch, k.reading, origin=k.origin, **measured) for k in kernels]
    subjects += [Subject.of("the call", call.arch, call.reading, **measured) for call in calls]
    bottleneck = roofline.bottleneck if roofline else None
    lines = []
    if roofline:
        taken, allowed = duration(float(measured["time_us"])), duration(roofline.floor_us)
        lines.append(f"It is {bottleneck} and takes {taken}; the hardware allows about {allowed}.")
    for finding in ranked(finding for subject in subjects for finding in rules.advice(subject, bottleneck)):
        rule = rules.find(finding.code)
        if rule.severity != "low":
            place = f" At `{finding.location.text}`." if finding.location and finding.location.text else ""
            lines.append(f"{rule.severity}: {finding.message}.{place} {rule.cause} Fixes: {'; '.join(rule.fixes)}.")
    raw = {kernel.name: {**kernel.reading.traits, **kernel.reading.instruction_mix} for kernel in kernels}
    raw |= {call.name: call.reading.traits for call in calls}
    return tuple(lines), json.dumps(raw | {"measured": dict(measured)})
