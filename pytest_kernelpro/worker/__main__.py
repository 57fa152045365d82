"""A worker's entry point. The arguments are the descriptors of its socket and of its two arenas."""

import contextlib
import ctypes
import logging
import os
import resource
import signal
import socket
import sys
from pathlib import Path

from pytest_kernelpro.heavy_import import without_collections
from pytest_kernelpro.keys import DEBUG_VARIABLE

_SET_PARENT_DEATH_SIGNAL = 1


def die_with_parent() -> None:
    """Even a process that is stopped, or stuck in a kernel, must not outlive a killed pytest."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def work(connection: int, inputs: int, outputs: int) -> None:
    die_with_parent()
    if os.environ.get(DEBUG_VARIABLE):  # a sandbox cannot write to the log's file
        (log := logging.getLogger("pytest_kernelpro")).addHandler(logging.StreamHandler())
        log.setLevel(logging.DEBUG)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # if a candidate exhausts memory, the system should end it and not pytest
        Path("/proc/self/oom_score_adj").write_text("1000")

    with without_collections():
        from pytest_kernelpro.worker.arena import Arena
        from pytest_kernelpro.worker.channel import Channel
        from pytest_kernelpro.worker.session import Host

    for descriptor in (connection, inputs, outputs):
        os.set_inheritable(descriptor, False)
    Host(Channel(socket.socket(fileno=connection)), Arena(inputs), Arena(outputs)).serve()


def main() -> None:
    work(*map(int, sys.argv[1:]))


if __name__ == "__main__":
    main()
