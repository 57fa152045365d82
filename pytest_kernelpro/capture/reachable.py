"""What a call can reach through containers and plain objects, such as the tensors of a cache, and may change there."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

# A longer container is data of another kind, such as a vocabulary.
MOST_ITEMS = 10_000
_MACHINERY = sys.stdlib_module_names | {"_pytest", "torch"}
Table = dict[Any, Any] | list[Any]


def _is_plain_object(value: Any) -> bool:
    """Not code, nor a part of Python or pytest, such as a logger, from which all else can be reached."""
    package = type(value).__module__.partition(".")[0]
    if package in _MACHINERY and type(value) is not SimpleNamespace:
        return False
    return not (callable(value) or isinstance(value, torch.Tensor)) and hasattr(value, "__dict__")


def _step(key: Any, position: int, is_attribute: bool) -> str:
    """The same in every process, as the text of a tensor or of most objects is not."""
    return f".{key}" if is_attribute else f"[{key!r}]" if isinstance(key, str | int) else f"[#{position}]"


class Reach:
    """As things are at this moment. Each name is Python for a value, such as `args[1].layers[0].keys`."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.leaves: dict[str, Any] = {}
        # Where each leaf lies, unless that is in a tuple.
        self.places: dict[str, tuple[Table, Any]] = {}
        self.tables: dict[str, Table] = {}
        waiting, seen = list(roots.items()), set()
        for name, value in waiting:
            is_object = not isinstance(value, dict | list | tuple) and _is_plain_object(value)
            table = vars(value) if is_object else value
            if not isinstance(table, dict | list | tuple):
                self.leaves[name] = value
            elif id(table) not in seen and len(table) <= MOST_ITEMS:
                seen.add(id(table))
                items = table.items() if isinstance(table, dict) else enumerate(table)
                named = [(name + _step(key, at, is_object), key, item) for at, (key, item) in enumerate(items)]
                waiting += [(path, item) for path, _, item in named]
                if not isinstance(table, tuple):
                    self.tables[name] = table
                    self.places |= {path: (table, key) for path, key, _ in named}


def _fill(table: Table, contents: Table) -> None:
    if isinstance(table, list):
        if list(map(id, table)) != list(map(id, contents)):
            table[:] = contents
    elif isinstance(contents, dict) and _identities(table) != _identities(contents):  # it may refuse any change
        table.clear()
        table.update(contents)


def _identities(table: dict[Any, Any]) -> list[tuple[int, int]]:
    return [(id(key), id(value)) for key, value in table.items()]


class Snapshot:
    def __init__(self, tables: Iterable[Table]) -> None:
        self._contents = [(table, dict(table) if isinstance(table, dict) else list(table)) for table in tables]

    def _put_back(self) -> None:
        for table, contents in self._contents:
            _fill(table, contents)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """The tables hold what they held when it was taken, and afterwards what they hold now."""
        now = Snapshot([table for table, _ in self._contents])
        self._put_back()
        try:
            yield
        finally:
            now._put_back()


@contextmanager
def holding(values: Iterable[tuple[Table, Any, Any]]) -> Iterator[None]:
    """Each table has that value at that key, and afterwards the one that it has now. The rest is left alone."""

    def is_there(table: Table, key: Any) -> bool:
        return key in table if isinstance(table, dict) else bool(key < len(table))

    def put(values: Iterable[tuple[Table, Any, Any]]) -> None:
        for table, key, value in values:
            if is_there(table, key) and table[key] is not value:
                table[key] = value

    values = [(table, key, value) for table, key, value in values if is_there(table, key)]
    now = [(table, key, table[key]) for table, key, _ in values]
    put(values)
    try:
        yield
    finally:
        put(now)
