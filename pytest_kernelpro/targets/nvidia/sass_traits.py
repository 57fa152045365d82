"""What a kernel's hot SASS amounts to: the kinds of instruction that decide its speed."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from pytest_kernelpro.model import Evidence, Reading, Value
from pytest_kernelpro.targets.listing import Instruction, evidence_of, instruction_mix, source_loops
from pytest_kernelpro.targets.nvidia import lane_traits, latency, loop_costs
from pytest_kernelpro.targets.nvidia.accesses import (
    ASYNC_COPIES,
    BULK,
    LOADS,
    STORES,
    among,
    bits,
    is_bulk_store,
    products,
    size,
)
from pytest_kernelpro.targets.nvidia.lanes import Warp
from pytest_kernelpro.targets.nvidia.sass import HotCode, hot_code
from pytest_kernelpro.targets.traffic import access_width, spill_traits

_FP64 = ("DADD", "DMUL", "DFMA")
_MULTIPLY_ADDS = ("FFMA", "FFMA2", "HFMA2", "DFMA")
_WGMMA_SHAPE = re.compile(r"GMMA\.(?:SP\.)?64x(\d+)x")
_REGISTER = re.compile(r"[-|~]*R(\d+)")


def read_sass(text: str, symbol: str, *, tiled: bool = False, tcgen05_tf32: bool = False) -> Reading:
    """`tiled` code (Triton's) has no scalar tail loops, so narrow accesses in any of its loops count."""
    code = hot_code(text, symbol)
    mma = products(code.instructions)
    mma_loops = [level for level in code.loop_levels if products(level)]
    main = [instruction for level in mma_loops or code.loop_levels for instruction in level]
    if not mma_loops and not among(main, (*LOADS, *_MULTIPLY_ADDS, "LDL")):  # loops that only wait or count
        main = code.instructions
    where = "" if main is code.instructions else "in the main loop"

    scalar_dot, dot_instructions = _scalar_dot(code)
    # A matrix kernel is fed by its own loop, or by a producer warp's. Its prologue and epilogue are small.
    producers = [level for level in code.loop_levels if mma and among(level, BULK) and among(level, LOADS)]
    load_regions = producers or [loop for loop in mma_loops if among(loop, LOADS)] or _regions(code)
    load_bits, loads = _access_width(code, load_regions, LOADS, tiled, _side_loads(mma_loops) if tiled else set())
    store_bits, stores = _access_width(code, _regions(code), STORES, tiled, set())
    # Tiled code's loops are covered by its widths.
    wide_loops, narrow_loops = ([], []) if tiled else _loads_by_loop(code)
    tile_copies, late_tiles = _tile_copies(code)
    spills = among(main, ("LDL", "STL"))
    helper_spills = among(code.called_in_loops, ("LDL", "STL"))
    fp64 = _fp64(code)
    self_moves = [i for i in among(code.instructions, ("MOV",)) if re.fullmatch(r"(R\d+), \1", i.operands)]
    serialised = _serialised_wgmma(code)
    fp64_results = [] if fp64 else _fp64_results(code)
    assert code.flow
    warp = Warp(code.flow)
    facts = latency.demands(code, warp)
    facts |= {"narrow_because": lane_traits.why_narrow(loads, warp)} if tiled and 0 < load_bits <= 16 else {}
    if scalar_dot == "matrix":
        around = next(each for each in (*code.loop_levels, code.outside_loops) if dot_instructions[0] in each)
        facts["products_a_byte"] = round(len(dot_instructions) / max(size(among(around, LOADS)), 1), 2)
    # Triton lays out shared memory and orders loads itself, so no user could mend those.
    shown: dict[str, tuple[Value, list[Instruction]]] = {
        "awaited_copies": latency.awaited_copies(code),
        "atomics": loop_costs.atomics(code, warp),
        "fences": loop_costs.fences(code, warp),
        "divisions": loop_costs.divisions(code, warp),
        "maths": loop_costs.maths(code),
        "coalescing": lane_traits.coalescing(code, warp, tiled=tiled),
        "bank_ways": (0, []) if tiled else lane_traits.bank_ways(code, warp),
        "load_order": ("none", []) if tiled else latency.load_order(code),
    }

    traits: dict[str, Value] = {
        "tensor_cores": ", ".join(sorted({_mma_kind(i, tcgen05_tf32) for i in mma})) or "none",
        "mma_sites": len({i.location for i in mma if i.location}) or len(mma_loops) or int(bool(mma)),
        "scalar_dot": scalar_dot,
        "load_bits": load_bits,
        "store_bits": store_bits,
        "async_copies": bool(among(code.instructions, ASYNC_COPIES)),
        "async_sites": len({i.site for level in mma_loops for i in among(level, ASYNC_COPIES) if i.site}),
        "tile_copies": tile_copies,
        "wide_loops": source_loops(wide_loops),
        "narrow_loops": source_loops(narrow_loops),
        "serialised_mma": bool(serialised),
        **spill_traits(len(spills), len(main)),
        "helpers": "none" if tiled or not code.loops else "spilling" if helper_spills else "in registers",
        "fp64": bool(fp64),
        # Only an unoptimised build leaves moves of a register to itself.
        "debug_build": len(self_moves) >= 2,
        "mma_width": max(
            (int(shape[1]) for i in products(main) if (shape := _WGMMA_SHAPE.search(i.opcode))), default=0
        ),
        "fp64_results": bool(fp64_results),
        "bulk_stores": any(map(is_bulk_store, code.instructions)),
        "resident_warps": latency.occupancy(facts),
        **{name: value for name, (value, _) in shown.items()},
    }
    found = {
        "tensor_cores": (products(main) or mma, where if mma_loops else ""),
        "scalar_dot": (dot_instructions, ""),
        "loads": (loads, ""),
        "narrow_loop": (max(narrow_loops, key=len, default=[]) if load_bits == 128 else [], "in one loop"),
        "late_tiles": (late_tiles, "in the main loop"),
        "stores": (stores, ""),
        "serialised_mma": (serialised, "with a wait after each"),
        "spills": (spills, where),
        "helper_spills": (helper_spills, "in a function that the loop calls"),
        "fp64": (fp64 or fp64_results, ""),
        **{name: (instructions, "") for name, (_, instructions) in shown.items()},
        "debug_build": (self_moves, "of a register to itself"),
    }
    evidence: dict[str, Evidence] = {topic: evidence_of(*seen) for topic, seen in found.items() if seen[0]}
    evidence["resident_warps"] = Evidence(f"{facts['thread_registers']} registers a thread")
    return Reading(traits, evidence, instruction_mix(code.instructions), facts)


def _mma_kind(instruction: Instruction, tcgen05_tf32: bool) -> str:
    family = instruction.stem
    if family == "UTCHMMA":  # the operand type is in a run-time descriptor, not in the opcode
        return f"{family} {'tf32' if tcgen05_tf32 else '16-bit'}"
    half = "tf32" if "TF32" in instruction.opcode else "bf16" if "BF16" in instruction.opcode else "fp16"
    by_letter = {"H": half, "I": "int8", "D": "fp64", "Q": "fp8", "O": "fp4", "B": "bit"}
    return f"{family} {by_letter[family.removeprefix('UTC')[0]]}"


def _regions(code: HotCode) -> list[list[Instruction]]:
    """Straight code counts only where it streams data itself, rather than fetching a loop's parameters."""
    loops = [level for level in code.loop_levels if among(level, LOADS)]
    loads, stores = among(code.outside_loops, LOADS), among(code.outside_loops, STORES)
    if loops and loads and size(stores) * 2 < size(loads):
        return [*code.loop_levels, stores]
    return [*code.loop_levels, code.outside_loops]


def _access_width(
    code: HotCode,
    regions: Sequence[Sequence[Instruction]],
    stems: tuple[str, ...],
    tiled: bool,
    ignored: set[Instruction],
) -> tuple[int, list[Instruction]]:
    accesses = [among(region, stems) for region in regions]
    return access_width(accesses, bits, size, ignored=ignored, can_skip=None if tiled else code.can_skip)


def _staged_loads(level: Sequence[Instruction]) -> list[Instruction]:
    """Plain loads of tiles, which go on to shared memory."""
    loads = among(level, ("LDG", "LD"))
    return loads if 2 * size(among(level, ("STS", "STSM"))) >= size(loads) >= 16 else []


def _side_loads(mma_loops: list[list[Instruction]]) -> set[Instruction]:
    """A bias, a scale or a mask for a product's result. Many threads read the same few values, and few each."""
    fed = [level for level in mma_loops if among(level, ASYNC_COPIES) and not _staged_loads(level)]
    return {load for level in fed for load in among(level, ("LDG", "LD"))}


def _tile_copies(code: HotCode) -> tuple[str, list[Instruction]]:
    """Whether a product's own loop copies its tiles "ahead" of their use, and else the loads that it waits for."""
    verdict = "none"
    for loop, level in zip(code.loops, code.loop_levels, strict=True):
        copies = among(level, ASYNC_COPIES)
        if copies and 0 < len(products(level)) == len(products(loop)):
            # A barrier that is set up anew on each pass cannot carry a copy over to the next.
            if among(copies, BULK) and any(i.opcode.startswith("SYNCS.EXCH") for i in level):
                return "awaited", copies
            if staged := _staged_loads(level):
                return "partly", staged
            verdict = "ahead"
    return verdict, []


def _loads_by_loop(code: HotCode) -> tuple[list[list[Instruction]], list[list[Instruction]]]:
    """The loops that load 128 bits at a time, and those that load 32 at most.

    Only a line table tells a loop from the copies that unrolling makes of it.
    """
    loops = [loads for level in code.loop_levels if (loads := [i for i in among(level, LOADS) if i.site])]
    wide = [loads for loads in loops if max(map(bits, loads)) == 128]
    return wide, [loads for loads in loops if max(map(bits, loads)) <= 32]


def _fp64(code: HotCode) -> list[Instruction]:
    """FP64 arithmetic, except on a value or two beside many that are loaded, such as a row's variance."""
    has_loop = any(among(level, LOADS) for level in code.loop_levels)
    for region in (*code.loop_levels, code.outside_loops):
        if arithmetic := among(region, _FP64):
            opcodes = [i.opcode for i in among(region, ("F2F",))]
            values = max(sum(o.startswith("F2F.F64") for o in opcodes), sum(o.endswith(".F64") for o in opcodes))
            is_rare = (has_loop and region is code.outside_loops) or size(among(region, LOADS)) >= 32 * values
            if not (is_rare and values in (1, 2) and len(arithmetic) <= 16):
                return among(code.instructions, _FP64)
    return []


def _fp64_results(code: HotCode) -> list[Instruction]:
    """FP64 on only a value or two, which are all that the thread stores, and are no reduction's over a row."""
    if code.loops or among(code.instructions, ("SHFL", "BAR", "REDUX")):
        return []
    narrowed = sum(each.opcode.endswith(".F64") for each in among(code.instructions, ("F2F",)))
    return among(code.instructions, _FP64) if 0 < size(among(code.instructions, STORES)) <= 4 * narrowed else []


def _scalar_dot(code: HotCode) -> tuple[str, list[Instruction]]:
    """Sums of products on the scalar pipes: "matrix" if both factors are reused, as in an outer product."""
    best: tuple[str, list[Instruction]] = ("none", [])
    for region in (*code.loop_levels, code.outside_loops):
        looped = region is not code.outside_loops
        chained, reused = _accumulating_products(region, passes=2 if looped else 1)
        if len(reused) >= 32 and (best[0] != "matrix" or len(chained) > len(best[1])):
            best = ("matrix", chained)
        elif len(chained) >= (4 if looped else 16) and best[0] == "none":
            best = ("vector", chained)
    return best


def _accumulating_products(region: Sequence[Instruction], passes: int) -> tuple[list[Instruction], list[Instruction]]:
    """Multiply-adds whose addend is another's result. A loop is walked twice, to follow sums around it."""
    writes: Counter[int] = Counter()
    holds_sum: set[int] = set()
    chained: list[tuple[Instruction, tuple[int, int], tuple[int, int]]] = []
    for _ in range(passes):
        chained = []
        for instruction in region:
            matches = [_REGISTER.match(operand.strip()) for operand in instruction.operands.split(",")]
            registers = [int(match[1]) for match in matches if match]
            if not matches[0]:
                continue
            is_product = instruction.stem in _MULTIPLY_ADDS and len(registers) == 4 and registers[1] != registers[2]
            if is_product and registers[3] in holds_sum:
                left, right = ((register, writes[register]) for register in registers[1:3])
                chained.append((instruction, left, right))
            moves_sum = instruction.stem in ("MOV", "IMAD") and registers[-1] in holds_sum and len(registers) == 2
            for register in range(registers[0], registers[0] + max(1, bits(instruction) // 32)):
                writes[register] += 1
                (holds_sum.add if is_product or moves_sum else holds_sum.discard)(register)
    partners = defaultdict(set)
    for _, left, right in chained:
        partners[left].add(right)
        partners[right].add(left)
    reused = [product for product, left, right in chained if len(partners[left]) > 1 and len(partners[right]) > 1]
    return [product for product, _, _ in chained], reused


def _serialised_wgmma(code: HotCode) -> list[Instruction]:
    """The steps of one product are meant to be issued together, with a single wait after the last."""
    for region in (*code.loop_levels, code.outside_loops):
        wgmma = [instruction for instruction in region if instruction.stem.endswith("GMMA")]
        waits = [i for i in region if i.opcode.startswith("WARPGROUP.DEPBAR") and i.operands.endswith("0x0")]
        steps = Counter((i.location, i.opcode) for i in wgmma)
        if wgmma and len(waits) >= len(wgmma) and max(steps.values()) > 1 and all("gsb0" in i.operands for i in wgmma):
            return wgmma
    return []
