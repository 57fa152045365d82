"""Lists and tables that a traced function reaches. A patch would not repeat a change to one of them."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pytest_kernelpro.structure.graph import Untraceable

_Value = TypeVar("_Value")


def _contents(value: Any) -> str:
    return repr(dict(value) if isinstance(value, Mapping) else value)


class Containers:
    def __init__(self) -> None:
        self._noted: list[tuple[str, Any, str]] = []

    def noted(self, name: str, value: _Value) -> _Value:
        if isinstance(value, Mapping | list | tuple):
            self._noted.append((name, value, _contents(value)))
        return value

    def check(self) -> None:
        for name, value, before in self._noted:
            if _contents(value) != before:
                raise Untraceable(f"it changes {name}")
