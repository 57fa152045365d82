"""Parsing nvdisasm's output, and setting a kernel's cold paths aside."""

import re
from dataclasses import dataclass

from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.machine_code.listing import ControlFlow, Instruction, is_users_file
from pytest_kernelpro.model import Location

_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")
_LABEL = re.compile(r"([\w.$]+):\s*$")
_SOURCE = re.compile(r'\s*//## File "([^"]*)", line (\d{1,9})')
_TARGET = re.compile(r"`\(([^)]+)\)|(\.L_x_\d+)")
_BRANCHES = ("BRA", "BRX", "JMP", "JMX")
_SLOW_PATH_CALL = re.compile(r"__internal|slowpath|__assertfail|vprintf")
_WORK = re.compile(r"STG|ST$|STS|LDS|LDGSTS|RED|ATOM|BAR|SHFL|UTMA|UBLK|\w*MMA")


@dataclass(frozen=True)
class HotCode:
    """What a kernel runs on ordinary inputs."""

    instructions: list[Instruction]
    # Each loop with its inner loops, smallest first; and each loop's own instructions, in the same order.
    loops: list[list[Instruction]]
    loop_levels: list[list[Instruction]]
    outside_loops: list[Instruction]


def parse(text: str) -> tuple[list[Instruction], dict[str, int]]:
    """Every instruction of the listing, and the position that each label names."""
    rows: list[tuple[bool, str, str, Location | None]] = []
    labels: dict[str, int] = {}
    inlined: list[Location] = []
    location = None
    for line in text.splitlines():
        if match := _INSTRUCTION.match(line):
            if inlined:  # innermost first
                location = next((place for place in inlined if is_users_file(place.path)), inlined[-1])
                inlined = []
            rows.append((bool(match[1]), match[2], match[3].strip(), location))
        elif match := _SOURCE.match(line):
            inlined.append(Location(match[1], int(match[2])))
        elif match := _LABEL.match(line):
            labels[match[1]] = len(rows)
            location = None if match[1].startswith(".text.") else location
    return [_link(*row, labels) for row in rows], labels


def from_entry(text: str, symbol: str) -> list[Instruction]:
    """The kernel's instructions in the order of their addresses, as a profiler lists them."""
    listing, labels = parse(text)
    return listing[labels.get(symbol, len(listing)) :]


def _link(guarded: bool, opcode: str, operands: str, location: Location | None, labels: dict[str, int]) -> Instruction:
    stem = opcode.partition(".")[0]
    if stem not in (*_BRANCHES, "CALL", "EXIT", "RET", "BPT"):
        return Instruction(opcode, operands, location)
    names = [quoted or bare for quoted, bare in _TARGET.findall(operands)]
    if stem == "RET" or (stem == "CALL" and guarded and _SLOW_PATH_CALL.search(operands)):
        names = []
    # ptxas also uses CALL for a jump that is too long for BRA.
    returns = stem == "CALL" and ".L_x_" not in operands
    conditional = guarded or ".DIV" in opcode or bool(re.match(r"!?U?P\d", operands))
    targets = tuple(labels[name] for name in names if name in labels)
    return Instruction(opcode, operands, location, targets, falls_through=returns or conditional)


def hot_code(text: str, symbol: str) -> HotCode:
    listing, labels = parse(text)
    entry = labels.get(symbol, len(listing))
    if entry >= len(listing):
        raise NotChecked(f"nvdisasm printed no instructions for {symbol}")
    flow = ControlFlow(listing, entry)
    cold = {arm for arm in flow.branch_arms() if _is_slow_path(flow, arm)}
    hot = flow.reachable_without(cold)
    instructions = flow.instructions(hot)
    if not any(instruction.stem in ("EXIT", "BPT") for instruction in flow.instructions(flow.graph)):
        raise NotChecked(f"the disassembly of {symbol} is cut short: it never exits")
    loops, levels = [], []
    looped: set[int] = set()
    for body in flow.loops():
        if body & hot:
            loops.append(flow.instructions(body & hot))
            levels.append(flow.instructions(body & hot - looped))
            looped |= body
    return HotCode(instructions, loops, levels, flow.instructions(hot - looped))


def _is_slow_path(flow: ControlFlow, arm: int) -> bool:
    """An arm that does none of the kernel's work, and only handles rare operands or reports an error.

    That is the range reduction of sin and cos (FP64, a table and local memory), or a call of a division helper.
    """
    reduces_range = calls_helper = loads = False
    for block in flow.dominated_by(arm):
        for instruction in flow.blocks[block]:
            if _WORK.match(instruction.stem) or (instruction.stem == "LDG" and "CONSTANT" not in instruction.opcode):
                return False
            loads |= instruction.stem == "LDG"
            reduces_range |= instruction.opcode == "I2F.F64.S64"
            calls_helper |= instruction.stem == "CALL" and (
                ".ABS" in instruction.opcode or bool(_SLOW_PATH_CALL.search(instruction.operands))
            )
    return reduces_range or (calls_helper and not loads)
