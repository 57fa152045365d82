"""What a model is told about one version of a kernel: its diagnoses, or for comparison its raw measurements."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence

from pytest_kernelpro.check.diagnosis import advice_on
from pytest_kernelpro.diagnose.rulebook import Rulebook
from pytest_kernelpro.measure.launch_class import class_and_floor
from pytest_kernelpro.model import CallLaunches, Finding, Kernel, Profile, Roofline, Value
from pytest_kernelpro.wording import duration

_NAME = "the call"
# Help on using this plugin, which a model cannot act on.
_FOR_A_PERSON = re.compile(r"optimize=True|kernelpro")


def feedback_on(
    rules: Rulebook,
    kernels: Sequence[Kernel],
    calls: Sequence[CallLaunches],
    measured: Mapping[str, Value],
    roofline: Roofline | None,
    profile: Profile | None = None,
    *,
    energy: bool = False,
) -> tuple[tuple[str, ...], str]:
    """`profile` adds the timeline and the counters, if it is of this very version. `energy` adds waste of energy."""
    arches = (*(call.arch for call in calls), *(kernel.arch for kernel in kernels), "")
    profile = profile or Profile(_NAME, "", float(measured.get("time_us", 0)), (), metrics={"arch": arches[0]})
    profile = dataclasses.replace(profile, name=_NAME, roofline=roofline, metrics={**profile.metrics, **measured})
    lines = []
    if placed := class_and_floor(profile):
        taken, allowed = duration(float(measured["time_us"])), duration(placed[1])
        lines.append(f"It is {placed[0]} and takes {taken}; the hardware allows about {allowed}.")
    advice = advice_on(rules, kernels, [dataclasses.replace(call, name=_NAME) for call in calls], [profile])
    lines += [
        finding_in_words(each, rules) for each in advice if each.severity != "low" or (energy and each.winnable_energy)
    ]
    raw = {kernel.name: {**kernel.reading.traits, **kernel.reading.instruction_mix} for kernel in kernels}
    raw |= {call.name: call.reading.traits for call in calls}
    raw |= {f"counters of {launch.name}": launch.counters for launch in profile.launches if launch.counters}
    return tuple(lines), json.dumps(raw | {"measured": dict(measured)})


def finding_in_words(finding: Finding, rules: Rulebook) -> str:
    rule = rules.find(finding.code)
    place = f" At `{finding.location.text}`." if finding.location and finding.location.text else ""
    gain = f" Mending it may give {finding.expected_gain:.1f}×." if finding.expected_gain else ""
    clauses = [clause for fix in finding.help for clause in fix.split("; ") if not _FOR_A_PERSON.search(clause)]
    fixes = f" Fixes: {'; '.join(clauses)}." if clauses else ""
    return f"{finding.severity}: {finding.message}.{place} {rule.cause}{gain}{fixes}"
