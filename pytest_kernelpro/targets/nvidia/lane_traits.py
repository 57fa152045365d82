"""How a warp's addresses lie beside each other: coalescing, bank conflicts, and why loads are narrow."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from pytest_kernelpro.targets.listing import Instruction
from pytest_kernelpro.targets.nvidia.accesses import among, bits, size
from pytest_kernelpro.targets.nvidia.lanes import LANES, LARGE, ODD, ONES, Warp
from pytest_kernelpro.targets.nvidia.sass import HotCode

_GLOBAL, _SHARED = ("LDG", "LDGSTS", "STG"), ("LDS", "STS")
_LINE_BYTES, _BANKS = 128, 32
# Of the lines of cache that one instruction of a warp touches.
_TOGETHER, _APART = 8, 24
_OTHER_INDICES = ("SR_TID.Y", "SR_TID.Z", "SR_CTAID.X", "SR_CTAID.Y", "SR_CTAID.Z")
_MOST_ACCESSES = 256


def _hottest(code: HotCode, stems: tuple[str, ...]) -> list[Instruction]:
    found = [access for level in code.loop_levels for access in among(level, stems)]
    found = found or among(code.instructions, stems)
    return found[:: len(found) // _MOST_ACCESSES + 1]


def _lines(addresses: Sequence[int] | None) -> int:
    return len({address // _LINE_BYTES for address in addresses or ()})


def coalescing(code: HotCode, warp: Warp, *, tiled: bool) -> tuple[str, list[Instruction]]:
    """Either "kept", or "lost" where each lane has a line to itself, or "none" if neither is sure."""
    places = {access: warp.addresses(access) for access in _hottest(code, _GLOBAL)}
    streams = {access: found for access, found in places.items() if found is None or len(set(found)) > 1}
    first_lanes = {found[0] for found in places.values() if found}

    def is_surely_apart(access: Instruction, found: list[int]) -> bool:
        """A stride that is an argument may be 1, unless Triton has seen it, or another index has that stride."""
        step = size([access])
        if tiled or _lines(warp.addresses(access, ONES)) >= _APART or {found[0] - step, found[0] + step} & first_lanes:
            return True
        moved = (warp.addresses(access, dataclasses.replace(LARGE, moved=index)) for index in _OTHER_INDICES)
        return any(each and each[0] == found[0] + step for each in moved)

    apart = [
        each for each, found in streams.items() if found and _lines(found) >= _APART and is_surely_apart(each, found)
    ]
    together = [access for access, found in streams.items() if 0 < _lines(found) <= _TOGETHER]
    if apart and 3 * size(apart) >= size(streams):
        return "lost", apart
    return ("kept", together) if 3 * size(together) > 2 * size(streams) else ("none", [])


def _ways(access: Instruction, addresses: Sequence[int]) -> float:
    """Passes through shared memory, over the fewest that would do. Wide accesses go by halves or quarters of a warp."""
    together = LANES // max(bits(access) // 32, 1)
    parts = [addresses[start : start + together] for start in range(0, len(addresses), together)]
    passes = (max(Counter(word % _BANKS for word in {at // 4 for at in part}).values()) for part in parts)
    return sum(passes) / len(parts)


def bank_ways(code: HotCode, warp: Warp) -> tuple[int, list[Instruction]]:
    """The mean, down to a power of two, with the worst accesses. 0 with no shared memory, or if much is undecided."""
    accesses, ways = _hottest(code, _SHARED), {}
    for access in accesses:
        # A pitch that is an argument may be padded.
        found = [addresses for guess in (LARGE, ODD) if (addresses := warp.addresses(access, guess))]
        if len(found) == 2:
            ways[access] = min(_ways(access, addresses) for addresses in found)
    if not ways or 10 * len(ways) < 9 * len(accesses):
        return 0, []
    mean = int(sum(ways.values()) / len(ways))
    return 1 << mean.bit_length() - 1, [access for access, each in ways.items() if each == max(ways.values())]


def why_narrow(loads: Sequence[Instruction], warp: Warp) -> str:
    """For those of one line of a Triton kernel. With strides of 1, they either cover a stretch of memory or do not."""
    found = [warp.addresses(load, ONES) for load in loads[:_MOST_ACCESSES]]
    unproven = "alignment" if all(found) else "loaded offset"
    if not all(found):
        found = [warp.addresses(load, dataclasses.replace(ONES, reads_tables=True)) for load in loads[:_MOST_ACCESSES]]
    if not all(found):
        return "index"
    step, places = size(loads[:1]), [addresses for addresses in found if addresses]
    covered = {address for addresses in places for address in addresses}
    if len(covered) <= LANES and all(at + step in covered for at in sorted(covered)[:-1]):
        return "few values"
    return unproven if 2 * sum(at + step in covered for at in covered) > len(covered) else "index"
