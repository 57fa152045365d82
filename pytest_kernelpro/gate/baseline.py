"""The baseline file: `__kernelpro__/test_x.json` beside `test_x.py`."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.metrics import CALL_TRAITS, default_traits
from pytest_kernelpro.model import CallLaunches, Kernel, Origin, Value
from pytest_kernelpro.storage import locked, remove_drafts, write_atomically
from pytest_kernelpro.target import Target

FORMAT = 1
FOLDER = "__kernelpro__"
# In the toolchain of CPU code: which functions of a built file were listed. The first release wrote none.
READER, READER_VERSION = "reader", "2"
MAX_BYTES, MAX_DEPTH = 64 << 20, 64
_REMEDY = "Restore it from version control, or delete it and record it again with --kernelpro-update"


@dataclass(frozen=True)
class Form:
    traits: dict[str, Value]
    signature: dict[str, Any] | None = None


@dataclass(frozen=True)
class Recorded:
    """One kernel: how many ways it was compiled, and the distinct forms among them."""

    origin: Origin
    builds: int
    forms: tuple[Form, ...]


@dataclass(frozen=True)
class Entry:
    """One test on one architecture."""

    kernels: dict[str, Recorded] = field(default_factory=dict)
    calls: dict[str, dict[str, Value]] = field(default_factory=dict)
    toolchain: dict[str, str] = field(default_factory=dict)
    # What was not compared when it was recorded, as `gaps.as_stored` gives it.
    gaps: tuple[str, ...] = ()


# By test, then by architecture.
Baseline = dict[str, dict[str, Entry]]


def path_for(test_file: Path) -> Path:
    return test_file.parent / FOLDER / f"{test_file.stem}.json"


def entry_of(kernels: Iterable[Kernel], calls: Iterable[CallLaunches], toolchain: dict[str, str]) -> Entry:
    recorded: dict[str, Recorded] = {}
    for kernel in kernels:
        before = recorded.get(kernel.name, Recorded(kernel.origin, 0, ()))
        known = any(form.traits == kernel.reading.traits for form in before.forms)
        forms = before.forms if known else (*before.forms, Form(kernel.reading.traits, kernel.signature))
        recorded[kernel.name] = Recorded(kernel.origin, before.builds + 1, forms)
    return Entry(recorded, {call.name: call.reading.traits for call in calls}, toolchain)


def load(path: Path) -> Baseline:
    """Empty if there is no such file."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        return _parse(path.read_bytes())
    except FileNotFoundError:
        return {}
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


def _parse(data: bytes) -> Baseline:
    if marker := re.search(rb"^(<{7}|={7}|>{7})", data, re.MULTILINE):
        line = data.count(b"\n", 0, marker.start()) + 1
        raise _Unreadable(f":{line}: unresolved merge conflict. Keep either side, then run with --kernelpro-update")
    top = _typed(json.loads(data), dict, "the file")
    _limit_depth(top)
    version = _typed(top.get("format"), int, "format")
    if version > FORMAT:
        raise _Unreadable(f": format {version} is newer than this release reads ({FORMAT}). Upgrade pytest-kernelpro")
    return {
        test: {
            arch: _parse_entry(_typed(entry, dict, f"{test} > {arch}"), arch, f"{test} > {arch}")
            for arch, entry in (
                (Target.as_typed(name).name, entry) for name, entry in _typed(entries, dict, test).items()
            )
        }
        for test, entries in _typed(top.get("tests"), dict, "tests").items()
    }


def _limit_depth(top: dict[str, Any]) -> None:
    level: list[Any] = [top]
    for _ in range(MAX_DEPTH):
        items = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise RecursionError


def _typed(value: Any, kind: type, place: str) -> Any:
    if type(value) is not kind:
        words = {dict: "an object", list: "a list", int: "a whole number", str: "a string", bool: "true or false"}
        raise ValueError(f"at '{place}': expected {words[kind]}, not {json.dumps(value)[:40]}")
    return value


def _parse_traits(data: Any, defaults: Mapping[str, Value], place: str) -> dict[str, Value]:
    given = {name: value for name, value in _typed(data, dict, place).items() if name != "signature"}
    if unknown := sorted(given.keys() - defaults.keys()):
        raise ValueError(f"at '{place}': unknown trait '{unknown[0]}'; if a later release wrote it, upgrade")
    return {name: _typed(given.get(name, value), type(value), f"{place} > {name}") for name, value in defaults.items()}


def _parse_form(data: Any, arch: str, place: str) -> Form:
    traits = _parse_traits(data, default_traits(arch), place)
    if (signature := data.get("signature")) is not None:
        _typed(_typed(signature, dict, f"{place} > signature").get("function"), str, f"{place} > signature > function")
        _typed(signature.get("arguments"), dict, f"{place} > signature > arguments")
    return Form(traits, signature)


def _parse_entry(data: dict[str, Any], arch: str, place: str) -> Entry:
    if Target(arch).vendor is None:
        raise ValueError(f"at '{place}': expected an architecture such as sm_90 or x86_64")
    if unknown := sorted(data.keys() - {"kernels", "calls", "toolchain", "gaps"}):
        raise ValueError(f"at '{place}': unknown key '{unknown[0]}'")
    kernels = {}
    for name, kernel in _typed(data.get("kernels", {}), dict, f"{place} > kernels").items():
        here = f"{place} > {name}"
        if _typed(kernel, dict, here).get("origin") not in get_args(Origin):
            raise ValueError(f"at '{here} > origin': expected one of {', '.join(get_args(Origin))}")
        forms = tuple(_parse_form(form, arch, here) for form in _typed(kernel.get("forms"), list, f"{here} > forms"))
        if not forms:
            raise ValueError(f"at '{here} > forms': the list is empty")
        kernels[name] = Recorded(kernel["origin"], _typed(kernel.get("builds", 1), int, f"{here} > builds"), forms)
    calls = {
        name: _parse_traits(call, CALL_TRAITS, f"{place} > {name}")
        for name, call in _typed(data.get("calls", {}), dict, f"{place} > calls").items()
    }
    gaps = tuple(_typed(gap, str, f"{place} > gaps") for gap in _typed(data.get("gaps", []), list, f"{place} > gaps"))
    return Entry(kernels, calls, _typed(data.get("toolchain", {}), dict, f"{place} > toolchain"), gaps)


def _form_json(form: Form, arch: str) -> dict[str, Any]:
    traits = {name: value for name, value in form.traits.items() if value != default_traits(arch)[name]}
    return traits | ({"signature": form.signature} if form.signature else {})


def _entry_json(entry: Entry, arch: str) -> dict[str, Any]:
    kernels = {
        name: {"origin": kernel.origin, "forms": [_form_json(form, arch) for form in kernel.forms]}
        | ({"builds": kernel.builds} if kernel.builds > 1 else {})
        for name, kernel in entry.kernels.items()
    }
    parts = {"kernels": kernels, "calls": entry.calls, "toolchain": entry.toolchain, "gaps": list(entry.gaps)}
    return {name: part for name, part in parts.items() if part}


def _lay_out(value: Any, indent: str, key: str = "") -> str:
    """One trait a line, so that a diff shows what changed; details that nobody reads stay on one line."""
    inner = indent + " "
    if not value or not isinstance(value, dict | list) or (key in ("signature", "toolchain") and len(indent) > 3):
        return json.dumps(value, sort_keys=True, ensure_ascii=False)
    if isinstance(value, list):
        return "[" + ", ".join(_lay_out(item, indent) for item in value) + "]"
    rows = (f"{inner}{_lay_out(name, inner)}: {_lay_out(item, inner, name)}" for name, item in sorted(value.items()))
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


def dumps(baseline: Baseline) -> str:
    tests = {
        test: {
            arch: _entry_json(entry, arch)
            for arch, entry in entries.items()
            if entry.kernels or entry.calls or entry.gaps
        }
        for test, entries in baseline.items()
    }
    return (
        _lay_out({"format": FORMAT, "tests": {test: entries for test, entries in tests.items() if entries}}, "") + "\n"
    )


def merge_into(test_file: Path, updates: Baseline, defined: Collection[str] = ()) -> bool:
    """Replace these tests' entries, and keep all others whose test still exists. True if the file changed.

    `defined` are the names in the imported file, where a generated test shows even if it did not run.
    """
    path = path_for(test_file)
    source = test_file.read_text(errors="replace")
    with locked(path.parent):
        remove_drafts(path)
        stored = load(path)
        before = dumps(stored)
        for test, entries in updates.items():
            stored[test] = stored.get(test, {}) | entries
        # An inherited or generated test has no name in the file, so nothing is dropped where one may be.
        names_are_literal = all(_is_named_in(test, source) for test in updates)
        kept = {
            test: entries
            for test, entries in stored.items()
            if not names_are_literal or _outermost(test) in defined or _is_named_in(test, source)
        }
        if (after := dumps(kept)) != before:
            crlf = path.exists() and b"\r\n" in path.read_bytes()
            write_atomically(path, after.replace("\n", "\r\n") if crlf else after)
        return after != before


def _outermost(test: str) -> str:
    """Its class, or else its function: a method may be inherited."""
    return test.partition("[")[0].partition("::")[0]


def _is_named_in(test: str, source: str) -> bool:
    return "import *" in source or bool(re.search(rf"\b{re.escape(_outermost(test))}\b", source))
