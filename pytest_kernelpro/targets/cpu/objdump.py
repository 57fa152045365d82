"""Parsing objdump's output for x86-64 (AT&T syntax) and AArch64."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_kernelpro.model import Location
from pytest_kernelpro.targets.listing import Instruction, users_places

# A stripped library's names come with their symbol version.
_FUNCTION = re.compile(r"[0-9a-f]+ <(.+?)(?:@@[\w.]+)?>:$")
_INSTRUCTION = re.compile(
    r"\s*([0-9a-f]+):\s+(?:(?:notrack|bnd|rep[nez]*|lock|data16|cs|ds|\{\w+\})\s+)*([a-z][\w.]*)\s*(.*)"
)
_RELOCATION = re.compile(r"\s*[0-9a-f]+:\s+R_\w+\s+(?:\.text\.)?([^\s+-]+)")
_SOURCE = re.compile(r"(?:; |inlined by )?(/.*?|[^\s/][^:]*):(\d{1,9})(?: \(.*\))?$")
_ADDRESS = re.compile(r"\b(?:0x)?([0-9a-f]+) <([^>]+)>")
_JUMP = re.compile(r"j[a-z]+$|b$|br$|b\.\w+$|[ct]bn?z$")
_TABLE_JUMP = re.compile(r"jmpq? \*(%|.*,8\))|br x")
_PADDING = re.compile(r"nop|xchg %ax,%ax|int3|udf")
_LEAVES = ("jmp", "jmpq", "b", "br", "ret", "retq", "ud2", "brk", "hlt")
_NEVER_RETURNS = re.compile(r"abort|assert|__cxa_(re)?throw|__throw_|_Unwind_Resume|stack_chk_fail|CheckFail|<_?exit")
CALLS = ("call", "callq", "bl", "blr")


@dataclass
class Function:
    listing: list[Instruction] = field(default_factory=list)
    # Functions that it calls or takes the address of.
    references: set[str] = field(default_factory=set)


class _Row(NamedTuple):
    address: int
    opcode: str
    operands: str
    # Its source line, then those of the calls that it was inlined through.
    places: tuple[Location, ...]


def parse(text: str, starts: Collection[int] = ()) -> dict[str, Function]:
    """`starts` are the addresses of functions that may have lost their names."""
    rows: dict[str, list[_Row]] = {}
    current: list[_Row] = []
    unnamed: dict[int, str] = {}
    line_now: list[Location] = []
    callers: list[Location] = []
    for line in text.splitlines():
        if match := _FUNCTION.match(line):
            current, line_now = rows.setdefault(match[1], []), []
        elif match := _INSTRUCTION.match(line):
            if (address := int(match[1], 16)) in starts and current:
                current = rows.setdefault(unnamed.setdefault(address, f"function at {match[1]}"), [])
            places, callers = users_places([*line_now, *callers]), []
            current.append(_Row(address, match[2], match[3].strip(), places))
        elif match := _RELOCATION.match(line):
            # In an object file the printed target is a placeholder.
            if current and (target := _ADDRESS.search(operands := current[-1].operands)):
                current[-1] = current[-1]._replace(operands=f"{operands[: target.start()]}{'f' * 16} <{match[1]}>")
        elif match := _SOURCE.match(line):
            if line.startswith("inlined by"):
                callers.append(Location(match[1], int(match[2])))
            else:
                line_now = [Location(match[1], int(match[2]))]
    return {name: _link(function, unnamed) for name, function in rows.items() if function}


def callee(call: Instruction) -> str:
    """Empty for a call through a pointer."""
    target = _ADDRESS.search(call.operands)
    return target[2].partition("@")[0] if target and not re.search(r"[+-]0x", target[2]) else ""


def _link(rows: list[_Row], unnamed: dict[int, str]) -> Function:
    positions = {row.address: position for position, row in enumerate(rows)}
    function = Function()
    jumps: dict[int, tuple[int, ...]] = {}
    for position, (_, opcode, operands, _) in enumerate(rows):
        if target := _ADDRESS.search(operands):
            address = int(target[1], 16)
            if _JUMP.match(opcode) and address in positions:
                jumps[position] = (positions[address],)
            elif address in unnamed or not re.search(r"[+-]0x", target[2]):
                function.references.add(unnamed.get(address) or target[2].partition("@")[0])
    if tables := [position for position, row in enumerate(rows) if _TABLE_JUMP.match(f"{row.opcode} {row.operands}")]:
        jumps |= dict.fromkeys(tables, _switch_cases(rows, {target for (target,) in jumps.values()}))
    for position, row in enumerate(rows):
        location, targets = row.places[0] if row.places else None, jumps.get(position, ())
        function.listing.append(Instruction(row.opcode, row.operands, location, targets, not _leaves(row), row.places))
    return function


def _leaves(row: _Row) -> bool:
    return row.opcode in _LEAVES or (row.opcode in CALLS and bool(_NEVER_RETURNS.search(row.operands)))


def _switch_cases(rows: list[_Row], targets: set[int]) -> tuple[int, ...]:
    """A jump table is data, which objdump does not print. Its cases are the code that nothing else leads to."""
    cases, reached = [], True
    for position, row in enumerate(rows):
        reached |= position in targets
        if not _PADDING.match(f"{row.opcode} {row.operands}"):
            if not reached:
                cases.append(position)
            reached = not _leaves(row)
    return tuple(cases)
