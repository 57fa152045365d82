"""Parsing objdump's output for x86-64 (AT&T syntax) and AArch64."""

import re
from dataclasses import dataclass, field

from pytest_kernelpro.machine_code.listing import Instruction, is_users_file
from pytest_kernelpro.model import Location

_FUNCTION = re.compile(r"[0-9a-f]+ <(.+)>:$")
_INSTRUCTION = re.compile(
    r"\s*([0-9a-f]+):\s+(?:(?:notrack|bnd|rep[nez]*|lock|data16|cs|ds|\{\w+\})\s+)*([a-z][\w.]*)\s*(.*)"
)
_SOURCE = re.compile(r"(?:; |inlined by )?(/.*?|[^\s/][^:]*):(\d{1,9})(?: \(.*\))?$")
_ADDRESS = re.compile(r"\b(?:0x)?([0-9a-f]+) <([^>]+)>")
_JUMP = re.compile(r"j[a-z]+$|b$|br$|b\.\w+$|[ct]bn?z$")
_LEAVES = ("jmp", "jmpq", "b", "br", "ret", "retq", "ud2", "brk", "hlt")
_NEVER_RETURNS = re.compile(r"abort|assert|__cxa_(re)?throw|__throw_|_Unwind_Resume|stack_chk_fail|CheckFail|<_?exit")
CALLS = ("call", "callq", "bl", "blr")


@dataclass
class Function:
    listing: list[Instruction] = field(default_factory=list)
    # Functions that it calls or takes the address of.
    references: set[str] = field(default_factory=set)


def parse(text: str) -> dict[str, Function]:
    rows: dict[str, list[tuple[int, str, str, Location | None]]] = {}
    current: list[tuple[int, str, str, Location | None]] = []
    location = None
    for line in text.splitlines():
        if match := _FUNCTION.match(line):
            current, location = rows.setdefault(match[1], []), None
        elif match := _INSTRUCTION.match(line):
            current.append((int(match[1], 16), match[2], match[3].strip(), location))
        elif match := _SOURCE.match(line):
            # An "inlined by" line names a caller, which matters only when the callee is in a system header.
            keep = line.startswith("inlined by") and location is not None and is_users_file(location.path)
            location = location if keep else Location(match[1], int(match[2]))
    return {name: _link(function) for name, function in rows.items() if function}


def _link(rows: list[tuple[int, str, str, Location | None]]) -> Function:
    positions = {row[0]: position for position, row in enumerate(rows)}
    function = Function()
    for _, opcode, operands, location in rows:
        target = _ADDRESS.search(operands)
        inside = positions.get(int(target[1], 16)) if target and _JUMP.match(opcode) else None
        if target and inside is None and "+" not in target[2]:
            function.references.add(target[2].partition("@")[0])
        leaves = opcode in _LEAVES or (opcode in CALLS and bool(_NEVER_RETURNS.search(operands)))
        function.listing.append(
            Instruction(opcode, operands, location, () if inside is None else (inside,), not leaves)
        )
    return function
