"""A typical card for each target, for answering a test's questions when there is none."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    multiprocessors: int
    shared_bytes: int
    memory_gib: int
    l2_mib: int = 0


GPUS = {
    "sm_80": Gpu("NVIDIA A100-SXM4-80GB", 108, 163 << 10, 80, 40),
    "sm_86": Gpu("NVIDIA A10", 72, 99 << 10, 24, 6),
    "sm_87": Gpu("Orin", 16, 163 << 10, 64, 4),
    "sm_89": Gpu("NVIDIA L40S", 142, 99 << 10, 48, 96),
    "sm_90": Gpu("NVIDIA H100 80GB HBM3", 132, 227 << 10, 80, 50),
    "sm_100": Gpu("NVIDIA B200", 148, 227 << 10, 180, 126),
    "sm_103": Gpu("NVIDIA B300", 148, 227 << 10, 270, 126),
    "sm_120": Gpu("NVIDIA GeForce RTX 5090", 170, 99 << 10, 32, 96),
}
