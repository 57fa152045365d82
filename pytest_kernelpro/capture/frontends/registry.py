"""Every frontend."""

from pytest_kernelpro.capture.frontends.built_files import BuiltFiles
from pytest_kernelpro.capture.frontends.cupti import DriverTracer
from pytest_kernelpro.capture.frontends.driver_calls import DriverCalls
from pytest_kernelpro.capture.frontends.frontend import Frontend
from pytest_kernelpro.capture.frontends.triton_adapter import TritonLaunches


def frontends(tracer: DriverTracer | None = None) -> list[Frontend]:
    """They are made afresh for each use, so what one must remember belongs in its module."""
    return [
        TritonLaunches(),
        DriverCalls(tracer),
        BuiltFiles(),
    ]
