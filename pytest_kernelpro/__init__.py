"""Gate, diagnose and optimise kernels from pytest.

PYTEST_DONT_REWRITE: workers are forked with this package imported already, which pytest would warn of.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from pytest_kernelpro import forwards

sys.meta_path.insert(0, forwards.Finder())
# Only --kernelpro-debug shows this log. It must not reach a test's `caplog`.
logging.getLogger(__name__).addHandler(logging.NullHandler())
logging.getLogger(__name__).propagate = False

__version__ = "0.1.0"
__all__ = ["__version__", "region"]

# Whether the gate is reading a test's launches. Code that would replay a CUDA graph can then launch its kernels itself.
is_recording = False
# The running test's watcher puts its own context manager on top. Empty without --kernelpro.
_region_openers: list[Callable[[str], AbstractContextManager[None]]] = []


@contextmanager
def region(name: str = "region") -> Iterator[None]:
    """Gate all that is launched in this block, library kernels included, and nothing outside such blocks."""
    with _region_openers[-1](name) if _region_openers else nullcontext():
        yield
