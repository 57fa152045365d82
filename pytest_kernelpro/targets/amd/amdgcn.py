"""Parsing the assembly that LLVM writes for an AMD GPU."""

import re
from pathlib import PurePath

from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.model import Location
from pytest_kernelpro.targets.listing import ControlFlow, Instruction, users_places

_INSTRUCTION = re.compile(r"\t([a-z]\w+)(?: (.*))?$")
_LABEL = re.compile(r"([\w.$]+):")
_FILE = re.compile(r'\t\.file\t\d+ (?:"([^"]*)" )?"([^"]*)"')
# The comment of a `.loc` holds the line, and then the calls that it was inlined through.
_PLACE = re.compile(r"([^\s;\[][^;\[]*?):(\d{1,9})(?::\d+)?(?= @\[| \]|$)")
# These only skip code that no lane wants, as a masked load does. It runs on ordinary inputs.
_SKIPS_IF_IDLE = "s_cbranch_execz"


def control_flow(text: str, symbol: str) -> ControlFlow:
    lines = text.splitlines()
    paths = {
        PurePath(found[2]).name: str(PurePath(found[1] or "", found[2])) for found in map(_FILE.match, lines) if found
    }
    rows: list[tuple[str, str, tuple[Location, ...]]] = []
    labels: dict[str, int] = {}
    site: tuple[Location, ...] = ()
    for line in lines:
        if line.startswith("\t.loc\t"):
            places = ((name, int(row)) for name, row in _PLACE.findall(line.partition(";")[2]))
            site = users_places([Location(paths.get(PurePath(name).name, name), row) for name, row in places if row])
        elif match := _INSTRUCTION.match(line):
            rows.append((match[1], match[2] or "", site))
        elif match := _LABEL.match(line):
            labels[match[1]] = len(rows)
    if not any(opcode == "s_endpgm" for opcode, _, _ in rows[labels.get(symbol, len(rows)) :]):
        raise NotChecked(f"the assembly of {symbol} is missing or cut short")
    return ControlFlow(_linked(rows, labels), labels[symbol])


def _linked(rows: list[tuple[str, str, tuple[Location, ...]]], labels: dict[str, int]) -> list[Instruction]:
    listing, far_label = [], ""
    for position, (opcode, operands, site) in enumerate(rows):
        named = re.search(r"\.LBB\w+", operands)
        # A jump too long for a branch adds its label to the program counter, a few instructions earlier.
        far_label = named[0] if named else far_label
        jumps = opcode.startswith(("s_branch", "s_cbranch", "s_setpc"))
        targets = (labels[far_label],) if jumps and far_label in labels else ()
        if opcode == _SKIPS_IF_IDLE and targets and targets[0] > position:
            targets = ()
        ends = opcode.startswith(("s_branch", "s_setpc", "s_endpgm"))
        listing.append(Instruction(opcode, operands, site[0] if site else None, targets, not ends, site))
    return listing


def summary_figure(text: str, name: str) -> int:
    """One of those that LLVM prints after a kernel."""
    if not (found := re.findall(rf"^; {name}: (\d+)", text, re.MULTILINE)):
        raise NotChecked(f"its assembly does not give its {name}")
    return int(found[-1])
