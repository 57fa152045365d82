"""A lock for each device, across processes, so that nothing else of the plugin's runs on it while a kernel is timed.

A process holds one lock at a time, and lets go of it before it waits for another, so there can be no deadlock.
"""

import contextlib
import fcntl
import functools
import logging
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_kernelpro.keys import SIGNS_VARIABLE, WORKER_VARIABLE
from pytest_kernelpro.own_work import off_the_clock

if TYPE_CHECKING:  # a cluster's node starts processes, and has no use for PyTorch itself
    import torch

_log = logging.getLogger(__name__)

# How long a sharer may go on before it has to give way, so that a queue of timers cannot starve it.
_TURN_S = 0.25
# A third mode beside flock's two: a sharer that cannot give way.
_STEADY = -1
_WAIT_S = 0.01


class _Lock:
    """Everyone passes a door on the way into the room. A timer waits in the doorway, which keeps new sharers out.

    For a sharer that cannot give way it waits further back, at a gate, so that the others can work meanwhile.
    """

    def __init__(self, name: str) -> None:
        self.gate, self.door, self.room = (_open(f"{name}.{part}") for part in ("gate", "door", "room"))
        # Held by a timer that is disturbed by work on the host too.
        self.quiet = _open(f"{name}.quiet")

    def take(self, mode: int) -> None:
        try:
            if mode != fcntl.LOCK_SH:
                fcntl.flock(self.gate, fcntl.LOCK_SH if mode == _STEADY else fcntl.LOCK_EX)
            fcntl.flock(self.door, fcntl.LOCK_EX)
            fcntl.flock(self.room, fcntl.LOCK_SH if mode == _STEADY else mode)
        except BaseException:
            self.release()
            raise
        finally:
            fcntl.flock(self.door, fcntl.LOCK_UN)

    def release(self) -> None:
        fcntl.flock(self.room, fcntl.LOCK_UN)
        fcntl.flock(self.gate, fcntl.LOCK_UN)

    def is_awaited(self) -> bool:
        return _is_held(self.door)


def _is_held(descriptor: int) -> bool:
    """Exclusively, by another process."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


def _open(name: str) -> int:
    """A folder, since every user may open one to lock it. Not under TMPDIR, which differs from job to job."""
    usual = "/tmp" if os.access("/tmp", os.W_OK) else None
    path = Path(os.environ.get("KERNELPRO_LOCKS") or usual or tempfile.gettempdir(), f"kernelpro-{name}")
    with contextlib.suppress(FileExistsError):
        path.mkdir(parents=True)
        path.chmod(0o755)
    return os.open(path, os.O_RDONLY)


@dataclass(eq=False)
class _Claim:
    device: str
    mode: int


class _Holder:
    """This process. Its innermost claim counts, except that nothing inside an exclusive claim weakens it."""

    def __init__(self) -> None:
        self.locks: dict[str, _Lock] = {}
        self.failures: dict[str, OSError] = {}
        self.claims: list[_Claim] = []
        self.held: tuple[str, int] | None = None
        self.held_since = self.waited_s = 0.0
        self.mutex = threading.RLock()

    def settle(self, *, afresh: bool = False) -> None:
        with self.mutex:
            timing = [claim for claim in self.claims if claim.mode == fcntl.LOCK_EX]
            claims = timing or self.claims
            wanted = (claims[-1].device, claims[-1].mode) if claims and claims[-1].device else None
            if wanted == self.held and not afresh:
                return
            if self.held:
                self.locks[self.held[0]].release()
                self.held = None
            if wanted:
                self._take(*wanted)

    def _take(self, device: str, mode: int) -> None:
        began = time.monotonic()
        if device not in self.locks:
            try:
                self.locks[device] = _Lock(device)
            except OSError as error:  # a full disk. Paired timing stays fair without the lock, and is only noisier
                _log.debug("going on with %s unlocked", device, exc_info=True)
                self.failures[device] = error
                return
        with off_the_clock():
            self.locks[device].take(mode)
        self.held, self.held_since = (device, mode), time.monotonic()
        self.waited_s += self.held_since - began


_holder = _Holder()


def _forget_in_child() -> None:
    """Or a data loader that outlived a killed pytest would keep the lock."""
    global _holder
    for lock in _holder.locks.values():
        for descriptor in (lock.gate, lock.door, lock.room, lock.quiet):
            os.close(descriptor)
    _holder = _Holder()


os.register_at_fork(after_in_child=_forget_in_child)


def name_of(device: "torch.device") -> str:
    """The same in every process, whatever its CUDA_VISIBLE_DEVICES."""
    if device.type != "cuda":
        return device.type
    import torch

    return _gpu_name(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu_name(index: int) -> str:
    import torch

    return f"gpu-{torch.cuda.get_device_properties(index).uuid}"


@contextmanager
def _claiming(device: "torch.device | None", mode: int) -> Iterator[None]:
    if os.environ.get(WORKER_VARIABLE):  # the process that started this worker holds the lock for it
        yield
        return
    holder, claim = _holder, _Claim(name_of(device) if device else "", mode)
    holder.claims.append(claim)
    interrupted = False
    try:
        holder.settle()
        yield
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        holder.claims.remove(claim)
        if interrupted:  # Ctrl-C must not wait for the device
            for outer in holder.claims:
                outer.device = ""
        if holder is _holder:
            holder.settle()


def exclusive(device: "torch.device") -> AbstractContextManager[None]:
    """While something is timed."""
    return _claiming(device, fcntl.LOCK_EX)


@contextmanager
def quiet() -> Iterator[None]:
    """Inside `exclusive`, while the host's time counts: other runs pause their compilers too."""
    lock = _holder.held and _holder.locks[_holder.held[0]]
    if lock:
        fcntl.flock(lock.quiet, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if lock:
            fcntl.flock(lock.quiet, fcntl.LOCK_UN)


def is_quiet_wanted() -> bool:
    return any(_is_held(lock.quiet) for lock in list(_holder.locks.values()))


def shared(device: "torch.device") -> AbstractContextManager[None]:
    """While work that is not timed runs on the device."""
    return _claiming(device, fcntl.LOCK_SH)


def steady(device: "torch.device") -> AbstractContextManager[None]:
    """Like `shared`, for work that cannot be paused."""
    return _claiming(device, _STEADY)


def idle() -> AbstractContextManager[None]:
    """Inside `shared`, while the device is not used, as when waiting for a model."""
    return _claiming(None, fcntl.LOCK_SH)


class Signs:
    """How a worker and its judge agree that it may go on compiling while another run times a kernel.

    Each sign is a folder, since making one follows no link that a candidate has left there.
    """

    def __init__(self, folder: Path) -> None:
        self.off_the_gpu, self.wait = folder / "off-the-gpu", folder / "wait"

    @staticmethod
    @contextmanager
    def showing(sign: Path) -> Iterator[None]:
        with contextlib.suppress(OSError):
            sign.mkdir()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                sign.rmdir()


@contextmanager
def off_the_gpu() -> Iterator[None]:
    """While only the host works, as a compiler does. On leaving, it waits for a timing that has begun meanwhile."""
    if folder := os.environ.get(SIGNS_VARIABLE):
        signs = Signs(Path(folder))
        with signs.showing(signs.off_the_gpu):
            yield
        while signs.wait.exists():
            time.sleep(_WAIT_S)
    else:
        with idle() if holds_a_gpu() else contextlib.nullcontext():
            yield


def is_in_the_way() -> bool:
    """Whether this process shares a device, has had its turn, and keeps another from timing."""
    held = _holder.held
    if held is None or held[1] != fcntl.LOCK_SH or time.monotonic() - _holder.held_since < _TURN_S:
        return False
    return _holder.locks[held[0]].is_awaited()


def notes_on_unlocked() -> list[str]:
    return [
        f"{device} was used without its lock ({error}), so other runs may disturb times; "
        "set KERNELPRO_LOCKS to a writable folder"
        for device, error in _holder.failures.items()
    ]


def holds_a_gpu() -> bool:
    return _holder.held is not None and _holder.held[0].startswith("gpu-")


def give_way() -> None:
    """Go to the back of the queue."""
    _holder.settle(afresh=True)


def clock() -> float:
    """Seconds, as time.monotonic, that stand still while this process waits for a device. Budgets run on it."""
    return time.monotonic() - _holder.waited_s
