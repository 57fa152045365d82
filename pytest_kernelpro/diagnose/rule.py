"""One rule, and how it is read from its YAML file."""

import re
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pytest_kernelpro.diagnose.expression import Expression, Template
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.metrics import IN_A_BASELINE, NAMES
from pytest_kernelpro.model import Bottleneck, Severity, Value
from pytest_kernelpro.wording import unknown_name

T = TypeVar("T")

MAX_RULE_BYTES = 64 << 10
SEVERITIES: tuple[Severity, ...] = typing.get_args(Severity)
_KEYS = ("code", "name", "severity", "cause", "fixes", "example", "classes", "supersedes", "shows", "evidence")
_SECTIONS = {
    "advice": ("when", "message", "gain", "energy"),
    "regression": ("when", "message"),
    "expect": ("name", "holds", "of"),
}
_BOTH_SIDES = frozenset({"kernel", "arch", *(f"{side}.{name}" for side in ("was", "now") for name in NAMES)})
_IN_A_BASELINE = frozenset({"kernel", "arch", *IN_A_BASELINE})


@dataclass(frozen=True)
class Trigger:
    when: Expression
    message: Template
    # The speed-up that the fix should bring.
    gain: Expression | None = None
    # The share of the launch's energy that it should save.
    energy: Expression | None = None

    @property
    def metrics(self) -> set[str]:
        return set().union(*(part.metrics for part in (self.when, self.message, self.gain, self.energy) if part))


@dataclass(frozen=True)
class Expectation:
    name: str
    holds: Expression
    of_any_kernel: bool


@dataclass(frozen=True)
class Rule:
    code: str
    name: str
    severity: Severity
    cause: str
    fixes: tuple[str, ...]
    example: str
    classes: tuple[str, ...]
    supersedes: tuple[str, ...]
    shows: Template | None
    evidence: tuple[str, ...]
    advice: Trigger | None
    regression: Trigger | None
    expect: Expectation | None
    # For each fix that is a cure only in some cases: when it is.
    conditions: dict[str, Expression] = field(default_factory=dict, compare=False)

    def fixes_for(self, metrics: Mapping[str, Value]) -> tuple[str, ...]:
        """First those that the evidence points to, and none that it rules out."""
        verdicts = {fix: self.conditions[fix].holds(metrics) if fix in self.conditions else None for fix in self.fixes}
        return tuple(fix for wanted in (True, None) for fix in self.fixes if verdicts[fix] is wanted) or self.fixes


class _Section:
    """A YAML mapping that knows the line of each of its values."""

    def __init__(self, path: Path, node: Any, keys: Collection[str]) -> None:
        self._path, self._node = path, node
        self._values: dict[str, Any] = {}
        if node is None or node.id != "mapping":
            raise self._error(node, f"expected a mapping with keys such as {', '.join(list(keys)[:3])}")
        for key, value in node.value:
            name = str(key.value).lower() if key.id == "scalar" else "?"
            if name not in keys:
                raise self._error(key, unknown_name("key", name, keys))
            if name in self._values:
                raise self._error(key, f"'{name}' is given twice")
            self._values[name] = value

    def _error(self, node: Any, cause: str) -> ConfigError:
        return ConfigError(f"{self._path}:{node.start_mark.line + 1 if node else 1}: {cause}")

    def _convert(self, key: str, node: Any, convert: Callable[[str], T]) -> T:
        if node.id != "scalar" or not node.value.strip():
            raise self._error(node, f"'{key}' must be text")
        try:
            return convert(node.value.strip())
        except ValueError as error:
            raise self._error(node, f"'{key}': {error}") from None

    def required(self, key: str, convert: Callable[[str], T]) -> T:
        if key not in self._values:
            raise self._error(self._node, f"'{key}' is missing")
        return self._convert(key, self._values[key], convert)

    def optional(self, key: str, convert: Callable[[str], T]) -> T | None:
        return self.required(key, convert) if key in self._values else None

    def _items(self, key: str, *, required: bool) -> list[Any]:
        node = self._values.get(key)
        items = [] if node is None else node.value if node.id == "sequence" else [node]
        if required and not items:
            raise self._error(node or self._node, f"'{key}' is missing")
        return items

    def several(self, key: str, convert: Callable[[str], T], *, required: bool = False) -> tuple[T, ...]:
        return tuple(self._convert(key, item, convert) for item in self._items(key, required=required))

    def fixes(self) -> dict[str, Expression | None]:
        """Each is a text, or a mapping with the text as `do` and its condition as `when`."""
        found: dict[str, Expression | None] = {}
        for item in self._items("fixes", required=True):
            if item.id == "mapping" and {str(key.value).lower() for key, _ in item.value} & {"do", "when"}:
                fix = _Section(self._path, item, ("do", "when"))
                found[fix.required("do", _prose)] = fix.required("when", lambda text: Expression(text, NAMES))
            else:
                found[self._convert("fixes", item, _prose)] = None
        return found

    def section(self, key: str) -> "_Section | None":
        return _Section(self._path, self._values[key], _SECTIONS[key]) if key in self._values else None


def _code(text: str) -> str:
    if not re.fullmatch(r"KP\d{3}", text.upper()):
        raise ValueError(f"expected KP and three digits, not '{text}'")
    return text.upper()


def _one_of(kind: str, valid: tuple[str, ...]) -> Callable[[str], Any]:
    def convert(text: str) -> str:
        if text.lower() not in valid:
            raise ValueError(unknown_name(kind, text, valid))
        return text.lower()

    return convert


def _prose(text: str) -> str:
    return " ".join(text.split())


def _over_a_baseline(text: str, names: Collection[str]) -> Expression:
    condition = Expression(text, names)
    if missing := sorted(name for name in condition.needs if name.rpartition(".")[2] not in _IN_A_BASELINE):
        raise ValueError(
            f"'{missing[0]}' is in no baseline, so this would never block; "
            "a regression compares the traits of machine code and the launch counts"
        )
    return condition


def _trigger(
    section: _Section | None, names: Collection[str], condition: Callable[..., Expression] = Expression
) -> Trigger | None:
    if section is None:
        return None
    return Trigger(
        section.required("when", lambda text: condition(text, names)),
        section.required("message", lambda text: Template(text, names)),
        section.optional("gain", lambda text: Expression(text, names)),
        section.optional("energy", lambda text: Expression(text, names)),
    )


def _expectation(section: _Section | None) -> Expectation | None:
    if section is None:
        return None
    holds = section.required("holds", lambda text: Expression(text, NAMES))
    return Expectation(
        section.required("name", str.lower), holds, section.optional("of", _one_of("value", ("any", "every"))) == "any"
    )


def _compose(path: Path) -> Any:
    import yaml

    try:
        if path.stat().st_size > MAX_RULE_BYTES:
            raise ConfigError(f"{path}: a rule may be at most {MAX_RULE_BYTES >> 10} KiB")
        data = path.read_bytes()
        # The C loader is ten times faster, but overflows its stack on deep nesting.
        shallow = sum(map(data.count, (b"[", b"{", b"- ", b"? "))) < 200
        return yaml.compose(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader) if shallow else yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        starts_with_a_field = re.match(rb"\s*\w+: +\{", b"".join(data.splitlines()[line : line + 1]))
        hint = "; put text that begins with { in quotes" if starts_with_a_field else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise ConfigError(f"{path}:{line + 1}: {cause}{hint}") from None
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"{path}: {_prose(str(error))}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply; a rule has two levels") from None


def load_rule(path: Path) -> Rule:
    top = _Section(path, _compose(path), (*_KEYS, *_SECTIONS))
    return Rule(
        code=top.required("code", _code),
        name=top.required("name", str.lower),
        severity=top.required("severity", _one_of("severity", SEVERITIES)),
        cause=top.required("cause", _prose),
        fixes=tuple(fixes := top.fixes()),
        conditions={fix: condition for fix, condition in fixes.items() if condition},
        example=top.optional("example", str) or "",
        classes=top.several("classes", _one_of("class", typing.get_args(Bottleneck))),
        supersedes=top.several("supersedes", _code),
        shows=top.optional("shows", lambda text: Template(text, NAMES)),
        evidence=top.several("evidence", str),
        advice=_trigger(top.section("advice"), NAMES),
        regression=_trigger(top.section("regression"), _BOTH_SIDES, _over_a_baseline),
        expect=_expectation(top.section("expect")),
    )
