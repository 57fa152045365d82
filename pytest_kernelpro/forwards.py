"""Released import paths and names that have changed, and the finder that keeps them working."""

import functools
import importlib
import importlib.machinery
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

# "module" or "module:name", from the released one to today's. A name is listed under its module's present path.
FORWARDS = {
    "capture.cupti": "capture.frontends.cupti",
    "capture.cupti_activity": "capture.frontends.cupti_activity",
    "capture.gpus": "target",
    "capture.launch_frame": "capture.frontends.launch_frame",
    "capture.launch_site": "capture.frontends.launch_site",
    "capture.shortcuts": "capture.stand_in.skipped_work",
    "capture.stand_in_cuda": "capture.stand_in.cuda_queries",
    "capture.triton_adapter": "capture.frontends.triton_adapter",
    "capture.unknown_values": "capture.stand_in.unknown_values",
    "machine_code.cpu_traits": "targets.cpu.cpu_traits",
    "machine_code.elf": "targets.elf",
    "machine_code.listing": "targets.listing",
    "machine_code.names": "targets.names",
    "machine_code.objdump": "targets.cpu.objdump",
    "machine_code.ptx": "targets.nvidia.ptx",
    "machine_code.reader": "targets.reader",
    "machine_code.sass": "targets.nvidia.sass",
    "machine_code.sass_traits": "targets.nvidia.sass_traits",
    "pipeline.against": "optimise.against",
    "pipeline.allowance": "optimise.run_budget",
    "pipeline.callers": "optimise.callers",
    "pipeline.check": "check.gating",
    "pipeline.conclude": "hooks.verdict",
    "pipeline.counting": "check.counting",
    "pipeline.diagnosis": "check.diagnosis",
    "pipeline.doctor": "check.doctor",
    "pipeline.environment": "check.environment",
    "pipeline.every_call": "optimise.every_call",
    "pipeline.feedback": "optimise.feedback",
    "pipeline.finalist": "optimise.finalist",
    "pipeline.floors": "optimise.floors",
    "pipeline.kernel_call": "check.kernel_call",
    "pipeline.lineup": "optimise.proposer_choice",
    "pipeline.optimise": "optimise.optimiser",
    "pipeline.patched_tests": "optimise.patched_tests",
    "pipeline.problem": "optimise.problem",
    "pipeline.races": "optimise.races",
    "pipeline.remote": "optimise.remote",
    "pipeline.rig": "optimise.harness",
    "pipeline.screening": "optimise.screening",
    "pipeline.searches": "optimise.searches",
    "pipeline.station": "optimise.node_screening",
    "pipeline.thrift": "optimise.energy_choice",
    "pipeline.watch": "check.watch",
    "structure.algebra": "structure.patterns.algebra",
    "structure.assumptions": "structure.trace.assumptions",
    "structure.attention": "structure.patterns.attention",
    "structure.body": "structure.codegen.body",
    "structure.fused": "structure.codegen.fused",
    "structure.launcher": "structure.codegen.launcher",
    "structure.long_rows": "structure.codegen.long_rows",
    "structure.plan": "structure.patterns.plan",
    "structure.planes": "structure.patterns.convolution",
    "structure.pointwise": "structure.codegen.pointwise",
    "structure.reductions": "structure.codegen.reductions",
    "structure.region": "structure.codegen.region",
    "structure.rewrites": "structure.patterns.rewrites",
    "structure.rotary": "structure.patterns.rotary",
    "structure.rows": "structure.patterns.rows",
    "structure.sliding": "structure.patterns.sliding",
    "structure.tracer": "structure.trace.tracer",
    "bench.arms:Arm": "bench.arms:AblationArm",
    "capture.frontends.cupti:Tracer": "capture.frontends.cupti:DriverTracer",
    "capture.frontends.triton_adapter:Request": "capture.frontends.triton_adapter:LaunchRequest",
    "capture.stand_in:StandInGpu": "capture.stand_in.gpu:StandInGpu",
    "cluster.node:Station": "cluster.node:RemoteScreener",
    "hooks.runner:Runner": "hooks.runner:ItemHooks",
    "hooks.verdict:conclude": "hooks.verdict:result_of",
    "optimise.energy_choice:Thrift": "optimise.energy_choice:EnergyChoice",
    "optimise.harness:Rig": "optimise.harness:Harness",
    "optimise.run_budget:Allowance": "optimise.run_budget:RunBudget",
    "report.plots:Axis": "report.plots:PlotAxis",
    "report.views:Row": "report.views:OverviewRow",
    "search.loop:Search": "search.loop:SearchLoop",
    "settings:PRECISIONS": "setting_values:PRECISIONS",
    "settings:TARGETS": "setting_values:TARGETS",
    "settings:normalise_target": "setting_values:normalise_target",
    "settings:spelt_as_target": "setting_values:spelt_as_target",
    "structure.codegen.reductions:Row": "structure.codegen.reductions:ReducibleRow",
    "structure.patterns.convolution:Window": "structure.patterns.convolution:ChannelWindow",
    "worker.session:OVERRIDES": "worker.child_pytest:OVERRIDES",
}
# Methods and parameters of the modules that moved.
RENAMED = {"rig": "harness", "thrift": "energy_choice", "allowance": "run_budget", "thriftier_than": "using_less_than"}

_PREFIX = f"{__package__}."
_OLD_PACKAGES = ("pipeline", "machine_code")
_FORMERLY = {new: old for old, new in RENAMED.items()}


def _taking_old_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)
    if not _FORMERLY.keys() & signature.parameters:
        return function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{RENAMED.get(name, name): value for name, value in kwargs.items()})

    released = [each.replace(name=_FORMERLY.get(name, name)) for name, each in signature.parameters.items()]
    vars(call)["__signature__"] = signature.replace(parameters=released)
    return call


def _restore_old_words(owner: ModuleType | type, home: str) -> None:
    for name, member in list(vars(owner).items()):
        if inspect.isclass(member) and member.__module__ == home:
            _restore_old_words(member, home)
        elif inspect.isfunction(member) and member.__module__ == home:
            setattr(owner, name, _taking_old_keywords(member))
            if name in _FORMERLY:
                setattr(owner, _FORMERLY[name], member)


def _old_names_of(path: str) -> dict[str, str]:
    return {old.partition(":")[2]: new for old, new in FORWARDS.items() if old.startswith(f"{path}:")}


class _Moved:
    """Loads the present module itself, so that patching it under either path has the same effect."""

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        present = importlib.import_module(_PREFIX + FORWARDS[module.__name__.removeprefix(_PREFIX)])
        _restore_old_words(present, present.__name__)
        sys.modules[module.__name__] = present


class _WithOldNames(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        old_names = _old_names_of(module.__name__.removeprefix(_PREFIX))

        def look_up(name: str) -> Any:
            if name == "__all__":
                return [*(each for each in vars(module) if not each.startswith("_")), *old_names]
            if name not in old_names:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            path, _, present = old_names[name].partition(":")
            return getattr(importlib.import_module(_PREFIX + path), present)

        vars(module)["__getattr__"] = look_up
        super().exec_module(module)


class Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        short = name.removeprefix(_PREFIX)
        if short in _OLD_PACKAGES:
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        if short in FORWARDS:
            return importlib.machinery.ModuleSpec(name, _Moved())  # type: ignore[arg-type]
        if _old_names_of(short) and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            spec.loader = _WithOldNames(name, str(spec.origin))
            return spec
        return None
