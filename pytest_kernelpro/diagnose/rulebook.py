"""All the rules of a run, and the findings that they give."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_kernelpro.diagnose.expression import Expression, NotEvaluated
from pytest_kernelpro.diagnose.rule import SEVERITIES, Rule, Trigger, load_rule
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.metrics import headroom, with_derived
from pytest_kernelpro.model import Compared, Evidence, Finding, Reading, Value
from pytest_kernelpro.wording import hyphenated, unknown_name

WRONG_RESULT, NOT_REACHED, NOT_CHECKED, SLOWER, NO_CODE = "KP001", "KP002", "KP003", "KP004", "KP005"
_RAISED_BY_THE_PIPELINE = (WRONG_RESULT, NOT_REACHED, NOT_CHECKED, SLOWER, NO_CODE)
# Advice that can win less of a call's time than this is of low severity, whatever its rule says.
WORTH_MENDING = 0.1
_USUAL_SHARE = {"critical": 0.9, "high": 0.3, "medium": WORTH_MENDING, "low": 0.0}


@dataclass(frozen=True)
class Subject:
    """What a rule looks at: a kernel's machine code, a call's launches, or a profile."""

    name: str
    metrics: Mapping[str, Value]
    evidence: Mapping[str, Evidence] = field(default_factory=dict)
    # Of its call's time.
    share: float = 1.0
    # Those of the metrics that a baseline records.
    traits: Mapping[str, Value] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, arch: str, reading: Reading, **more: Value) -> "Subject":
        metrics = {**reading.facts, **with_derived(reading.traits, arch), "kernel": name, **headroom(more), **more}
        return cls(name, metrics, reading.evidence, traits=reading.traits)


def built_in_folder() -> Path:
    """A wheel has the rules inside the package; a checkout has them beside it."""
    package = Path(__file__).parents[1]
    return package / "rules" if (package / "rules").is_dir() else package.parent / "rules"


class Rulebook:
    def __init__(self, folders: Sequence[Path] = (), ignore: Iterable[str] = (), select: Iterable[str] = ()) -> None:
        """With `select`, only those rules are on. `ignore` wins over it."""
        self._rules: dict[str, Rule] = {}
        for folder in (built_in_folder(), *folders):
            self._rules |= _load_folder(folder, replaceable=self._rules, named=folders)
        chosen = self._codes(select) or self._rules.keys()
        self._on = [self._rules[code] for code in sorted(chosen - self._codes(ignore))]
        self.unselected = [rule for code, rule in sorted(self._rules.items()) if code not in chosen]

    def _codes(self, names: Iterable[str]) -> set[str]:
        """Each name is a rule's code or name, or the start of some codes, such as KP5."""
        codes = set()
        for name in names:
            start = name.strip().upper()
            begun = [code for code in self._rules if start.startswith("KP") and code.startswith(start)]
            codes.update(begun or [self.find(name).code])
        return codes

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._on)

    @cached_property
    def metrics_used(self) -> frozenset[str]:
        """By the advice of the rules that are on."""
        return frozenset(name for rule in self if rule.advice for name in rule.advice.metrics)

    def needing(self, metrics: Collection[str]) -> tuple[str, ...]:
        """The codes of the rules whose advice depends on one of these."""
        return tuple(rule.code for rule in self if rule.advice and not rule.advice.when.needs.isdisjoint(metrics))

    def find(self, code_or_name: str) -> Rule:
        known = {hyphenated(key): rule for rule in self._rules.values() for key in (rule.code, rule.name)}
        wanted = hyphenated(code_or_name)
        if wanted not in known:
            hint = unknown_name("rule", code_or_name, known).partition(" Valid:")[0]
            raise ConfigError(f"{hint} `kernelpro rules` lists them all")
        return known[wanted]

    def expecting(self, name: str) -> Rule:
        known = {hyphenated(rule.expect.name): rule for rule in self._rules.values() if rule.expect}
        if hyphenated(name) not in known:
            raise ConfigError(unknown_name("expectation", name, known))
        return known[hyphenated(name)]

    def failure(self, code: str, message: str, **details: Any) -> Finding:
        """A finding of a rule that the pipeline raises itself."""
        return _finding(self._rules[code], message, **{"kind": "failure", **details})

    def advice(self, subject: Subject, bottleneck: str | None) -> list[Finding]:
        """With no profile the class is unknown, and a rule's condition alone decides."""
        metrics = {**subject.metrics, "bottleneck": bottleneck or "unknown"}
        findings = []
        for rule in self:
            applies = not rule.classes or bottleneck is None or bottleneck in rule.classes
            if rule.advice and applies and rule.advice.when.holds(metrics):
                findings.append(_advice(rule, rule.advice, subject, metrics))
        return self._without_superseded(findings)

    def regressions(self, was: Subject, now: Subject) -> list[Finding]:
        sides = {"was": was.metrics, "now": now.metrics}
        metrics = {f"{side}.{name}": value for side, values in sides.items() for name, value in values.items()}
        metrics |= {"kernel": now.name, "arch": now.metrics["arch"]}
        details = {"kind": "regression", "compared": Compared(str(metrics["arch"]), {**was.traits}, {**now.traits})}
        findings = [
            _about(rule, now, rule.regression.message(metrics), was=_shown(rule, was), **details)
            for rule in self
            if rule.regression and rule.regression.when.holds(metrics)
        ]
        return self._without_superseded(findings)

    def unmet(self, name: str, subjects: Sequence[Subject]) -> list[Finding] | None:
        """The findings against an `expect`; None if no subject has the metrics that it needs."""
        rule = self.expecting(name)
        assert rule.expect is not None
        verdicts = [(subject, rule.expect.holds.holds(subject.metrics)) for subject in subjects]
        failing = [subject for subject, holds in verdicts if holds is False]
        if all(holds is None for _, holds in verdicts):
            return None
        if rule.expect.of_any_kernel:
            satisfied = {subject.metrics["arch"] for subject, holds in verdicts if holds}
            failing = [subject for subject in failing if subject.metrics["arch"] not in satisfied]
        return [
            _about(
                rule, subject, f"{subject.name} breaks expect='{name}' on {subject.metrics['arch']}", kind="expectation"
            )
            for subject in failing
        ]

    def waived(self, findings: Iterable[Finding], waivers: Mapping[str, str]) -> list[Finding]:
        reasons = {self.find(name).code: reason for name, reason in waivers.items()}
        return [dataclasses.replace(finding, waived=reasons.get(finding.code, "")) for finding in findings]

    def _without_superseded(self, findings: list[Finding]) -> list[Finding]:
        """Name the cause, and not also each of its symptoms."""

        def explains(cause: Finding, symptom: Finding) -> bool:
            if symptom.code not in self._rules[cause.code].supersedes:
                return False
            # A cause that costs next to nothing does not account for a large symptom.
            return cause.winnable_time is None or 2 * cause.winnable_time >= (symptom.winnable_time or 0)

        return [each for each in findings if not any(explains(cause, each) for cause in findings)] or findings


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """What blocks, then advice by the share of the time that it can win. Where that is unknown, severity stands in."""

    def rank(finding: Finding) -> tuple[bool, bool, float, int, float]:
        known = (finding.winnable_time, finding.winnable_energy, _USUAL_SHARE[finding.severity])
        share = round(next(share for share in known if share is not None), 2)
        severity = SEVERITIES.index(finding.severity)
        return not finding.blocks, finding.severity == "low", -share, severity, -(finding.expected_gain or 1)

    return sorted(dict.fromkeys(findings), key=rank)


def _number(expression: Expression | None, metrics: Mapping[str, Value]) -> float | None:
    try:
        number = float(expression(metrics)) if expression else math.nan
    except (NotEvaluated, TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def _advice(rule: Rule, trigger: Trigger, subject: Subject, metrics: Mapping[str, Value]) -> Finding:
    """A rule's gain is its subject's. The finding's is the whole call's."""
    finding = _about(rule, subject, trigger.message(metrics), winnable_energy=_number(trigger.energy, metrics))
    if (gain := _number(trigger.gain, metrics)) is None:
        return finding
    share = min(subject.share * (1 - 1 / max(gain, 1.0)), 1 - 1e-6)
    severity = rule.severity if share >= WORTH_MENDING else "low"
    return dataclasses.replace(finding, severity=severity, expected_gain=1 / (1 - share), winnable_time=share)


def _rule_files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """With those in its subfolders, except hidden ones and those `seen`."""
    seen.add(folder.resolve())
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise ConfigError(f"{folder}: {error.strerror}; check the setting 'rules'") from None
    for path in paths:
        if path.is_dir():
            yield from () if path.resolve() in seen else _rule_files(path, seen)
        elif path.suffix.lower() in (".yaml", ".yml"):
            yield path


def _load_folder(folder: Path, replaceable: Collection[str], named: Sequence[Path]) -> dict[str, Rule]:
    """A subfolder that the setting has `named` too is loaded in its own turn."""
    paths = list(_rule_files(folder, {each.resolve() for each in named}))
    if not paths:
        raise ConfigError(f"{folder}: no rules (*.yaml) there; check the setting 'rules'")
    rules: dict[str, Rule] = {}
    for path in paths:
        rule = load_rule(path)
        if rule.code in rules:
            raise ConfigError(f"{path}: {rule.code} is also the code of '{rules[rule.code].name}' in {folder}")
        if not (rule.advice or rule.regression or rule.expect or rule.code in (*replaceable, *_RAISED_BY_THE_PIPELINE)):
            raise ConfigError(f"{path}: it would never fire; give it an 'advice', a 'regression' or an 'expect'")
        rules[rule.code] = rule
    return rules


def _finding(rule: Rule, message: str, **details: Any) -> Finding:
    return Finding(rule.code, rule.name, rule.severity, message, rule.fixes, **details)


def _shown(rule: Rule, subject: Subject) -> str:
    return rule.shows(subject.metrics) if rule.shows else ""


def _about(rule: Rule, subject: Subject, message: str, **details: Any) -> Finding:
    evidence = next((subject.evidence[topic] for topic in rule.evidence if topic in subject.evidence), Evidence(""))
    now = ": ".join(filter(None, (_shown(rule, subject), evidence.text)))
    finding = _finding(rule, message, subject=subject.name, location=evidence.location, now=now, **details)
    return dataclasses.replace(finding, help=rule.fixes_for(subject.metrics))
