"""Every name that a rule's condition or message may use."""

from collections.abc import Mapping

from pytest_kernelpro.model import Value
from pytest_kernelpro.target import Target

# Traits are what the baseline stores: kinds of instruction and rough sizes. It leaves out those at these values.
SASS_TRAITS: dict[str, Value] = {
    "tensor_cores": "none",
    "mma_sites": 0,
    "scalar_dot": "none",
    "load_bits": 0,
    "store_bits": 0,
    "async_copies": False,
    "async_sites": 0,
    "tile_copies": "none",
    "wide_loops": 0,
    "narrow_loops": 0,
    "serialised_mma": False,
    "spills": "none",
    "helpers": "none",
    "fp64": False,
    "debug_build": False,
    "spill_percent": 0,
    "mma_width": 0,
    "fp64_results": False,
    "bulk_stores": False,
    "resident_warps": "none",
    "atomics": "none",
    "fences": "none",
    "divisions": "none",
    "maths": "none",
    "coalescing": "none",
    "bank_ways": 0,
    "load_order": "none",
    "awaited_copies": False,
}
# Of how a kernel was launched. It has each only where the run could see it.
LAUNCH_TRAITS: dict[str, Value] = {
    "grid": "none",
    "sizes": "none",
    "copies": 0,
    "graphs": 0,
    "generated_kernels": 0,
    "gave_up_compiling": False,
}
CPU_TRAITS: dict[str, Value] = {
    "vector_bits": 0,
    "vector_loops": 0,
    "scalar_loops": 0,
    "scalar_reduction": False,
    "loop_calls": False,
    "vector_loads": "none",
    "float_bits": 0,
}
CALL_TRAITS: dict[str, Value] = {"launches": 0, "host_syncs": 0, "transfers": 0}
# A GPU shows a call's large copies, and the stand-in for one shows those around each kernel.
STORED_CALL_TRAITS: dict[str, Value] = CALL_TRAITS | {"copies": 0}

DERIVED = ("newest_mma", "oldest_mma", "available_mma", "widest_operand_bits", "narrowest_operand_bits")
OF_CODE = {
    "thread_registers": "Registers of a thread, rounded up to eight",
    "thread_bytes": "What one pass through all its code loads and stores, for each thread",
    "bytes_under_way": "What a thread asks for before it must wait; 0 unless the kernel lives by plain loads",
    "products_a_byte": "The multiply-adds of a scalar matrix product, for each byte that the code around them loads",
    "has_loop": "Whether it has a loop",
    "narrow_because": "Of Triton's narrow loads: `few values` a thread, an `index`, `alignment`, or a `loaded offset`",
}
OF_A_CALL = {
    "time_us": "Its median time",
    "floor_us": "The time that the hardware allows",
    "headroom": "The time over the floor; for a kernel, its own time over its own floor",
    "flops": "The FLOPs of its matrix products",
    "bytes_moved": "The size of its inputs and outputs",
    "rewritten_bytes": "The size of the inputs that it also writes",
    "operator_bytes": "What its PyTorch operators read and write, each on its own",
    "own_kernels": "How many different kernels it launches that are not a library's or Inductor's",
    "input_bits": "The width of its widest floating-point input",
}
MEASURED = tuple(OF_A_CALL)
# Those of them that need a roofline.
FLOOR = ("floor_us", "flops")
TIMELINE = {
    "timeline_us": "From the call's first event on the GPU to its last",
    "busy_us": "The time in which a kernel or a copy ran",
    "device_operations": "The number of kernels and copies",
    "launch_gap_us": "Idle time that launching explains: up to 25 µs of each gap",
    "host_gap_us": "The rest of those gaps",
    "sync_gap_us": "Idle time after the host has waited for the GPU",
    "transfer_us": "The time in which only a copy to or from the host ran",
    "transfer_bytes": "The size of those copies",
    "allocation_us": "Idle time inside cudaMalloc, cudaFree and their kin",
    "allocations": "The number of such calls",
}
# Of one launch. A share runs from 0 to 1.
COUNTERS = {
    "launch_us": "Its time under ncu, or else in the timeline",
    "blocks": "Blocks in the grid",
    "block_threads": "Threads in a block",
    "registers": "Registers of a thread",
    "shared_bytes": "Shared memory of a block",
    "multiprocessors": "The GPU's SMs",
    "waves": "The blocks, over those that the GPU holds at once",
    "occupancy": "Resident warps, as a share of what an SM can hold",
    "allowed_occupancy": "The most that the kernel's resources allow",
    "occupancy_limiter": "The resource that sets that limit, in words",
    "sm_active": "The share of the time in which an SM has a block",
    "dram_busy": "DRAM's throughput, as a share of its peak",
    "l2_busy": "The same for L2",
    "l1_busy": "The same for L1 and shared memory",
    "issue_busy": "The same for issuing instructions",
    "tensor_busy": "The same for the tensor cores",
    "fma_busy": "The same for the fp32 pipe",
    "slow_pipe": "The busiest of the special-function, FP64, and integer and logic pipes",
    "slow_pipe_busy": "Its share of its peak",
    "busiest": "The largest share of all those units and the load-store pipe",
    "atomic_busy": "The share of the time in which the busiest slice of L2 takes atomics",
    "memory_stalls": "The share of warp samples that wait for global or local memory",
    "barrier_stalls": "The same for barriers",
    "branch_stalls": "The same for a branch's target",
    "math_stalls": "The same for a full math pipe",
    "queue_stalls": "The same for the queue to shared memory and special functions, or for their results",
    "active_lanes": "The share of a warp's 32 lanes that take part in an instruction",
    "instructions": "Instructions executed, counted for each lane",
    "dram_bytes": "Bytes to and from DRAM, with cold caches",
    "requested_bytes": "Bytes that global loads and stores ask for, without bulk copies",
    "sector_excess": "The 32-byte sectors that they touch, over the fewest that would do",
    "load_sectors": "Sectors that global loads touch",
    "sectors_per_request": "Those sectors, for each load by a warp",
    "narrow_loads": "The share of the requested bytes that 8-bit and 16-bit loads move",
    "narrow_stores": "The same for stores",
    "local_sectors": "Sectors of local memory that are read or written",
    "local_traffic": "Their share of the local and global traffic",
    "shared_traffic": "Shared memory's share of the shared and global traffic",
    "operand_reuse": "That traffic, over the bytes from DRAM: about 1 for an elementwise kernel",
    "bank_conflicts": "Passes through shared memory, over the fewest that would do",
    "shared_accesses": "Instructions of warps that touch shared memory",
    "barriers": "Barriers that warps execute",
    "energy_pj": "The energy proxy",
    "published_energy_pj": "The proxy as published, which takes wide loads for uncoalesced ones",
    "conflict_energy": "Bank conflicts' estimated share of the energy",
    "spill_energy": "The same for local memory",
    "sector_energy": "The same for wasted sectors",
    "barrier_energy": "The same for barriers",
    "division_energy": "The same for exact divisions and roots",
}
CONTEXT = ("kernel", "arch", "origin", "bottleneck")
IN_A_BASELINE = (*SASS_TRAITS, *CPU_TRAITS, *LAUNCH_TRAITS, *CALL_TRAITS, *DERIVED)
NAMES = frozenset((*IN_A_BASELINE, *OF_CODE, *MEASURED, *TIMELINE, *COUNTERS, *CONTEXT))

_OPERAND_BITS = {
    "fp64": 64,
    "fp32": 32,
    "tf32": 32,
    "bf16": 16,
    "fp16": 16,
    "16-bit": 16,
    "fp8": 8,
    "int8": 8,
    "fp4": 4,
    "bit": 1,
}


def is_gpu(arch: str) -> bool:
    return Target(arch).is_gpu


def default_traits(arch: str) -> dict[str, Value]:
    return SASS_TRAITS if is_gpu(arch) else CPU_TRAITS


def stored_traits(arch: str) -> dict[str, Value]:
    """All that a kernel's form may hold, with their defaults."""
    return default_traits(arch) | LAUNCH_TRAITS


def headroom(measured: Mapping[str, Value]) -> dict[str, Value]:
    """The speed-up that the floor allows. A floor that the call beats is none: it does less than its inputs suggest."""
    taken, floor = float(measured.get("time_us", 0)), float(measured.get("floor_us", 0))
    return {"headroom": max(1.0, taken / floor)} if 0 < 0.8 * floor <= taken else {}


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
            "available_mma": Target(arch).mma_generation,
            "widest_operand_bits": max(bits, default=0),
            "narrowest_operand_bits": min(bits, default=0),
        }
    return metrics


def _generation(family: str) -> int:
    """1 for warp-level mma, 2 for Hopper's wgmma, 3 for Blackwell's tcgen05."""
    if family.startswith("UTC"):
        return 3
    return 2 if family.endswith("GMMA") else 1
