"""Inside a worker: the machine code of the libraries that a test has built, which no launch shows without a GPU."""

import dataclasses
import os
import time
from pathlib import Path

from pytest_kernelpro.capture.inspection import Inspector
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.keys import TARGET_VARIABLE
from pytest_kernelpro.worker.channel import Message


class BuiltCode:
    """Made before the test runs."""

    def __init__(self, tree: Path) -> None:
        self._tree, self._began = tree, time.time()
        # Inside the project a library counts as its own, so a launch that finds no GPU only stops the test.
        os.environ["TORCH_EXTENSIONS_DIR"] = str(tree / ".kernelpro-builds")

    def kernels(self) -> list[Message]:
        built = [path for path in self._tree.rglob("*.so") if path.lstat().st_mtime >= self._began]
        targets = os.environ.get(TARGET_VARIABLE, "").split()
        found = Inspector(Project(self._tree), (), targets, lambda _: None).inspect([], built, scoped=True)
        return [dataclasses.asdict(kernel) for kernel in found.kernels]
