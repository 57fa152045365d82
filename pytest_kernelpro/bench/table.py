"""A suite's rows as Markdown."""

import statistics
from collections.abc import Sequence

from pytest_kernelpro.bench.rows import Row
from pytest_kernelpro.bench.tasks import in_natural_order
from pytest_kernelpro.wording import counted, duration

THRESHOLDS = (1.0, 1.2, 1.5, 2.0)
_COLUMNS = ("Task", "Eager", "torch.compile", "Ours", "Speed-up", "Over the floor", "Peak MiB (eager)", "Search", "By")


def markdown_table(columns: Sequence[str], lines: Sequence[Sequence[str]]) -> list[str]:
    return [
        f"| {' | '.join(cell.replace('|', '/') for cell in line)} |"
        for line in (columns, ["---"] * len(columns), *lines)
    ]


def _best_us(row: Row) -> float | None:
    return min(filter(None, (row.eager_us, row.compile_us, row.ours_us)), default=None)


def _cells(row: Row) -> list[str]:
    best = _best_us(row)
    return [
        row.task,
        *("" if us is None else duration(us) for us in (row.eager_us, row.compile_us, row.ours_us)),
        f"{row.speedup:.2f}×",
        f"{best / row.floor_us:.1f}×" if best and row.floor_us else "",
        "" if row.peak_bytes is None else f"{row.peak_bytes >> 20} ({(row.eager_peak_bytes or 0) >> 20})",
        f"{row.search_s:.0f} s",
        row.found_by or ("failed" if row.failed else "no patch"),
    ]


def summary(rows: Sequence[Row]) -> str:
    rows = sorted(rows, key=lambda row: in_natural_order(row.task))
    terms = rows[0].terms
    shares = (f"fast_{p:g} {sum(row.speedup > p for row in rows) / len(rows):.0%}" for p in THRESHOLDS)
    distances = [best / row.floor_us for row in rows if (best := _best_us(row)) and row.floor_us]
    versions = f"PyTorch {terms['torch']}" + (f", Triton {terms['triton']}" if terms.get("triton") else "")
    lines = [
        *markdown_table(_COLUMNS, list(map(_cells, rows))),
        "",
        f"{terms['device']}, {versions}, TF32 {'allowed' if terms['tf32'] else 'not allowed'} for all.",
        f"Geometric mean of {counted(len(rows), 'task')}, over the faster of eager and torch.compile: "
        f"{statistics.geometric_mean(row.speedup for row in rows):.2f}×. {', '.join(shares)}.",
    ]
    lines += [f"The fastest version takes {statistics.geometric_mean(distances):.2f}× the floor."] if distances else []
    if even := [row for row in rows if row.speedup == 1]:
        lines += ["", "Counted as 1.0×:", *(f"- {row.task}: {_why_even(row)}" for row in even)]
    return "\n".join(lines) + "\n"


def _why_even(row: Row) -> str:
    if row.found_by == "torch.compile":
        return "the patch is torch.compile alone"
    return row.note or "its patch beats eager, and cannot be told from torch.compile"
