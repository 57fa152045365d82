"""What a step in GitHub Actions shows without a token: annotations and the step summary."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pytest_kernelpro.model import Finding, TestResult
from pytest_kernelpro.report import markdown, terminal

# GitHub's limits for one step. It drops further annotations, and the whole of a longer summary.
MOST_ANNOTATIONS = 10
MAX_SUMMARY_BYTES = 1 << 20


def is_running() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def as_log_text(text: str) -> str:
    """The runner obeys a line that starts with `::` or holds `##[`, whoever wrote it."""
    return re.sub(r"(^|\r)(\s*):(?=:)", r"\1\2: ", text, flags=re.MULTILINE).replace("##[", "## [")


def for_this_log(text: str) -> str:
    return as_log_text(text) if is_running() else text


def annotations(results: Sequence[TestResult], root: Path) -> list[str]:
    """Errors for what blocks and notices for advice, each once however many tests found it."""
    by_level: dict[str, dict[str, None]] = {"error": {}, "notice": {}}
    for result in results:
        for finding in (finding for finding in result.findings if not finding.waived):
            level = "error" if finding.blocks else "notice"
            by_level[level][_annotation(level, finding, result.id, root)] = None
    return [line for lines in by_level.values() for line in list(lines)[:MOST_ANNOTATIONS]]


def _annotation(level: str, finding: Finding, test_id: str, root: Path) -> str:
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or root).resolve()
    place = finding.location
    path = (root / place.path).resolve() if place else None
    if not (place and path and path.is_relative_to(workspace)):  # a library's line cannot be shown, so the test is
        place, path = None, (root / test_id.partition("::")[0]).resolve()
    properties = {"file": path.relative_to(workspace).as_posix()} if path.is_relative_to(workspace) else {}
    properties |= {"line": str(place.line)} if place else {}
    properties["title"] = f"{finding.code} {finding.name}"
    listed = ",".join(
        f"{name}={_escape(value).replace(':', '%3A').replace(',', '%2C')}" for name, value in properties.items()
    )
    message = "\n".join(terminal.finding_lines(finding))
    return f"::{level} {listed}::{_escape(message)}"


def _escape(text: str) -> str:
    return text.encode(errors="replace").decode().replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def write_step_summary(
    results: Sequence[TestResult], targets: Sequence[str], problems: Sequence[str] = ()
) -> str | None:
    """Says what went wrong, if anything did. A missing summary is no reason to fail a run."""
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return None
    text = f"\n{markdown.run_summary(results, targets, problems)}".encode()
    try:
        with Path(path).open("ab") as summary:
            if summary.tell() + len(text) > MAX_SUMMARY_BYTES:
                return "no step summary was added: this step's summary is at GitHub's limit of 1 MiB"
            summary.write(text)
    except OSError as error:
        return f"no step summary was added: {path}: {error.strerror}"
    return None
