"""Counters for calls that tests make, in this tree or another: one pytest under ncu for all of them."""

import contextlib
import functools
import hashlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from pytest_kernelpro import device_lock
from pytest_kernelpro.keys import WORKER_VARIABLE
from pytest_kernelpro.measure import ncu
from pytest_kernelpro.measure.ncu_output import INSTRUCTION_COLUMNS, CountedLaunch, parse

# Signs in the job's folder. Counting takes a small part of ncu's time, and only then must the device be free.
Claim = Literal["steady", "exclusive", "idle"]
_CLAIMS: dict[Claim, Callable[[torch.device], contextlib.AbstractContextManager[None]]] = {
    "steady": device_lock.steady,
    "exclusive": device_lock.exclusive,
    "idle": lambda _: contextlib.nullcontext(),
}


@dataclass(frozen=True)
class WantedCall:
    test_id: str
    # As in a worker's Job: {"call": its number in the test} or {"launch": the kernel's name}.
    subject: Mapping[str, Any]
    # Mangled. With none, every launch of the call is counted.
    symbols: tuple[str, ...] = ()
    # Which of several copies of the project makes the call.
    version: str = ""

    @property
    def label(self) -> str:
        text = json.dumps([self.test_id, self.subject, *filter(None, [self.version])])
        return f"kernelpro-{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def _grant_claims(folder: Path, device: torch.device | None, held: contextlib.ExitStack) -> None:
    for name, claim in _CLAIMS.items():
        if (folder / name).exists():
            held.close()
            if device:
                held.enter_context(claim(device))
            with contextlib.suppress(OSError):
                (folder / name).rmdir()


def wait_for(claim: Claim, folder: Path) -> None:
    """In the program, which cannot reach the lock from its sandbox. The claim replaces its last one."""
    (folder / claim).mkdir()
    while (folder / claim).exists():
        time.sleep(ncu.POLL_S)


def count_calls(
    calls: Sequence[WantedCall],
    root: Path,
    timeout_s: float,
    *,
    ini_file: Path | None = None,
    cwd: Path | None = None,
    tree: Path | None = None,
    versions: Mapping[str, Path] = {},
    scratch: Path | None = None,
    env: Mapping[str, str] | None = None,
    prefix: Sequence[str] = (),
    columns: Collection[str] = tuple(INSTRUCTION_COLUMNS),
    device: torch.device | None = None,
) -> list[list[CountedLaunch] | str]:
    """For each call its launches, or why there are none. Raises NotChecked if ncu gave nothing at all.

    `tree` is a copy of the project at `root` to run instead, such as a worker's. A call with a version runs in that
    copy among `versions`. `env` and `prefix` are a sandbox's, which must be able to write under `scratch`.
    With a `device`, that is shared while the program runs tests, and locked while it counts.
    """
    ncu.check_installed()
    tree, cwd = tree or root, cwd or root
    runs: dict[str, dict[str, Any]] = {}
    for call in calls:
        run = runs.setdefault(call.version, {"tree": versions.get(call.version, tree), "wanted": {}})
        run["wanted"].setdefault(call.test_id, {})[call.label] = call.subject
    path = [entry or str(cwd) for entry in sys.path]
    job = {"root": root, "ini_file": ini_file, "path": path, "runs": runs}
    environment = {name: value for name, value in (env or os.environ).items() if not name.startswith("PYTEST_XDIST")}
    symbols = {symbol for call in calls for symbol in call.symbols} if all(call.symbols for call in calls) else ()
    with (
        tempfile.TemporaryDirectory(prefix="kernelpro-", dir=scratch) as name,
        device_lock.idle(),
        contextlib.ExitStack() as held,
    ):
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
            meanwhile=functools.partial(_grant_claims, folder, device, held),
        )
        failures: dict[str, dict[str, str]] = {}
        with contextlib.suppress(OSError, ValueError):
            failures = json.loads((folder / "failures.json").read_bytes())
    launches = parse(pages.raw, pages.source) if pages else []

    def why_not(call: WantedCall) -> str:
        failure = failures.get(call.version, {}).get(call.test_id, "did not make the same launches")
        return f"run again under ncu, the test {failure}"

    return [[launch for launch in launches if launch.label == call.label] or why_not(call) for call in calls]
