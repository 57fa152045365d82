"""A Triton signature in about a hundred bytes. Its names are stored apart, since a kernel's signatures share them."""

import itertools
import json
import string
from collections.abc import Iterator, Sequence
from typing import Any

# Triton tells integers apart only as 1, a multiple of 16, or another.
_COMMON = {"1": 1, "=": 16, "~": 17, "+": True, "-": False, ".": None}
# Before the name of anything in a signature but its function and arguments.
_EXTRA = "@"


def _letters() -> Iterator[str]:
    return itertools.chain(string.ascii_letters, map(chr, itertools.count(0x100)))


def pack(signature: dict[str, Any]) -> tuple[list[str], list[Any]]:
    """The names; and a character for each, followed by the values that the letters among those stand for."""
    extras = {_EXTRA + key: value for key, value in signature.items() if key not in ("function", "arguments")}
    given = dict(sorted((signature["arguments"] | extras).items()))
    codes, letters = {json.dumps(value): code for code, value in _COMMON.items()}, _letters()
    pattern, values = "", []
    for value in given.values():
        if (text := json.dumps(value, sort_keys=True)) not in codes:
            codes[text] = next(letters)
            values.append(value)
        pattern += codes[text]
    return list(given), [pattern, *values]


def unpack(function: str, names: Sequence[str], packed: Sequence[Any], place: str) -> dict[str, Any]:
    pattern, *values = packed or [None]
    meanings = _COMMON | dict(zip(_letters(), values, strict=False))
    if not isinstance(pattern, str) or len(pattern) != len(names) or not set(pattern) <= meanings.keys():
        raise ValueError(f"at '{place}': expected a value for each of {len(names)} names")
    signature: dict[str, Any] = {"function": function, "arguments": {}}
    for name, code in zip(names, pattern, strict=True):
        (signature if name.startswith(_EXTRA) else signature["arguments"])[name.removeprefix(_EXTRA)] = meanings[code]
    return signature
