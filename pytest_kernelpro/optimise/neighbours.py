"""The other tests that reach a patch's files, marked or not. One that the patch breaks vetoes it."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath

from pytest_kernelpro.errors import WorkerError, Wrong
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.optimise.patched_tests import TEST_TIMEOUTS, failure_of
from pytest_kernelpro.wording import counted
from pytest_kernelpro.worker.client import Worker
from pytest_kernelpro.worker.session import OUT_OF_TIME
from pytest_kernelpro.worker.tree import project_folders

MOST_FILES, SECONDS = 20, 60.0
_MOST_BYTES = 1 << 20
_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t][^\n(]*(?:\([^)]*\))?|import(?:_module|orskip)\([^)]*", re.MULTILINE)
_TEST = re.compile(rb"^[ \t]*(?:async )?def (test\w*)", re.MULTILINE)


def _is_a_test_file(name: str) -> bool:
    return any(map(PurePosixPath(name).match, ("test_*.py", "*_test.py")))


def _python_files(root: Path, leave_out: Collection[Path]) -> Iterator[tuple[str, bytes]]:
    for folder, names in project_folders(root, tuple(leave_out)):
        for path in (folder / name for name in names if name.endswith(".py")):
            with contextlib.suppress(OSError), path.open("rb") as file:
                yield path.relative_to(root).as_posix(), file.read(_MOST_BYTES)


def _module_name(name: str) -> bytes:
    path = PurePosixPath(name)
    return (path.parent.name if path.stem == "__init__" else path.stem).encode(errors="surrogateescape")


def reaching(texts: Mapping[str, bytes], changed: Collection[str]) -> list[str]:
    """Test files that import these, through any others, the nearest first. By names alone, so it may find too many."""
    imported = {name: set(re.findall(rb"\w+", b" ".join(_IMPORT.findall(text)))) for name, text in texts.items()}
    built = [PurePosixPath(name).name.encode(errors="surrogateescape") for name in changed if not name.endswith(".py")]
    level = {*changed, *(name for name, text in texts.items() if any(file in text for file in built))}
    stems, reached = [_module_name(name).decode(errors="replace") for name in changed], []
    while level:
        reached += sorted(level, key=lambda name: (not any(stem in PurePosixPath(name).name for stem in stems), name))
        modules = {_module_name(name) for name in level if name.endswith(".py")}
        folders = [PurePosixPath(name).parent for name in level if PurePosixPath(name).name == "conftest.py"]
        level = {
            name
            for name, words in imported.items()
            if not modules.isdisjoint(words) or any(map(PurePosixPath(name).is_relative_to, folders))
        }.difference(reached)
    return list(filter(_is_a_test_file, reached))


class Neighbours:
    def __init__(self, harness: Harness, files: Mapping[str, str], already_run: Collection[str]) -> None:
        self._harness, self._files, self._already_run = harness, files, tuple(already_run)
        texts = dict(_python_files(harness.root, harness.job.leave_out))
        own = harness.job.test_id.partition("::")[0]
        found = [name for name in dict.fromkeys((own, *reaching(texts, files))) if self._has_more(name, texts)]
        self._chosen, self._beyond = tuple(found[:MOST_FILES]), found[MOST_FILES:]
        self._worker: Worker | None = None
        self.passed: tuple[str, ...] = ()
        self.left_out: list[str] = []

    def _has_more(self, file: str, texts: Mapping[str, bytes]) -> bool:
        done = sum(test.startswith(f"{file}::") for test in self._already_run)
        return not done or len(_TEST.findall(texts.get(file, b""))) != done

    def _launch(self, cache: str, files: Mapping[str, str], tests: tuple[str, ...]) -> Worker:
        job = dataclasses.replace(self._harness.job, subject={}, tests=tests, but=self._already_run, seconds=SECONDS)
        return self._harness.worker(cache, files, job)

    def _outcomes(self, worker: Worker) -> dict[str, str]:
        try:
            return worker.test_outcomes(TEST_TIMEOUTS * self._harness.job.timeout_s)
        finally:
            self._harness.release(worker)

    def judge(self) -> None:
        """Raises Wrong, or the error of a worker that only the patch brings down."""
        if self._beyond:
            more = f"{counted(len(self._beyond), 'more test file')}, from {self._beyond[0]} on,"
            self.left_out.append(f"{more} may reach the changed files. Only the nearest {MOST_FILES} were run.")
        if not self._chosen:
            return
        try:
            outcomes = self._outcomes(self._launch("candidates", self._files, self._chosen))
        except WorkerError as error:
            try:
                self._outcomes(self._launch("original", {}, self._chosen))
            except WorkerError:
                self.left_out.append(f"The other tests were not run: with or without the patch, their process {error}.")
                return
            raise type(error)(f"{error}, in the other tests that reach the changed files") from None
        self.passed = tuple(test for test, failure in outcomes.items() if not failure)
        if late := [test for test, failure in outcomes.items() if failure == OUT_OF_TIME]:
            self.left_out.append(
                f"After {SECONDS:.0f} s, {counted(len(late), 'other test')} had not run, from {late[0]} on."
            )
        if failed := tuple(test for test, failure in outcomes.items() if failure and failure != OUT_OF_TIME):
            self._compare(failed, outcomes)

    def _compare(self, failed: tuple[str, ...], outcomes: Mapping[str, str]) -> None:
        """A file or folder that could not be collected stands for its tests."""
        uncollected = [name for name in failed if "::" not in name]
        files = (file for file in self._chosen if any(map(PurePosixPath(file).is_relative_to, uncollected)))
        before = self._outcomes(self._launch("original", {}, (*files, *(name for name in failed if "::" in name))))
        broken = next((test for test, failure in before.items() if not failure or failure == OUT_OF_TIME), None)
        if broken and (failure := failure_of(broken, outcomes)):
            raise Wrong(f"{broken} fails on the patched tree: {failure}")
        more = f", nor on {len(failed) - 1} more" if len(failed) > 1 else ""
        self.left_out.append(f"It was not judged on {failed[0]}, which is skipped or fails without it too{more}.")
