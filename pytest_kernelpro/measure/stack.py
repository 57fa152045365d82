"""Room on Python's stack for code that is timed.

CPython keeps frames in chunks of 16 KiB, and maps and unmaps one for each call that crosses the end of another. Under
pytest's own frames that end can fall inside a timed call, and each function call there then takes about 10 µs.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def with_room(run: Callable[[], T]) -> T:
    """Calls it near the start of a chunk of its own."""
    return run()


# In words. A frame of just over half a megabyte gets a chunk of a whole one.
with_room.__code__ = with_room.__code__.replace(co_stacksize=66_000)
