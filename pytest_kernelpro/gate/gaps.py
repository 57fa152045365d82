"""Why something was not compared. The kind steers the gate, and the words are only for people."""

from collections import Counter
from collections.abc import Iterable
from enum import StrEnum


class GapKind(StrEnum):
    """The values are stored in baselines."""

    SKIPPED = "skipped"
    XFAIL = "xfail"
    STOPPED = "stopped-early"
    UNREAD = "unread"
    BLIND = "blind-spot"
    OUT_OF_SIGHT = "out-of-sight"
    NOTHING_SEEN = "nothing-seen"
    UNEVALUATED = "unevaluated"
    # An update ends this one, so it is never stored.
    UNRECORDED = "unrecorded"


class Gap(str):
    """Its text, which knows its kind and the kernel or expectation that it is about."""

    kind: GapKind
    subject: str

    @classmethod
    def of(cls, kind: GapKind, text: str, subject: str = "") -> "Gap":
        gap = cls(text)
        gap.kind, gap.subject = kind, subject
        return gap


def as_stored(gaps: Iterable[Gap]) -> tuple[str, ...]:
    """With no line numbers or messages, which change with harmless edits."""
    return tuple(sorted(f"{gap.kind} {gap.subject}".strip() for gap in dict.fromkeys(gaps)))


def are_among(gaps: Iterable[Gap], stored: Iterable[str]) -> bool:
    return Counter(as_stored(gaps)) <= Counter(stored)


def left_after_update(gaps: Iterable[Gap]) -> list[Gap]:
    return [gap for gap in gaps if gap.kind is not GapKind.UNRECORDED]
