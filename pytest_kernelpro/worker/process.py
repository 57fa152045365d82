"""One worker process: started in a group of its own, and always ended with all that it started."""

import contextlib
import io
import itertools
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pytest_kernelpro import device_lock
from pytest_kernelpro.errors import WorkerDied, WorkerTimeout
from pytest_kernelpro.keys import SIGNS_VARIABLE
from pytest_kernelpro.worker import process_group
from pytest_kernelpro.worker.channel import Channel, Message
from pytest_kernelpro.worker.warm_parent import warm_parent

_log = logging.getLogger(__name__)
_KEPT_OUTPUT_BYTES = 16 << 10
_POLL_S, _POLLS_A_WEIGHING = 0.1, 3
# With this many cores, a process can start while another is being timed without disturbing it.
MANY_CORES = 8
_processes: weakref.WeakSet["Process"] = weakref.WeakSet()


def let_others_time() -> None:
    """If another process waits to time a kernel, pause every worker for it, so that it need not sit out a compile."""
    if not device_lock.is_in_the_way():
        return
    running = [process for process in _processes if process.alive and process.may_pause and not process.is_stopped]
    try:
        if device_lock.holds_a_gpu() and len(os.sched_getaffinity(0)) >= MANY_CORES:
            with _keeping_off_the_gpu(running):
                device_lock.give_way()
        else:
            for process in running:
                process.signal(signal.SIGSTOP)
            device_lock.give_way()
    finally:
        for process in running:
            process.signal(signal.SIGCONT)


@contextlib.contextmanager
def _keeping_off_the_gpu(processes: Sequence["Process"]) -> Iterator[None]:
    """Stops only processes that use the GPU, as soon as they begin to. Imports and compilers go on, unless `quiet`."""
    done = threading.Event()

    def stop_users() -> None:
        for process in processes if device_lock.is_quiet_wanted() else ():
            process.signal(signal.SIGSTOP)
        groups = {each.group for each in processes if not (each.signs and each.signs.off_the_gpu.exists())}
        for user in process_group.gpu_users(groups):
            with contextlib.suppress(OSError):
                os.kill(user, signal.SIGSTOP)

    def keep_watch() -> None:
        while not done.wait(_POLL_S):
            stop_users()

    with contextlib.ExitStack() as stack:
        for signs in filter(None, (process.signs for process in processes)):
            stack.enter_context(signs.showing(signs.wait))
        stop_users()
        watcher = threading.Thread(target=keep_watch, daemon=True)
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(done.set)
        yield


class _Spawned:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], cwd: Path, output: int, shared: Sequence[int]
    ) -> None:
        popen = subprocess.Popen(
            command,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=shared,
            start_new_session=True,
        )
        self.pid, self.wait = popen.pid, popen.wait

    def has_exited(self) -> bool:
        """Without reaping it, so that its process group's number cannot be given to a stranger."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


class Process:
    def __init__(
        self,
        prefix: Sequence[str],
        environment: Mapping[str, str],
        cwd: Path,
        shared: Sequence[int],
        memory_bytes: float | None = None,
        module: str = "pytest_kernelpro.worker",
        *,
        forked_for: Path | None = None,
    ) -> None:
        """With the project's root as `forked_for`, it is a worker from the warm parent, if that can give one."""
        self._memory_bytes = memory_bytes or process_group.usual_memory_limit()
        if forked_for and not warm_parent().obstacle:
            warm_parent().wait_until_idle(let_others_time)
        ours, theirs = socket.socketpair()
        descriptors = (theirs.fileno(), *shared)
        reading, writing = os.pipe()
        try:
            with theirs:
                fork = forked_for and warm_parent().fork(forked_for, prefix, environment, cwd, [writing, *descriptors])
                command = [*prefix, sys.executable, "-P", "-m", module, *map(str, descriptors)]
                self._child = fork or _Spawned(command, environment, cwd, writing, descriptors)
        finally:
            os.close(writing)
        # If this process is killed, the pipe closes and the guard ends the group, with any compiler or fork in it.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", f"read line; kill -KILL -{self._child.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._channel, self._output, self._ended = Channel(ours), b"", False
        self.group, self.is_stopped = self._child.pid, False
        # Paused and continued, a program under compute-sanitizer can hang. Others then wait until it has answered.
        self.may_pause = True
        self.signs = device_lock.Signs(Path(environment[SIGNS_VARIABLE])) if SIGNS_VARIABLE in environment else None
        _processes.add(self)
        _log.debug("process %d runs %s in %s", self.group, module, cwd)
        os.set_blocking(reading, False)
        self._pipe, self._pipe_lock, self._untaken = io.FileIO(reading), threading.Lock(), b""
        self._reader = threading.Thread(target=self._keep_output, args=(reading,), daemon=True)
        self._reader.start()

    def _keep_output(self, descriptor: int) -> None:
        arrivals = select.poll()
        arrivals.register(descriptor, select.POLLIN)
        while not self._pipe.closed:
            arrivals.poll()
            self._read_output(may_close=True)

    def _read_output(self, *, may_close: bool = False) -> None:
        """Only the end is kept, so that a flood costs no memory."""
        with self._pipe_lock:
            data = None if self._pipe.closed else self._pipe.read(1 << 20)
            if data:
                self._output = (self._output + data)[-_KEPT_OUTPUT_BYTES:]
                self._untaken = (self._untaken + data)[-_KEPT_OUTPUT_BYTES:]
            elif data is not None and may_close:
                self._pipe.close()

    def take_output(self) -> str:
        """What it has printed since this was last called, up to this moment."""
        self._read_output()
        with self._pipe_lock:
            taken, self._untaken = self._untaken, b""
        return taken.decode(errors="replace")

    @property
    def output(self) -> str:
        return self._output.decode(errors="replace")

    @property
    def alive(self) -> bool:
        return not self._ended

    def send(self, message: Message) -> None:
        _log.debug("to process %d: %s", self.group, message.get("do", "a task"))
        with contextlib.suppress(OSError):  # `receive` reports how it died
            self._channel.send(message)

    def receive(self, timeout_s: float) -> Message:
        deadline = device_lock.clock() + timeout_s
        polls = itertools.count(1)
        while True:
            try:
                return self._channel.receive(min(_POLL_S, timeout_s))
            except TimeoutError:
                if self._has_exited():  # a child of it may still hold the socket open
                    raise self._death() from None
                if device_lock.clock() > deadline:
                    self.end()
                    raise WorkerTimeout(f"gave no answer in {timeout_s:.0f} s") from None
                if not next(polls) % _POLLS_A_WEIGHING:
                    self._limit_memory()
                if self.may_pause:
                    let_others_time()
            except (EOFError, OSError):
                raise self._death() from None
            except (ValueError, RecursionError) as error:
                self.end()
                raise WorkerDied(f"sent an unreadable answer: {error}") from None

    def _limit_memory(self) -> None:
        if process_group.largest_bytes(self._child.pid) > self._memory_bytes:
            self.end()
            raise WorkerDied(f"took more than {self._memory_bytes / (1 << 30):.1f} GiB of memory (candidate_memory)")

    def _has_exited(self) -> bool:
        return self._ended or self._child.has_exited()

    def wait_for_exit(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not self._has_exited() and time.monotonic() < deadline:
            time.sleep(0.01)
        self.end()

    def _death(self) -> WorkerDied:
        self.wait_for_exit(5)
        status = self._status
        number = -status if status < 0 else status - 128  # bubblewrap passes a signal on as a shell does
        how = (
            f"was killed by {signal.Signals(number).name}" if number in set(signal.Signals) else f"exited with {status}"
        )
        said = self.output.partition("Fatal Python error")[0].strip().rpartition("\n")[2][-200:]
        return WorkerDied(f"{how} ({said})" if said else how)

    def signal(self, number: int) -> None:
        if not self._ended:
            self.is_stopped = number == signal.SIGSTOP
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, number)

    def end(self) -> None:
        if not self._ended:
            self.signal(signal.SIGKILL)
            self._ended = True
            self._guard.kill()
            self._guard.communicate()
            self._status = self._child.wait()
            self._channel.close()
            self._reader.join(1)
            _log.debug("process %d ended with %d; the end of its output:\n%s", self.group, self._status, self.output)
