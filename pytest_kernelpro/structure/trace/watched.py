"""A plain object, such as a configuration or a cache of tensors. Whatever is read of it becomes a condition."""

import functools
import inspect
from collections.abc import Iterator
from types import MethodType
from typing import Any, Protocol

import torch

from pytest_kernelpro.structure.graph import Untraceable, is_literal
from pytest_kernelpro.structure.python_text import equality, literal
from pytest_kernelpro.structure.trace.global_names import has_a_name_of_its_own


class Reader(Protocol):
    """What notes the reads. Each `name` is Python for the value."""

    # The whole numbers by which items were looked up.
    keys: set[int]

    def require_that(self, condition: str) -> None: ...

    def held_setting(self, name: str, value: Any) -> Any: ...

    def held_tensor(self, name: str, tensor: torch.Tensor) -> Any: ...

    def held_code(self, name: str, code: Any) -> None: ...


class FreeKey:
    """A whole number that may only pick an item, as a layer's index does in a cache. So the patch serves any layer."""

    def __init__(self, name: str, value: int) -> None:
        self.name, self.value = name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def _refuse(self, *_: Any) -> Any:
        raise Untraceable(f"it uses {self.name} as more than a key")

    __eq__ = __hash__ = __bool__ = __repr__ = __format__ = _refuse


def _is_setting(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_setting, (*value, *value.values())))
    return is_literal(value)


def stand_in(name: str, value: Any, reader: Reader) -> Any:
    if _is_setting(value):
        reader.require_that(equality(name, value))
        return reader.held_setting(name, value)
    if isinstance(value, torch.Tensor):
        return reader.held_tensor(name, value)
    if type(value) is functools.partial:
        return _partial(name, value, reader)
    is_an_operator = inspect.isroutine(value) and str(getattr(value, "__module__", "")).startswith("torch")
    if inspect.isclass(value) or inspect.isfunction(value) or (is_an_operator and not inspect.ismethod(value)):
        if not has_a_name_of_its_own(value):
            raise Untraceable(f"it uses {name}, which a guard could not tell from another {value.__qualname__}")
        reader.held_code(name, value)
        return value
    return Watched(name, value, reader)


def _partial(name: str, value: functools.partial[Any], reader: Reader) -> Any:
    reader.held_code(f"type({name})", functools.partial)
    reader.require_that(f"list({name}.keywords) == {literal(list(value.keywords))}")
    keywords = Watched(f"{name}.keywords", value.keywords, reader)
    function, args = (stand_in(f"{name}.{part}", getattr(value, part), reader) for part in ("func", "args"))
    return functools.partial(function, *args, **{key: keywords[key] for key in value.keywords})


def _parts(watched: "Watched") -> tuple[str, Any, Reader]:
    return object.__getattribute__(watched, "watched")  # type: ignore[no-any-return]


def _own_code(watched: "Watched", attribute: str) -> Any:
    """A method or a property of its class, bound to the stand-in so that its reads are seen too. Else None."""
    name, value, reader = _parts(watched)
    found = inspect.getattr_static(type(value), attribute, None)
    if isinstance(found, property) and inspect.isfunction(found.fget):
        reader.held_code(f"type({name}).{attribute}.fget", found.fget)
        return MethodType(found.fget, watched)
    if inspect.isfunction(found) and attribute not in getattr(value, "__dict__", ()):
        reader.held_code(f"{name}.{attribute}.__func__", found)
        reader.require_that(f"{name}.{attribute}.__self__ is {name}")
        return lambda: MethodType(found, watched)
    return None


class Watched:
    def __init__(self, name: str, value: Any, reader: Reader) -> None:
        """`name` is Python for the value."""
        if isinstance(value, torch.Tensor) or callable(value) or inspect.ismodule(value):
            raise Untraceable(f"it reads {name}, a {type(value).__name__}")
        reader.require_that(f"type({name}).__qualname__ == {literal(type(value).__qualname__)}")
        object.__setattr__(self, "watched", (name, value, reader))

    def __getattribute__(self, attribute: str) -> Any:
        name, value, reader = _parts(self)
        if attribute == "__class__":
            return type(value)
        if read := _own_code(self, attribute):
            return read()
        if not hasattr(value, attribute):
            reader.require_that(f"not hasattr({name}, {literal(attribute)})")
            raise AttributeError(attribute)
        return stand_in(f"{name}.{attribute}", getattr(value, attribute), reader)

    def __len__(self) -> int:
        name, value, reader = _parts(self)
        if type(value) not in (list, tuple, dict):
            return self.__len__()
        reader.require_that(f"len({name}) == {len(value)}")
        return len(value)

    def __bool__(self) -> bool:
        value = _parts(self)[1]
        if hasattr(value, "__bool__"):
            return self.__bool__()
        return not hasattr(value, "__len__") or len(self) > 0

    def __getitem__(self, key: Any) -> Any:
        name, value, reader = _parts(self)
        if type(value) not in (list, tuple, dict):
            return self.__getitem__(key)
        if type(key) not in (int, str, FreeKey):
            raise Untraceable(f"it looks in {name} for a {type(key).__name__}")
        text, key = (key.name, key.value) if type(key) is FreeKey else (literal(key), key)
        try:
            item = value[key]
        except LookupError:
            raise Untraceable(f"it looks for {name}[{text}], which is not there") from None
        reader.keys |= {key} if type(key) is int else set()
        return stand_in(f"{name}[{text}]", item, reader)

    def __iter__(self) -> Iterator[Any]:
        name, value, _ = _parts(self)
        if type(value) not in (list, tuple):
            raise Untraceable(f"it loops over {name}, a {type(value).__name__}")
        return (self[at] for at in range(len(self)))

    def __setattr__(self, attribute: str, _: Any) -> None:
        raise Untraceable(f"it sets {_parts(self)[0]}.{attribute}")

    def __eq__(self, other: object) -> bool:
        raise Untraceable(f"it compares {_parts(self)[0]}")

    def __hash__(self) -> int:
        raise Untraceable(f"it looks up {_parts(self)[0]}")
