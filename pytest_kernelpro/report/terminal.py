"""Findings and the summary, as plain text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_kernelpro.model import Finding, Search, TestResult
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


def search_lines(search: Search, folder: Path) -> Iterator[str]:
    yield f"{search.kernel}: {search.summary}"
    if win := search.win:
        yield f"  {duration(win.comparison.old_us)} -> {duration(win.comparison.new_us)} on {win.device}"
        if win.energy:
            yield f"  {claims.energy_in_words(win.energy)}"
        if reference := win.against_reference:
            yield f"  {reference.speedup:.0%} of the reference's speed ({duration(reference.old_us)}) in the same run"
        if compiled := win.against_compile:
            yield f"  {compiled.speedup:.2f}× torch.compile's speed ({duration(compiled.old_us)}) in the same run"
        yield f"  verified on {counted(len(win.verification.inputs_tried), 'kind')} of input"
        yield from (f"  warning: {warning}" for warning in win.verification.warnings)
        yield f"  git apply {folder / win.patch_file}"
    yield from (f"  note: {note}" for note in search.notes)


def _grouped(pairs: Iterable[tuple[str, str]]) -> list[list[str]]:
    """Each text once, with the first test that it is about."""
    tests: dict[str, list[str]] = {}
    for text, test in pairs:
        tests.setdefault(text, []).append(test)
    return [
        [f"{ids[0]}{f' and {len(ids) - 1} more' if len(ids) > 1 else ''}", *(f"  {line}" for line in text.split("\n"))]
        for text, ids in tests.items()
    ]


def summary(results: Sequence[TestResult], folder: Path, *, verbose: bool) -> Iterator[str]:
    if not results:
        yield "NOTHING WAS CHECKED: no test that ran has the kernelpro marker or fixture"
    sections = [
        _grouped(("\n".join(finding_lines(f)), r.id) for r in results for f in r.findings if not f.blocks),
        _grouped((f"improved: {text}", r.id) for r in results for text in r.improvements),
        _grouped((f"note: {text}", r.id) for r in results for text in r.notes),
        _grouped((f"{r.outcome.replace('-', ' ')}: {text}", r.id) for r in results for text in r.reasons),
        # Of a test that only has the marker, nobody expects times or counters.
        _grouped((text, r.id) for r in results if r.profiles for text in claims.unevaluated(r)),
        _grouped(
            (f"against the other commit: {c.verdict}, {duration(c.old_us)} -> {duration(c.new_us)}", r.id)
            for r in results
            for c in r.against
        ),
    ]
    for section in sections:
        shown = section if verbose else section[:_MOST_LINES]
        yield from (line for block in shown for line in block)
        if len(shown) < len(section):
            yield f"... and {len(section) - len(shown)} more; see the report, or use -v"
    searches = _grouped(("\n".join(search_lines(s, folder)), r.id) for r in results for s in r.searches)
    yield from (line for block in searches for line in block)
    yield tally(results)
