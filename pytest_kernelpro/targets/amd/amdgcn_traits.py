"""What a Triton kernel's assembly for an AMD GPU amounts to, in the traits that NVIDIA's code has too."""

import re
from collections import Counter
from collections.abc import Iterable

from pytest_kernelpro.model import Evidence, Reading, Value
from pytest_kernelpro.targets.amd.amdgcn import control_flow, summary_figure
from pytest_kernelpro.targets.listing import ControlFlow, Instruction, evidence_of, instruction_mix
from pytest_kernelpro.targets.traffic import access_width, spill_traits

_LOAD, _STORE = re.compile(r"(global|buffer|flat)_load_"), re.compile(r"(global|buffer|flat)_store_")
_PRODUCT = re.compile(r"v_s?mfmac?_\w+?_\d+x\d+x\d+_?(?:\d+b_)?(f8f6f4|[a-z]+\d+)")
_OPERANDS = {"f16": "fp16", "f32": "fp32", "f64": "fp64", "xf32": "tf32", "i8": "int8", "bf8": "fp8", "f8f6f4": "fp8"}
_MULTIPLY_ADD = re.compile(r"v_(pk_)?fmac?_(mix_)?f(16|32|64)|v_dot\d")
_FP64, _TO_FP64 = re.compile(r"v_(add|mul|fmac?)_f64"), re.compile(r"v_cvt_f64_")
_WIDTHS = {"dwordx4": 128, "dwordx3": 96, "dwordx2": 64, "dword": 32, "short": 16, "byte": 8}
# A compute unit has four SIMDs of up to eight waves, and a wave has 64 lanes.
_LANES_A_WAVE_SLOT, _HIGH_OCCUPANCY, _LOW_OCCUPANCY = 4 * 64, 6, 2
_STARVED_BYTES = 4 << 10


def read_amdgcn(text: str, symbol: str) -> Reading:
    flow = control_flow(text, symbol)
    everything = flow.instructions(flow.graph)
    loops, outside = _levels(flow)
    products, product_loops = _among(everything, _PRODUCT), [loop for loop in loops if _among(loop, _PRODUCT)]
    looped = [each for loop in product_loops or loops for each in loop]
    main = looped if product_loops or _among(looped, _LOAD) or _among(looped, _MULTIPLY_ADD) else everything
    where = "" if main is everything else "in the main loop"

    streams = [found for loop in product_loops if (found := _among(loop, _LOAD))]
    streams = streams or [found for loop in loops if (found := _among(loop, _LOAD))]
    load_bits, loads = access_width(streams or [_among(outside, _LOAD)], _bits, _size)
    store_bits, stores = access_width([_among(region, _STORE) for region in (*loops, outside)], _bits, _size)
    spills, sums = list(filter(_is_spill, main)), _scalar_products(main)
    # On one or two values among many, as for a row's variance, it costs nothing.
    fp64 = [] if len(_among(everything, _TO_FP64)) in (1, 2) else _among(everything, _FP64)
    under_way = 0 if products else max(map(_size, streams), default=0) or _size(_sure_loads(flow))
    registers = summary_figure(text, "TotalNumVgprs")

    traits: dict[str, Value] = {
        "tensor_cores": ", ".join(sorted(set(map(_kind, products)))) or "none",
        "mma_sites": len({each.location for each in products if each.location}) or int(bool(products)),
        "scalar_dot": "vector" if sums else "none",
        "load_bits": load_bits,
        "store_bits": store_bits,
        "async_copies": any(
            re.search(r"[_ ]lds\b|_lds_", f"{i.opcode} {i.operands}") for i in _among(everything, _LOAD)
        ),
        "fp64": bool(fp64),
        "resident_warps": _occupancy(summary_figure(text, "Occupancy"), under_way),
        **spill_traits(len(spills), len(main)),
    }
    shown = {
        "tensor_cores": (_among(main, _PRODUCT) or products, where),
        "scalar_dot": (sums, where),
        "loads": (loads, ""),
        "stores": (stores, ""),
        "spills": (spills, where),
        "fp64": (fp64, ""),
    }
    evidence = {topic: evidence_of(*seen) for topic, seen in shown.items() if seen[0]}
    evidence["resident_warps"] = Evidence(f"{registers} registers a thread")
    facts: dict[str, Value] = {"thread_registers": registers, "bytes_under_way": under_way, "has_loop": bool(loops)}
    return Reading(traits, evidence, instruction_mix(everything), facts)


def _levels(flow: ControlFlow) -> tuple[list[list[Instruction]], list[Instruction]]:
    """Each loop's own instructions, and those in no loop."""
    loops: list[list[Instruction]] = []
    looped: set[int] = set()
    for body in flow.loops():
        loops.append(flow.instructions(body - looped))
        looped |= body
    return loops, flow.instructions(set(flow.graph) - looped)


def _is_spill(instruction: Instruction) -> bool:
    """gfx90a spills with its usual buffer instructions, which only LLVM's comment tells apart."""
    is_buffer = instruction.opcode.startswith("buffer_")
    return instruction.opcode.startswith("scratch_") or (is_buffer and " Folded " in instruction.operands)


def _among(instructions: Iterable[Instruction], pattern: re.Pattern[str]) -> list[Instruction]:
    return [each for each in instructions if pattern.match(each.opcode) and not _is_spill(each)]


def _bits(access: Instruction) -> int:
    return next((bits for name, bits in _WIDTHS.items() if name in access.opcode), 32)


def _size(accesses: Iterable[Instruction]) -> int:
    return sum(map(_bits, accesses)) // 8


def _kind(product: Instruction) -> str:
    operand = _PRODUCT.findall(product.opcode)[0]
    return f"MFMA {_OPERANDS.get(operand, operand)}"


def _scalar_products(main: list[Instruction]) -> list[Instruction]:
    """Many multiply-adds from one line."""
    found = _among(main, _MULTIPLY_ADD)
    lines = Counter(each.location for each in found).most_common(1)
    return [each for each in found if each.location == lines[0][0]] if lines and lines[0][1] >= 16 else []


def _sure_loads(flow: ControlFlow) -> list[Instruction]:
    """Those that every thread makes. A rare path's loads hide no latency."""
    ends = [block for block in flow.graph if flow.blocks[block][-1].opcode == "s_endpgm"]
    return _among(flow.instructions(b for b in flow.graph if all(flow.dominates(b, end) for end in ends)), _LOAD)


def _occupancy(waves: int, bytes_under_way: int) -> str:
    if bytes_under_way and waves >= _HIGH_OCCUPANCY:
        return "high"
    is_starved = waves <= _LOW_OCCUPANCY and 0 < waves * _LANES_A_WAVE_SLOT * bytes_under_way <= _STARVED_BYTES
    return "starved" if is_starved else "none"
