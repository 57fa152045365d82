"""A run that records baselines changes the files that its patches were made from, so their diffs are made again."""

import dataclasses
from pathlib import Path

from pytest_kernelpro.gate import baseline
from pytest_kernelpro.model import Search, TestResult, Win
from pytest_kernelpro.patch import apply_diff, code_and_baselines, make_diff, read_source, with_line_ends_of


class PatchBaselines:
    """Made before the baselines are written."""

    def __init__(self, root: Path, results: list[TestResult]) -> None:
        self._root = root
        wins = [search.win for result in results for search in result.searches if search.win]
        self._patched = {win.diff: self._entries_with(win) for win in wins}

    def _entries_with(self, win: Win) -> dict[str, baseline.Baseline]:
        """By baseline file, what the patch's tests record with it."""
        _, changes = code_and_baselines(win.diff)
        texts = apply_diff(self._root, changes) if changes else {}
        files: dict[str, list[str]] = {}
        for file, _, test in (test.partition("::") for test in win.tests):
            files.setdefault(baseline.path_for(Path(file)).as_posix(), []).append(test)
        entries = {}
        for name, tests in files.items():
            stored = baseline.loads(texts[name]) if name in texts else baseline.load(self._root / name)
            entries[name] = {test: stored[test] for test in tests if test in stored}
        return entries

    def rebased(self, result: TestResult) -> TestResult:
        return dataclasses.replace(result, searches=tuple(map(self._rebased, result.searches)))

    def _rebased(self, search: Search) -> Search:
        if search.win is None:
            return search
        texts = {}
        for name, entries in self._patched[search.win.diff].items():
            stored = baseline.load(self._root / name)
            patched = stored | {test: each for test, each in entries.items() if test in stored}
            if patched != stored:
                texts[name] = with_line_ends_of(
                    read_source(self._root / name), baseline.dumps(patched, baseline.FORMAT)
                )
        code, _ = code_and_baselines(search.win.diff)
        return dataclasses.replace(
            search, win=dataclasses.replace(search.win, diff=code + make_diff(self._root, texts))
        )
