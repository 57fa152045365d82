"""An object of plain settings, such as a model's configuration. Whatever is read of it becomes a condition."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from pytest_kernelpro.structure.graph import Untraceable, is_literal
from pytest_kernelpro.structure.python_text import equality, literal


def _is_setting(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_setting, (*value, *value.values())))
    return is_literal(value)


class Watched:
    def __init__(self, name: str, value: Any, require: Callable[[str], None]) -> None:
        """`name` is Python for the value."""
        if isinstance(value, torch.Tensor) or callable(value) or inspect.ismodule(value) or hasattr(value, "__len__"):
            raise Untraceable(f"it reads {name}, a {type(value).__name__}")
        require(f"type({name}).__qualname__ == {literal(type(value).__qualname__)}")
        object.__setattr__(self, "watched", (name, value, require))

    def __getattribute__(self, attribute: str) -> Any:
        name, value, require = object.__getattribute__(self, "watched")
        if attribute == "__class__":
            return type(value)
        if not hasattr(value, attribute):
            require(f"not hasattr({name}, {literal(attribute)})")
            raise AttributeError(attribute)
        if not _is_setting(found := getattr(value, attribute)):
            return Watched(f"{name}.{attribute}", found, require)
        require(equality(f"{name}.{attribute}", found))
        return found

    def __setattr__(self, attribute: str, _: Any) -> None:
        raise Untraceable(f"it sets {object.__getattribute__(self, 'watched')[0]}.{attribute}")

    def __eq__(self, other: object) -> bool:
        raise Untraceable(f"it compares {object.__getattribute__(self, 'watched')[0]}")

    def __hash__(self) -> int:
        raise Untraceable(f"it looks up {object.__getattribute__(self, 'watched')[0]}")
