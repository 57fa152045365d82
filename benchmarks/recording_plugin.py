"""A pytest plugin for diagnosis.py: keeps what ncu and nvdisasm print, and can have ncu give its own advice too."""

import json
import os
import shutil
from pathlib import Path

from pytest_kernelpro import tools
from pytest_kernelpro.check import counting
from pytest_kernelpro.measure import ncu

FOLDER = Path(os.environ["RECORD_INTO"])
# All the sections that hold a rule of ncu's.
ADVICE_SECTIONS = (
    *("SpeedOfLight", "ComputeWorkloadAnalysis", "MemoryWorkloadAnalysis", "MemoryWorkloadAnalysis_Tables"),
    *("SchedulerStats", "WarpStateStats", "InstructionStats", "LaunchStats", "Occupancy", "SourceCounters"),
    "WorkloadDistribution",
)
profile, disassemble = ncu.profile, counting.disassemble_cubin
listings: dict[str, list[str]] = {}


def advice_options() -> list[str]:
    installed = Path(str(tools.find("ncu"))).resolve().parent
    stock = next(
        path
        for path in (installed / "sections", *Path("/opt/nvidia").glob("nsight-compute/*/sections"))
        if path.is_dir()
    )
    return ["--section-folder", str(stock), *(word for name in ADVICE_SECTIONS for word in ("--section", name))]


def recording_profile(command, scratch, symbols, timeout_s, **options):
    advises = bool(os.environ.get("RECORD_ADVICE"))
    pages = profile(command, scratch, symbols, timeout_s, options=advice_options() if advises else (), **options)
    batch = FOLDER / f"batch-{len(list(FOLDER.glob('batch-*')))}"
    batch.mkdir(parents=True)
    shutil.copy(scratch / "counters.ncu-rep", batch)
    (batch / "raw.csv").write_text(pages.raw)
    (batch / "source.csv").write_text(pages.source)
    if advises:
        (batch / "advice.csv").write_text(ncu.read_page(scratch / "counters.ncu-rep", "details"))
    return pages


def recording_disassemble(cubin, symbol):
    text = disassemble(cubin, symbol)
    listings.setdefault(symbol, []).append(text)
    return text


def pytest_configure():
    ncu.profile, counting.disassemble_cubin = recording_profile, recording_disassemble


def pytest_unconfigure():
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "listings.json").write_text(json.dumps(listings))
