"""How wide a GPU kernel's accesses are, and how much it spills, whoever made the GPU."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from pytest_kernelpro.model import Value
from pytest_kernelpro.targets.listing import Instruction

Accesses = list[Instruction]
# Share of the main loop's instructions that touch local memory.
_SPILL_LEVELS = ((0.10, "heavy"), (0.02, "moderate"), (0.0, "light"))


def spill_traits(spills: int, instructions: int) -> dict[str, Value]:
    percent = 100 * spills / max(instructions - spills, 1)
    return {
        "spills": next((name for share, name in _SPILL_LEVELS if spills > share * instructions), "none"),
        # To half an octave, so that small edits leave the baseline alone.
        "spill_percent": round(2 ** (round(2 * math.log2(percent)) / 2)) if percent >= 1 else 0,
    }


def access_width(
    regions: Iterable[Accesses],
    bits: Callable[[Instruction], int],
    size: Callable[[Accesses], int],
    *,
    ignored: Collection[Instruction] = (),
    can_skip: Callable[[Sequence[Instruction], Instruction], bool] | None = None,
) -> tuple[int, Accesses]:
    """The narrowest width at which a real share of the data moves. Lone scalar accesses do not count.

    Without `can_skip` the code is tiled: it has no scalar tails, so narrow accesses count wherever they are.
    """
    best: list[Accesses] = []
    streams: list[Accesses] = []
    for accesses in regions:
        groups = defaultdict(list)
        for access in accesses:
            if access not in ignored:
                groups[bits(access), access.location].append(access)
        heavy = [group for group in groups.values() if len(group) >= 4 and size(group) * 5 >= size(accesses)]
        if groups:
            widest = max(groups.values(), key=lambda group: (bits(group[0]), len(group)))
            # One narrow access for each wide one fetches that vector's scale, not a stream of its own.
            heavy = [group for group in heavy if bits(group[0]) == bits(widest[0]) or len(group) > len(widest)]
            streams += heavy
            # Beside wide accesses, narrow ones on another branch are a tail, or the path for unaligned data.
            beside = [g for g in heavy if bits(g[0]) < bits(widest[0]) and not (can_skip and can_skip(g, widest[0]))]
            best.append(min([widest, *beside], key=lambda group: bits(group[0])))
    if not best:
        return 0, []
    chosen = max(best, key=lambda group: bits(group[0]))
    if can_skip is None:
        chosen = min([chosen, *streams], key=lambda group: bits(group[0]))
    return bits(chosen[0]), chosen
