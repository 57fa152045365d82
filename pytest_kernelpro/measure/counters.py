"""From ncu's counts for one launch to the metrics that rules use. metrics.py says what each one means."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping

from pytest_kernelpro.measure.hot_lines import weights
from pytest_kernelpro.measure.ncu_output import INSTRUCTION_COLUMNS, CountedLaunch
from pytest_kernelpro.model import Value

Values = Mapping[str, float]

_SECTOR_BYTES, _WAVEFRONT_BYTES = 32, 128
# The KernelPro paper's energy proxy, in picojoules. It has no figure for shared memory, so that one is ours.
_PJ_A_DRAM_BYTE, _PJ_A_WASTED_SECTOR, _PJ_A_LOCAL_SECTOR, _PJ_AN_INSTRUCTION, _PJ_A_WASTED_WAVEFRONT = (
    20,
    100,
    80,
    3,
    50,
)
_LIMITERS = {
    "blocks_by_warps": "the block's size",
    "blocks_by_slots": "the number of blocks that an SM can hold",
    "blocks_by_shared_memory": "shared memory",
    "blocks_by_registers": "registers",
}
_SLOW_PIPES = {"xu": "special-function", "fp64": "FP64", "alu": "integer and logic"}
_UNITS = ("dram", "l2", "l1", "lsu", "issue", "tensor", "fma", *_SLOW_PIPES)
_AS_GIVEN = {
    **{name: name for name in ("waves", "occupancy", "sm_active", "dram_bytes", "local_sectors")},
    **{f"{unit}_busy": unit for unit in ("dram", "l2", "l1", "issue", "tensor", "fma", "atomic")},
    "instructions": "threads",
}
_WHOLE = ("blocks", "block_threads", "registers", "shared_bytes", "multiprocessors")
# Counting these costs a further, slow replay, so they are left out unless one of these metrics is wanted.
_COSTLY_COLUMNS = {
    ("wavefronts", "ideal_wavefronts"): {"bank_conflicts", "operand_reuse", "shared_traffic", "conflict_energy"},
    ("sectors", "ideal_sectors", "local_sectors"): {
        *("sector_excess", "requested_bytes", "operand_reuse", "shared_traffic", "local_traffic", "local_sectors"),
        *("narrow_loads", "narrow_stores", "load_sectors", "sectors_per_request"),
    },
}


def columns_for(metrics: Collection[str]) -> list[str]:
    """What ncu must count for each instruction, to give these metrics."""
    wants_energy = any("energy" in name for name in metrics)
    unwanted = [group for group, users in _COSTLY_COLUMNS.items() if not wants_energy and users.isdisjoint(metrics)]
    return [column for column in INSTRUCTION_COLUMNS if not any(column in group for group in unwanted)]


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _excess(actual: float, ideal: float) -> float:
    return actual / ideal if ideal else 1.0


def _allowed_occupancy(v: Values) -> float:
    return min(v[limit] for limit in _LIMITERS) * math.ceil(v["block_threads"] / 32) / v["most_warps"]


def _on_chip_bytes(v: Values) -> tuple[float, float]:
    return v["ideal_sectors"] * _SECTOR_BYTES, v["ideal_wavefronts"] * _WAVEFRONT_BYTES


def _energy_pj(v: Values, wasted_sectors: float) -> float:
    return (
        _PJ_A_DRAM_BYTE * v["dram_bytes"]
        + _PJ_A_WASTED_SECTOR * wasted_sectors
        + _PJ_A_LOCAL_SECTOR * v["local_sectors"]
        + _PJ_AN_INSTRUCTION * v["threads"]
    )


def _energy_share(v: Values, picojoules: float) -> float:
    return picojoules / _energy_pj(v, v["sectors"] - v["ideal_sectors"])


def _conflict_energy(v: Values) -> float:
    beside_the_proxy = _energy_share(v, _PJ_A_WASTED_WAVEFRONT * (v["wavefronts"] - v["ideal_wavefronts"]))
    return beside_the_proxy / (1 + beside_the_proxy)


_DERIVED: dict[str, Callable[[Values], float | str]] = {
    "launch_us": lambda v: v["duration_ns"] / 1e3,
    "allowed_occupancy": _allowed_occupancy,
    "occupancy_limiter": lambda v: _LIMITERS[min(_LIMITERS, key=lambda limit: v[limit])],
    "busiest": lambda v: max(v[unit] for unit in _UNITS),
    "slow_pipe": lambda v: _SLOW_PIPES[max(_SLOW_PIPES, key=lambda pipe: v[pipe])],
    "slow_pipe_busy": lambda v: max(v[pipe] for pipe in _SLOW_PIPES),
    "memory_stalls": lambda v: (v["stall_long_scoreboard"] + v["stall_lg_throttle"] + v["stall_drain"]) / v["samples"],
    "barrier_stalls": lambda v: v["stall_barrier"] / v["samples"],
    "branch_stalls": lambda v: v["stall_branch_resolving"] / v["samples"],
    "math_stalls": lambda v: v["stall_math_throttle"] / v["samples"],
    "queue_stalls": lambda v: (v["stall_mio_throttle"] + v["stall_short_scoreboard"]) / v["samples"],
    "active_lanes": lambda v: v["threads"] / v["executed"] / 32,
    "sector_excess": lambda v: _excess(v["sectors"], v["ideal_sectors"]),
    "bank_conflicts": lambda v: _excess(v["wavefronts"], v["ideal_wavefronts"]),
    "requested_bytes": lambda v: v["ideal_sectors"] * _SECTOR_BYTES,
    "operand_reuse": lambda v: sum(_on_chip_bytes(v)) / v["dram_bytes"],
    "shared_traffic": lambda v: _share(_on_chip_bytes(v)[1], sum(_on_chip_bytes(v))),
    "local_traffic": lambda v: _share(v["local_sectors"], v["local_sectors"] + v["ideal_sectors"]),
    "narrow_loads": lambda v: _share(v["narrow_load_sectors"], v["ideal_sectors"]),
    "narrow_stores": lambda v: _share(v["narrow_store_sectors"], v["ideal_sectors"]),
    "barriers": lambda v: v["barrier_instructions"],
    "shared_accesses": lambda v: v["shared_instructions"],
    "load_sectors": lambda v: v["loaded_sectors"],
    "sectors_per_request": lambda v: _share(v["loaded_sectors"], v["load_requests"]),
    "energy_pj": lambda v: _energy_pj(v, v["sectors"] - v["ideal_sectors"]),
    "published_energy_pj": lambda v: _energy_pj(
        v, v["loaded_sectors"] * max(0.0, _share(v["loaded_sectors"], v["load_requests"]) / 4 - 1)
    ),
    "conflict_energy": _conflict_energy,
    "spill_energy": lambda v: _energy_share(v, _PJ_A_LOCAL_SECTOR * v["local_sectors"]),
    "sector_energy": lambda v: _energy_share(v, _PJ_A_WASTED_SECTOR * (v["sectors"] - v["ideal_sectors"])),
    "barrier_energy": lambda v: _energy_share(v, _PJ_AN_INSTRUCTION * v["barrier_instructions"]),
    "division_energy": lambda v: _energy_share(v, _PJ_AN_INSTRUCTION * v["division_instructions"]),
}
_SUMS_OVER_THE_CODE = (
    *("barrier_instructions", "shared_instructions", "division_instructions", "load_requests"),
    *("loaded_sectors", "narrow_load_sectors", "narrow_store_sectors"),
)


def counter_metrics(launch: CountedLaunch) -> dict[str, Value]:
    """Without those that need a count that ncu did not give."""
    values = dict(launch.values)
    if launch.instructions:
        counted = [topic for topic in _SUMS_OVER_THE_CODE if "sectors" in values or "sectors" not in topic]
        values |= {topic: sum(weights(launch.instructions, topic)) for topic in counted}
    found: dict[str, float | str] = {name: values[key] for name, key in _AS_GIVEN.items() if key in values}
    for name, derive in _DERIVED.items():
        with contextlib.suppress(KeyError, ZeroDivisionError):
            found[name] = derive(values)
    metrics: dict[str, Value] = {name: int(values[name]) for name in _WHOLE if name in values}
    return metrics | {name: value if isinstance(value, str) else round(value, 4) for name, value in found.items()}
