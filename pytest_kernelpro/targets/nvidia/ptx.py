"""Mending the source lines of a Triton kernel's loads."""

import dataclasses
import re
from collections import Counter

from pytest_kernelpro.model import Evidence, Location

_LOAD_BLOCK = re.compile(
    r"// begin inline asm\s+\.loc\s+\d+ (\d+) [^\n]*\n(?:\s*mov[^\n]*\n\s*\.loc\s+\d+ (\d+) [^\n]*\n)*"
    r"(?:\s*mov[^\n]*\n)?\s*(?:@\S+ )?ld\.global\S*?(?:\.v(\d))?\.b(\d+)"
)
_COMMONEST_LOAD = re.compile(r"\d+ LDG\.E(?:\.[US]?(\d+))?")


def true_location(seen: Evidence, ptx: str) -> Location | None:
    """Triton writes a load as several lines of inline assembly, and LLVM counts each as one more source line."""
    if not seen.location or not (load := _COMMONEST_LOAD.match(seen.text)):
        return seen.location
    wanted = (seen.location.line, int(load[1] or 32))
    starts = Counter(
        int(first)
        for first, last, lanes, bits in _LOAD_BLOCK.findall(ptx)
        if (int(last or first), int(lanes or 1) * int(bits)) == wanted
    )
    return dataclasses.replace(seen.location, line=starts.most_common(1)[0][0]) if starts else seen.location
