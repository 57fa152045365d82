"""The frontend for all that reaches the CUDA driver, whatever compiled it."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_kernelpro.capture.frontends.cupti import DriverTracer
from pytest_kernelpro.capture.frontends.frontend import Frontend, Listener


class DriverCalls(Frontend):
    def __init__(self, tracer: DriverTracer | None) -> None:
        self._tracer = tracer

    @contextmanager
    def reporting_to(self, listener: Listener) -> Iterator[None]:
        self.set_paused(listener, False)
        try:
            yield
        finally:
            self.set_paused(listener, True)

    def set_paused(self, listener: Listener, paused: bool) -> None:
        if self._tracer:
            self._tracer.listen(None if paused else listener.driver_called)
