"""Checking the values of a baseline file. Each function raises ValueError, naming the place."""

import json
from collections.abc import Collection, Mapping
from typing import Any, cast, get_args

from pytest_kernelpro.model import Origin, Value
from pytest_kernelpro.target import Target

_WORDS = {dict: "an object", list: "a list", int: "a whole number", str: "a string", bool: "true or false"}


class Members(dict[str, Any]):
    """A JSON object that also keeps each value of a repeated key."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def refuse_repeats(value: Any) -> None:
    """As a merge that keeps both sides leaves them."""
    for key, item in getattr(value, "pairs", ()):
        if item != value[key]:
            raise ValueError(f"'{key}' occurs twice, with different values")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        refuse_repeats(item)


def typed(value: Any, kind: type, place: str) -> Any:
    if (dict if isinstance(value, dict) else type(value)) is not kind:
        raise ValueError(f"at '{place}': expected {_WORDS.get(kind, 'a number')}, not {json.dumps(value)[:40]}")
    return value


def only_keys(data: Mapping[str, Any], known: Collection[str], place: str) -> None:
    if unknown := sorted(data.keys() - set(known)):
        raise ValueError(f"at '{place}': unknown key '{unknown[0]}'")


def architecture(name: Any, place: str) -> str:
    target = Target.as_typed(typed(name, str, place))
    if target.vendor is None:
        raise ValueError(f"at '{place}': expected an architecture such as sm_90 or x86_64")
    return target.name


def origin(value: Any, place: str) -> Origin:
    if value not in get_args(Origin):
        raise ValueError(f"at '{place} > origin': expected one of {', '.join(get_args(Origin))}")
    return cast(Origin, value)


def traits(
    given: Mapping[str, Any], defaults: Mapping[str, Value], read: Collection[str], place: str
) -> dict[str, Value]:
    """A trait that is not given has its default if the file's writer has `read` it, and is unknown otherwise."""
    if unknown := sorted(given.keys() - defaults.keys()):
        raise ValueError(f"at '{place}': unknown trait '{unknown[0]}'; if a later release wrote it, upgrade")
    return {
        name: typed(given.get(name, default), type(default), f"{place} > {name}")
        for name, default in defaults.items()
        if name in given or name in read
    }


def signature(value: Any, place: str) -> dict[str, Any]:
    typed(typed(value, dict, f"{place} > signature").get("function"), str, f"{place} > signature > function")
    typed(value.get("arguments"), dict, f"{place} > signature > arguments")
    return dict(value)
