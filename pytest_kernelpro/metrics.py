"""Every name that a rule's condition or message may use."""

from collections.abc import Mapping

from pytest_kernelpro.model import Value

# Traits are what the baseline stores: kinds of instruction, never counts. It leaves out those at these values.
SASS_TRAITS: dict[str, Value] = {
    "tensor_cores": "none",
    "mma_sites": 0,
    "scalar_dot": "none",
    "load_bits": 0,
    "store_bits": 0,
    "async_copies": False,
    "serialised_mma": False,
    "spills": "none",
    "fp64": False,
    "debug_build": False,
}
CPU_TRAITS: dict[str, Value] = {
    "vector_bits": 0,
    "vector_loops": 0,
    "scalar_loops": 0,
    "scalar_reduction": False,
    "loop_calls": False,
}
CALL_TRAITS: dict[str, Value] = {"launches": 0, "host_syncs": 0, "transfers": 0}

DERIVED = ("newest_mma", "oldest_mma", "available_mma", "widest_operand_bits", "narrowest_operand_bits")
MEASURED = ("time_us", "floor_us", "operator_bytes", "bytes_moved", "input_bits", "rewritten_bytes", "flops")
FLOOR = ("floor_us", "headroom")
TIMELINE = (
    *("timeline_us", "busy_us", "device_operations", "launch_gap_us", "host_gap_us", "sync_gap_us"),
    *("transfer_us", "transfer_bytes", "allocation_us", "allocations"),
)
COUNTERS = ("occupancy",)
CONTEXT = ("kernel", "arch", "origin", "bottleneck")
NAMES = frozenset(
    (*SASS_TRAITS, *CPU_TRAITS, *CALL_TRAITS, *DERIVED, *MEASURED, *FLOOR, *TIMELINE, *COUNTERS, *CONTEXT)
)

_OPERAND_BITS = {"fp64": 64, "tf32": 32, "bf16": 16, "fp16": 16, "16-bit": 16, "fp8": 8, "int8": 8, "fp4": 4, "bit": 1}


def is_gpu(arch: str) -> bool:
    return arch.startswith("sm_")


def default_traits(arch: str) -> dict[str, Value]:
    return SASS_TRAITS if is_gpu(arch) else CPU_TRAITS


def with_derived(traits: Mapping[str, Value], arch: str) -> dict[str, Value]:
    """The traits, and the numbers that let a condition order them."""
    metrics = {**traits, "arch": arch}
    if "tensor_cores" in traits:
        kinds = [kind.partition(" ") for kind in str(traits["tensor_cores"]).split(", ") if kind != "none"]
        generations = [_generation(family) for family, _, _ in kinds]
        bits = [_OPERAND_BITS.get(operand, 0) for _, _, operand in kinds]
        metrics |= {
            "newest_mma": max(generations, default=0),
            "oldest_mma": min(generations, default=0),
            "available_mma": {9: 2, 10: 3, 11: 3}.get(int(arch.removeprefix("sm_")) // 10, 1),
            "widest_operand_bits": max(bits, default=0),
            "narrowest_operand_bits": min(bits, default=0),
        }
    return metrics


def _generation(family: str) -> int:
    """1 for warp-level mma, 2 for Hopper's wgmma, 3 for Blackwell's tcgen05."""
    if family.startswith("UTC"):
        return 3
    return 2 if family.endswith("GMMA") else 1
