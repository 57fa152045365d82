"""The time that the hardware allows, from ceilings measured on this very device."""

import functools
import platform
import re
import statistics
from collections.abc import Callable
from pathlib import Path

import torch

from pytest_kernelpro import device_lock
from pytest_kernelpro.measure.clock import sample_times, time_us
from pytest_kernelpro.model import Bottleneck, Roofline
from pytest_kernelpro.target import Target

# Below this, starting a kernel or an operator takes longer than its work.
_LATENCY_US = {"cuda": 8.0, "cpu": 10.0}
_LARGEST_COPY_BYTES = {"cuda": 1 << 30, "cpu": 1 << 28}
_MATMUL_SIZE = {"cuda": 4096, "cpu": 512}


def arch_name(device: torch.device) -> str:
    """Such as sm_90 or x86_64."""
    if device.type != "cuda":
        return platform.machine()
    major, minor = torch.cuda.get_device_capability(device)
    return Target.nvidia(10 * major + minor).name


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()} CPU"


def _undisturbed_us(run: Callable[[], object], device: torch.device) -> float:
    """On a CPU other programs can spoil most of the samples."""
    with device_lock.exclusive(device):
        samples = sample_times(lambda: time_us(run, device), 0.02)
    return min(samples) if device.type == "cpu" else statistics.median(samples)


@functools.cache
def _copy_bytes_per_s(device: torch.device, size: int) -> float:
    source = torch.ones(size // 8, dtype=torch.float32, device=device)
    target = source.clone()
    return size / _undisturbed_us(lambda: torch.neg(source, out=target), device) * 1e6


@functools.cache
def _matmul_flops_per_s(device: torch.device, dtype: torch.dtype, tf32: bool) -> float:
    size = _MATMUL_SIZE[device.type]
    # Random values: on zeros a GPU draws less power and runs faster than it does on real data.
    matrix = torch.randn(size, size, device=device, generator=torch.Generator(device).manual_seed(0)).to(dtype)
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            taken_us = _undisturbed_us(lambda: matrix @ matrix, device)
    finally:
        matmul.fp32_precision = before
    return 2 * size**3 / taken_us * 1e6


def scalar_flops_per_s(device: torch.device) -> float:
    """The most that code without tensor cores can reach: fp32's rate, doubled for packed halves."""
    return 2 * _matmul_flops_per_s(device, torch.float32, False)


def roofline(device: torch.device, dtype: torch.dtype, flops: int, bytes_moved: int, *, tf32: bool) -> Roofline:
    # A copy of the same size meets the same caches and the same ramp-up as the kernel.
    size = min(max(1 << 12, 1 << bytes_moved.bit_length() - 1 if bytes_moved else 0), _LARGEST_COPY_BYTES[device.type])
    bytes_per_s = _copy_bytes_per_s(device, size)
    # Tensor cores multiply 8-bit floats at twice the rate of 16-bit ones.
    lanes = 2 if dtype.itemsize == 1 and device.type == "cuda" else 1
    dtype = dtype if dtype in (torch.float64, torch.float32, torch.float16) else torch.bfloat16
    flops_per_s = lanes * _matmul_flops_per_s(device, dtype, tf32) if flops else 0.0
    memory_us, compute_us = bytes_moved / bytes_per_s * 1e6, flops / flops_per_s * 1e6 if flops else 0.0
    bottleneck: Bottleneck = "mixed"
    if max(memory_us, compute_us) < _LATENCY_US[device.type]:
        bottleneck = "latency-bound"
    elif compute_us > 1.5 * memory_us:
        bottleneck = "compute-bound"
    elif memory_us > 1.5 * compute_us:
        bottleneck = "memory-bound"
    return Roofline(bottleneck, flops, bytes_moved, flops_per_s, bytes_per_s, max(memory_us, compute_us))
