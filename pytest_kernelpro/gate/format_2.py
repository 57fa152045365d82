"""The second format of a baseline: a line for each test, and records that tests share. docs/baselines.md has a key."""

import dataclasses
import functools
import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from pytest_kernelpro.gate import stored_values as stored
from pytest_kernelpro.gate.entry import UNSETTLED, Baseline, Entry, Form, Recorded
from pytest_kernelpro.gate.packed_signature import pack, unpack
from pytest_kernelpro.gate.records import WIDTH, Missing, Section, lay_out, rows_of
from pytest_kernelpro.gate.stored_values import typed
from pytest_kernelpro.metrics import STORED_CALL_TRAITS, stored_traits
from pytest_kernelpro.model import Value

_SECTIONS = {"forms": dict, "setups": dict, "runs": list, "signatures": list, "names": list}
# The id of no run.
_UNSETTLED = "?"
_BUILD = re.compile(r"(\w+)(?::(\w+))?(?:\+(\d{1,9}))?")


def _wrapped(words: Iterable[str]) -> list[str]:
    return list(_lines(" ".join(words)))


@functools.lru_cache(1024)
def _lines(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH - 4, break_long_words=False, break_on_hyphens=False)


def _words(lines: Iterable[Any], place: str) -> list[str]:
    return [word for line in lines for word in typed(line, str, place).split()]


def dumps(baseline: Baseline) -> str:
    writer, tests = _Writer(), []
    for test, entries in sorted(baseline.items()):
        runs = [
            (_UNSETTLED if arch == UNSETTLED else writer.run(entry, arch)) + (f":{entry.case}" if entry.case else "")
            for arch, entry in sorted(entries.items())
            if entry.has_code or entry.gaps or arch == UNSETTLED
        ]
        tests += [(test, " ".join(runs))] if runs else []
    return lay_out(2, {"tests": tests, **{name: section.rows() for name, section in writer.sections.items()}})


class _Writer:
    def __init__(self) -> None:
        self.sections = {name: Section() for name in _SECTIONS}
        # Tests share most of their forms, and building a record takes far longer than finding it.
        self._ids: dict[str, str] = {}

    def run(self, entry: Entry, arch: str) -> str:
        toolchain = dict(sorted(entry.toolchain.items()))
        setup = {"arch": arch, "toolchain": toolchain, "gaps": list(entry.gaps), "unmarked": entry.unmarked}
        words = [self.sections["setups"].add({key: value for key, value in setup.items() if value})]
        for name, kernel in sorted(entry.kernels.items()):
            for number, form in enumerate(kernel.forms):
                word = self._form({"kernel": name, "origin": kernel.origin}, form.traits, stored_traits(arch))
                word += f":{self._signature(form.signature)}" if form.signature else ""
                more = 0 if number else kernel.builds - len(kernel.forms)
                words.append(f"{word}+{more}" if more > 0 else word)
        words += [
            self._form({"call": name}, traits, STORED_CALL_TRAITS) for name, traits in sorted(entry.calls.items())
        ]
        return self.sections["runs"].add(_wrapped(words))

    def _form(self, subject: dict[str, Any], traits: Mapping[str, Value], defaults: Mapping[str, Value]) -> str:
        if (key := repr((subject, traits))) in self._ids:
            return self._ids[key]
        given = {name: value for name, value in sorted(traits.items()) if value != defaults[name]}
        read = self.sections["names"].add(_wrapped(sorted(traits)))
        return self._ids.setdefault(key, self.sections["forms"].add(subject | given | {"of": read}))

    def _signature(self, signature: dict[str, Any]) -> str:
        if (key := repr(signature)) in self._ids:
            return self._ids[key]
        names, packed = pack(signature)
        shared = self.sections["names"].add([signature["function"], *_wrapped(names)])
        return self._ids.setdefault(key, self.sections["signatures"].add([shared, *packed]))


def parse(top: dict[str, Any]) -> Baseline:
    stored.only_keys(top, ("format", "tests", *_SECTIONS), "the file")
    if len(rows_of(top, "the file")) > len(top):
        raise ValueError("a section occurs twice")
    run = functools.cache(_Reader(top).run)
    found: dict[tuple[str, str], list[tuple[str, Entry]]] = {}
    for test, line in rows_of(top.get("tests"), "tests"):
        for word in typed(line, str, f"tests > {test}").split() or [_UNSETTLED]:
            key, _, case = word.partition(":")
            try:
                arch, entry = run(key)
            except Missing:
                arch, entry = UNSETTLED, Entry()
            found.setdefault((test, case), []).append((arch, dataclasses.replace(entry, case=case)))
    baseline: Baseline = {}
    for (test, case), versions in found.items():
        entries = _settled(versions)
        is_taken = not entries.keys().isdisjoint(baseline.get(test, {}))
        baseline.setdefault(set_aside(test, case) if is_taken else test, {}).update(entries)
    return baseline


def set_aside(test: str, case: str) -> str:
    """A name for an entry whose id now belongs to a case with other values."""
    return f"{test}#{case}"


def _settled(versions: list[tuple[str, Entry]]) -> dict[str, Entry]:
    """A merge can leave several lines for one case. No architecture gets an entry that is only a guess."""
    entries = dict(versions)
    for arch in {arch for arch, entry in versions if entry != entries[arch]}:
        entries[UNSETTLED] = Entry(case=entries.pop(arch).case)
    return entries


class _Reader:
    def __init__(self, top: dict[str, Any]) -> None:
        self._sections = {name: Section.read(top.get(name), kind, name) for name, kind in _SECTIONS.items()}

    def _record(self, section: str, key: Any, place: str) -> Any:
        return self._sections[section][typed(key, str, place)].copy()

    def run(self, key: str) -> tuple[str, Entry]:
        place = f"runs > {key}"
        setup, *builds = _words(self._record("runs", key, place), place) or [""]
        arch, entry = self._setup(setup)
        for build in builds:
            if not (match := _BUILD.fullmatch(build)):
                raise ValueError(f"at '{place}': expected the ids of a form and a signature, not '{build[:40]}'")
            form, here = self._record("forms", match[1], place), f"forms > {match[1]}"
            read = _words(self._record("names", form.pop("of", None), f"{here} > of"), f"{here} > of")
            if "call" in form:
                name = typed(form.pop("call"), str, f"{here} > call")
                entry.calls[name] = stored.traits(form, STORED_CALL_TRAITS, read, here)
                continue
            name = typed(form.pop("kernel", None), str, f"{here} > kernel")
            before = entry.kernels.get(name, Recorded(stored.origin(form.pop("origin", None), here), 0, ()))
            new = Form(stored.traits(form, stored_traits(arch), read, here), self._signature(match[2]))
            entry.kernels[name] = Recorded(before.origin, before.builds + 1 + int(match[3] or 0), (*before.forms, new))
        return arch, entry

    def _setup(self, key: str) -> tuple[str, Entry]:
        setup = self._record("setups", key, place := f"setups > {key}")
        stored.only_keys(setup, ("arch", "toolchain", "gaps", "unmarked"), place)
        gaps = typed(setup.get("gaps", []), list, f"{place} > gaps")
        return stored.architecture(setup.get("arch"), f"{place} > arch"), Entry(
            toolchain=dict(typed(setup.get("toolchain", {}), dict, f"{place} > toolchain")),
            gaps=tuple(typed(gap, str, f"{place} > gaps") for gap in gaps),
            unmarked=typed(setup.get("unmarked", False), bool, f"{place} > unmarked"),
        )

    def _signature(self, key: str | None) -> dict[str, Any] | None:
        if key is None:
            return None
        shared, *packed = self._record("signatures", key, place := f"signatures > {key}") or [None]
        function, *names = self._record("names", shared, place) or [None]
        return stored.signature(unpack(function, _words(names, f"names > {shared}"), packed, place), place)
