"""Keeping a CUDA stream busy for a set time, without touching memory."""

import ctypes
import functools

import torch

from pytest_kernelpro.capture import torch_adapter

CYCLES_PER_NS = 2
# PyTorch's own spin reads its multiprocessor's clock. On a shared card it may be preempted and resume on another,
# whose clock is unrelated, and then nothing bounds its wait. This timer is the whole card's.
PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin_kernel(.param .u64 wanted_ns)
{
    .reg .u64 wanted, began, passed;
    .reg .pred is_early;
    ld.param.u64 wanted, [wanted_ns];
    mov.u64 began, %globaltimer;
again:
    mov.u64 passed, %globaltimer;
    sub.u64 passed, passed, began;
    setp.lt.u64 is_early, passed, wanted;
    @is_early bra again;
    ret;
}
"""


@functools.cache
def driver() -> ctypes.CDLL | None:
    return ctypes.CDLL("libcuda.so.1") if torch.version.cuda else None


@functools.cache
def _kernel(device_index: int) -> ctypes.c_void_p | None:
    """None on AMD's cards, and where the driver may not compile."""
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    torch.cuda.synchronize(device_index)  # makes its context current
    if (cuda := driver()) is None or cuda.cuModuleLoadData(ctypes.byref(module), PTX):
        return None
    return None if cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"spin_kernel") else kernel


def hold_stream(cycles: int) -> None:
    stream = torch.cuda.current_stream()
    cuda, kernel, ns = driver(), _kernel(stream.device_index), ctypes.c_uint64(cycles // CYCLES_PER_NS)
    arguments, one_thread = (ctypes.c_void_p * 1)(ctypes.addressof(ns)), (1,) * 6
    handle = ctypes.c_void_p(stream.cuda_stream)
    if not (cuda and kernel) or cuda.cuLaunchKernel(kernel, *one_thread, 0, handle, arguments, None):
        torch_adapter.hold_stream(cycles)
