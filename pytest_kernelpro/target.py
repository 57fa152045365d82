"""What code is compiled for: each architecture's name, its limits and its matrix instructions."""

import re
from dataclasses import dataclass
from typing import Literal

CPUS = ("x86_64", "aarch64")
# With the version that ROCm's PyTorch gives as the capability.
_AMD = {"gfx90a": (9, 0), "gfx942": (9, 4), "gfx950": (9, 5)}
_NVIDIA = re.compile(r"sm_(\d{1,2})(\d)")


@dataclass(frozen=True)
class Gpu:
    """A typical card of an architecture, for answering a test's questions when there is none."""

    name: str
    multiprocessors: int
    shared_bytes: int
    memory_gib: int
    l2_mib: int = 0
    threads_per_multiprocessor: int = 2048


@dataclass(frozen=True)
class LaunchShape:
    blocks: int
    threads: int
    shared_bytes: int = 0
    # The size of its tensors, where the launch shows them.
    data_bytes: int | None = None


GPUS = {
    "sm_80": Gpu("NVIDIA A100-SXM4-80GB", 108, 163 << 10, 80, 40),
    "sm_86": Gpu("NVIDIA A10", 72, 99 << 10, 24, 6, 1536),
    "sm_87": Gpu("Orin", 16, 163 << 10, 64, 4, 1536),
    "sm_89": Gpu("NVIDIA L40S", 142, 99 << 10, 48, 96, 1536),
    "sm_90": Gpu("NVIDIA H100 80GB HBM3", 132, 227 << 10, 80, 50),
    "sm_100": Gpu("NVIDIA B200", 148, 227 << 10, 180, 126),
    "sm_103": Gpu("NVIDIA B300", 148, 227 << 10, 270, 126),
    "sm_120": Gpu("NVIDIA GeForce RTX 5090", 170, 99 << 10, 32, 96, 1536),
    "sm_121": Gpu("NVIDIA GB10", 48, 99 << 10, 128, 24, 1536),
    "gfx90a": Gpu("AMD Instinct MI210", 104, 64 << 10, 64, 8),
    "gfx942": Gpu("AMD Instinct MI300X", 304, 64 << 10, 192, 4),
    "gfx950": Gpu("AMD Instinct MI355X", 256, 160 << 10, 288, 4),
}

# By major version. 1 is warp-level mma, 2 is Hopper's wgmma and 3 is Blackwell's tcgen05.
_MMA_GENERATIONS = {9: 2, 10: 3, 11: 3}
_MATRIX_INSTRUCTIONS = {
    8: "mma.m16n8k16 for fp16 and bf16, m16n8k8 for tf32; cp.async",
    9: "wgmma.m64nNk16 for fp16 and bf16 with N up to 256, k8 for tf32, k32 for fp8 (needs sm_90a); TMA and clusters",
    10: "tcgen05.mma with 64 or 128 rows and N up to 256, accumulating in tensor memory; TMA and clusters",
    12: "mma.m16n8k16 for fp16 and bf16, m16n8k32 for fp8; TMA",
}


@dataclass(frozen=True)
class Target:
    """Results and baselines store its name. A real device may be one that `GPUS` does not list."""

    name: str

    @classmethod
    def nvidia(cls, number: int) -> "Target":
        return cls(f"sm_{number}")

    @classmethod
    def as_typed(cls, text: str) -> "Target":
        """`sm_90` from any of `SM_90`, `sm90`, `sm_90a`, `90` and `9.0`. Other text only loses its capitals."""
        match = re.fullmatch(r"(?:sm[_-]?)?(\d+)\.?(\d)[af]?", text.strip().lower())
        return cls(f"sm_{match[1]}{match[2]}" if match else text.lower())

    @property
    def vendor(self) -> Literal["nvidia", "amd", "cpu"] | None:
        """None if the name is no architecture's."""
        if self.name in _AMD:
            return "amd"
        return "nvidia" if _NVIDIA.fullmatch(self.name) else "cpu" if self.name in CPUS else None

    @property
    def is_gpu(self) -> bool:
        return self.vendor not in ("cpu", None)

    @property
    def card(self) -> Gpu | None:
        return GPUS.get(self.name)

    @property
    def number(self) -> int:
        """90 for sm_90."""
        major, minor = self.capability
        return 10 * major + minor

    @property
    def capability(self) -> tuple[int, int]:
        if self.name in _AMD:
            return _AMD[self.name]
        if not (match := _NVIDIA.fullmatch(self.name)):
            raise ValueError(f"{self.name} has no compute capability")
        return int(match[1]), int(match[2])

    @property
    def lanes(self) -> int:
        """Of a warp, which AMD calls a wave."""
        return 64 if self.vendor == "amd" else 32

    @property
    def build_name(self) -> str:
        """As NVIDIA's compilers take it, with the instructions that only this architecture has."""
        return f"{self.name}a" if self.vendor == "nvidia" and self.number >= 90 else self.name

    @property
    def mma_generation(self) -> int:
        return 1 if self.vendor == "amd" else _MMA_GENERATIONS.get(self.capability[0], 1)

    @property
    def matrix_instructions(self) -> str:
        return _MATRIX_INSTRUCTIONS.get(self.capability[0], "")

    def shared_bytes(self, otherwise: int) -> int:
        """The most that one block may have."""
        return self.card.shared_bytes if self.card else otherwise

    def runs(self, built_for: "Target") -> bool:
        """A cubin runs on later GPUs of its own major version."""
        is_kin = (built_for.vendor, built_for.capability[0]) == (self.vendor, self.capability[0])
        return is_kin and built_for.capability <= self.capability
