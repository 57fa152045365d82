"""Every frontend."""

from pytest_kernelpro.capture.frontends.built_files import BuiltFiles
from pytest_kernelpro.capture.frontends.cupti import DriverTracer
from pytest_kernelpro.capture.frontends.cute_adapter import CuteDsl
from pytest_kernelpro.capture.frontends.driver_calls import DriverCalls
from pytest_kernelpro.capture.frontends.extensions_adapter import Extensions
from pytest_kernelpro.capture.frontends.frontend import Frontend
from pytest_kernelpro.capture.frontends.helion_adapter import Helion
from pytest_kernelpro.capture.frontends.inductor_adapter import Inductor
from pytest_kernelpro.capture.frontends.tilelang_adapter import TileLang
from pytest_kernelpro.capture.frontends.triton_adapter import TritonLaunches


def frontends(tracer: DriverTracer | None = None) -> list[Frontend]:
    """They are made afresh for each use, so what one must remember belongs in its module."""
    return [
        TritonLaunches(),
        Inductor(),
        Helion(),
        CuteDsl(),
        TileLang(),
        DriverCalls(tracer),
        BuiltFiles(),
        Extensions(),
    ]
