"""The report folder: results.json, the patches and index.html."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pytest_kernelpro import __version__
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.model import RESULTS_FORMAT, RunEnding, Search, TestResult
from pytest_kernelpro.report.redaction import redact, without_secrets
from pytest_kernelpro.report.rivals import one_for_each_function
from pytest_kernelpro.storage import locked, remove_abandoned_drafts, remove_drafts, write_atomically

RESULTS, PAGE, PREVIOUS_RESULTS = "results.json", "index.html", "previous-results.json"
MAX_BYTES = 256 << 20


def slug(test_id: str, kernel: str) -> str:
    """Safe as a file's or a branch's name, and the same in every run."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", kernel).strip("-")[:40] or "kernel"
    return f"{readable}-{hashlib.sha256(f'{test_id} {kernel}'.encode(errors='replace')).hexdigest()[:8]}"


def write_report(
    folder: Path,
    results: Sequence[TestResult],
    targets: Sequence[str],
    root: Path | None = None,
    ending: RunEnding | None = None,
) -> list[TestResult]:
    """The results as written: without secrets, and with each win naming its patch file."""
    from pytest_kernelpro.report.html import render

    results = without_secrets(one_for_each_function(results))
    ending = ending and dataclasses.replace(ending, problems=tuple(map(redact, ending.problems)))
    shown = folder.relative_to(root) if root and folder.is_relative_to(root) else folder
    with locked(folder):
        withdraw(folder)
        for name in (RESULTS, PAGE):
            remove_drafts(folder / name)
        remove_abandoned_drafts(folder / "patches")
        results = [
            dataclasses.replace(
                result, searches=tuple(_write_patch(folder, result, search) for search in result.searches)
            )
            for result in results
        ]
        if len(text := _as_json(results, targets, ending)) > MAX_BYTES:
            results = list(map(_without_losing_diffs, results))
            text = _as_json(results, targets, ending)
        write_atomically(folder / RESULTS, text)
        (folder / PREVIOUS_RESULTS).unlink(missing_ok=True)
        write_atomically(folder / PAGE, render(results, targets, shown.as_posix(), ending.problems if ending else ()))
    return results


def withdraw(folder: Path) -> None:
    """So that an earlier run's verdict cannot pass for that of one that writes none. It needs no room on the disk."""
    with suppress(FileNotFoundError, NotADirectoryError):
        (folder / PAGE).unlink()
    with suppress(FileNotFoundError, NotADirectoryError):
        (folder / RESULTS).replace(folder / PREVIOUS_RESULTS)


def _as_json(results: Sequence[TestResult], targets: Sequence[str], ending: RunEnding | None) -> str:
    head = {"format": RESULTS_FORMAT, "version": __version__, "targets": list(targets), "ending": ending}
    return json.dumps(head | {"tests": list(results)}, default=vars) + "\n"


def _without_losing_diffs(result: TestResult) -> TestResult:
    if all(candidate.verified for candidate in result.candidates):
        return result
    candidates = tuple(each if each.verified else dataclasses.replace(each, diff="") for each in result.candidates)
    note = "the diffs of its other candidates would make the report too large; the journal has them"
    return dataclasses.replace(result, candidates=candidates, notes=(*result.notes, note))


def _write_patch(folder: Path, result: TestResult, search: Search) -> Search:
    name = f"patches/{slug(result.id, search.kernel)}.patch"
    if search.win is None:
        if search.led_by or any(candidate.kernel == search.kernel for candidate in result.candidates):
            (folder / name).unlink(missing_ok=True)  # an earlier run's is out of date
        return search
    write_atomically(folder / name, search.win.diff)
    return dataclasses.replace(search, win=dataclasses.replace(search.win, patch_file=name))


@dataclasses.dataclass(frozen=True)
class Report:
    tests: tuple[TestResult, ...]
    targets: tuple[str, ...]
    # Release 0.1.0 did not record it.
    ending: RunEnding | None = None

    @property
    def problems(self) -> tuple[str, ...]:
        return self.ending.problems if self.ending else ()


def read_report(folder: Path) -> Report:
    """From a report folder, or from its results.json."""
    path = folder if folder.is_file() or folder.name == RESULTS else folder / RESULTS
    try:
        if path.stat().st_size > MAX_BYTES or not path.is_file():
            raise ConfigError(f"{path} is no file of at most {MAX_BYTES >> 20} MiB. Give fewer tests to each report")
        document = json.loads(path.read_bytes())
        if document["format"] > RESULTS_FORMAT:
            raise ConfigError(
                f"{path}: format {document['format']} is newer than this release reads. Upgrade pytest-kernelpro"
            )
        return from_json(Report, document)
    except OSError as error:
        was_withdrawn = os.path.lexists(path.with_name(PREVIOUS_RESULTS))
        why = "The last run there has not written its report" if was_withdrawn else "`pytest --kernelpro` writes it"
        raise ConfigError(f"{path}: {error.strerror}. {why}") from None
    except MemoryError:
        raise ConfigError(f"{path} does not fit in memory. Give fewer tests to each report") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(f"{path} is not a kernelpro results file: {error!r}") from None


def read_results(folder: Path) -> tuple[list[TestResult], list[str]]:
    """The tests and the targets of a report."""
    report = read_report(folder)
    return list(report.tests), list(report.targets)
