"""Which SASS instructions move data, and how much."""

import re
from collections.abc import Iterable

from pytest_kernelpro.targets.listing import Instruction

BULK = ("UTMALDG", "UBLKCP", "UTMASTG")
LOADS = ("LDG", "LD", "LDGSTS", "UTMALDG", "UBLKCP")
STORES = ("STG", "ST", "UTMASTG")
ASYNC_COPIES = ("LDGSTS", "UTMALDG", "UBLKCP")
ATOMICS = ("RED", "REDG", "ATOM", "ATOMG")
MMA = re.compile(r"(UTC)?[HIDQOB]G?MMA$")


def is_bulk_store(instruction: Instruction) -> bool:
    """One opcode copies both ways, and names the destination first."""
    return instruction.opcode.startswith("UBLKCP.G.S")


def among(instructions: Iterable[Instruction], stems: tuple[str, ...]) -> list[Instruction]:
    return [each for each in instructions if ("UTMASTG" if is_bulk_store(each) else each.stem) in stems]


def products(instructions: Iterable[Instruction]) -> list[Instruction]:
    return [instruction for instruction in instructions if MMA.match(instruction.stem)]


def bits(instruction: Instruction) -> int:
    if instruction.stem in BULK:
        return 128
    match = re.search(r"\.[US]?(8|16|64|128|256)(?=\.|$)", instruction.opcode)
    return min(int(match[1]), 128) if match else 32


def size(instructions: Iterable[Instruction]) -> int:
    """In bytes for each thread. One bulk copy moves a whole tile, so it outweighs the rest."""
    return sum(1024 if instruction.stem in BULK else bits(instruction) // 8 for instruction in instructions)


def data_loads(instructions: Iterable[Instruction]) -> list[Instruction]:
    """Without those that wait for a flag."""
    return [load for load in among(instructions, LOADS) if ".STRONG.SYS" not in load.opcode]


def traffic(instructions: Iterable[Instruction]) -> int:
    return size(among(instructions, (*LOADS, *STORES, *ATOMICS)))
