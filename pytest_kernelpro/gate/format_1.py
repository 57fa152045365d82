"""The first format of a baseline: nested by test, architecture and kernel."""

import json
from collections.abc import Mapping
from typing import Any

from pytest_kernelpro.gate import stored_values as stored
from pytest_kernelpro.gate.entry import FIRST_TRAITS, Baseline, Entry, Form, Recorded
from pytest_kernelpro.gate.stored_values import typed
from pytest_kernelpro.metrics import CALL_TRAITS, default_traits
from pytest_kernelpro.model import Value


def parse(top: dict[str, Any]) -> Baseline:
    stored.refuse_repeats(top)
    return {test: _entries(entries, test) for test, entries in typed(top.get("tests"), dict, "tests").items()}


def _entries(data: Any, test: str) -> dict[str, Entry]:
    spelt = typed(data, dict, test).items()
    by_arch = stored.Members([(stored.architecture(name, f"{test} > {name}"), entry) for name, entry in spelt])
    stored.refuse_repeats(by_arch)
    return {arch: _entry(entry, arch, f"{test} > {arch}") for arch, entry in by_arch.items()}


def _traits(data: Any, defaults: Mapping[str, Value], place: str) -> dict[str, Value]:
    given = {name: value for name, value in typed(data, dict, place).items() if name != "signature"}
    return stored.traits(given, defaults, FIRST_TRAITS, place)


def _form(data: Any, arch: str, place: str) -> Form:
    traits, signature = _traits(data, default_traits(arch), place), data.get("signature")
    return Form(traits, None if signature is None else stored.signature(signature, place))


def _entry(data: Any, arch: str, place: str) -> Entry:
    stored.only_keys(typed(data, dict, place), ("kernels", "calls", "toolchain"), place)
    kernels = {}
    for name, kernel in typed(data.get("kernels", {}), dict, f"{place} > kernels").items():
        here = f"{place} > {name}"
        origin = stored.origin(typed(kernel, dict, here).get("origin"), here)
        forms = tuple(_form(form, arch, here) for form in typed(kernel.get("forms"), list, f"{here} > forms"))
        if not forms:
            raise ValueError(f"at '{here} > forms': the list is empty")
        kernels[name] = Recorded(origin, typed(kernel.get("builds", 1), int, f"{here} > builds"), forms)
    calls = {
        name: _traits(call, CALL_TRAITS, f"{place} > {name}")
        for name, call in typed(data.get("calls", {}), dict, f"{place} > calls").items()
    }
    return Entry(kernels, calls, dict(typed(data.get("toolchain", {}), dict, f"{place} > toolchain")))


def _forms_json(kernel: Recorded, arch: str) -> list[dict[str, Any]]:
    """Of forms with equal traits, the first."""
    forms: dict[str, dict[str, Any]] = {}
    for form in kernel.forms:
        traits = {
            name: value
            for name, value in form.traits.items()
            if name in FIRST_TRAITS and value != default_traits(arch)[name]
        }
        forms.setdefault(
            str(sorted(traits.items())), traits | ({"signature": form.signature} if form.signature else {})
        )
    return list(forms.values())


def _entry_json(entry: Entry, arch: str) -> dict[str, Any]:
    kernels = {
        name: {"origin": kernel.origin, "forms": _forms_json(kernel, arch)}
        | ({"builds": kernel.builds} if kernel.builds > 1 else {})
        for name, kernel in entry.kernels.items()
    }
    parts = {"kernels": kernels, "calls": entry.calls, "toolchain": entry.toolchain}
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
    """It has no room for gaps, or for the digests of cases."""
    tests = {
        test: {arch: _entry_json(entry, arch) for arch, entry in entries.items() if entry.has_code}
        for test, entries in baseline.items()
    }
    return _lay_out({"format": 1, "tests": {test: entries for test, entries in tests.items() if entries}}, "") + "\n"
