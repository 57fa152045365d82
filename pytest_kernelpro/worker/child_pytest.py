"""Running some of the user's tests again, in a process that the plugin has started."""

import faulthandler
import math
from collections.abc import Collection, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

# Options of pytest and of common plugins, from `addopts`, that make no sense there.
OVERRIDES = {"numprocesses": 0, "dist": "no", "tx": [], "timeout": 0, "reruns": 0, "forked": False, "usepdb": False}
OVERRIDES |= {"markexpr": "", "keyword": "", "benchmark_only": False, "no_cov": True, "xmlpath": None, "maxfail": 1}
OVERRIDES |= {"session_timeout": math.inf, "max_warnings": None}
TO_THE_END = {"maxfail": 0, "continue_on_collection_errors": True}


class ChildPytest:
    """The base of a pytest plugin that runs itself."""

    def run_pytest(
        self,
        root: Path,
        ini_file: str | Path | None,
        tests: Sequence[str],
        arguments: Sequence[str] = (),
        options: Mapping[str, object] = {},
        keeps: Collection[str] = (),
    ) -> None:
        """`tests` are files or ids, from the root. It `keeps` these of the options that it would override."""
        self._paths = [f"{root}/{each}" for each in tests]
        self._overrides = {name: value for name, value in {**OVERRIDES, **options}.items() if name not in keeps}
        ini = ["-c", str(root / ini_file)] if ini_file else []
        pytest.main([*self._paths, f"--rootdir={root}", "-q", "--tb=line", "--no-header", *ini, *arguments], [self])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update({name: value for name, value in self._overrides.items() if name in config.option})
        config.args[:] = self._paths
        return (yield)

    # Its starter has limits of its own, which stand still while it is paused or waits for a device.
    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True

    def pytest_runtest_logstart(self) -> None:
        faulthandler.cancel_dump_traceback_later()


def failure_of(report: pytest.CollectReport | pytest.TestReport) -> str:
    """In one line."""
    if crash := getattr(report.longrepr, "reprcrash", None):
        return " ".join(crash.message.split())[:600]
    lines = [line.removeprefix("E").strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
    return " ".join(lines[-3:] or report.longreprtext.split())[-600:]
