"""Phrases that several messages share."""

import difflib
from collections.abc import Iterable


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> str:
    """Name what is unknown, and the nearest valid name."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)
    hint = f"; did you mean '{nearest[0]}'?" if nearest else "."
    return f"unknown {kind} '{name}'{hint} Valid: {', '.join(names)}"


def duration(microseconds: float) -> str:
    if microseconds >= 1e6:
        return f"{microseconds / 1e6:.2f} s"
    return f"{microseconds / 1e3:.2f} ms" if microseconds >= 1e3 else f"{microseconds:.1f} µs"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def exception_line(error: BaseException, limit: int = 300) -> str:
    """The exception on one line. Compilers put the cause last, so a long message keeps both ends."""
    text = " ".join(str(error).split())
    if len(text) > limit:
        text = f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
