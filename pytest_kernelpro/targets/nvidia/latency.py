"""Whether a kernel keeps enough loads under way to hide their latency: by their order, its registers and its grid."""

import re
from collections.abc import Mapping, Sequence

from pytest_kernelpro.model import Value
from pytest_kernelpro.target import Gpu, LaunchShape
from pytest_kernelpro.targets.listing import Instruction
from pytest_kernelpro.targets.nvidia.accesses import (
    ASYNC_COPIES,
    ATOMICS,
    STORES,
    among,
    data_loads,
    products,
    size,
    traffic,
)
from pytest_kernelpro.targets.nvidia.lanes import LANES, Warp
from pytest_kernelpro.targets.nvidia.sass import HotCode

_REGISTER = re.compile(r"\bR(\d+)")
_REGISTERS_OF_AN_SM, _MOST_WARPS, _MOST_BLOCKS = 1 << 16, 64, 32
# An SM needs about 20 KiB under way to use its share of memory's bandwidth.
_STARVED_BYTES = 4 << 10
# With more instructions than this for each byte, it is not memory that a kernel waits for.
_INSTRUCTIONS_A_BYTE = 16
_BATCH = 8
# Less data than this takes about as long as a launch, however it is divided.
_LARGE_BYTES = 16 << 20
# Starting a block takes as long as moving about 2 KiB.
_AMPLE_BLOCK_BYTES, _TINY_BLOCK_BYTES, _MANY_BLOCKS = 2048, 768, 1 << 15


def _longest_batch(region: Sequence[Instruction]) -> list[Instruction]:
    """Of loads with no store between them."""
    loads, stores = set(data_loads(region)), set(among(region, (*STORES, *ATOMICS)))
    batches: list[list[Instruction]] = [[]]
    for instruction in region:
        if instruction in stores:
            batches.append([])
        elif instruction in loads:
            batches[-1].append(instruction)
    return max(batches, key=size)


def _streams(code: HotCode) -> list[list[Instruction]]:
    outside = code.outside_loops
    return [*code.streaming_loops, *([outside] if data_loads(outside) and among(outside, STORES) else [])]


def load_order(code: HotCode) -> tuple[str, list[Instruction]]:
    """Of the code with most loads: "ahead" of its stores, "in turn" with them, or "none" if it has too few to tell."""
    region = max(_streams(code), key=lambda each: len(data_loads(each)), default=[])
    loads, batch = data_loads(region), _longest_batch(region)
    if len(batch) >= _BATCH:
        return "ahead", batch
    return ("in turn", loads) if loads and len(loads) >= _BATCH * len(batch) else ("none", [])


def _bytes_under_way(code: HotCode, warp: Warp) -> int:
    """For each thread, on its usual path. 0 for a kernel that does not live by plain loads."""
    if products(code.instructions) or among(code.instructions, ASYNC_COPIES):
        return 0
    streams = _streams(code)
    usual = [each for region in streams if data_loads(each := code.in_blocks(region, warp.is_usual))]
    if usual:
        region = max(usual, key=lambda each: size(_longest_batch(each)))
    else:  # copies of one loop share their source lines, and the unrolled copy does the work
        copies = {frozenset(load.site for load in data_loads(each)): each for each in sorted(streams, key=traffic)}
        region = min(copies.values(), key=lambda each: size(_longest_batch(each)), default=[])
    has_other_loops = any(not data_loads(loop) for loop in code.inner_loops if warp.is_usual(loop[0]))
    is_busy = has_other_loops or len(region) > _INSTRUCTIONS_A_BYTE * traffic(region)
    return 0 if is_busy else size(_longest_batch(region))


def demands(code: HotCode, warp: Warp) -> dict[str, Value]:
    """Registers that only a rare path needs are taken all the same."""
    everything = code.flow.instructions(code.flow.graph) if code.flow else code.instructions
    highest = max(map(int, _REGISTER.findall(" ".join(each.operands for each in everything))), default=0)
    return {
        "thread_registers": (highest + 10) // 8 * 8,  # two are reserved, and they come in eights
        "bytes_under_way": _bytes_under_way(code, warp),
        "thread_bytes": traffic(code.instructions),
        "has_loop": bool(code.loops),
    }


def _warps_by_registers(facts: Mapping[str, Value]) -> int:
    return min(_MOST_WARPS, _REGISTERS_OF_AN_SM // (LANES * int(facts["thread_registers"])))


def occupancy(facts: Mapping[str, Value]) -> str:
    """As far as registers decide it: "high", "starved", or "none" in between and where it does not matter."""
    warps, under_way = _warps_by_registers(facts), int(facts["bytes_under_way"])
    if under_way and warps >= 48:
        return "high"
    return "starved" if warps <= 16 and 0 < warps * LANES * under_way <= _STARVED_BYTES else "none"


def grid(facts: Mapping[str, Value], launch: LaunchShape, card: Gpu) -> str:
    """Whether a launch "fills" the card, or how it clearly does not. "none" for a small one, and for all in between."""
    warps, sms, under_way = -(-launch.threads // LANES), card.multiprocessors, int(facts["bytes_under_way"])
    capacity = card.threads_per_multiprocessor // LANES
    by_shared = card.shared_bytes // max(launch.shared_bytes, 1)
    held = max(1, min(_MOST_BLOCKS, capacity // warps, _warps_by_registers(facts) // warps, by_shared))
    resident = warps * min(held, launch.blocks / sms)
    if launch.data_bytes is None:  # its work shows only in its threads
        is_large, block_bytes = launch.blocks * warps >= 4 * sms * capacity, launch.threads * int(facts["thread_bytes"])
    elif launch.data_bytes < _LARGE_BYTES:
        return "none"
    else:
        is_large, block_bytes = launch.blocks >= 2 * sms, launch.data_bytes // max(launch.blocks, 1)
    is_starved = resident <= 8 and 0 < resident * LANES * under_way <= _STARVED_BYTES
    if launch.blocks <= sms // 2 or (is_starved and launch.blocks <= held * sms):
        return "too few blocks"
    if is_starved and by_shared <= held:
        return "too much shared memory"
    if not facts["has_loop"] and block_bytes < _AMPLE_BLOCK_BYTES:
        return "tiny blocks" if launch.blocks >= _MANY_BLOCKS and block_bytes <= _TINY_BLOCK_BYTES else "none"
    return "fills" if is_large and (resident >= 16 or not under_way) else "none"


def awaited_copies(code: HotCode) -> tuple[bool, list[Instruction]]:
    """Whether the kernel's first copy is in a product's loop, which waits for it before it multiplies."""
    first = among(code.instructions, ("LDGSTS",))[:1]
    for loop in code.inner_loops if first else ():
        if first[0] in loop and products(loop):
            between = loop[loop.index(first[0]) : loop.index(products(loop)[0])]
            if any(wait.operands.startswith("SB0, 0x0") for wait in among(between, ("DEPBAR",))):
                return True, among(between, ("LDGSTS",))
    return False, []
