"""The process that ncu watches: it runs tests again, and has the profiler on for one call of each wanted kernel."""

import contextlib
import ctypes
import json
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any

import pytest
import torch

from pytest_kernelpro.capture.call import Call, copied, device_of
from pytest_kernelpro.capture.frontends import triton_adapter
from pytest_kernelpro.capture.import_hooks import when_imported
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.keys import CALL_HANDLER
from pytest_kernelpro.measure.backward import Backward, timed_call
from pytest_kernelpro.own_work import own_work
from pytest_kernelpro.worker.child_pytest import TO_THE_END, ChildPytest, failure_of
from pytest_kernelpro.worker.recount import wait_for
from pytest_kernelpro.worker.tree import Redirect, forget_modules_of

_SET_PARENT_DEATH_SIGNAL = 1


class _Counted(BaseException):
    """Leaves a test that has no more calls to count."""


class _Tests(ChildPytest, triton_adapter.Listener):
    """A pytest plugin. `wanted` holds, for each test, the subject of each label."""

    def __init__(self, tree: Path, wanted: dict[str, dict[str, dict[str, Any]]], scratch: Path) -> None:
        self._tree, self._wanted, self._scratch = tree, wanted, scratch
        self._waiting: dict[str, dict[str, Any]] = {}
        self._calls_made = 0
        self.failures: dict[str, str] = {}

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[CALL_HANDLER] = self._on_call

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid in self._wanted]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        wait_for("steady", self._scratch)
        try:
            return (yield)
        finally:
            wait_for("idle", self._scratch)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._waiting, self._calls_made = dict(self._wanted[item.nodeid]), 0
        triton_adapter.state.listener = self
        try:
            return (yield)
        except _Counted:
            return None
        finally:
            self._waiting, triton_adapter.state.listener = {}, triton_adapter.Listener()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self.failures.setdefault(report.nodeid, f"{report.outcome}: {failure_of(report)[:200]}")

    def _on_call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._waiting:
            self._calls_made += 1
            self._count({"call": self._calls_made - 1}, function, args, kwargs)
        return function(*args, **kwargs)

    def requested(self, describe: Callable[[], triton_adapter.LaunchRequest]) -> None:
        if any("launch" in subject for subject in self._waiting.values()):
            request = describe()
            self._count({"launch": request.name}, request.launch, request.args, request.kwargs)

    def _count(
        self, subject: dict[str, Any], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        label = next((label for label, wanted in self._waiting.items() if wanted == subject), None)
        if label is None:
            return
        del self._waiting[label]
        call = Call(function, args, kwargs, Project(self._tree))
        backward = None
        with own_work(), contextlib.suppress(Exception):  # the profile has noted why it has no backward pass
            backward = Backward.of(call, call.inputs) if "call" in subject else None
        with own_work(), timed_call(call, copied(call.inputs), None) as run:  # a first call compiles and autotunes
            run()
        with own_work(), timed_call(call, copied(call.inputs), backward and backward.drawn(0)) as run:
            wait_for("exclusive", self._scratch)
            try:
                _with_profiler(label, device_of(call.inputs), run)
            finally:
                wait_for("steady", self._scratch)
        if not self._waiting:
            raise _Counted


def _with_profiler(label: str, device: torch.device, run: Callable[[], Any]) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # ncu saves all allocated memory before it replays a kernel
        # Not a pushed range: those belong to one thread, and backward kernels are launched from another.
        marker = torch.cuda.nvtx.range_start(label)
        try:
            with torch.cuda.profiler.profile():
                run()
                torch.cuda.synchronize()
        finally:
            torch.cuda.nvtx.range_end(marker)


def main(scratch: Path) -> None:
    """Reads job.json in that folder, and writes failures.json."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    job = json.loads((scratch / "job.json").read_bytes())
    when_imported("triton", triton_adapter.install)
    failures = {}
    for version, run in job["runs"].items():
        tests = _Tests(Path(run["tree"]), run["wanted"], scratch)
        _run_in(Path(run["tree"]), tests, run["wanted"], job, scratch)
        failures[version] = tests.failures
        (scratch / "failures.json").write_text(json.dumps(failures))


def _run_in(tree: Path, tests: _Tests, test_ids: Iterable[str], job: dict[str, Any], scratch: Path) -> None:
    """It leaves nothing of a copy imported, so that another can follow."""
    redirect, is_copy = Redirect(Path(job["root"]), tree), str(tree) != job["root"]
    if is_copy:
        sys.meta_path.insert(0, redirect)
        sys.dont_write_bytecode = True
        os.chdir(tree)
    sys.path[:] = map(redirect.moved, job["path"])
    files = sorted({test_id.partition("::")[0] for test_id in test_ids})
    # A --basetemp in addopts would be emptied under the feet of the run that started this one.
    options = {**TO_THE_END, "basetemp": str(scratch / "tests")}
    ini_file = job["ini_file"] and redirect.moved(job["ini_file"])
    tests.run_pytest(tree, ini_file, files, ["-Wdefault", "-o", f"cache_dir={scratch / 'cache'}"], options)
    if is_copy:
        sys.meta_path.remove(redirect)
        forget_modules_of(tree)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
