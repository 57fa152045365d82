"""The baseline file: `__kernelpro__/test_x.json` beside `test_x.py`."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.gate import format_1, format_2
from pytest_kernelpro.gate.entry import READER, READER_VERSION, UNSETTLED, Baseline, Entry, Form, Recorded, entry_of
from pytest_kernelpro.gate.stored_values import Members, typed
from pytest_kernelpro.storage import locked, remove_drafts, write_atomically

__all__ = ["READER", "READER_VERSION", "Baseline", "Entry", "Form", "Recorded", "entry_of"]

FORMAT = 2
FOLDER = "__kernelpro__"
MAX_BYTES, MAX_DEPTH = 64 << 20, 64
_REMEDY = "Restore it from version control, or delete it and record it again with --kernelpro-update"


def path_for(test_file: Path) -> Path:
    return test_file.parent / FOLDER / f"{test_file.stem}.json"


def load(path: Path) -> Baseline:
    """Empty if there is no such file."""
    return _read(path)[0]


def loads(text: str) -> Baseline:
    """Of a text that this program wrote."""
    return _parse(text.encode(errors="surrogateescape"))[0]


def _read(path: Path) -> tuple[Baseline, int]:
    """With its format."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        return _parse(path.read_bytes())
    except FileNotFoundError:
        return {}, FORMAT
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}:{error.lineno}: not valid JSON: {error.msg}. {_REMEDY}") from None
    except _Unreadable as error:
        raise ConfigError(f"{path}{error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested more than {MAX_DEPTH} deep. {_REMEDY}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {error}. {_REMEDY}") from None


class _Unreadable(Exception):
    """Has a remedy of its own."""


def _parse(data: bytes) -> tuple[Baseline, int]:
    if marker := re.search(rb"^(<{7}|={7}|>{7})", data, re.MULTILINE):
        line = data.count(b"\n", 0, marker.start()) + 1
        raise _Unreadable(f":{line}: unresolved merge conflict. Keep either side, then run with --kernelpro-update")
    top = typed(json.loads(data, object_pairs_hook=Members), dict, "the file")
    _limit_depth(top)
    version = typed(top.get("format"), int, "format")
    if version > FORMAT:
        raise _Unreadable(f": format {version} is newer than this release reads ({FORMAT}). Upgrade pytest-kernelpro")
    return format_2.parse(top) if version == 2 else format_1.parse(top), version


def _limit_depth(top: dict[str, Any]) -> None:
    level: list[Any] = [top]
    for _ in range(MAX_DEPTH):
        items = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise RecursionError


def dumps(baseline: Baseline, version: int = 1) -> str:
    """In the format that every release reads, unless another is asked for."""
    return format_2.dumps(baseline) if version == 2 else format_1.dumps(baseline)


def merge_into(
    test_file: Path,
    updates: Baseline,
    defined: Collection[str] | None = (),
    *,
    revise: Callable[[Baseline], Baseline] = dict,
    keep_format: bool = False,
) -> bool:
    """Replace these tests' entries, and keep all others whose test still exists. True if the file changed.

    `defined` are the names in the imported file, where a generated test shows even if it did not run; None if the file
    was not imported. `revise` changes what is stored first, under the same lock.
    """
    path = path_for(test_file)
    with locked(path.parent):
        remove_drafts(path)
        stored, version = _read(path)
        before = dumps(stored, version)
        stored = revise(stored)
        for test, entries in updates.items():
            stored[test] = {arch: entry for arch, entry in stored.get(test, {}).items() if arch != UNSETTLED} | entries
        if defined is not None:
            stored = _still_defined(stored, updates, defined, test_file.read_text(errors="replace"))
        after = dumps(stored, version if keep_format else FORMAT)
        old = path.read_bytes() if path.exists() else b""
        if after == dumps({}, FORMAT) and not keep_format:
            path.unlink(missing_ok=True)
            return bool(old)
        # A merge leaves lines out of order, and records that nothing uses.
        is_tidy = keep_format or old.replace(b"\r\n", b"\n") == after.encode(errors="surrogateescape")
        if after == before and is_tidy:
            return False
        write_atomically(path, after.replace("\n", "\r\n") if b"\r\n" in old else after)
        return True


def let_git_merge(folder: Path) -> None:
    """Have git keep the lines of both sides, in a folder that holds baselines. The user's own attributes stay."""
    if any(folder.glob("*.json")) and not (folder / ".gitattributes").exists():
        write_atomically(folder / ".gitattributes", "*.json merge=union\n")


def _still_defined(stored: Baseline, updates: Baseline, defined: Collection[str], source: str) -> Baseline:
    # An inherited or generated test has no name in the file, so nothing is dropped where one may be.
    if not all(_is_named_in(test, source) for test in updates):
        return stored
    return {test: each for test, each in stored.items() if _outermost(test) in defined or _is_named_in(test, source)}


def _outermost(test: str) -> str:
    """Its class, or else its function: a method may be inherited."""
    return test.partition("[")[0].partition("::")[0]


def _is_named_in(test: str, source: str) -> bool:
    return "import *" in source or bool(re.search(rf"\b{re.escape(_outermost(test))}\b", source))
