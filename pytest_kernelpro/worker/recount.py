"""Counters for calls that tests make, in this tree or another: one pytest under ncu for all of them."""

import contextlib
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_kernelpro.keys import WORKER_VARIABLE
from pytest_kernelpro.measure import ncu
from pytest_kernelpro.measure.ncu_output import INSTRUCTION_COLUMNS, CountedLaunch, parse


@dataclass(frozen=True)
class WantedCall:
    test_id: str
    # As in a worker's Job: {"call": its number in the test} or {"launch": the kernel's name}.
    subject: Mapping[str, Any]
    # Mangled. With none, every launch of the call is counted.
    symbols: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        text = json.dumps([self.test_id, self.subject])
        return f"kernelpro-{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def count_calls(
    calls: Sequence[WantedCall],
    root: Path,
    timeout_s: float,
    *,
    ini_file: Path | None = None,
    cwd: Path | None = None,
    tree: Path | None = None,
    scratch: Path | None = None,
    env: Mapping[str, str] | None = None,
    prefix: Sequence[str] = (),
    columns: Collection[str] = tuple(INSTRUCTION_COLUMNS),
) -> list[list[CountedLaunch] | str]:
    """For each call its launches, or why there are none. Raises NotChecked if ncu gave nothing at all.

    `tree` is a copy of the project at `root` to run instead, such as a worker's. `env` and `prefix` are a sandbox's,
    which must be able to write under `scratch`.
    """
    ncu.check_installed()
    tree, cwd = tree or root, cwd or root
    wanted: dict[str, dict[str, Mapping[str, Any]]] = {}
    for call in calls:
        wanted.setdefault(call.test_id, {})[call.label] = call.subject
    path = [entry or str(cwd) for entry in sys.path]
    job = {"root": root, "tree": tree, "ini_file": ini_file, "path": path, "wanted": wanted}
    environment = {name: value for name, value in (env or os.environ).items() if not name.startswith("PYTEST_XDIST")}
    symbols = {symbol for call in calls for symbol in call.symbols} if all(call.symbols for call in calls) else ()
    with tempfile.TemporaryDirectory(prefix="kernelpro-", dir=scratch) as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(job, default=str))
        pages = ncu.profile(
            [sys.executable, "-P", "-m", "pytest_kernelpro.worker.counted", name],
            folder,
            sorted(symbols),
            timeout_s,
            columns=columns,
            cwd=cwd if tree == root else tree,
            env=environment | {WORKER_VARIABLE: "1"},
            prefix=prefix,
        )
        failures = {}
        with contextlib.suppress(OSError, ValueError):
            failures = json.loads((folder / "failures.json").read_bytes())
    launches = parse(pages.raw, pages.source) if pages else []
    return [
        [launch for launch in launches if launch.label == call.label]
        or f"run again under ncu, the test {failures.get(call.test_id, 'did not make the same launches')}"
        for call in calls
    ]
