"""Rebuilding frozen dataclasses from the JSON that `dataclasses.asdict` gives."""

import dataclasses
import functools
import types
import typing
from typing import Any, Literal, TypeVar

T = TypeVar("T")
# JSON has one kind of number.
_WRITTEN_AS: dict[Any, Any] = {
    str: str,
    int: int | float,
    float: int | float,
    bool: int,
    tuple: list | tuple,
    dict: dict,
}


def from_json(kind: type[T], data: Any) -> T:
    """Raises TypeError, naming the field, for data of another shape."""
    return typing.cast(T, _build(kind, data, kind.__name__))


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _build(kind: Any, data: Any, place: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return data if data is None or type(data) in arguments else _build(arguments[0], data, place)
    is_record = isinstance(kind, type) and dataclasses.is_dataclass(kind)
    written_as = dict if is_record else _WRITTEN_AS.get(origin or kind, object)
    if not isinstance(data, written_as) or (origin is Literal and data not in arguments):
        raise TypeError(f"'{place}' cannot be {repr(data)[:40]}")
    if is_record:
        fields = _field_types(kind)
        return kind(**{name: _build(fields[name], value, name) for name, value in data.items()})
    if origin is tuple:
        kinds = arguments[:1] * len(data) if arguments[-1] is ... else arguments
        return tuple(_build(kind, item, place) for kind, item in zip(kinds, data, strict=True))
    if origin is dict:
        return {key: _build(arguments[1], value, key) for key, value in data.items()}
    return data
