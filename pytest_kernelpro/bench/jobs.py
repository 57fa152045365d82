"""Running the projects of several tasks side by side."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")
REPORT = "reports/kernelpro"
LOG = "pytest.log"
# The estimates are right on average, and several tasks may peak at once.
_SHARE_TO_PLAN = 0.75


class Memory:
    """Lets tasks run side by side as long as they fit on the device together."""

    def __init__(self, device: str) -> None:
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.total = _SHARE_TO_PLAN * (torch.cuda.mem_get_info()[0] if device == "cuda" else host_bytes)
        self._free: float = self.total
        self._changed = threading.Condition()

    def leaves_room(self, wanted: float) -> bool:
        """Whether other tasks can run beside one that wants so much."""
        return wanted < self.total

    @contextmanager
    def holding(self, wanted: float) -> Iterator[None]:
        with self.holding_largest({None: wanted}):
            yield

    @contextmanager
    def holding_largest(self, waiting: dict[T, float]) -> Iterator[T]:
        """Takes the largest that fits out of `waiting`. Small ones then fill the gaps beside large ones."""

        def that_fit() -> list[T]:
            return [key for key, wanted in waiting.items() if min(wanted, self.total) <= self._free]

        with self._changed:
            chosen = max(self._changed.wait_for(that_fit), key=waiting.__getitem__)
            wanted = min(waiting.pop(chosen), self.total)
            self._free -= wanted
        try:
            yield chosen
        finally:
            with self._changed:
                self._free += wanted
                self._changed.notify_all()


def side_by_side(function: Callable[..., None], arguments: Iterable[Sequence[Any]], jobs: int) -> None:
    """After an error or Ctrl-C, those that have not begun never do."""
    pool = ThreadPoolExecutor(jobs)
    try:
        for future in [pool.submit(function, *each) for each in arguments]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def run_pytest(project: Path, flags: Sequence[str] = ()) -> int:
    (project / REPORT / "results.json").unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "--kernelpro", "--tb=short", "-p", "no:cacheprovider", *flags]
    # With CI's variables, each task would write its own summary to the job.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GITHUB_", "PYTEST_"))}
    with (project / LOG).open("w") as log:
        return subprocess.call(command, cwd=project, stdout=log, stderr=log, env=environment)
