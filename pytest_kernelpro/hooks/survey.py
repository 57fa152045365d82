"""What pytest has collected, set against the baselines: each case's entry, and the entries that no case will reach."""

import fnmatch
import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pytest

from pytest_kernelpro.gate import baseline
from pytest_kernelpro.gate.case_digest import case_digest
from pytest_kernelpro.gate.entry import Entry
from pytest_kernelpro.gate.pairing import Pairing, function_of, launched
from pytest_kernelpro.hooks.selection import Selection

# In an xdist worker's output.
SURVEY = "kernelpro_survey"


@dataclass(frozen=True)
class FileSurvey:
    """All that the controller needs to know of a file, since under xdist it collects nothing."""

    path: str
    id: str
    # Why it has no cases, if it has none: the words of a skip, or that there is no such file.
    skipped: str = ""
    is_orphan: bool = False
    # The digest of each case's values.
    cases: dict[str, str] = field(default_factory=dict)
    unwatched: tuple[str, ...] = ()
    # Those of the cases, and of the baseline's other names, that the command line selects.
    selected: tuple[str, ...] = ()


def name_of(item: pytest.Item) -> str:
    """Without the group that xdist's `--dist loadgroup` appends."""
    return re.sub(r"@[^\]]*$", "", item.nodeid.partition("::")[2])


def _digest_of(item: pytest.Item) -> str:
    return case_digest(getattr(getattr(item, "callspec", None), "params", {}))


class Survey:
    """A plugin, in each process that collects."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        # Before any is deselected.
        self._items: dict[Path, dict[pytest.Item, None]] = {}
        self._skipped: dict[Path, str] = {}
        self._failed: set[Path] = set()
        self._folders: list[Path] = []
        self._ignored: list[Path] = []
        self._cases: dict[Path, dict[str, str]] = {}
        self._pairings: dict[Path, Pairing] = {}
        self._may_borrow: set[Path] = set()

    @cached_property
    def _selection(self) -> Selection:
        return Selection(self._config)

    @pytest.hookimpl(wrapper=True, trylast=True)  # inside --lf's filter
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.failed:
            self._failed.add(collector.path)
        elif report.skipped:
            why = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            self._skipped[collector.path] = f"skipped ({str(why).removeprefix('Skipped: ')})"
        elif isinstance(collector, pytest.Directory):
            self._folders.append(collector.path)
        elif not isinstance(collector, pytest.Session) and (report.result or not self._config.getoption("lf", False)):
            items = (node for node in report.result if isinstance(node, pytest.Item))
            self._items.setdefault(collector.path, {}).update(dict.fromkeys(items))
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_ignore_collect(self, collection_path: Path) -> Generator[None, bool | None, bool | None]:
        if is_ignored := (yield):
            self._ignored.append(collection_path)
        return is_ignored

    def add(self, items: list[pytest.Item]) -> None:
        """A plugin may have made some of its own."""
        for item in items:
            self._items.setdefault(item.path, {})[item] = None

    def cases(self, path: Path) -> dict[str, str]:
        """Taken before the first test, which might change a parameter."""
        if path not in self._cases:
            self._cases[path] = {name_of(item): _digest_of(item) for item in self._items.get(path, ())}
        return self._cases[path]

    def pairing(self, path: Path) -> Pairing:
        """Raises ConfigError for a baseline that cannot be read."""
        if path not in self._pairings:
            self._pairings[path] = Pairing(baseline.load(baseline.path_for(path)), self.cases(path))
        return self._pairings[path]

    def recorded(self, item: pytest.Item) -> dict[str, Entry]:
        return self.pairing(item.path).entries_of(name_of(item))

    def lookalike(self, item: pytest.Item, seen: Entry, arch: str) -> tuple[Entry, str, str] | None:
        """For a case with no entry: one that launched the same, its function, and what it launched."""
        pairing, launches = self.pairing(item.path), launched(seen, arch)
        name = next(pairing.lookalikes(name_of(item), launches), None) if item.path in self._may_borrow else None
        return None if name is None else (pairing.stored[name][arch], function_of(name), launches)

    def files(self, selected: list[pytest.Item], is_watched: Callable[[pytest.Item], bool]) -> Iterator[FileSurvey]:
        """Those with a baseline, and those that were skipped whole. Raises ConfigError."""
        chosen = set(selected)
        for path, items in self._items.items():
            if path not in self._failed and baseline.path_for(path).exists() and self._owns_its_baseline(path):
                yield self._of_collected(path, list(items), chosen, is_watched)
        skipped = {path: why for path, why in self._skipped.items() if path not in self._items}
        skipped |= {path: "a conftest or a plugin ignores it" for path in self._ignored if self._is_left_out(path)}
        for place, why in skipped.items():
            within = sorted(place.rglob(f"{baseline.FOLDER}/*.json"))
            for path in map(_test_file_of, within) if place.is_dir() else [place]:
                if path.suffix == ".py" and (place in self._skipped or baseline.path_for(path).exists()):
                    yield self._of_uncollected(path, skipped=why)
        for folder in (folder for folder in dict.fromkeys(self._folders) if (folder / baseline.FOLDER).is_dir()):
            stems = {path.stem for path in folder.iterdir() if path.is_file()}
            for path in map(_test_file_of, sorted(folder.glob(f"{baseline.FOLDER}/[!.]*.json"))):
                if path.stem not in stems and self._selection.covers(path):
                    yield self._of_uncollected(path, is_orphan=True)

    def _owns_its_baseline(self, path: Path) -> bool:
        """A file of doctests may have a test file's stem."""
        return path.suffix == ".py" or not path.with_suffix(".py").exists()

    def _is_left_out(self, path: Path) -> bool:
        """By the project's code, where the command line has asked for it."""
        patterns = ["__pycache__", *self._config.getini("norecursedirs")]
        is_never_searched = (path / "pyvenv.cfg").exists() or any(
            fnmatch.fnmatch(path.name, pattern) or fnmatch.fnmatch(str(path), f"*/{pattern}") for pattern in patterns
        )
        return self._selection.covers(path) and not (path.is_dir() and is_never_searched)

    def _of_collected(
        self, path: Path, items: list[pytest.Item], chosen: set[pytest.Item], is_watched: Callable[[pytest.Item], bool]
    ) -> FileSurvey:
        pairing, selection = self.pairing(path), self._selection
        gone = {name for name, _ in pairing.unclaimed}
        # Only if all the new cases run can it be seen that each entry which is gone lives on in one of them.
        new = (item for item in items if is_watched(item) and not self.recorded(item))
        if not gone or chosen.issuperset(new):
            self._may_borrow.add(path)
        names = [name_of(item) for item in items if item in chosen]
        names += [name for name in gone if selection.selects(path, name)]
        return FileSurvey(
            str(path),
            selection.file_id(path),
            skipped=self._skipped.get(path, ""),
            cases=self.cases(path),
            unwatched=tuple(name_of(item) for item in items if not is_watched(item)),
            selected=tuple(names),
        )

    def _of_uncollected(self, path: Path, skipped: str = "", is_orphan: bool = False) -> FileSurvey:
        stored = self.pairing(path).stored
        selected = tuple(name for name in stored if self._selection.selects(path, name))
        return FileSurvey(str(path), self._selection.file_id(path), skipped, is_orphan, selected=selected)


def _test_file_of(stored: Path) -> Path:
    return stored.parent.parent / f"{stored.stem}.py"
