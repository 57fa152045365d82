"""JSON in which each record is stored once, under a digest of itself, and each line stands alone.

No line depends on its neighbours, not even for a comma. So keeping the lines of both sides of a conflict, as git's
union driver does, is always a valid merge.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pytest_kernelpro.gate.entry import digest
from pytest_kernelpro.gate.stored_values import Members, refuse_repeats, typed

Record = list[Any] | dict[str, Any]
_ID_LENGTH = 5
# Of a line's value. With its key, a line stays within 120 columns.
WIDTH = 104


class Missing(Exception):
    """A merge has removed the record, or part of it, or has left two under one id."""


class Section:
    """The records of one kind."""

    def __init__(self) -> None:
        self._records: dict[str, Record] = {}

    def add(self, record: Record) -> str:
        """Its id, which is longer than usual only if another record has the usual one."""
        whole = digest(record)
        ids = (whole[:length] for length in range(_ID_LENGTH, len(whole) + 1))
        return next(key for key in ids if self._records.setdefault(key, record) == record)

    def __getitem__(self, key: str) -> Record:
        if key not in self._records:
            raise Missing(key)
        return self._records[key]

    def rows(self) -> Iterator[tuple[str, Any]]:
        for key, record in sorted(self._records.items()):
            parts = _split(record)
            for number, part in enumerate(parts, 1):
                yield f"{key} {number}/{len(parts)}" if len(parts) > 1 else key, part

    @classmethod
    def read(cls, data: Any, kind: type, name: str) -> "Section":
        found: dict[str, dict[tuple[int, int], list[Any]]] = {}
        for label, part in rows_of(data, name):
            if not (match := re.fullmatch(r"(\w+)(?: (\d{1,6})/(\d{1,6}))?", label)):
                raise ValueError(f"at '{name}': expected an id, not '{label[:40]}'")
            versions = found.setdefault(match[1], {}).setdefault((int(match[2] or 1), int(match[3] or 1)), [])
            refuse_repeats(part)  # a merge repeats whole lines, and never a key within one
            if typed(part, kind, f"{name} > {label}") not in versions:
                versions.append(part)
        section = cls()
        for key, parts in found.items():
            places = [(number, len(parts)) for number in range(1, len(parts) + 1)]
            if all(len(parts.get(place, ())) == 1 for place in places):
                items = [item for place in places for item in _items(parts[place][0])]
                refuse_repeats(Members(items) if kind is dict else items)
                section._records[key] = kind(items)
        return section


def rows_of(data: Any, name: str) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in typed(data, dict, name).pairs if key]


def _items(record: Record) -> Iterable[Any]:
    return record.items() if isinstance(record, dict) else record


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _split(record: Record) -> list[Record]:
    parts: list[list[Any]] = [[]]
    for item in _items(record):
        if parts[-1] and len(_json(type(record)([*parts[-1], item]))) > WIDTH:
            parts.append([])
        parts[-1].append(item)
    return [type(record)(part) for part in parts]


def lay_out(version: int, sections: Mapping[str, Iterable[tuple[str, Any]]]) -> str:
    """Four fixed lines lie between sections, because git joins conflicts that are any closer."""
    blocks = (
        f'"{name}": {{\n' + "".join(f"{_json(key)}: {_json(value)},\n" for key, value in rows) + '"": null\n}'
        for name, rows in sections.items()
    )
    return f'{{\n"format": {version},\n\n' + ",\n\n".join(blocks) + "\n}\n"
