"""Stopping a test's time limits, pytest-timeout's and faulthandler_timeout, while the plugin does its own work."""

import faulthandler
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import pytest
from _pytest.faulthandler import fault_handler_stderr_fd_key

from pytest_kernelpro import own_work

# A limit of 0 would mean none.
_SOONEST_S = 1e-3


class _Limit:
    def __init__(self, seconds: float, start: Callable[[float], object], stop: Callable[[], object]) -> None:
        self._deadline, self._start, self._stop = time.monotonic() + seconds, start, stop
        self.is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        left = self._deadline - time.monotonic()
        if self.is_paused or left <= 0:  # one that has run out must not go off again
            yield
            return
        self.is_paused = True
        self._stop()
        try:
            yield
        finally:
            self._deadline = time.monotonic() + left
            self._start(max(left, _SOONEST_S))
            self.is_paused = False


class TimeLimits:
    def __init__(self) -> None:
        self._limits: dict[str, _Limit] = {}

    def _begin(self, name: str, limit: _Limit) -> None:
        self._end(name)
        self._limits[name] = limit
        own_work.pauses.append(limit.paused)

    def _end(self, name: str) -> None:
        if limit := self._limits.pop(name, None):
            own_work.pauses.remove(limit.paused)

    @property
    def _is_pausing(self) -> bool:
        return "timeout" in self._limits and self._limits["timeout"].is_paused

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        hook = item.config.hook

        def start(seconds: float) -> None:
            hook.pytest_timeout_set_timer(item=item, settings=settings._replace(timeout=seconds))

        if not self._is_pausing:
            self._begin("timeout", _Limit(settings.timeout, start, lambda: hook.pytest_timeout_cancel_timer(item=item)))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        if not self._is_pausing:
            self._end("timeout")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        config = item.config
        is_enabled = fault_handler_stderr_fd_key in config.stash
        if is_enabled and (seconds := float(config.getini("faulthandler_timeout") or 0)):
            exits = pytest.version_tuple >= (9,) and config.getini("faulthandler_exit_on_timeout")

            def start(left: float) -> None:
                faulthandler.dump_traceback_later(left, file=config.stash[fault_handler_stderr_fd_key], exit=exits)

            self._begin("faulthandler", _Limit(seconds, start, faulthandler.cancel_dump_traceback_later))
        try:
            return (yield)
        finally:
            self._end("faulthandler")

    def pytest_enter_pdb(self) -> None:
        self._end("faulthandler")
