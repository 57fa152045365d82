"""What can be checked on this machine, and what is missing for the rest."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from pytest_kernelpro import tools
from pytest_kernelpro.capture.frontends import cupti
from pytest_kernelpro.capture.frontends.registry import frontends
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.measure import ncu
from pytest_kernelpro.measure.counters import columns_for
from pytest_kernelpro.measure.ncu_output import parse
from pytest_kernelpro.measure.roofline import arch_name
from pytest_kernelpro.proposers.model_tools import header_folder
from pytest_kernelpro.settings import Settings
from pytest_kernelpro.worker import sandbox

Line = tuple[str, bool, str]
_PROGRAMS = {
    "nvdisasm": "GPU code cannot be read; install the 'cuda' extra",
    "cuobjdump": "CUDA libraries cannot be opened; install the 'cuda' extra",
    "objdump": "CPU code cannot be read; install binutils",
    "c++": "torch.compile cannot fuse on a CPU; install a C++ compiler",
    "compute-sanitizer": "GPU finalists go without memcheck; it comes with the CUDA toolkit",
    "git": "--kernelpro-against and pull requests need it",
}
_TRIAL = "import torch; x = torch.ones(8, device='cuda'); torch.cuda.profiler.start(); x.neg_().tolist()"
_TRIAL_S = 90.0


def examine() -> Iterator[Line]:
    yield "torch", True, torch.__version__
    for frontend in frontends():
        if readiness := frontend.readiness():
            yield frontend.title, *readiness
    if torch.cuda.is_available():
        yield "GPU", True, _gpu()
        yield _cupti()
    else:
        yield "GPU", False, "none; gate GPU code with --kernelpro-target=sm_90"
    yield _counters()
    for name, without in _PROGRAMS.items():
        yield name, bool(tools.find(name)), tools.find(name) or without
    isolation = sandbox.choose("auto")
    yield "bubblewrap", isolation == "bubblewrap", f"candidates run in {sandbox.DESCRIPTIONS[isolation]}"
    has_key = Settings().uses_claude
    yield (
        "Claude",
        has_key,
        "a search sends source to the API" if has_key else "no key; the built-in proposers still work",
    )
    yield (
        "CuTe headers",
        bool(header_folder()),
        str(header_folder() or "for a model to read; install the 'cutlass' extra"),
    )


def _gpu() -> str:
    text = f"{torch.cuda.get_device_name()}, {arch_name(torch.device('cuda'))}"
    with contextlib.suppress(ImportError):
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            busy = pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByIndex(0)).gpu
            text += f", driver {pynvml.nvmlSystemGetDriverVersion()}" + (
                f"; {busy}% busy, so times will be noisy" if busy > 10 else ""
            )
    return text


def _counters() -> Line:
    """Only a trial shows whether the driver lets this user read them."""
    try:
        version = ncu.check_installed()
        if not torch.cuda.is_available():
            return "counters", False, f"ncu {version} is installed, but there is no GPU"
        with tempfile.TemporaryDirectory(prefix="kernelpro-") as scratch:
            pages = ncu.profile([sys.executable, "-c", _TRIAL], Path(scratch), (), _TRIAL_S, columns=columns_for(()))
        if pages is None:
            raise NotChecked(f"ncu {version} saw no kernel in a trial")
        parse(pages.raw, pages.source)
    except NotChecked as problem:
        return "counters", False, str(problem)
    return "counters", True, f"ncu {version} can read them"


def _cupti() -> Line:
    try:
        tracer = cupti.DriverTracer()
        tracer.subscribe()
    except NotChecked as problem:
        return "CUPTI", False, str(problem)
    tracer.unsubscribe()
    return "CUPTI", True, "library and extension kernels can be seen"
