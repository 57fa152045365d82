"""What the plugin does in the middle of a test is not the test's: its time limits and warning filters do not apply."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

# Each stops a clock that runs against the current test.
pauses: list[Callable[[], AbstractContextManager[None]]] = []


@contextmanager
def off_the_clock() -> Iterator[None]:
    """Only the test's own thread can set its alarms."""
    with ExitStack() as stack:
        for pause in pauses if threading.current_thread() is threading.main_thread() else ():
            stack.enter_context(pause())
        yield


@contextmanager
def own_work() -> Iterator[None]:
    with off_the_clock(), warnings.catch_warnings(action="ignore"):
        yield
