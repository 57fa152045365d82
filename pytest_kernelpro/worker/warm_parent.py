"""Workers as forks of a process that has imported PyTorch already, which saves each of them seconds."""

import atexit
import contextlib
import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_kernelpro import device_lock
from pytest_kernelpro.worker import sandbox

# Slow to import, and known to do nothing on import that a fork cannot live with.
_LIBRARIES = ("torch", "triton", "numpy", "scipy", "sympy", "transformers", "jinja2", "pytest_kernelpro")
# Enough for PyTorch with no bytecode, on a busy machine.
_PATIENCE_S = 600.0
_POLL_S = 0.1


class Fork:
    """It is not reaped before `wait`, so the number of its process group cannot be given to a stranger."""

    def __init__(self, parent: "WarmParent", pid: int, reports: Any) -> None:
        self.pid, self._parent, self._reports = pid, parent, reports

    def has_exited(self) -> bool:
        return bool(select.select([self._reports], [], [], 0)[0])

    def wait(self) -> int:
        with self._reports:
            status = self._reports.readline()
        self._parent.send({"do": "reap", "pid": self.pid})
        return int(status or -signal.SIGKILL)


class WarmParent:
    def __init__(self) -> None:
        # Why workers start as new processes instead.
        self.obstacle = ""
        self._asked_for: set[str] = set()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "pytest_kernelpro.worker.forking", str(theirs.fileno())],
                cwd="/",
                env=sandbox.common_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def send(self, message: Mapping[str, Any], descriptors: Sequence[int] = ()) -> None:
        try:
            socket.send_fds(self._socket, [json.dumps(message).encode()], descriptors)
        except OSError as error:
            self.obstacle = f"the warm parent cannot be reached: {error}"

    def preload(self, names: Iterable[str] = ()) -> None:
        """These modules, and what this process has imported of the usual libraries. It does not wait."""
        loaded = [name for name in list(sys.modules) if name.partition(".")[0] in _LIBRARIES]
        new = [name for name in (*sorted(loaded), *names) if name not in self._asked_for]
        self._asked_for.update(new)
        for start in range(0, len(new), 1000):  # a message has to fit the socket's buffer
            self.send({"do": "import", "names": new[start : start + 1000], "environment": sandbox.common_environment()})

    def wait_until_idle(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """It takes requests in turn, and closes the descriptors that come with each."""
        reading, writing = os.pipe()
        self.send({"do": "close"}, [writing])
        os.close(writing)
        for _ in range(int(_PATIENCE_S / _POLL_S)):
            if select.select([reading], [], [], _POLL_S)[0]:
                break
            meanwhile()
        os.close(reading)

    def fork(
        self, root: Path, prefix: Sequence[str], environment: Mapping[str, str], cwd: Path, descriptors: Sequence[int]
    ) -> Fork | None:
        """The descriptors are for its output, its socket and its arenas. None if there is an `obstacle`."""
        if self.obstacle:
            return None
        reading, writing = os.pipe()
        request = {"root": str(root), "prefix": list(prefix), "environment": dict(environment), "cwd": str(cwd)}
        self.send({"do": "fork", **request}, [writing, *descriptors])
        os.close(writing)
        reports = os.fdopen(reading, "rb", buffering=0)
        answer = reports.readline().strip() if select.select([reports], [], [], _PATIENCE_S)[0] else b""
        if answer.isdigit():
            return Fork(self, int(answer), reports)
        reports.close()
        self.obstacle = self.obstacle or answer.decode(errors="replace") or "the warm parent gave no answer"
        return None

    def end(self) -> None:
        self._socket.close()
        with contextlib.suppress(OSError):
            self._popen.kill()
        self._popen.wait()


@functools.cache
def warm_parent() -> WarmParent:
    """Started by the first call."""
    parent = WarmParent()
    atexit.register(_end, parent, os.getpid())
    return parent


def wait_for_imports() -> None:
    """Before anything is timed: on few cores they stall a threaded operator for many times its length."""
    if warm_parent.cache_info().currsize:
        with device_lock.off_the_gpu():
            warm_parent().wait_until_idle()


def _end(parent: WarmParent, owner: int) -> None:
    if os.getpid() == owner:
        parent.end()


os.register_at_fork(after_in_child=warm_parent.cache_clear)
