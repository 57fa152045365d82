"""A folder in which xdist's workers wait for each other's last test, so that only one searches each function."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any

from pytest_kernelpro.storage import write_atomically

# In an xdist worker's input.
MEETING_FOLDER = "kernelpro_meeting_folder"


class Meeting:
    """A worker shares the folder's lock until it has spoken, so one that crashes keeps nobody waiting."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)  # on another machine, its workers meet among themselves
        self._folder, self._lock = folder, os.open(folder, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def announce(self, worker: str, news: object) -> None:
        try:
            write_atomically(self._folder / f"{worker}.json", json.dumps(news, default=vars))
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def hear_all(self) -> list[Any]:
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        return [json.loads(path.read_bytes()) for path in self._folder.glob("[!.]*.json")]

    def close(self) -> None:
        os.close(self._lock)
