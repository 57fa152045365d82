"""One task's result, and what it counts as."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_kernelpro.errors import tells_of_full_memory
from pytest_kernelpro.model import COMPILE, Candidate, Comparison, JudgedCall, TestResult, Win
from pytest_kernelpro.report.claims import wins

# How the `structure` proposer describes a region whose work it skips by algebra.
_REWRITTEN = "(rewritten)"


@dataclass(frozen=True)
class ShapeRow:
    """The task's one patch, on one of an operator's shapes."""

    shape: str
    # None if it was not timed in turns with torch.compile.
    speedup: float | None
    eager_us: float | None = None
    compile_us: float | None = None
    cudnn_us: float | None = None
    ours_us: float | None = None


@dataclass(frozen=True)
class Row:
    task: str
    # The task's text, and the terms of the run. A row is used again only while both are the same.
    digest: str
    terms: dict[str, Any]
    # Over the best of PyTorch's versions. 1.0 unless the timer told the two apart.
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
    # The faster of eager and torch.compile under cudnn.benchmark.
    cudnn_us: float | None = None
    skips_algebra: bool = False
    # Of an operator. The first is the one that the rest of the row is about.
    shapes: tuple[ShapeRow, ...] = ()


def _is_just_compile(found: Candidate | Win) -> bool:
    """With no options. Journals may hold patches from when it was a decorator."""
    return found.proposer == "fusion" and not re.search(r"(?m)^\+.*torch\.compile\((?!function\))", found.diff)


def with_result(row: Row, result: TestResult) -> Row:
    if not result.profiles or not result.searches:
        return dataclasses.replace(row, note="; ".join(result.reasons) or "it was not searched", failed=True)
    profile, search = result.profiles[0], result.searches[0]
    if row.terms.get("train") and not profile.times_backward:
        return dataclasses.replace(row, note="; ".join(("it has no backward pass", *result.notes)), failed=True)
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
        if compiled := search.rivals.get(COMPILE):
            cudnn_us = _cudnn_us({name: each.new_us for name, each in search.rivals.items()})
            row = dataclasses.replace(row, eager_us=compiled.old_us, compile_us=compiled.new_us, cudnn_us=cudnn_us)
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
    row = dataclasses.replace(row, cudnn_us=_cudnn_us({name: each.old_us for name, each in win.rivals.items()}))
    if win.against_compile is None and _is_just_compile(win):
        return dataclasses.replace(row, found_by=COMPILE, compile_us=row.ours_us)
    if win.against_compile is None:
        return dataclasses.replace(row, note="torch.compile was not timed in turns with the patch")
    return dataclasses.replace(
        row,
        compile_us=win.against_compile.old_us,
        speedup=_over_the_best(win.comparison, *win.rivals.values()),
        skips_algebra=_REWRITTEN in win.idea,
    )


def _over_the_best(*comparisons: Comparison) -> float:
    closest = min(comparisons, key=lambda comparison: comparison.speedup)
    return closest.speedup if closest.verdict in ("faster", "slower") else 1.0


def _cudnn_us(times_us: Mapping[str, float]) -> float | None:
    return min((us for name, us in times_us.items() if name != COMPILE), default=None)


def with_shapes(row: Row, labels: Mapping[str, str], results: Sequence[TestResult]) -> Row:
    """After `with_result`. `labels` has each shape by the id of its test, the searched one first."""
    if row.failed or not labels:
        return row
    calls = {call.test: call for result in results for win in wins(result) for call in win.calls}
    profiles = {result.id: result.profiles[0] for result in results if result.profiles}
    (_, first), *others = labels.items()
    shapes = [ShapeRow(first, row.speedup, row.eager_us, row.compile_us, row.cudnn_us, row.ours_us)]
    for test, label in others:
        if call := calls.get(test):
            shapes.append(_judged_shape(label, call, is_just_compile=row.found_by == COMPILE))
        elif test in profiles and not row.found_by:
            shapes.append(ShapeRow(label, 1.0, profiles[test].median_us))
        else:
            shapes.append(ShapeRow(label, None))
    return dataclasses.replace(row, shapes=tuple(shapes))


def _judged_shape(label: str, call: JudgedCall, *, is_just_compile: bool) -> ShapeRow:
    timed, times_us = call.comparison, {name: each.old_us for name, each in call.rivals.items()}
    if is_just_compile:
        return ShapeRow(label, min(1.0, _over_the_best(timed)), timed.old_us, timed.new_us, None, timed.new_us)
    speedup = _over_the_best(timed, *call.rivals.values()) if COMPILE in call.rivals else None
    return ShapeRow(label, speedup, timed.old_us, times_us.get(COMPILE), _cudnn_us(times_us), timed.new_us)


def blames_a_candidate_for_memory(result: TestResult) -> bool:
    return any(tells_of_full_memory(candidate.reason) for candidate in result.candidates)


def ran_out_of_memory(result: TestResult) -> bool:
    texts = list(result.reasons)
    for search in result.searches:
        proof = search.win and search.win.verification
        texts += [search.summary, *((proof.tolerance, *proof.inputs_dropped.values()) if proof else ())]
    return any(map(tells_of_full_memory, texts)) or blames_a_candidate_for_memory(result)
