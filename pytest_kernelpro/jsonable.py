"""Rebuilding frozen dataclasses from the JSON that `dataclasses.asdict` gives."""

import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")


def from_json(kind: type[T], data: Any) -> T:
    return typing.cast(T, _build(kind, data))


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _build(kind: Any, data: Any) -> Any:
    if data is None or isinstance(data, str | int | float):
        return data
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = _field_types(kind)
        return kind(**{name: _build(fields[name], value) for name, value in data.items()})
    if origin in (types.UnionType, typing.Union):
        return _build(arguments[0], data)
    if origin is tuple:
        return tuple(_build(arguments[0], item) for item in data)
    if origin is dict:
        return {key: _build(arguments[1], value) for key, value in data.items()}
    return data
