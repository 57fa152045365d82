"""Rebuilding frozen dataclasses from the JSON that `dataclasses.asdict` gives."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

T = TypeVar("T")
# Given the data, and the name of its field for an error.
_Builder = Callable[[Any, str], Any]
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
    """Raises TypeError, naming the field, for data of another shape. Fields that a later release added are dropped."""
    return typing.cast(T, _builder(typing.cast(Any, kind))(data, kind.__name__))


@functools.cache
def _builder(kind: Any) -> _Builder:
    """Made once for each type, since every test's result passes through here."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        first = _builder(next(option for option in arguments if option is not types.NoneType))
        return lambda data, place: data if data is None or type(data) in arguments else first(data, place)
    written_as = dict if dataclasses.is_dataclass(kind) else _WRITTEN_AS.get(origin or kind, object)
    convert = _converter(kind, origin, arguments)

    def build(data: Any, place: str) -> Any:
        if not isinstance(data, written_as) or (origin is Literal and data not in arguments):
            raise TypeError(f"'{place}' cannot be {repr(data)[:40]}")
        return convert(data, place) if convert else data

    return build


def _converter(kind: Any, origin: Any, arguments: tuple[Any, ...]) -> _Builder | None:
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {name: _builder(field) for name, field in typing.get_type_hints(kind).items()}
        return lambda data, _: kind(**{name: fields[name](data[name], name) for name in data if name in fields})
    parts = [_builder(argument) for argument in arguments if argument is not ...] if origin in (tuple, dict) else []
    if origin is dict:
        return lambda data, _: {key: parts[1](value, key) for key, value in data.items()}
    if origin is tuple and arguments[-1] is ...:
        return lambda data, place: tuple(parts[0](item, place) for item in data)
    if origin is tuple:
        return lambda data, place: tuple(part(item, place) for part, item in zip(parts, data, strict=True))
    return None
