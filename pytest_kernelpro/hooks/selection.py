"""Whether the command line would have selected a test that was not collected. pytest's parser of -k is private."""

import fnmatch
import os
from pathlib import Path

import pytest
from _pytest.mark import KeywordMatcher
from _pytest.mark.expression import Expression


class Selection:
    """Its markers are unknown, so -m never leaves one out."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        parts = (str(argument).partition("::") for argument in config.args)
        self._arguments = [(self._absolute(path), name) for path, _, name in parts]
        keyword = config.option.keyword.strip()
        self._keyword = Expression.compile(keyword) if keyword else None

    def _absolute(self, path: str) -> Path:
        return Path(os.path.normpath(self._config.invocation_params.dir / path))

    def file_id(self, path: Path) -> str:
        return Path(os.path.relpath(path, self._config.rootpath)).as_posix()

    def covers(self, path: Path) -> bool:
        """Whether it was named, or lies in a folder that was, and no flag says to ignore it."""
        ignored = [self._absolute(each) for each in self._config.getoption("ignore") or ()]
        globs = [str(self._absolute(each)) for each in self._config.getoption("ignore_glob") or ()]
        lineage = (path, *path.parents)
        if any(each in ignored or any(fnmatch.fnmatch(str(each), glob) for glob in globs) for each in lineage):
            return False
        return any(place in lineage and not name for place, name in self._arguments)

    def _names_only_part_of(self, path: Path) -> bool:
        return any(place == path and name for place, name in self._arguments) and not self.covers(path)

    def selects(self, path: Path, test: str) -> bool:
        named = (name for place, name in self._arguments if place == path)
        if self._names_only_part_of(path) and not any(
            test == name or test.startswith((f"{name}[", f"{name}::")) for name in named
        ):
            return False
        if f"{self.file_id(path)}::{test}".startswith(tuple(self._config.getoption("deselect") or ())):
            return False
        function, bracket, case = test.partition("[")
        *classes, name = function.split("::")
        words = {*self.file_id(path).split("/"), *classes, name + bracket + case, "kernelpro"}
        return self._keyword is None or self._keyword.evaluate(KeywordMatcher(words))
