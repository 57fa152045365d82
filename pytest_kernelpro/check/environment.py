"""What all the tests of one run share: the project, the rules, and the hooks that see kernels."""

import functools
import platform
from collections.abc import Callable
from pathlib import Path

import pluggy
import torch

from pytest_kernelpro.capture import torch_adapter
from pytest_kernelpro.capture.frontends import cupti
from pytest_kernelpro.capture.frontends.registry import frontends
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.capture.recorder import report_cpu_code, report_giving_up, report_graph
from pytest_kernelpro.capture.stand_in.gpu import StandInGpu
from pytest_kernelpro.diagnose.rulebook import Rulebook
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.measure.roofline import arch_name
from pytest_kernelpro.settings import Settings

CPU_ARCH = platform.machine()


class Environment:
    """Made before any conftest is imported, since those already ask whether there is a GPU."""

    def __init__(self, root: Path, cwd: Path, ini_file: Path | None, settings: Settings, rules: Rulebook) -> None:
        self.project, self.cwd, self.ini_file = Project(root), cwd.resolve(), ini_file and ini_file.resolve()
        self.settings, self.rules = settings, rules
        self.say: Callable[[str], None] = lambda _: None
        self.hook: pluggy.HookRelay | None = None
        self.stand_in: StandInGpu | None = None
        self.tracer: cupti.DriverTracer | None = None
        self.tracer_problem = ""
        self.has_gpu = not settings.target and torch.cuda.is_available()
        if settings.target:
            self.stand_in = StandInGpu(settings.target, self.project)
            self.stand_in.install()
        elif self.has_gpu:
            self.resume_tracing()
            torch_adapter.before_profiling(self.pause_tracing)
        for frontend in frontends(self.tracer):
            frontend.install(self.stand_in)
        torch_adapter.on_compiled_cpu_code(report_cpu_code)
        torch_adapter.on_compiled_graphs(report_graph, report_giving_up)

    def resume_tracing(self) -> None:
        try:
            self.tracer = self.tracer or cupti.DriverTracer()
            self.tracer.subscribe()
            self.tracer_problem = ""
        except NotChecked as problem:
            self.tracer_problem = str(problem)

    def pause_tracing(self) -> None:
        """CUPTI has room for one subscriber, and the user's own profiler comes first."""
        if self.tracer:
            self.tracer.unsubscribe()
            self.tracer_problem = "the test uses torch.profiler, which takes CUPTI, so only Triton kernels can be seen"

    @functools.cached_property
    def gpu_arches(self) -> tuple[str, ...]:
        if self.has_gpu:
            return (arch_name(torch.device("cuda")),)
        return self.settings.target

    def arch_of(self, device: torch.device) -> str:
        return self.gpu_arches[0] if device.type == "cuda" else CPU_ARCH

    def cubin_of(self, symbol: str) -> bytes | None:
        return self.tracer.cubin_of(symbol) if self.tracer else None

    @property
    def report_folder(self) -> Path:
        return self.project.root / self.settings.report
