"""Findings and the summary, as plain text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from pathlib import Path

from pytest_kernelpro.model import Comparison, Finding, Search, TestResult
from pytest_kernelpro.report import claims
from pytest_kernelpro.wording import counted, duration

# Without -v, each list in the summary stops here. The report has all of it.
_MOST_LINES = 10


def finding_lines(finding: Finding) -> list[str]:
    lines = [f"{finding.code} {finding.name}: {finding.message}"]
    if place := finding.location:
        lines.append(f"  --> {place.path}:{place.line}   {place.text}".rstrip())
    lines += [f"  was  {finding.was}"] if finding.was else []
    lines += [f"  {'now' if finding.was else 'saw'}  {finding.now}"] if finding.now else []
    lines += [f"  note: {finding.note}"] if finding.note else []
    lines += [f"  gain {prospect}"] if (prospect := claims.prospect(finding)) else []
    lines += [f"  help: {fix}" for fix in finding.help[: None if finding.blocks else 1]]
    if finding.waived:
        lines.append(f"  waived: {finding.waived}")
    elif finding.kind == "regression":
        lines.append("  intended? rerun with --kernelpro-update")
    return lines


def failure_text(result: TestResult) -> str:
    return "\n\n".join("\n".join(finding_lines(finding)) for finding in result.findings if finding.blocks)


def tally(results: Sequence[TestResult]) -> str:
    outcomes = Counter(result.outcome for result in results)
    parts = [f"{outcomes['checked']} checked", f"{outcomes['new']} new"]
    parts += [f"{outcomes['partly-checked']} partly checked"] if outcomes["partly-checked"] else []
    parts.append(f"{outcomes['not-checked']} not checked")
    blocked = sum(bool(result.blocked_by) for result in results)
    return ", ".join(parts) + (f"; {blocked} blocked" if blocked else "")


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _before_and_after(comparison: Comparison) -> str:
    return f"{duration(comparison.old_us)} -> {duration(comparison.new_us)}"


def search_lines(search: Search, folder: Path, *, verbose: bool = False) -> Iterator[str]:
    yield f"{search.kernel}: {search.summary}"
    if win := search.win:
        yield f"  {_before_and_after(win.comparison)} on {win.device}{claims.passes(win.comparison)}"
        if kept := claims.kept_memory(win):
            yield f"  kept between the passes: {kept}"
        if rows := claims.by_shape(win):
            shown = rows if verbose else rows[:_MOST_LINES]
            yield from (f"  {line}" for line in _table([claims.BY_SHAPE, *shown]))
            yield from (f"  {line}" for line in _the_rest(rows, shown))
        if win.energy:
            yield f"  {claims.energy_in_words(win.energy)}"
        if reference := win.against_reference:
            yield f"  {reference.speedup:.0%} of the reference's speed ({duration(reference.old_us)}) in the same run"
        for name, lead in win.rivals.items():
            yield f"  {lead.speedup:.2f}× {name}'s speed ({duration(lead.old_us)}) in the same run"
        if left := claims.left_to_pytorch(win):
            yield f"  left to PyTorch: {left}"
        yield f"  verified on {counted(len(win.verification.inputs_tried), 'kind')} of input"
        yield from (f"  note: {text}" for text in win.verification.left_out[: None if verbose else _MOST_LINES])
        yield from (f"  warning: {warning}" for warning in win.verification.warnings)
        yield f"  git apply {folder / win.patch_file}"
    yield from (f"  note: {note}" for note in search.notes)


def _the_rest(items: Sized, shown: Sized) -> list[str]:
    return [f"... and {len(items) - len(shown)} more; see the report, or use -v"] if len(shown) < len(items) else []


def _grouped(pairs: Iterable[tuple[str, str]]) -> list[tuple[tuple[str, ...], str]]:
    """Each text once, after the tests that it is about."""
    tests: dict[str, list[str]] = {}
    for text, test in pairs:
        tests.setdefault(text, []).append(test)
    return [(tuple(ids), text) for text, ids in tests.items()]


def _under_headings(blocks: Iterable[tuple[tuple[str, ...], str]]) -> Iterator[str]:
    texts: dict[tuple[str, ...], list[str]] = {}
    for ids, text in blocks:
        texts.setdefault(ids, []).append(text)
    for ids, own in texts.items():
        yield f"{ids[0]} and {len(ids) - 1} more" if len(ids) > 1 else ids[0]
        yield from (f"  {line}" for text in own for line in text.split("\n"))


def summary(
    results: Sequence[TestResult], folder: Path, *, verbose: bool, problems: Sequence[str] = ()
) -> Iterator[str]:
    if not results and problems:
        yield "NOTHING WAS CHECKED"
    elif not results:
        yield "NOTHING WAS CHECKED: no test that ran has the marker or the fixture, or a kernel under --kernelpro-all"
    sections = [
        _grouped(("\n".join(finding_lines(f)), r.id) for r in results for f in r.findings if not f.blocks),
        _grouped((f"improved: {text}", r.id) for r in results for text in r.improvements),
        _grouped((f"note: {text}", r.id) for r in results for text in r.notes),
        _grouped((f"{r.outcome.replace('-', ' ')}: {text}", r.id) for r in results for text in r.reasons),
        # Of a test that only has the marker, nobody expects times or counters.
        _grouped((text, r.id) for r in results if r.profiles for text in claims.unevaluated(r)),
        _grouped(
            (f"against the other commit: {c.verdict}, {_before_and_after(c)}{claims.passes(c)}", r.id)
            for r in results
            for c in r.against
        ),
    ]
    shown = [block for section in sections for block in section[: None if verbose else _MOST_LINES]]
    searches = _grouped(
        ("\n".join(search_lines(s, folder, verbose=verbose)), r.id) for r in results for s in r.searches if not s.led_by
    )
    yield from _under_headings([*shown, *searches])
    yield from _the_rest([block for section in sections for block in section], shown)
    yield from claims.upgrades(results)
    yield tally(results)
    yield from (f"THE RUN FAILED: {problem}" for problem in problems)
