"""What a kernel's hot SASS amounts to: the kinds of instruction that decide its speed."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from pytest_kernelpro.machine_code.listing import Instruction, evidence_of, instruction_mix
from pytest_kernelpro.machine_code.sass import HotCode, hot_code
from pytest_kernelpro.model import Evidence, Reading, Value

_MMA = re.compile(r"(UTC)?[HIDQOB]G?MMA$")
_BULK = ("UTMALDG", "UBLKCP", "UTMASTG")
_LOADS = ("LDG", "LD", "LDGSTS", "UTMALDG", "UBLKCP")
_STORES = ("STG", "ST", "UTMASTG")
_ASYNC_COPIES = ("LDGSTS", "UTMALDG", "UBLKCP")
_MULTIPLY_ADDS = ("FFMA", "FFMA2", "HFMA2", "DFMA")
_REGISTER = re.compile(r"[-|~]*R(\d+)")
# Share of the main loop's instructions that touch local memory.
_SPILL_LEVELS = ((0.10, "heavy"), (0.02, "moderate"), (0.0, "light"))


def read_sass(text: str, symbol: str, *, tiled: bool = False, tcgen05_tf32: bool = False) -> Reading:
    """`tiled` code (Triton's) has no scalar tail loops, so narrow accesses in any of its loops count."""
    code = hot_code(text, symbol)
    mma = _having(code.instructions, _MMA)
    mma_loops = [level for level in code.loop_levels if _having(level, _MMA)]
    main = [instruction for level in mma_loops or code.loop_levels for instruction in level]
    if not mma_loops and not _among(main, (*_LOADS, *_MULTIPLY_ADDS, "LDL")):  # loops that only wait or count
        main = code.instructions
    where = "" if main is code.instructions else "in the main loop"

    scalar_dot, dot_instructions = _scalar_dot(code)
    # A matrix kernel is fed by its own loop, or by a producer warp's. Its prologue and epilogue are small.
    producers = [level for level in code.loop_levels if mma and _among(level, _BULK) and _among(level, _LOADS)]
    load_regions = producers or [loop for loop in mma_loops if _among(loop, _LOADS)] or _regions(code)
    load_bits, loads = _access_width(load_regions, _LOADS, tiled)
    store_bits, stores = _access_width(_regions(code), _STORES, tiled)
    spills = _among(main, ("LDL", "STL"))
    fp64 = _among(code.instructions, ("DADD", "DMUL", "DFMA"))
    self_moves = [i for i in _among(code.instructions, ("MOV",)) if re.fullmatch(r"(R\d+), \1", i.operands)]
    serialised = _serialised_wgmma(code)

    traits: dict[str, Value] = {
        "tensor_cores": ", ".join(sorted({_mma_kind(i, tcgen05_tf32) for i in mma})) or "none",
        "mma_sites": len({i.location for i in mma if i.location}) or len(mma_loops) or int(bool(mma)),
        "scalar_dot": scalar_dot,
        "load_bits": load_bits,
        "store_bits": store_bits,
        "async_copies": bool(_among(code.instructions, _ASYNC_COPIES)),
        "serialised_mma": bool(serialised),
        "spills": next((name for share, name in _SPILL_LEVELS if len(spills) > share * len(main)), "none"),
        "fp64": bool(fp64),
        # Only an unoptimised build leaves moves of a register to itself.
        "debug_build": len(self_moves) >= 2,
    }
    found = {
        "tensor_cores": (_having(main, _MMA) or mma, where if mma_loops else ""),
        "scalar_dot": (dot_instructions, ""),
        "loads": (loads, ""),
        "stores": (stores, ""),
        "serialised_mma": (serialised, "with a wait after each"),
        "spills": (spills, where),
        "fp64": (fp64, ""),
        "debug_build": (self_moves, "of a register to itself"),
    }
    evidence: dict[str, Evidence] = {topic: evidence_of(*seen) for topic, seen in found.items() if seen[0]}
    return Reading(traits, evidence, instruction_mix(code.instructions))


def _among(instructions: Sequence[Instruction], stems: tuple[str, ...]) -> list[Instruction]:
    return [instruction for instruction in instructions if instruction.stem in stems]


def _having(instructions: Sequence[Instruction], stem: re.Pattern[str]) -> list[Instruction]:
    return [instruction for instruction in instructions if stem.match(instruction.stem)]


def _mma_kind(instruction: Instruction, tcgen05_tf32: bool) -> str:
    family = instruction.stem
    if family == "UTCHMMA":  # the operand type is in a run-time descriptor, not in the opcode
        return f"{family} {'tf32' if tcgen05_tf32 else '16-bit'}"
    half = "tf32" if "TF32" in instruction.opcode else "bf16" if "BF16" in instruction.opcode else "fp16"
    by_letter = {"H": half, "I": "int8", "D": "fp64", "Q": "fp8", "O": "fp4", "B": "bit"}
    return f"{family} {by_letter[family.removeprefix('UTC')[0]]}"


def _bits(instruction: Instruction) -> int:
    if instruction.stem in _BULK:
        return 128
    match = re.search(r"\.[US]?(8|16|64|128|256)(?=\.|$)", instruction.opcode)
    return min(int(match[1]), 128) if match else 32


def _bytes(instructions: Sequence[Instruction]) -> int:
    """For each thread. One bulk copy moves a whole tile, so it outweighs the rest."""
    return sum(1024 if instruction.stem in _BULK else _bits(instruction) // 8 for instruction in instructions)


def _regions(code: HotCode) -> list[list[Instruction]]:
    """Straight code counts only where it streams data itself, rather than fetching a loop's parameters."""
    loops = [level for level in code.loop_levels if _among(level, _LOADS)]
    loads, stores = _among(code.outside_loops, _LOADS), _among(code.outside_loops, _STORES)
    if loops and loads and _bytes(stores) * 2 < _bytes(loads):
        return [*code.loop_levels, stores]
    return [*code.loop_levels, code.outside_loops]


def _access_width(
    regions: Sequence[Sequence[Instruction]], stems: tuple[str, ...], tiled: bool
) -> tuple[int, list[Instruction]]:
    """The narrowest width at which a real share of the data moves. Lone scalar accesses do not count."""
    best: list[list[Instruction]] = []
    streams: list[list[Instruction]] = []
    for region in regions:
        accesses = _among(region, stems)
        groups = defaultdict(list)
        for access in accesses:
            groups[_bits(access), access.location].append(access)
        heavy = [group for group in groups.values() if len(group) >= 4 and _bytes(group) * 5 >= _bytes(accesses)]
        if groups:
            streams += heavy
            widest = max(groups.values(), key=lambda group: (_bits(group[0]), len(group)))
            best.append(min([widest, *heavy], key=lambda group: _bits(group[0])))
    if not best:
        return 0, []
    chosen = max(best, key=lambda group: _bits(group[0]))
    if tiled:
        chosen = min([chosen, *streams], key=lambda group: _bits(group[0]))
    return _bits(chosen[0]), chosen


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
    products: list[tuple[Instruction, tuple[int, int], tuple[int, int]]] = []
    for _ in range(passes):
        products = []
        for instruction in region:
            matches = [_REGISTER.match(operand.strip()) for operand in instruction.operands.split(",")]
            registers = [int(match[1]) for match in matches if match]
            if not matches[0]:
                continue
            is_product = instruction.stem in _MULTIPLY_ADDS and len(registers) == 4 and registers[1] != registers[2]
            if is_product and registers[3] in holds_sum:
                left, right = ((register, writes[register]) for register in registers[1:3])
                products.append((instruction, left, right))
            moves_sum = instruction.stem in ("MOV", "IMAD") and registers[-1] in holds_sum and len(registers) == 2
            for register in range(registers[0], registers[0] + max(1, _bits(instruction) // 32)):
                writes[register] += 1
                (holds_sum.add if is_product or moves_sum else holds_sum.discard)(register)
    partners = defaultdict(set)
    for _, left, right in products:
        partners[left].add(right)
        partners[right].add(left)
    reused = [product for product, left, right in products if len(partners[left]) > 1 and len(partners[right]) > 1]
    return [product for product, _, _ in products], reused


def _serialised_wgmma(code: HotCode) -> list[Instruction]:
    """The steps of one product are meant to be issued together, with a single wait after the last."""
    for region in (*code.loop_levels, code.outside_loops):
        wgmma = [instruction for instruction in region if instruction.stem.endswith("GMMA")]
        waits = [i for i in region if i.opcode.startswith("WARPGROUP.DEPBAR") and i.operands.endswith("0x0")]
        steps = Counter((i.location, i.opcode) for i in wgmma)
        if wgmma and len(waits) >= len(wgmma) and max(steps.values()) > 1 and all("gsb0" in i.operands for i in wgmma):
            return wgmma
    return []
