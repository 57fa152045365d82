"""What a CPU function's loops amount to: how wide they compute, and what holds them back."""

import re
from dataclasses import dataclass

from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.model import Evidence, Reading, Value
from pytest_kernelpro.targets.cpu.objdump import CALLS, Function, callee
from pytest_kernelpro.targets.listing import ControlFlow, Instruction, evidence_of, instruction_mix, source_loops
from pytest_kernelpro.targets.names import qualified_name

_X86_FLOAT = r"v?(add|sub|mul|div|min|max|sqrt|rcp\d*|rsqrt\d*|round|fn?m(add|sub)\d*|cmp\w*|u?comi|dp\w*)"
_X86_PACKED = re.compile(rf"{_X86_FLOAT}p[sdh]$|v?p(add|sub|mul|madd|min|max|sad|dp|avg|abs|s[lr][la]|cmp)\w*$")
_X86_SCALAR = re.compile(rf"{_X86_FLOAT}s[sdh]$")
_X86_SUM = re.compile(r"v?(add|sub|min|max|fn?m(add|sub)231)s[sdh]$")
_X86_MOVE = re.compile(r"v?mov(a|u|nt)p[sd]$|v?mov(nt)?dq\w*$")
_ARM_FLOAT = re.compile(
    r"f(n?m(add|sub|ul)|add[ap]?|sub|div|ml[as]l?2?|mad|m(in|ax)(nm)?|sqrt|abs|neg|cm\w+)$|bf(dot|ml)"
)
_ARM_INTEGER = re.compile(r"[su]?(q?add|q?sub|mul|ml[as]|min|max|dot|ab[ad]|adalp)[lw]?2?$")
_ARM_SUM = re.compile(r"f(add|sub|n?madd|n?msub|m(in|ax)(nm)?)$")
_DOUBLE = re.compile(rf"{_X86_FLOAT}[ps]d |f\w+ (d\d+|[vz]\d+\.2?d),")
_SINGLE = re.compile(rf"{_X86_FLOAT}[ps]s |f\w+ (s\d+|[vz]\d+\.[24]?s),")
_LANE_LOAD = re.compile(r"v?(insertps|pinsr[bwdq]|movhp[sd]) (\$\w+,)?[-\w]*\(|vp?gather|ld1 \{.*\}\[")
_HARMLESS_CALL = re.compile(r"GOMP_|__kmpc|omp_get|mem(cpy|set|move)|_ZGV|Sleef_\w+[fd](4|8|16)_")


@dataclass(frozen=True)
class _Loop:
    body: list[Instruction]
    bits: int
    packed: list[Instruction]
    scalar: list[Instruction]
    lane_sums: list[Instruction]
    calls: list[Instruction]

    @property
    def vectorised(self) -> bool:
        return self.bits > 0 and not self.lane_sums and not self.calls

    @property
    def lines(self) -> set[object]:
        return {instruction.site for instruction in self.body if instruction.site}


def read_cpu(functions: dict[str, Function], symbol: str, arch: str) -> Reading:
    if symbol not in functions:
        raise NotChecked(f"objdump printed no instructions for {symbol}")
    loops: list[_Loop] = []
    instructions: list[Instruction] = []
    for name in _parts_of(functions, symbol):
        flow = ControlFlow(functions[name].listing)
        instructions += flow.instructions(flow.graph)
        bodies = flow.loops()
        innermost = [body for body in bodies if not any(other < body for other in bodies)]
        loops += [_describe(flow, body, arch) for body in innermost]
    vector = [loop for loop in loops if loop.vectorised]
    vector_lines = set().union(*(loop.lines for loop in vector))
    # A scalar loop from the same source lines as a vector loop is its tail, or its version for overlapping arrays.
    scalar = [loop for loop in loops if not loop.vectorised and not loop.lines & vector_lines]
    lane_sums = [instruction for loop in scalar for instruction in loop.lane_sums]
    calls = [instruction for loop in scalar for instruction in loop.calls]
    widest = max(vector, key=lambda loop: (loop.bits, len(loop.packed)), default=None)
    lane_loads = _matching(vector, _LANE_LOAD)
    # Beside vector loops, a scalar one in double precision only adds up a few partial results.
    doubles, singles = (_matching(vector or scalar, pattern) for pattern in (_DOUBLE, _SINGLE))
    traits: dict[str, Value] = {
        "vector_bits": widest.bits if widest else 0,
        "vector_loops": source_loops(loop.body for loop in vector),
        "scalar_loops": source_loops(loop.body for loop in scalar),
        "scalar_reduction": bool(lane_sums),
        "loop_calls": bool(calls),
        "vector_loads": "lanes" if lane_loads else "whole" if vector else "none",
        "float_bits": 64 if doubles else 32 if singles else 0,
    }
    busiest = max(scalar, key=lambda loop: len(loop.scalar), default=None)
    found = {
        "vector_loop": (widest.packed or widest.body) if widest else [],
        "scalar_loop": (busiest.scalar or busiest.body) if busiest else [],
        "scalar_reduction": lane_sums,
        "lane_loads": lane_loads,
        "fp64": doubles,
    }
    evidence = {topic: evidence_of(seen, "in the hot loop") for topic, seen in found.items() if seen}
    if calls:
        name = qualified_name(callee(calls[0])) or "a function"
        evidence["loop_calls"] = Evidence(f"it calls {name}", calls[0].location)
    return Reading(traits, evidence, instruction_mix(instructions))


def _matching(loops: list[_Loop], pattern: re.Pattern[str]) -> list[Instruction]:
    return [i for loop in loops for i in loop.body if pattern.match(f"{i.opcode} {i.operands}")]


def _parts_of(functions: dict[str, Function], symbol: str) -> list[str]:
    """The function, its OpenMP bodies and clones, and the helpers that it reaches."""
    parts = [name for name in functions if name == symbol or (name.startswith(f"{symbol}.") and ".cold" not in name)]
    for name in parts:  # grows as it is walked
        parts += sorted(other for other in functions[name].references if other in functions and other not in parts)
    return [name for name in parts if ".cold" not in name and functions[name].listing]


def _describe(flow: ControlFlow, blocks: set[int], arch: str) -> _Loop:
    body = flow.instructions(blocks)
    packed, scalar, sums, moves = (_sort_arm if arch == "aarch64" else _sort_x86)(body)
    # sqrt calls libm only to set errno, on an arm that ordinary values never take.
    calls = [
        i for i in body if i.opcode in CALLS and not _HARMLESS_CALL.search(i.operands) and "sqrt" not in i.operands
    ]
    carriers = packed or ([] if scalar else [move for move in moves if "(" in move.operands or "[" in move.operands])
    bits = max(map(_register_bits, carriers), default=0)
    # Without leave to reorder, a compiler multiplies in vectors and then adds the lanes up one by one.
    lane_sums = sums if bits and len(sums) >= 2 else []
    return _Loop(body, bits, packed, scalar, lane_sums, calls)


_Sorted = tuple[list[Instruction], list[Instruction], list[Instruction], list[Instruction]]


def _sort_x86(body: list[Instruction]) -> _Sorted:
    """Packed arithmetic, scalar arithmetic, the scalar sums among that, and vector moves."""
    packed, scalar, sums, moves = (
        [instruction for instruction in body if pattern.match(instruction.opcode)]
        for pattern in (_X86_PACKED, _X86_SCALAR, _X86_SUM, _X86_MOVE)
    )
    return packed, scalar, sums, moves


def _sort_arm(body: list[Instruction]) -> _Sorted:
    arithmetic = [i for i in body if _ARM_FLOAT.match(i.opcode) or _ARM_INTEGER.match(i.opcode)]
    packed = [i for i in arithmetic if re.match(r"[vz]\d+\.", i.operands)]
    scalar = [i for i in arithmetic if re.match(r"[hsd]\d+", i.operands)]
    sums = [i for i in scalar if _ARM_SUM.match(i.opcode)] + [i for i in scalar if i.opcode == "fadda"] * 2
    moves = [i for i in body if re.match(r"(ld|st)", i.opcode) and re.match(r"q\d+|\{ ?[vz]\d+", i.operands)]
    return packed, scalar, sums, moves


def _register_bits(instruction: Instruction) -> int:
    """SVE registers count as 128 bits, the width that every machine has at least."""
    if "%zmm" in instruction.operands:
        return 512
    if "%ymm" in instruction.operands:
        return 256
    return 64 if re.match(r"v\d+\.(2s|4h|8b)", instruction.operands) else 128
