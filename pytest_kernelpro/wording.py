"""Phrases that several messages share."""

import difflib
import itertools
import re
from collections.abc import Iterable


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> str:
    """Name what is unknown, and the nearest valid name."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)
    hint = f"; did you mean '{nearest[0]}'?" if nearest else "."
    return f"unknown {kind} '{name}'{hint} Valid: {', '.join(names)}"


def hyphenated(name: str) -> str:
    """The form in which the names of rules and expectations are compared."""
    return re.sub(r"[\s_]+", "-", name.strip().lower())


def duration(microseconds: float) -> str:
    if microseconds >= 1e6:
        return f"{microseconds / 1e6:.2f} s"
    return f"{microseconds / 1e3:.2f} ms" if microseconds >= 1e3 else f"{microseconds:.1f} µs"


def size(count: float) -> str:
    for unit, bytes_in_unit in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= bytes_in_unit:
            return f"{count / bytes_in_unit:.1f} {unit}"
    return f"{count:.0f} B"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def code_ranges(codes: Iterable[str]) -> str:
    """Such as `KP106, KP501 to KP514`."""
    numbers = enumerate(sorted(int(code.removeprefix("KP")) for code in codes))
    runs = ([f"KP{n:03}" for _, n in run] for _, run in itertools.groupby(numbers, lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(run) for run in runs)


def exception_line(error: BaseException, limit: int = 300) -> str:
    """The exception on one line. Compilers put the cause last, so a long message keeps both ends."""
    text = " ".join(str(error).split())
    if len(text) > limit:
        text = f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
