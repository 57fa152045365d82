"""A suite's rows as Markdown."""

import statistics
from collections.abc import Iterator, Sequence

from pytest_kernelpro.bench.rows import Row, ShapeRow
from pytest_kernelpro.bench.tasks import in_natural_order
from pytest_kernelpro.model import COMPILE, CUDNN
from pytest_kernelpro.wording import counted, duration

THRESHOLDS = (1.0, 1.2, 1.5, 2.0)
_TIMES = ("Eager", COMPILE, CUDNN, "Ours", "Speed-up")
_COLUMNS = ("Task", *_TIMES, "Over the floor", "Peak MiB (eager)", "Search", "By")


def markdown_table(columns: Sequence[str], lines: Sequence[Sequence[str]]) -> list[str]:
    return [
        f"| {' | '.join(cell.replace('|', '/') for cell in line)} |"
        for line in (columns, ["---"] * len(columns), *lines)
    ]


def _best_us(row: Row) -> float | None:
    return min(filter(None, (row.eager_us, row.compile_us, row.cudnn_us, row.ours_us)), default=None)


def _times(row: Row | ShapeRow) -> list[str]:
    times = (row.eager_us, row.compile_us, row.cudnn_us, row.ours_us)
    speedup = "not timed" if row.speedup is None else f"{row.speedup:.2f}×"
    return [*("" if us is None else duration(us) for us in times), speedup]


def _cells(row: Row) -> list[str]:
    best = _best_us(row)
    return [
        row.task,
        *_times(row),
        f"{best / row.floor_us:.1f}×" if best and row.floor_us else "",
        "" if row.peak_bytes is None else f"{row.peak_bytes >> 20} ({(row.eager_peak_bytes or 0) >> 20})",
        f"{row.search_s:.0f} s",
        row.found_by or ("failed" if row.failed else "no patch"),
    ]


def _table(columns: Sequence[str], lines: Sequence[Sequence[str]]) -> list[str]:
    """Without the column for cuDNN where there is no convolution."""
    kept = [at for at, name in enumerate(columns) if name != CUDNN or any(line[at] for line in lines)]
    return markdown_table([columns[at] for at in kept], [[line[at] for at in kept] for line in lines])


def _mean(rows: Sequence[Row]) -> str:
    return f"{statistics.geometric_mean(row.speedup for row in rows):.2f}×"


def _scores(rows: Sequence[Row]) -> Iterator[str]:
    best = "the faster of eager and torch.compile"
    best += ", each also with cudnn.benchmark" if any(row.cudnn_us for row in rows) else ""
    if own := [row for row in rows if not row.skips_algebra]:
        shares = (f"fast_{p:g} {sum(row.speedup > p for row in own) / len(own):.0%}" for p in THRESHOLDS)
        yield f"Geometric mean of {counted(len(own), 'task')}, over {best}: {_mean(own)}. {', '.join(shares)}."
    if distances := [us / row.floor_us for row in own if (us := _best_us(row)) and row.floor_us]:
        yield f"The fastest version takes {statistics.geometric_mean(distances):.2f}× the floor."
    if apart := [row for row in rows if row.skips_algebra]:
        yield from ("", f"Left out, since they skip work by algebra. With them the mean is {_mean(rows)}:")
        yield from (f"- {row.task}: {row.speedup:.2f}×" for row in apart)


def _by_shape(rows: Sequence[Row]) -> list[str]:
    shapes = [(row.task, shape) for row in rows for shape in row.shapes]
    if not shapes:
        return []
    losses = sum(shape.speedup is not None and shape.speedup < 1 for _, shape in shapes)
    untimed = sum(shape.speedup is None for _, shape in shapes)
    return [
        "",
        *_table(("Task", "Shape", *_TIMES), [[task, shape.shape, *_times(shape)] for task, shape in shapes]),
        "",
        f"A loss on {losses} of {counted(len(shapes), 'shape')}" + (f", and {untimed} not timed." if untimed else "."),
    ]


def summary(rows: Sequence[Row]) -> str:
    rows = sorted(rows, key=lambda row: in_natural_order(row.task))
    terms = rows[0].terms
    versions = f"PyTorch {terms['torch']}" + (f", Triton {terms['triton']}" if terms.get("triton") else "")
    lines = [
        *_table(_COLUMNS, list(map(_cells, rows))),
        "",
        f"{terms['device']}, {versions}, TF32 {'allowed' if terms['tf32'] else 'not allowed'} for all.",
        *(["Every time is of the forward and backward passes together."] if terms.get("train") else []),
        *_scores(rows),
        *_by_shape(rows),
    ]
    if even := [row for row in rows if row.speedup == 1]:
        lines += ["", "Counted as 1.0×:", *(f"- {row.task}: {_why_even(row)}" for row in even)]
    return "\n".join(lines) + "\n"


def _why_even(row: Row) -> str:
    if row.found_by == COMPILE:
        return "the patch is torch.compile alone"
    return row.note or "its patch beats eager, and cannot be told from torch.compile"
