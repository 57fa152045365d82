"""Joining a launch's executed counts and stalls to its SASS, so that each cause has a source line."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from pytest_kernelpro.measure.ncu_output import CountedLaunch, Executed
from pytest_kernelpro.model import Evidence, Location
from pytest_kernelpro.targets.listing import Instruction

_ANY, _NARROW = "", r".*\.[US](8|16)\b"
# Instructions that an exact division, reciprocal or root takes beyond the fast one; and an integer division.
_EXACT_COST, _INTEGER_COST = 8, 20
_SLOW_PATH_REACH = 16


def _sum_of(*columns: str) -> Callable[[Mapping[str, float]], float]:
    return lambda counts: sum(counts.get(column, 0.0) for column in columns)


def _beyond(actual: str, ideal: str, times: int = 1) -> Callable[[Mapping[str, float]], float]:
    return lambda counts: max(0.0, times * counts.get(actual, 0.0) - counts.get(ideal, 0.0))


# By topic: the opcodes that it is about, and the weight of each such instruction.
_WEIGHTS: dict[str, tuple[str, Callable[[Mapping[str, float]], float]]] = {
    "samples": (_ANY, _sum_of("samples")),
    "memory_stalls": (_ANY, _sum_of("stall_long_scoreboard", "stall_lg_throttle", "stall_drain")),
    "barrier_stalls": (_ANY, _sum_of("stall_barrier")),
    "shared_passes": (_ANY, _sum_of("wavefronts")),
    "slow_pipe": (r"MUFU|D[A-Z]{3}\b|[IF]2[IF]|POPC|FLO|BREV|LOP|SHF\b|IADD|PRMT", _sum_of("samples")),
    "idle_lanes": (_ANY, _beyond("executed", "threads", 32)),
    "wasted_sectors": (_ANY, _beyond("sectors", "ideal_sectors")),
    "bank_conflicts": (_ANY, _beyond("wavefronts", "ideal_wavefronts")),
    "local_sectors": (_ANY, _sum_of("local_sectors")),
    "atomics": (r"RED\b|REDG|ATOMG?\b", _sum_of("threads")),
    "barrier_instructions": (r"BAR\b", _sum_of("executed")),
    "shared_instructions": (r"LDS|STS|ATOMS|LDGSTS|UTMA|UBLK", _sum_of("executed")),
    "loaded_sectors": (r"LDG|LD\b", _sum_of("sectors")),
    "load_requests": (r"LDG\b|LDGSTS|LD\b", _sum_of("executed")),
    "narrow_load_sectors": (rf"LDG?\b{_NARROW}", _sum_of("ideal_sectors")),
    "narrow_store_sectors": (rf"STG?\b{_NARROW}", _sum_of("ideal_sectors")),
}
# The topics that a rule can name as its evidence, each with what its weights are of.
TOPICS = {
    "samples": "the samples",
    "memory_stalls": "the waits for memory",
    "barrier_stalls": "the waits at barriers",
    "shared_passes": "the passes through shared memory",
    "slow_pipe": "the samples on the slower pipes",
    "idle_lanes": "the idle lanes",
    "wasted_sectors": "the wasted sectors",
    "bank_conflicts": "the conflicts",
    "local_sectors": "the local traffic",
    "atomics": "the atomics",
    "barrier_instructions": "the barriers",
    "loaded_sectors": "the loaded bytes",
    "narrow_store_sectors": "the narrow stores",
    "division_instructions": "the exact divisions and roots",
}


def weights(instructions: Sequence[Executed], topic: str) -> list[float]:
    """How much each instruction adds to the topic."""
    if topic == "division_instructions":
        return [
            each.counts.get("threads", 0.0) * _division_cost(instructions, at) for at, each in enumerate(instructions)
        ]
    pattern, weigh = _WEIGHTS[topic]
    wanted = {opcode for opcode in {each.opcode for each in instructions} if re.match(pattern, opcode)}
    found = [weigh(each.counts) if each.opcode in wanted else 0.0 for each in instructions]
    # A warp that waits at a barrier is sampled at the instruction after it.
    return [*found[1:], 0.0] if topic == "barrier_stalls" else found


def _division_cost(instructions: Sequence[Executed], at: int) -> int:
    opcode = instructions[at].opcode
    if opcode.startswith("I2F") and opcode.endswith(".RP"):
        return _INTEGER_COST
    if not opcode.startswith(("MUFU.RCP", "MUFU.RSQ")):
        return 0
    # Only the exact form has a slow path to call, for operands near the ends of the range.
    near = instructions[max(0, at - _SLOW_PATH_REACH) : at + _SLOW_PATH_REACH]
    return _EXACT_COST if any(each.opcode.startswith("CALL") for each in near) else 0


def hot_lines(launch: CountedLaunch, builds: Sequence[Sequence[Instruction]]) -> dict[str, Evidence]:
    """For each topic the line that adds most to it. Without a build that is the code that ran, only the opcode."""
    opcodes = [each.opcode for each in launch.instructions]
    build = next((each for each in builds if [i.opcode for i in each[: len(opcodes)]] == opcodes), None)
    places = [instruction.location for instruction in build] if build else [None] * len(opcodes)
    evidence = {}
    for topic, noun in TOPICS.items():
        lines: dict[Location | str, Counter[str]] = {}
        for opcode, place, weight in zip(opcodes, places, weights(launch.instructions, topic), strict=False):
            if weight:
                lines.setdefault(place or opcode, Counter())[opcode] += round(weight)
        if total := sum(line.total() for line in lines.values()):
            hottest, line = max(lines.items(), key=lambda item: item[1].total())
            text = f"{line.most_common(1)[0][0]}, with {line.total() / total:.0%} of {noun}"
            evidence[topic] = Evidence(text, hottest if isinstance(hottest, Location) else None)
    return evidence
