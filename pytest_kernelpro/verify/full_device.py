"""Other programs can fill the device. That must neither count against a candidate nor excuse it from a check."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch

from pytest_kernelpro.errors import tells_of_full_memory

T = TypeVar("T")
# Another run's peak of memory passes in a moment.
WAITS_S = (1.0, 3.0)


def retried(work: Callable[[], T]) -> T:
    """While it runs out of memory. The last attempt raises whatever it does."""
    for wait_s in WAITS_S:
        try:
            return work()
        except Exception as error:
            if not tells_of_full_memory(str(error)):
                raise
        torch.cuda.empty_cache()  # a worker cannot reach what this process has freed
        time.sleep(wait_s)
    return work()


def once_it_fits(work: Callable[[], T], what: str, usual_work: Callable[[], object] | None = None) -> T:
    """Raises MemoryError if it never does. If `usual_work` still fits, the fault is its own, and so is the error."""
    try:
        return retried(work)
    except Exception as error:
        if not tells_of_full_memory(str(error)) or (usual_work and _fits(usual_work)):
            raise
    raise MemoryError(f"the device ran out of memory on {what}; free it, or give the test smaller inputs")


def _fits(work: Callable[[], object]) -> bool:
    try:
        work()
    except Exception as error:
        return not tells_of_full_memory(str(error))
    return True
