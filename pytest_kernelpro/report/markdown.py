"""A pull request's body and a run's summary, in which outside text can never become markup."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pytest_kernelpro.measure.launch_class import class_and_floor
from pytest_kernelpro.model import Finding, Objective, Search, TestResult
from pytest_kernelpro.patch import code_and_baselines
from pytest_kernelpro.report import claims, terminal
from pytest_kernelpro.wording import counted

# GitHub takes 65,536 characters. Counting bytes is on the safe side, and leaves room for a marker.
MAX_BYTES = 60_000
_LONGEST_TEXT = 1000
_LONGEST_DIFF = 20_000
_MOST_ITEMS, _MOST_GAPS = 30, 150
_LEFT_OUT = "*More was left out for length; the HTML report has all of it.*"
# Where GitHub finds mentions, issues, links and "[skip ci]". It does so after backslashes are gone.
_TRIGGER = re.compile(r"[@#](?=\w)|:(?=//)|\bwww(?=\.)|\bGH(?=-\d)|\[(?=skip|ci |no ci|actions )", re.IGNORECASE)
_WORD_JOINER = "\u2060"


def one_line(text: str) -> str:
    """Printable, bounded, and with nothing that GitHub would act on, even in a commit message."""
    line = " ".join("".join(character if character.isprintable() else " " for character in text).split())
    line = line if len(line) <= _LONGEST_TEXT else f"{line[:_LONGEST_TEXT]}…"
    return _TRIGGER.sub(rf"\g<0>{_WORD_JOINER}", line)


def escape(text: str) -> str:
    # An underscore inside a word is no emphasis, and kernels' names are full of them.
    line = re.sub(r"[\\`*\[\]<>&|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]", r"\\\g<0>", one_line(text))
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", line)


def fenced(text: str, language: str = "text") -> str:
    text = text.encode(errors="replace").decode().replace("\0", " ").rstrip("\n")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([escape(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _bullets(texts: Iterable[str], most: int = _MOST_ITEMS) -> str:
    lines = [f"- {escape(text)}" for text in dict.fromkeys(texts)]
    rest = [f"- and {len(lines) - most} more"] if len(lines) > most else []
    return "\n".join(lines[:most] + rest)


def _finding(finding: Finding) -> str:
    return fenced("\n".join(line[:_LONGEST_TEXT] for line in terminal.finding_lines(finding)))


def _fit(blocks: Iterable[str]) -> str:
    """Whole blocks only, so that a cut never leaves a fence open."""
    kept, room = [], MAX_BYTES - len(_LEFT_OUT)
    for block in blocks:
        room -= len(block.encode()) + 2
        if room < 0:
            kept.append(_LEFT_OUT)
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def pull_request_body(result: TestResult, search: Search, command: str) -> str:
    return _fit(_pull_request_blocks(result, search, command))


def _pull_request_blocks(result: TestResult, search: Search, command: str) -> Iterator[str]:
    win = search.win
    assert win
    name = escape(search.kernel)
    if win.objective == "energy":
        yield f"With this patch {name} uses **{claims.gain(win)}** on {escape(win.device)}."
    else:
        speed = f"{claims.up_to(win)}**{claims.interval(win.comparison)}**"
        yield f"This patch speeds up {name} by {speed} on {escape(win.device)}{claims.passes(win.comparison)}."
    yield f"What changed: {escape(win.idea)}"
    if warnings := win.verification.warnings:
        yield f"**Before you merge:**\n\n{_bullets(warnings)}"
    if rows := claims.by_shape(win):
        yield _table(claims.BY_SHAPE, rows[:_MOST_ITEMS])
        if rest := rows[_MOST_ITEMS:]:
            yield f"The HTML report has {counted(len(rest), 'more call')}. None is proven slower."
        yield "On the first of these calls:"
    yield _table(["Version", "Median", "Patch against it"], claims.timings(win))
    yield "### Diagnosis"
    profile = next((profile for profile in result.profiles if profile.name == search.kernel), None)
    if profile and (placed := class_and_floor(profile)) and profile.median_us:
        yield f"It was {escape(placed[0])}, at {placed[1] / profile.median_us:.1%} of its roofline."
    yield from map(_finding, result.findings[:5])
    if not result.findings:
        yield "No rule fired; the gain was found by trying candidates."
    yield "### Verification"
    tried = win.verification.inputs_tried
    yield _table(["Check", "Result"], [("Test", result.id), *claims.proof(win)[len(warnings) :]])
    kinds = counted(len(tried), "kind")
    yield f"<details><summary>Inputs tried: {kinds}</summary>\n\n{_bullets(tried, _MOST_GAPS)}\n\n</details>"
    yield "### Check it yourself"
    yield "On the base branch, from pytest's root folder:"
    yield fenced(command, "sh")
    yield "### Not checked"
    yield _bullets(claims.gaps_in_proof(win), _MOST_GAPS)
    titles = ("The patch as it was judged", "Its change to the baseline")
    for title, part in zip(titles, code_and_baselines(win.diff), strict=True):
        if 0 < len(part) <= _LONGEST_DIFF:
            yield f"<details><summary>{title}</summary>\n\n{fenced(part, 'diff')}\n\n</details>"


def run_summary(results: Sequence[TestResult], targets: Sequence[str], problems: Sequence[str] = ()) -> str:
    return _fit(_summary_blocks(results, targets, problems))


def _patches(results: Sequence[TestResult], objective: Objective) -> list[str]:
    return [
        f"{search.kernel}: {claims.up_to(win)}{claims.gain(win)} on {win.device}{claims.passes(win.comparison)}; "
        f"{win.idea}. Author: {claims.author(win.proposer)}"
        for result in results
        for search in result.searches
        if (win := search.win) and win.objective == objective
    ]


def _summary_blocks(results: Sequence[TestResult], targets: Sequence[str], problems: Sequence[str]) -> Iterator[str]:
    yield f"## kernelpro: {claims.verdict(results, problems).text}"
    yield f"{terminal.tally(results)}."
    if problems:
        yield _bullets(problems)
    if targets:
        yield f"Compiled for {escape(', '.join(targets))} with no GPU: results and times were not checked."
    for result in results:
        if blocking := [_finding(finding) for finding in result.findings if finding.blocks]:
            yield f"### Blocked: {escape(result.id)}"
            yield from blocking
    lists = {
        "Failed by themselves": [r.id for r in results if not r.passed and not r.blocked_by],
        "Verified speed-ups": _patches(results, "speed"),
        "Verified energy savings": _patches(results, "energy"),
        "Not fully checked": [f"{r.id}: {reason}" for r in results for reason in r.reasons],
        "Rules not evaluated": [text for r in results if r.profiles for text in claims.unevaluated(r)],
        "Another toolchain": claims.upgrades(results),
        "Improved": [f"{r.id}: {text}" for r in results for text in r.improvements],
        "Advice and waived rules": [
            f"{f.code} {f.name}: {f.message}" + (f" (waived: {f.waived})" if f.waived else "")
            for result in results
            for f in result.findings
            if not f.blocks
        ],
    }
    yield from (f"### {title}\n\n{_bullets(texts)}" for title, texts in lists.items() if texts)
