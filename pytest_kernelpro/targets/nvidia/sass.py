"""Parsing nvdisasm's output, and setting a kernel's cold paths aside."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.model import Location
from pytest_kernelpro.targets.listing import ControlFlow, Instruction, users_places
from pytest_kernelpro.targets.nvidia.accesses import data_loads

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
    # The device functions that loops call. They are among the code outside loops too.
    called_in_loops: list[Instruction] = field(default_factory=list)
    flow: ControlFlow | None = None
    # By the branch or call that leads to one: its opcodes, and the helpers that it calls.
    slow_paths: dict[Instruction, str] = field(default_factory=dict)

    @property
    def inner_loops(self) -> list[list[Instruction]]:
        return [level for loop, level in zip(self.loops, self.loop_levels, strict=True) if len(loop) == len(level)]

    @cached_property
    def streaming_loops(self) -> list[list[Instruction]]:
        """The own instructions of each loop that loads data, and holds no other loop that does."""
        pairs = zip(self.loops, self.loop_levels, strict=True)
        return [level for loop, level in pairs if 0 < len(data_loads(level)) == len(data_loads(loop))]

    def header_of(self, loop: Sequence[Instruction]) -> Instruction:
        assert self.flow
        blocks = {self._block_of[instruction] for instruction in loop}
        return self.flow.blocks[[block for block in self.flow.dominators_of(min(blocks)) if block in blocks][-1]][0]

    def in_blocks(self, region: Sequence[Instruction], is_wanted: Callable[[Instruction], bool]) -> list[Instruction]:
        """Those of the region whose block has an unguarded instruction that is wanted."""
        samples = {self._block_of[instruction]: instruction for instruction in region if not instruction.guard}
        wanted = {block for block, instruction in samples.items() if is_wanted(instruction)}
        return [instruction for instruction in region if self._block_of[instruction] in wanted]

    @cached_property
    def _block_of(self) -> dict[Instruction, int]:
        blocks = self.flow.blocks if self.flow else {}
        return {instruction: start for start, block in blocks.items() for instruction in block}

    def can_skip(self, others: Sequence[Instruction], instruction: Instruction) -> bool:
        """Whether a thread can run the instruction, and finish with none of the others."""
        if self.flow is None:
            return False
        avoided = {self._block_of[other] for other in others if other.guard in ("", instruction.guard)}
        start = self._block_of[instruction]
        return start in self.flow.reachable_without(avoided) and any(
            self.flow.blocks[block][-1].stem == "EXIT" for block in self.flow.reachable_without(avoided, start)
        )


def parse(text: str) -> tuple[list[Instruction], dict[str, int]]:
    """Every instruction of the listing, and the position that each label names."""
    rows: list[tuple[str, str, str, tuple[Location, ...]]] = []
    labels: dict[str, int] = {}
    inlined: list[Location] = []
    site: tuple[Location, ...] = ()
    for line in text.splitlines():
        if match := _INSTRUCTION.match(line):
            if inlined:  # innermost first
                site = users_places(inlined)
                inlined = []
            rows.append(((match[1] or "").strip(), match[2], match[3].strip(), site))
        elif match := _SOURCE.match(line):
            inlined.append(Location(match[1], int(match[2])))
        elif match := _LABEL.match(line):
            labels[match[1]] = len(rows)
            site = () if match[1].startswith(".text.") else site
    return [_link(*row, labels) for row in rows], labels


def from_entry(text: str, symbol: str) -> list[Instruction]:
    """The kernel's instructions in the order of their addresses, as a profiler lists them."""
    listing, labels = parse(text)
    return listing[labels.get(symbol, len(listing)) :]


def _link(guard: str, opcode: str, operands: str, site: tuple[Location, ...], labels: dict[str, int]) -> Instruction:
    stem, location = opcode.partition(".")[0], site[0] if site else None
    if stem not in (*_BRANCHES, "CALL", "EXIT", "RET", "BPT"):
        return Instruction(opcode, operands, location, site=site, guard=guard)
    names = [quoted or bare for quoted, bare in _TARGET.findall(operands)]
    if stem == "RET" or (stem == "CALL" and guard and _SLOW_PATH_CALL.search(operands)):
        names = []
    # ptxas also uses CALL for a jump that is too long for BRA.
    returns = stem == "CALL" and ".L_x_" not in operands
    conditional = bool(guard) or ".DIV" in opcode or bool(re.match(r"!?U?P\d", operands))
    targets = tuple(labels[name] for name in names if name in labels)
    if stem == "EXIT":  # a jump to beyond the end, so that an early return ends its block
        targets = (sys.maxsize,)
    return Instruction(opcode, operands, location, targets, returns or conditional, site, guard)


def hot_code(text: str, symbol: str) -> HotCode:
    listing, labels = parse(text)
    entry = labels.get(symbol, len(listing))
    if entry >= len(listing):
        raise NotChecked(f"nvdisasm printed no instructions for {symbol}")
    flow = ControlFlow(listing, entry)
    bodies = flow.loops()
    cold = {arm for arm in flow.branch_arms() if _is_slow_path(flow, arm, bodies)}
    hot = flow.reachable_without(cold)
    instructions = flow.instructions(hot)
    if not any(instruction.stem in ("EXIT", "BPT") for instruction in flow.instructions(flow.graph)):
        raise NotChecked(f"the disassembly of {symbol} is cut short: it never exits")
    loops, levels = [], []
    looped: set[int] = set()
    for body in bodies:
        if body & hot:
            loops.append(flow.instructions(body & hot))
            levels.append(flow.instructions(body & hot - looped))
            looped |= body
    calls = [i for i in flow.instructions(looped & hot) if i.stem == "CALL" and ".L_x_" not in i.operands]
    callees = {target for call in calls for target in call.targets if target in hot}
    called = hot.intersection(block for callee in callees for block in flow.dominated_by(callee))
    outside = flow.instructions(hot - looped)
    return HotCode(instructions, loops, levels, outside, flow.instructions(called), flow, _slow_paths(flow, hot, cold))


def _slow_paths(flow: ControlFlow, hot: set[int], cold: set[int]) -> dict[Instruction, str]:
    found = {call: call.operands for call in flow.instructions(hot) if call.stem == "CALL"}
    for arm in cold:
        words = (
            each.operands if each.stem == "CALL" else each.opcode for each in flow.instructions(flow.dominated_by(arm))
        )
        found |= dict.fromkeys(
            (flow.blocks[way][-1] for way in hot.intersection(flow.graph.pred[arm])), " ".join(words)
        )
    return found


def _is_slow_path(flow: ControlFlow, arm: int, loops: Sequence[set[int]]) -> bool:
    """An arm that does none of the kernel's work, and only handles rare operands or reports an error.

    That is the range reduction of sin and cos (FP64, a table and local memory), or a call of a division helper.
    A loop that has such a path inside it is work, even if it touches no memory.
    """
    reduces_range = calls_helper = loads = False
    in_its_loops = {block for body in loops if flow.dominates(arm, min(body)) for block in body}
    for block in flow.dominated_by(arm):
        for instruction in flow.blocks[block]:
            if _WORK.match(instruction.stem) or (instruction.stem == "LDG" and "CONSTANT" not in instruction.opcode):
                return False
            loads |= instruction.stem == "LDG"
            if block in in_its_loops:
                continue
            reduces_range |= instruction.opcode == "I2F.F64.S64"
            calls_helper |= instruction.stem == "CALL" and (
                ".ABS" in instruction.opcode or bool(_SLOW_PATH_CALL.search(instruction.operands))
            )
    return reduces_range or (calls_helper and not loads)
