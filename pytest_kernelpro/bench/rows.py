"""One task's result, and what it counts as."""

import dataclasses
import itertools
import re
from dataclasses import dataclass
from typing import Any

from pytest_kernelpro.errors import tells_of_full_memory
from pytest_kernelpro.model import Candidate, TestResult, Win


@dataclass(frozen=True)
class Row:
    task: str
    # The task's text, and the terms of the run. A row is used again only while both are the same.
    digest: str
    terms: dict[str, Any]
    # Over the faster of eager and torch.compile. 1.0 unless the timer told the two apart.
    speedup: float = 1.0
    # The proposer of the verified patch, or "torch.compile" if the patch is that one line.
    found_by: str = ""
    note: str = ""
    eager_us: float | None = None
    compile_us: float | None = None
    ours_us: float | None = None
    floor_us: float | None = None
    peak_bytes: int | None = None
    eager_peak_bytes: int | None = None
    candidates: int = 0
    search_s: float = 0.0
    # With verification, which lies outside the budget.
    total_s: float = 0.0
    # It did not get as far as a result, and is run again next time.
    failed: bool = False


def _is_just_compile(found: Candidate | Win) -> bool:
    """With no options. Journals may hold patches from when it was a decorator."""
    return found.proposer == "fusion" and not re.search(r"(?m)^\+.*torch\.compile\((?!function\))", found.diff)


def with_result(row: Row, result: TestResult) -> Row:
    if not result.profiles or not result.searches:
        return dataclasses.replace(row, note="; ".join(result.reasons) or "it was not searched", failed=True)
    profile, search = result.profiles[0], result.searches[0]
    row = dataclasses.replace(
        row,
        floor_us=profile.roofline.floor_us if profile.roofline else None,
        candidates=len(result.candidates),
        search_s=max((candidate.at_s for candidate in result.candidates), default=0.0),
        total_s=search.seconds,
    )
    if (win := search.win) is None:
        # Exactly 1.0 is no measurement: it marks a gain that the verifier did not believe.
        measured = (each.speedup for each in result.candidates if _is_just_compile(each) and each.speedup != 1)
        if speedup := next(measured, None):
            row = dataclasses.replace(row, eager_us=profile.median_us, compile_us=profile.median_us / speedup)
        faults = (each.reason for each in result.candidates if each.outcome in ("wrong", "crashed", "invalid"))
        note = "; ".join(
            (search.summary, *(f"one was rejected: {reason[:200]}" for reason in itertools.islice(faults, 1)))
        )
        return dataclasses.replace(row, note=note, failed=search.ending == "failed")
    row = dataclasses.replace(
        row,
        found_by=win.proposer,
        eager_us=win.comparison.old_us,
        ours_us=win.comparison.new_us,
        peak_bytes=win.verification.peak_bytes,
        eager_peak_bytes=win.verification.original_peak_bytes,
    )
    if win.against_compile is None and _is_just_compile(win):
        return dataclasses.replace(row, found_by="torch.compile", compile_us=row.ours_us)
    if win.against_compile is None:
        return dataclasses.replace(row, note="torch.compile was not timed in turns with the patch")
    closest = min(win.comparison, win.against_compile, key=lambda comparison: comparison.speedup)
    speedup = closest.speedup if closest.verdict in ("faster", "slower") else 1.0
    return dataclasses.replace(row, compile_us=win.against_compile.old_us, speedup=speedup)


def ran_out_of_memory(result: TestResult) -> bool:
    texts = [*result.reasons, *(candidate.reason for candidate in result.candidates)]
    for search in result.searches:
        texts += [search.summary, *(search.win.verification.inputs_dropped.values() if search.win else ())]
    return any(map(tells_of_full_memory, texts))
