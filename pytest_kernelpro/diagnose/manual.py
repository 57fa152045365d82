"""Rules in words: one for `kernelpro explain`, and all of them as docs/rules.md."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping

from pytest_kernelpro.diagnose.rule import Rule
from pytest_kernelpro.metrics import (
    CALL_TRAITS,
    COUNTERS,
    CPU_TRAITS,
    DERIVED,
    LAUNCH_TRAITS,
    OF_A_CALL,
    OF_CODE,
    SASS_TRAITS,
    TIMELINE,
)

_SOURCES = {
    "GPU code": (*SASS_TRAITS, *DERIVED, *OF_CODE),
    "its launches": tuple(LAUNCH_TRAITS),
    "CPU code": tuple(CPU_TRAITS),
    "launch counts": tuple(CALL_TRAITS),
    "a timed call": tuple(OF_A_CALL),
    "the timeline": tuple(TIMELINE),
    "counters": tuple(COUNTERS),
}


def does(rule: Rule) -> str:
    parts = (("advises", rule.advice), ("blocks", rule.regression or not rule.advice))
    return ", ".join(word for word, part in parts if part)


def _needs(rule: Rule) -> str:
    needed = rule.advice.when.needs if rule.advice else frozenset()
    groups = ((source, [name for name in names if name in needed]) for source, names in _SOURCES.items())
    return "; ".join(f"{source} ({', '.join(names)})" for source, names in groups if names)


def _facts(rule: Rule, quote: str = "") -> dict[str, str]:
    advice = rule.advice
    expressions = {
        "Advises when": advice and advice.when,
        "Expected gain": advice and advice.gain,
        "Expected share of energy": advice and advice.energy,
        "Blocks when": rule.regression and rule.regression.when,
    }
    facts = {"Applies to": ", ".join(rule.classes), "Advice needs": _needs(rule)}
    facts |= {label: f"{quote}{expression.text}{quote}" for label, expression in expressions.items() if expression}
    if rule.expect:
        facts["As an expectation"] = f"expect='{rule.expect.name}' requires {quote}{rule.expect.holds.text}{quote}"
    facts["Hides its symptoms"] = ", ".join(rule.supersedes)
    return {label: fact for label, fact in facts.items() if fact}


def _fixes(rule: Rule, escape: Callable[[str], str] = str, quote: str = "") -> Iterator[str]:
    for number, fix in enumerate(rule.fixes, 1):
        condition = f" (if {quote}{rule.conditions[fix].text}{quote})" if fix in rule.conditions else ""
        yield f"{number}. {escape(fix)}{condition}"


def explanation(rule: Rule) -> str:
    parts = [f"{rule.code} {rule.name} ({rule.severity})", textwrap.fill(rule.cause, 100)]
    parts.append("Fixes:\n" + "\n".join(f"  {fix}" for fix in _fixes(rule)))
    parts += [f"Example:\n{textwrap.indent(rule.example, '  ')}"] if rule.example else []
    parts.append("\n".join(f"{label}: {fact}" for label, fact in _facts(rule).items()))
    return "\n\n".join(parts).rstrip()


def _plain(text: str) -> str:
    """Markdown would take __launch_bounds__ for bold type."""
    return text.replace("__", r"\_\_").replace("*", r"\*").replace("<", r"\<")


def _table(title: str, meanings: Mapping[str, str]) -> str:
    rows = "".join(f"\n| `{name}` | {meaning} |" for name, meaning in meanings.items())
    return f"| {title} | Meaning |\n| --- | --- |{rows}"


def _blocks(rules: list[Rule]) -> Iterator[str]:
    yield "# Rules"
    yield "`kernelpro rules --markdown` writes this page from the rules' files."
    rows = (f"| [{r.code}](#{r.code.lower()}-{r.name}) | {r.name} | {r.severity} | {does(r)} |" for r in rules)
    yield "\n".join(["| Code | Name | Severity | It |", "| --- | --- | --- | --- |", *rows])
    for rule in rules:
        yield f"## {rule.code} {rule.name}"
        yield _plain(rule.cause)
        yield "\n".join(_fixes(rule, _plain, "`"))
        yield from [f"```diff\n{rule.example}\n```"] if rule.example else []
        yield "\n".join(f"- {label}: {fact}" for label, fact in _facts(rule, "`").items())
    yield "## Metrics"
    yield "Shares run from 0 to 1. The traits of machine code and the launch counts are those in a baseline."
    yield _table("Of GPU code, beside its traits", OF_CODE)
    yield _table("Of a timed call", OF_A_CALL)
    yield _table("Of its timeline", TIMELINE)
    yield _table("Of one launch, from ncu", COUNTERS)


def reference(rules: Iterable[Rule]) -> str:
    return "\n\n".join(filter(None, _blocks(list(rules))))
