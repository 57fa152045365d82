"""Settings from pyproject.toml, the command line and the marker. The marker beats a flag, and a flag the file."""

import dataclasses
import math
import os
import re
import shlex
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.wording import hyphenated, unknown_name

TARGETS = ("sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120")
CREDENTIALS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
MAX_FILE_BYTES = 4 << 20
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
BUILT_IN_PROPOSERS = ("tuner", "fusion", "structure", "fixes")
PROPOSERS = (*BUILT_IN_PROPOSERS, "claude", "command")


@dataclass(frozen=True)
class Settings:
    """Everything that applies to one test. docs/reference.md describes each field."""

    target: tuple[str, ...] = ()
    report: str = "reports/kernelpro"
    update: bool = False
    pr: bool = False
    candidate: str | None = None
    against: str | None = None
    rules: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    model: str = "claude-opus-5-6"
    provider: str = "anthropic"
    effort: str = "high"
    price: tuple[float, float] | None = None
    command: tuple[str, ...] = ()
    parallel_requests: int = 3
    run_budget: float | None = None
    run_max_candidates: int | None = None
    run_max_tokens: int | None = None
    run_max_dollars: float | None = None
    ask: int = 0
    tell: bool = False
    isolation: str = "auto"
    max_open_prs: int = 5

    strict: bool = False
    budget: float | None = None
    max_candidates: int = 40
    max_tokens: int = 1_000_000
    max_dollars: float | None = None
    search: str = "tree"
    feedback: str = "diagnoses"
    language: str = "any"
    candidate_timeout: float = 90.0
    min_gain: float = 0.03
    slowdown_threshold: float = 0.05
    proposers: tuple[str, ...] = PROPOSERS
    sanitizer: bool = True
    rtol: float | None = None
    atol: float | None = None
    precision: str | None = None
    waive: Mapping[str, str] = field(default_factory=dict)

    kernels: tuple[str, ...] = ()
    binaries: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    expect: tuple[str, ...] = ()
    reference: Callable[..., Any] | None = None
    optimize: bool = False

    select: tuple[str, ...] = ()
    counters: bool = True
    candidate_memory: float | None = None
    ray_address: str | None = None
    energy: bool = False
    screen_only: bool = False
    stop_early: bool = True
    against_compile: bool | None = None

    @property
    def uses_claude(self) -> bool:
        has_credentials = self.provider != "anthropic" or any(map(os.environ.get, CREDENTIALS))
        return "claude" in self.proposers and has_credentials

    @property
    def uses_command(self) -> bool:
        return "command" in self.proposers and bool(self.command)


def spelt_as_target(text: str) -> str:
    """`sm_90` from any of `SM_90`, `sm90`, `sm_90a`, `90` and `9.0`. Other text only loses its capitals."""
    match = re.fullmatch(r"(?:sm[_-]?)?(\d+)\.?(\d)[af]?", text.strip().lower())
    return f"sm_{match[1]}{match[2]}" if match else text.lower()


def normalise_target(text: str) -> str:
    target = spelt_as_target(text)
    if not target.startswith("sm"):  # the name that is nearest to a card's would be another card's
        raise ValueError(f"unknown target '{text}'; give its architecture, such as sm_90. Valid: {', '.join(TARGETS)}")
    if target not in TARGETS:
        raise ValueError(unknown_name("target", text, TARGETS))
    return target


def _expected(kind: str, value: object) -> ValueError:
    return ValueError(f"expected {kind}, not {repr(value)[:80]}")


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise _expected("true or false", value)
    return value


def _text(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise _expected("a non-empty string", value)
    return str(value)


def _path(value: object) -> str:
    """A shell leaves the ~ of --flag=~/folder as it is."""
    return os.path.expanduser(_text(value))  # noqa: PTH111  Path.expanduser raises for an unknown user


def _texts(value: object) -> tuple[str, ...]:
    return tuple(map(_text, value)) if isinstance(value, list | tuple | set | frozenset) else (_text(value),)


def _number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise _expected("a number, 0 or more", value)
    return float(value)


def _positive(value: object) -> float:
    if not _number(value):
        raise _expected("a number above 0", value)
    return _number(value)


def _count(value: object) -> int:
    if _positive(value) % 1:
        raise _expected("a whole number", value)
    return int(_number(value))


def _fraction(value: object) -> float:
    if _number(value) >= 1:
        raise _expected("a fraction below 1, such as 0.05 for 5%", value)
    return _number(value)


def _choice(kind: str, valid: tuple[str, ...], value: object) -> str:
    if _text(value).lower() not in valid:
        raise ValueError(unknown_name(kind, _text(value), valid))
    return _text(value).lower()


def _precision(value: object) -> str:
    name = str(value).lower().removeprefix("torch.")
    return _choice("precision", PRECISIONS, {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}.get(name, name))


def _targets(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(normalise_target(part) for item in items for part in str(item).split(",")))


def _price(value: object) -> tuple[float, float]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise _expected("[input, output], in dollars for a million tokens", value)
    return _positive(value[0]), _positive(value[1])


def _ray_address(value: object) -> str:
    match = re.fullmatch(r"auto|(?:ray://)?(?:[\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", _text(value).strip())
    if not match or int(match[1] or 0) > 65535:
        raise _expected('"auto", "host:port" or "ray://host:port"', value)
    return match[0]


def _callable(value: object) -> object:
    if not callable(value):
        raise _expected("a callable", value)
    return value


def _waivers(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(isinstance(why, str) and why.strip() for why in value.values()):
        raise _expected('a reason for each rule, such as {"KP104": "the spill is cheaper than a smaller tile"}', value)
    return {_text(rule): why for rule, why in value.items()}


def _expectations(value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [_text(name) if _flag(wanted) else f"no-{name}" for name, wanted in value.items()]
    return tuple(map(hyphenated, _texts(value)))


Readers = dict[str, Callable[[object], object]]
_SHARED: Readers = {
    "strict": _flag,
    "budget": _number,
    "max_candidates": _count,
    "max_tokens": _count,
    "max_dollars": _positive,
    "search": lambda value: _choice("search", ("tree", "greedy"), value),
    "feedback": lambda value: _choice("feedback", ("diagnoses", "raw", "none"), value),
    "language": lambda value: _choice("language", ("any", "triton", "cuda", "cute", "cpp"), value),
    "candidate_timeout": _positive,
    "candidate_memory": _positive,
    "min_gain": _fraction,
    "slowdown_threshold": _fraction,
    "proposers": lambda value: tuple(_choice("proposer", PROPOSERS, name) for name in _texts(value)),
    "sanitizer": _flag,
    "counters": _flag,
    "energy": _flag,
    "screen_only": _flag,
    "stop_early": _flag,
    "against_compile": _flag,
    "rtol": _number,
    "atol": _number,
    "precision": _precision,
    "waive": _waivers,
}
FILE_SETTINGS: Readers = _SHARED | {
    "target": _targets,
    "report": _path,
    "rules": _texts,
    "ignore": _texts,
    "select": _texts,
    "model": _text,
    "provider": lambda value: _choice("provider", ("anthropic", "bedrock", "vertex"), value),
    "effort": lambda value: _choice("effort", ("none", "low", "medium", "high", "xhigh", "max"), value),
    "price": _price,
    "command": lambda value: tuple(shlex.split(_text(value))) if isinstance(value, str) else _texts(value),
    "parallel_requests": _count,
    "run_budget": _positive,
    "run_max_candidates": _count,
    "run_max_tokens": _count,
    "run_max_dollars": _positive,
    "max_open_prs": _count,
    "ray_address": _ray_address,
    "isolation": lambda value: _choice("isolation", ("auto", "bubblewrap", "process"), value),
}
FLAGS: Readers = FILE_SETTINGS | {
    "update": _flag,
    "pr": _flag,
    "ask": _count,
    "tell": _flag,
    "candidate": _path,
    "against": _text,
}
MARKER_OPTIONS: Readers = _SHARED | {
    "kernels": _texts,
    "binaries": _texts,
    "sources": _texts,
    "expect": _expectations,
    "reference": _callable,
    "optimize": _flag,
}


def _why_unknown(kind: str, written: str, readers: Readers) -> str:
    name = written.replace("-", "_")
    homes = (
        (FILE_SETTINGS, "in [tool.kernelpro] of pyproject.toml"),
        (MARKER_OPTIONS, "in the test's marker"),
        (FLAGS, f"on the command line, as --kernelpro-{name}"),
    )
    home = next((home for names, home in homes if name in names), None)
    return f"'{written}' is no {kind}; it belongs {home}" if home else unknown_name(kind, written, readers)


def _overlay(base: Settings, given: Mapping[str, object], readers: Readers, kind: str, where: str) -> Settings:
    changes: dict[str, Any] = {}
    for written, value in given.items():
        name = written.replace("-", "_")
        if name not in readers:
            raise ConfigError(f"{where}: {_why_unknown(kind, written, readers)}")
        if value is None:
            continue
        try:
            changes[name] = readers[name](value)
        except (ValueError, OverflowError) as error:
            raise ConfigError(f"{where}: {kind} '{written}': {error}") from None
    if "waive" in changes:
        changes["waive"] = {**base.waive, **changes["waive"]}
    settings = dataclasses.replace(base, **changes)
    if (settings.max_dollars or settings.run_max_dollars) and not settings.price:
        raise ConfigError(
            f"{where}: a limit in dollars needs the setting price = [input, output], for a million tokens"
        )
    return settings


def _table(document: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        document = document[key] if isinstance(document.get(key), dict) else {}
    return document


def _misnamed_tables(document: dict[str, Any]) -> Iterator[str]:
    """Passed over, such a table would take `strict = true` with it. Deeper down the name is a dependency's."""
    for above in ((), ("tool",), ("tools",), ("tool", "pytest")):
        for key, value in _table(document, *above).items():
            is_ours = re.fullmatch(r"(pytest[-_]?)?kernel[-_]?pro", key, re.IGNORECASE) and isinstance(value, dict)
            if is_ours and (*above, key) != ("tool", "kernelpro"):
                yield ".".join((*above, key))


def from_project(root: Path) -> Settings:
    """The settings in the pyproject.toml of `root`."""
    path = root / "pyproject.toml"
    if not path.is_file():
        return Settings()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        document = tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply; no setting has more than two levels") from None
    if misnamed := next(_misnamed_tables(document), None):
        raise ConfigError(f"{path}: [{misnamed}] would not be read; call it [tool.kernelpro]")
    table = _table(document, "tool").get("kernelpro", {})
    if not isinstance(table, dict):
        raise ConfigError(f"{path}: tool.kernelpro must be a table, written as [tool.kernelpro]")
    return _overlay(Settings(), table, FILE_SETTINGS, "setting", f"{path} [tool.kernelpro]")


def with_flags(base: Settings, flags: Mapping[str, object]) -> Settings:
    return _overlay(base, flags, FLAGS, "flag", "command line")


def with_marker(base: Settings, options: Mapping[str, object], test_id: str) -> Settings:
    return _overlay(base, options, MARKER_OPTIONS, "marker option", test_id)
