"""Readers of a setting's value. Each raises ValueError, saying what it expected."""

import functools
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping

from pytest_kernelpro.target import GPUS, Target
from pytest_kernelpro.wording import hyphenated, unknown_name

TARGETS = tuple(GPUS)
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")


def spelt_as_target(text: str) -> str:
    return Target.as_typed(text).name


def normalise_target(text: str) -> str:
    target = spelt_as_target(text)
    if not target.startswith(("sm", "gfx")):  # the name that is nearest to a card's would be another card's
        raise ValueError(f"unknown target '{text}'; give its architecture, such as sm_90. Valid: {', '.join(TARGETS)}")
    if target not in TARGETS:
        raise ValueError(unknown_name("target", text, TARGETS))
    return target


def _expected(kind: str, value: object) -> ValueError:
    return ValueError(f"expected {kind}, not {repr(value)[:80]}")


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise _expected("true or false", value)
    return value


def text(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise _expected("a non-empty string", value)
    return str(value)


def path(value: object) -> str:
    """A shell leaves the ~ of --flag=~/folder as it is."""
    return os.path.expanduser(text(value))  # noqa: PTH111  Path.expanduser raises for an unknown user


def texts(value: object) -> tuple[str, ...]:
    return tuple(map(text, value)) if isinstance(value, list | tuple | set | frozenset) else (text(value),)


def number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise _expected("a number, 0 or more", value)
    return float(value)


def positive(value: object) -> float:
    if not number(value):
        raise _expected("a number above 0", value)
    return number(value)


def count(value: object) -> int:
    if positive(value) % 1:
        raise _expected("a whole number", value)
    return int(number(value))


def fraction(value: object) -> float:
    if number(value) >= 1:
        raise _expected("a fraction below 1, such as 0.05 for 5%", value)
    return number(value)


def _chosen(kind: str, valid: tuple[str, ...], value: object) -> str:
    if text(value).lower() not in valid:
        raise ValueError(unknown_name(kind, text(value), valid))
    return text(value).lower()


def precision(value: object) -> str:
    name = str(value).lower().removeprefix("torch.")
    return _chosen("precision", PRECISIONS, {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}.get(name, name))


def targets(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(normalise_target(part) for item in items for part in str(item).split(",")))


def price(value: object) -> tuple[float, float]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise _expected("[input, output], in dollars for a million tokens", value)
    return positive(value[0]), positive(value[1])


def ray_address(value: object) -> str:
    match = re.fullmatch(r"auto|(?:ray://)?(?:[\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", text(value).strip())
    if not match or int(match[1] or 0) > 65535:
        raise _expected('"auto", "host:port" or "ray://host:port"', value)
    return match[0]


def function(value: object) -> object:
    if not callable(value):
        raise _expected("a callable", value)
    return value


def waivers(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(isinstance(why, str) and why.strip() for why in value.values()):
        raise _expected('a reason for each rule, such as {"KP104": "the spill is cheaper than a smaller tile"}', value)
    return {text(rule): why for rule, why in value.items()}


def expectations(value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [text(name) if flag(wanted) else f"no-{name}" for name, wanted in value.items()]
    return tuple(map(hyphenated, texts(value)))


def one_of(kind: str, *valid: str) -> Callable[[object], str]:
    return functools.partial(_chosen, kind, valid)


def some_of(kind: str, *valid: str) -> Callable[[object], tuple[str, ...]]:
    return lambda value: tuple(_chosen(kind, valid, hyphenated(name)) for name in texts(value))


def command(value: object) -> tuple[str, ...]:
    return tuple(shlex.split(text(value))) if isinstance(value, str) else texts(value)
