"""What only PTX tells: the true source lines of a Triton kernel's loads, and the type of a tcgen05 product."""

import dataclasses
import re
from collections import Counter

from pytest_kernelpro.model import Evidence, Location

_LOAD_BLOCK = re.compile(
    r"// begin inline asm\s+\.loc\s+\d+ (\d+) [^\n]*\n(?:\s*mov[^\n]*\n\s*\.loc\s+\d+ (\d+) [^\n]*\n)*"
    r"(?:\s*mov[^\n]*\n)?\s*(?:@\S+ )?ld\.global\S*?(?:\.v(\d))?\.b(\d+)"
)
_COMMONEST_LOAD = re.compile(r"\d+ LDG\.E(?:\.[US]?(\d+))?")


def multiplies_tf32(cubin: bytes, symbol: str) -> bool:
    """With line information a cubin embeds its PTX. That holds the file's other kernels too."""
    if b"kind::tf32" not in cubin:
        return False
    parts = re.split(rb"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)", cubin)
    bodies: dict[bytes, bytes] = {}
    for name, body in zip(parts[1::2], parts[2::2], strict=True):
        bodies[name] = bodies.get(name, b"") + body
    reached, waiting = set(), [symbol.encode()]
    while waiting:
        reached.add(name := waiting.pop())
        called = re.findall(rb"\bcall\S*[\s\0]+(?:\([^)]*\),[\s\0]*)?([\w$]+)", bodies.get(name, b""))
        waiting += set(called) - reached
    return any(b"kind::tf32" in bodies.get(name, b"") for name in reached)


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
