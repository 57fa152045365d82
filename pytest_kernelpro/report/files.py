"""The report folder: results.json, the patches and index.html."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from pytest_kernelpro import __version__
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.model import RESULTS_FORMAT, Search, TestResult
from pytest_kernelpro.report.redaction import without_secrets
from pytest_kernelpro.report.rivals import one_for_each_function
from pytest_kernelpro.storage import locked, write_atomically


def slug(test_id: str, kernel: str) -> str:
    """Safe as a file's or a branch's name, and the same in every run."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", kernel).strip("-")[:40] or "kernel"
    return f"{readable}-{hashlib.sha256(f'{test_id} {kernel}'.encode(errors='replace')).hexdigest()[:8]}"


def write_report(
    folder: Path, results: Sequence[TestResult], targets: Sequence[str], root: Path | None = None
) -> list[TestResult]:
    """The results as written: without secrets, and with each win naming its patch file."""
    from pytest_kernelpro.report.html import render

    results = without_secrets(one_for_each_function(results))
    shown = folder.relative_to(root) if root and folder.is_relative_to(root) else folder
    with locked(folder):
        results = [
            dataclasses.replace(
                result, searches=tuple(_write_patch(folder, result, search) for search in result.searches)
            )
            for result in results
        ]
        document = {"format": RESULTS_FORMAT, "version": __version__, "targets": list(targets), "tests": list(results)}
        write_atomically(folder / "results.json", json.dumps(document, default=vars) + "\n")
        write_atomically(folder / "index.html", render(results, targets, shown.as_posix()))
    return results


def _write_patch(folder: Path, result: TestResult, search: Search) -> Search:
    name = f"patches/{slug(result.id, search.kernel)}.patch"
    if search.win is None:
        if search.led_by or any(candidate.kernel == search.kernel for candidate in result.candidates):
            (folder / name).unlink(missing_ok=True)  # an earlier run's is out of date
        return search
    write_atomically(folder / name, search.win.diff)
    return dataclasses.replace(search, win=dataclasses.replace(search.win, patch_file=name))


@dataclasses.dataclass(frozen=True)
class _Contents:
    tests: tuple[TestResult, ...]
    targets: tuple[str, ...]


def read_results(folder: Path) -> tuple[list[TestResult], list[str]]:
    """The tests and the targets of a report folder, or of its results.json."""
    path = folder if folder.is_file() else folder / "results.json"
    try:
        document = json.loads(path.read_bytes())
        if document["format"] > RESULTS_FORMAT:
            raise ConfigError(
                f"{path}: format {document['format']} is newer than this release reads. Upgrade pytest-kernelpro"
            )
        contents = from_json(_Contents, document)
        return list(contents.tests), list(contents.targets)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. `pytest --kernelpro` writes it") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(f"{path} is not a kernelpro results file: {error!r}") from None
