"""What is asked of ncu, and the parsing of its raw and source pages."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_kernelpro.errors import NotChecked

_OF_PEAK = "avg.pct_of_peak_sustained_elapsed"
_STALLED = "smsp__pcsamp_warps_issue_stalled"
LAUNCH_METRICS = {
    "duration_ns": "gpu__time_duration.sum",
    "blocks": "launch__grid_size",
    "block_threads": "launch__block_size",
    "registers": "launch__registers_per_thread",
    "shared_bytes": "launch__shared_mem_per_block",
    "waves": "launch__waves_per_multiprocessor",
    "multiprocessors": "device__attribute_multiprocessor_count",
    "most_warps": "device__attribute_max_warps_per_multiprocessor",
    "blocks_by_registers": "launch__occupancy_limit_registers",
    "blocks_by_shared_memory": "launch__occupancy_limit_shared_mem",
    "blocks_by_warps": "launch__occupancy_limit_warps",
    "blocks_by_slots": "launch__occupancy_limit_blocks",
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "sm_active": f"sm__cycles_active.{_OF_PEAK}",
    "issue": f"sm__issue_active.{_OF_PEAK}",
    "tensor": f"sm__pipe_tensor_cycles_active.{_OF_PEAK}",
    "fma": f"sm__pipe_fma_cycles_active.{_OF_PEAK}",
    "alu": f"sm__pipe_alu_cycles_active.{_OF_PEAK}",
    "fp64": f"sm__pipe_fp64_cycles_active.{_OF_PEAK}",
    "xu": f"sm__inst_executed_pipe_xu.{_OF_PEAK}",
    "lsu": f"sm__inst_executed_pipe_lsu.{_OF_PEAK}",
    "dram": "dram__bytes.sum.pct_of_peak_sustained_elapsed",
    "dram_bytes": "dram__bytes.sum",
    "l2": f"lts__throughput.{_OF_PEAK}",
    "l1": f"l1tex__throughput.{_OF_PEAK}",
    "atomic": "lts__d_atomic_input_cycles_active.max.pct_of_peak_sustained_elapsed",
}
# By our name: the column's label, and the metric.
INSTRUCTION_COLUMNS = {
    "samples": ("# Samples", "smsp__pcsamp_sample_count"),
    "executed": ("Instructions Executed", "inst_executed"),
    "threads": ("Predicated-On Thread Instructions Executed", "thread_inst_executed_true"),
    "wavefronts": ("L1 Wavefronts Shared", "memory_l1_wavefronts_shared"),
    "ideal_wavefronts": ("L1 Wavefronts Shared Ideal", "memory_l1_wavefronts_shared_ideal"),
    "sectors": ("L2 Theoretical Sectors Global", "memory_l2_theoretical_sectors_global"),
    "ideal_sectors": ("L2 Theoretical Sectors Global Ideal", "memory_l2_theoretical_sectors_global_ideal"),
    "local_sectors": ("L2 Theoretical Sectors Local", "memory_l2_theoretical_sectors_local"),
    "stall_long_scoreboard": ("stall_long_sb", f"{_STALLED}_long_scoreboard"),
    "stall_lg_throttle": ("stall_lg", f"{_STALLED}_lg_throttle"),
    "stall_drain": ("stall_drain", f"{_STALLED}_drain"),
    "stall_barrier": ("stall_barrier", f"{_STALLED}_barrier"),
    "stall_branch_resolving": ("stall_branch_resolving", f"{_STALLED}_branch_resolving"),
    "stall_math_throttle": ("stall_math", f"{_STALLED}_math_pipe_throttle"),
    "stall_mio_throttle": ("stall_mio", f"{_STALLED}_mio_throttle"),
    "stall_short_scoreboard": ("stall_short_sb", f"{_STALLED}_short_scoreboard"),
}
_TOTALS = LAUNCH_METRICS | {key: metric for key, (_, metric) in INSTRUCTION_COLUMNS.items()}
_KEY_OF_LABEL = {label: key for key, (label, _) in INSTRUCTION_COLUMNS.items()}
_LABEL = re.compile(r"kernelpro-[0-9a-f]+")
_OPCODE = re.compile(r"\s*(?:@!?U?P\w+\s+)?([A-Z][\w.]*)")
_NUMBER = re.compile(r"(\d{1,3}(,\d{3})+|\d+)(\.\d+)?")


@dataclass(frozen=True)
class Executed:
    """One instruction, with those of its counts that are not zero."""

    opcode: str
    counts: Mapping[str, float]


@dataclass(frozen=True)
class CountedLaunch:
    symbol: str
    # The NVTX range that it was launched in.
    label: str
    # By the names of LAUNCH_METRICS and INSTRUCTION_COLUMNS. A percentage is a share of 1.
    values: Mapping[str, float]
    # Empty if the source page holds no listing that adds up to those values.
    instructions: tuple[Executed, ...]


def parse(raw: str, source: str) -> list[CountedLaunch]:
    """Raises NotChecked for pages that are not ncu's tables."""
    header, *rows = _rows(raw) or [[]]
    if "Kernel Name" not in header or len(rows) < 2 or any(len(row) != len(header) for row in rows):
        raise _unreadable("its raw page is not a table of launches")
    units, *launches = (dict(zip(header, row, strict=True)) for row in rows)
    # The source page repeats some listings and numbers none, so each is known by its totals.
    listings = {(symbol, *_totals(listing)): tuple(listing) for symbol, listing in _listings(source)}
    counted = []
    for launch in launches:
        values = {
            key: number / (100 if units[metric] == "%" else 1)
            for key, metric in _TOTALS.items()
            if (number := _number(launch.get(metric, ""))) is not None
        }
        symbol, totals = launch["Kernel Name"], (values.get(key, 0.0) for key in INSTRUCTION_COLUMNS)
        label = _LABEL.search(" ".join(text for column, text in launch.items() if "Range" in column))
        counted.append(CountedLaunch(symbol, label[0] if label else "", values, listings.get((symbol, *totals), ())))
    return counted


def _totals(listing: Sequence[Executed]) -> list[float]:
    return [sum(instruction.counts.get(key, 0.0) for instruction in listing) for key in INSTRUCTION_COLUMNS]


def _listings(source: str) -> list[tuple[str, list[Executed]]]:
    listings: list[tuple[str, list[Executed]]] = []
    header: list[str] = []
    for row in _rows(source):
        if row[0] == "Kernel Name" and len(row) > 1:
            listings.append((row[1], []))
            header = []
        elif row[:2] == ["Address", "Source"]:
            header = row
        elif listings and len(row) == len(header) and (opcode := _OPCODE.match(row[1])):
            counts = {
                _KEY_OF_LABEL[label]: number
                for label, text in zip(header, row, strict=True)
                if text != "0" and label in _KEY_OF_LABEL and (number := _number(text))
            }
            listings[-1][1].append(Executed(opcode[1], counts))
    return listings


def _rows(text: str) -> list[list[str]]:
    table = "".join(line for line in io.StringIO(text) if not line.startswith("=="))
    try:
        return [row for row in csv.reader(io.StringIO(table), strict=True) if row]
    except csv.Error as error:
        raise _unreadable(str(error)) from None


def _number(text: str) -> float | None:
    """None for `n/a` and the like: what was not collected is never zero."""
    number = float(text.replace(",", "")) if _NUMBER.fullmatch(text) else math.inf
    return number if number < 1e30 else None


def _unreadable(cause: str) -> NotChecked:
    return NotChecked(f"ncu's output cannot be read: {cause}")
