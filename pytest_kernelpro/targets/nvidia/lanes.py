"""What the lanes of a kernel's first warp compute for their addresses and predicates, on a first pass through its code.

Arguments get made-up values, and only the low 32 bits are followed. None stands for what cannot be decided: all that
comes from memory, and from an instruction that is not modelled here.
"""

import bisect
import functools
import operator
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_kernelpro.targets.listing import ControlFlow, Instruction

LANES = 32
# One value if all lanes agree.
Lanes = tuple[int, ...]
_MASK, _DEEPEST = 0xFFFFFFFF, 120
_NAME = re.compile(r"U?[RP]\d+")
_PREDICATE = re.compile(r"!?U?P[\dT]$")
_OPERAND = re.compile(r"([-~!]?)(?:(U?[RP]\w+)(?:\.X(\d+))?(?:\.\w+)*|c\[(\w+)\]\[(0x\w+|U?RZ)\]|(0x[0-9a-f]+))$")
_COMPARISONS = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}
_SIGNS: dict[str, Callable[[int], int]] = {"-": operator.neg, "~": operator.invert, "!": operator.not_}
_COPIES = ("MOV", "LDC", "LDCU", "R2UR", "R2R")
_WRITE_NOTHING = ("BRA", "BRX", "JMP", "JMX", "EXIT", "RET", "BAR", "WARPSYNC", "BREAK")


@dataclass(frozen=True)
class Guess:
    """What the kernel is taken to be launched with."""

    # Each argument is another multiple of this, plus `offset`.
    step: int = 0x1000
    offset: int = 0
    # The one index, other than the lane's, that is 1 and not 0.
    moved: str = ""
    # Whether tests for equality are left undecided. They pick one thread, or one pass in many.
    only_bounds: bool = False
    # Whether a value that all lanes load from one address is taken to be 0, as a table's first offset is.
    reads_tables: bool = False


LARGE, ODD, ONES = Guess(), Guess(offset=1), Guess(step=0, offset=1)


def _each(function: Callable[..., int], *values: Lanes | None) -> Lanes | None:
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return None
    count = max(map(len, known))
    lanes = tuple(function(*row) & _MASK for row in zip(*(v * (count // len(v)) for v in known), strict=True))
    return lanes[:1] if lanes.count(lanes[0]) == count else lanes


def _signed(value: int) -> int:
    return value - (value >> 31 << 32)


def _looked_up(table: int, a: int, b: int, c: int) -> int:
    rows = (row for row in range(8) if table >> row & 1)
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    return functools.reduce(operator.or_, terms, 0)


@functools.lru_cache(1 << 12)
def _operands(instruction: Instruction) -> list[str]:
    return [operand.strip() for operand in instruction.operands.split(",")]


def _written(instruction: Instruction) -> list[str]:
    if instruction.stem in _WRITE_NOTHING:
        return []
    first, *rest = (operand.strip() for operand in instruction.operands.split(",", 2))
    if first == "PR":
        return [f"P{number}" for number in range(7)]
    names = [first, *(name for name in rest[:1] if _PREDICATE.match(name) or instruction.stem in ("LOP3", "SHFL"))]
    if instruction.stem in ("LOP3", "SHFL") and not _PREDICATE.match(first):
        names = [first]
    if first[-1:].isdigit() and (match := re.fullmatch(r"(U?R)(\d+)", first)):
        is_pair = re.search(r"\.(WIDE|64)\b|^CS2R$", instruction.opcode)
        width = 4 if ".128" in instruction.opcode else 2 if is_pair else 1
        names += [f"{match[1]}{int(match[2]) + further}" for further in range(1, width)]
    return [name for name in names if _NAME.fullmatch(name)]


class Warp:
    def __init__(self, flow: ControlFlow) -> None:
        self._flow = flow
        self._places = {each: (start, at) for start, block in flow.blocks.items() for at, each in enumerate(block)}
        self._writes: dict[int, dict[str, list[int]]] = {}
        self._values: dict[tuple[Guess, Instruction, str], Lanes | None] = {}
        self._at_entry: dict[tuple[int, str], Instruction | None] = {}
        self._ways_in: dict[int, int] | None = None

    def addresses(self, access: Instruction, guess: Guess = LARGE) -> list[int] | None:
        """For the lanes that take part, in their order. Of a copy to shared memory, the global ones."""
        terms = access.operands.rpartition("[")[2].partition("]")[0].split("+")
        found = _each(lambda *parts: sum(parts), *(self._read(access, term, guess, 0) for term in terms))
        if found is None:
            return None
        active = self._guard(access, guess, 0) or (1,)
        pairs = zip(found * (LANES // len(found)), active * (LANES // len(active)), strict=True)
        return [address for address, takes_part in pairs if takes_part or not any(active)]

    def is_usual(self, instruction: Instruction, inside: Instruction | None = None) -> bool:
        """Whether most lanes run it: each time that they run `inside`, which is before it, or else in every block."""
        guess = Guess(only_bounds=True)
        block, top = self._places[instruction][0], self._places[inside][0] if inside else self._flow.entry
        taken = [] if instruction.targets else [self._guard(instruction, guess, 0)]
        if self._ways_in is None:
            self._ways_in = {arm: min(self._flow.graph.pred[arm]) for arm in self._flow.branch_arms()}
        for arm in self._flow.dominators_of(block):
            if arm == top:
                break
            if (before := self._ways_in.get(arm)) is not None and (branch := self._flow.blocks[before][-1]).guard:
                jumps = self._guard(branch, guess, 0)
                taken.append(jumps if arm in branch.targets else _each(operator.not_, jumps))
        return all(lanes is not None and 2 * sum(lanes) >= len(lanes) for lanes in taken)

    def _guard(self, instruction: Instruction, guess: Guess, depth: int) -> Lanes | None:
        return self._read(instruction, instruction.guard[1:], guess, depth) if instruction.guard else (1,)

    def _writer(self, reader: Instruction, name: str) -> Instruction | None:
        """Along one way through the code. After a call, nothing is known."""
        block, end = self._places[reader]
        passed, found = [], None
        while True:
            if block not in self._writes:
                self._writes[block] = {}
                for at, each in enumerate(self._flow.blocks[block]):
                    for written in _written(each):
                        self._writes[block].setdefault(written, []).append(at)
            places = self._writes[block].get(name, [])
            if earlier := bisect.bisect_left(places, end):
                found = self._flow.blocks[block][places[earlier - 1]]
                break
            if (block, name) in self._at_entry:
                found = self._at_entry[block, name]
                break
            passed.append(block)
            ways = [b for b in self._flow.graph.pred[block] if b < block and self._flow.blocks[b][-1].stem != "CALL"]
            if not ways:
                break
            block = min(ways)
            end = len(self._flow.blocks[block])
        self._at_entry |= {(each, name): found for each in passed}
        return found

    def _read(self, reader: Instruction, text: str, guess: Guess, depth: int) -> Lanes | None:
        if text.startswith("SR"):
            return _special(text, guess)
        if not (match := _OPERAND.match(text)):
            return None
        sign, name, scale, bank, offset, number = match.groups()
        value: Lanes | None
        if name in ("RZ", "URZ", "PT", "UPT"):
            value = (int(name.endswith("T")),)
        elif name:
            value = self._register(reader, name, guess, depth)
        else:
            value = (int(number, 16) if number else _argument(bank, offset, guess),)
        value = _each(_SIGNS[sign], value) if sign else value
        return _each(operator.mul, value, (int(scale),)) if scale else value

    def _register(self, reader: Instruction, name: str, guess: Guess, depth: int) -> Lanes | None:
        writer = self._writer(reader, name)
        if writer is None or depth > _DEEPEST:
            return None
        if (guess, writer, name) not in self._values:
            try:
                value = self._result(writer, name, guess, depth + 1)
            except (TypeError, IndexError, ValueError, OverflowError):  # a form with other operands
                value = None
            if value is not None and (guard := self._guard(writer, guess, depth + 1)) and not all(guard):
                old = self._register(writer, name, guess, depth + 1)
                value = _each(lambda on, new, kept: new if on else kept, guard, value, old or value)
            self._values[guess, writer, name] = value
        return self._values[guess, writer, name]

    def _result(self, writer: Instruction, name: str, guess: Guess, depth: int) -> Lanes | None:
        stem, *suffixes = writer.opcode.removeprefix("U").split(".")
        operands = _operands(writer)
        sources = [each for each in operands if not _PREDICATE.match(each)]

        def apply(function: Callable[..., int], texts: Sequence[str]) -> Lanes | None:
            values = []
            for text in texts:
                values.append(self._read(writer, text, guess, depth))
                if values[-1] is None:
                    return None
            return _each(function, *values)

        as_typed = int if "U32" in suffixes else _signed
        if stem == "ISETP" and name == operands[0]:
            if guess.only_bounds and suffixes[0] in ("EQ", "NE"):
                return None
            join = operator.or_ if "OR" in suffixes else operator.and_
            if "EX" in suffixes:  # the high halves are taken to be equal
                return apply(join, operands[4:])
            compare = _COMPARISONS.get(suffixes[0])
            return compare and apply(lambda a, b, p: join(compare(as_typed(a), as_typed(b)), p), operands[2:])
        if stem == "PLOP3" and name == operands[0]:
            return apply(lambda a, b, c, table: _looked_up(table, a, b, c) & 1, operands[2:6])
        if _PREDICATE.match(name) or "X" in suffixes:
            return None
        if stem == "LDG" and guess.reads_tables:
            return (0,) if len(set(self.addresses(writer, guess) or ())) == 1 else None
        if name != sources[0]:  # the second register of a pair
            if stem == "IMAD" and sources[3] == "RZ":
                return apply(lambda a, b: as_typed(a) * as_typed(b) >> 32, sources[1:3])
            following = re.fullmatch(r"c\[(\w+)\]\[(0x\w+)\]", sources[1]) if stem in _COPIES else None
            further = 4 * (int(name.lstrip("UR")) - int(sources[0].lstrip("UR")))
            return following and (_argument(following[1], hex(int(following[2], 16) + further), guess),)
        if stem == "SEL":
            return apply(lambda a, b, p: a if p else b, operands[1:])
        if stem in ("IMNMX", "VIMNMX"):
            return apply(lambda a, b, p: (min if p else max)(a, b, key=as_typed), [*sources[1:], operands[-1]])
        if stem == "HFMA2" and operands[1:3] == ["-RZ", "RZ"]:  # a way to load a constant
            return struct.unpack("<I", struct.pack("<ee", float(operands[4]), float(operands[3])))
        if stem == "SHFL":
            value = self._read(writer, sources[1], guess, depth)
            return value if value and len(value) == 1 else None
        if stem == "IMAD" and "HI" in suffixes and sources[3] != "RZ":
            return None
        function = _arithmetic(stem, suffixes)
        return function and apply(function, sources[1:])


def _arithmetic(stem: str, suffixes: list[str]) -> Callable[..., int] | None:
    is_high, as_typed = "HI" in suffixes, int if {"U32", "U64"}.intersection(suffixes) else _signed
    if stem in (*_COPIES, "S2R", "S2UR", "CS2R"):
        return lambda value, *_: value
    if stem in ("IADD3", "IADD", "VIADD"):
        return lambda *terms: sum(terms)
    if stem == "IMAD":
        return lambda a, b, c: as_typed(a) * as_typed(b) >> 32 if is_high else a * b + c
    if stem == "LOP3":
        return lambda a, b, c, table: _looked_up(table, a, b, c)
    if stem == "LEA" and is_high and "SX32" in suffixes:
        return lambda a, b, shift: (_signed(a) << shift >> 32) + b
    if stem == "LEA" and is_high:
        return lambda a, b, high, shift: ((high << 32 | a) << shift >> 32) + b
    if stem == "LEA":
        return lambda a, b, shift: (a << shift % 32) + b
    if stem == "SHF" and "L" in suffixes:
        return lambda low, shift, high: (high << 32 | low) << min(shift, 64) >> 32 * is_high
    if stem == "SHF":
        return lambda low, shift, high: (as_typed(high) << 32 | low) >> min(shift, 64) >> 32 * is_high
    if stem == "SGXT" and "U32" in suffixes:
        return lambda value, width: value & ((1 << min(width, 32)) - 1)
    return None


def _argument(bank: str, offset: str, guess: Guess) -> int:
    place = int(bank, 16) + (0 if offset.endswith("RZ") else int(offset, 16) // 4)
    return guess.step * (16 + place * 7 % 61) + guess.offset


def _special(name: str, guess: Guess) -> Lanes | None:
    if name in ("SR_TID.X", "SR_LANEID"):
        return tuple(range(LANES))
    return (int(name == guess.moved),) if re.fullmatch(r"SRZ|SR_(TID|CTAID)\.[XYZ]|SR_CgaCtaId", name) else None
