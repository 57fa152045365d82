"""Giving a call on the CPU the heap that it would find in a steady loop: memory that needs no page faults."""

import ctypes
import mmap
from collections.abc import Iterable

# From this size on, glibc maps every block anew, in a steady loop too.
_MAPPED_BYTES = 32 << 20
# Left alone, glibc decides from a process's history whether to hand freed memory back. One worker then pays page
# faults on every call and its twin does not, which made the same kernel differ by over three times.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(_MAPPED_BYTES), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
_SPARE_BLOCKS = 4

_libc = ctypes.CDLL(None)
_malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc))
_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", _libc))


def touch_spare_blocks(tensor_bytes: Iterable[int]) -> None:
    """Leaves free memory in RAM for a few more tensors of these sizes.

    A freed tensor's block is too small to align the next one in, until it merges with a neighbour. So the heap grows
    for a process's first dozen calls, and longest for the version that allocates least, which is the fused one.
    """
    with_slack = (size + mmap.PAGESIZE for size in tensor_bytes)
    size = max((size for size in with_slack if size < _MAPPED_BYTES), default=0)
    addresses = [address for _ in range(_SPARE_BLOCKS) if size and (address := _malloc(size))]
    for address in addresses:
        # One byte a page, so that the inputs stay in the caches.
        pages = memoryview((ctypes.c_char * size).from_address(address)).cast("B")[:: mmap.PAGESIZE]
        pages[:] = bytes(len(pages))
        _free(address)
