"""Triton's cache for a worker: it writes only its own, and also reads what more trusted processes have compiled.

Only Triton imports this, through TRITON_CACHE_MANAGER.
"""

import os
from pathlib import Path

from triton.runtime.cache import FileCacheManager

from pytest_kernelpro.keys import TRUSTED_CACHES_VARIABLE, TUNE_AFRESH_VARIABLE


class LayeredCache(FileCacheManager):  # type: ignore[misc]
    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        super().__init__(key, override, dump)
        trusted = [] if override or dump else os.environ[TRUSTED_CACHES_VARIABLE].split(os.pathsep)
        self._folders = [Path(folder, key) for folder in trusted]

    def has_file(self, filename: str) -> bool:
        if filename.endswith(".autotune.json") and TUNE_AFRESH_VARIABLE in os.environ:
            return False
        if not super().has_file(filename):
            found = next(filter(os.path.isfile, (folder / filename for folder in self._folders)), None)
            if found:  # a compiled kernel's index names its other files by their full paths, so those stay there
                self.put(found.read_bytes(), filename)
        return bool(super().has_file(filename))
