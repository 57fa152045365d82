"""The judge's handle on a worker."""

import dataclasses
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pytest_kernelpro import device_lock
from pytest_kernelpro.capture.call import Inputs, device_of, tensors_in
from pytest_kernelpro.capture.tensors import have_same_bits, without_broadcast, write
from pytest_kernelpro.errors import KernelRaised, OutOfTime, PatchError, WorkerDied, WorkerError, WorkerTimeout
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.model import Kernel
from pytest_kernelpro.verify.judge import is_large
from pytest_kernelpro.verify.runner import Request, Run
from pytest_kernelpro.worker import sandbox
from pytest_kernelpro.worker.arena import Arena, Slot, new_descriptor, plan
from pytest_kernelpro.worker.channel import Message
from pytest_kernelpro.worker.process import Process, let_others_time
from pytest_kernelpro.worker.raised import Raised
from pytest_kernelpro.worker.tree import copy_project, write_into

_POOL_SIZE = 3
_START_S = 60.0
_MOST_TESTS = 100_000


@dataclass(frozen=True)
class Job:
    """How a worker finds the kernel: it runs the test, and stops it at this call or launch."""

    root: Path
    test_id: str
    ini_file: Path | None
    cwd: Path
    # {"call": its number in the test} or {"launch": the kernel's name, "number": of the launch, if not the first}.
    # With {"zeros": True} the test runs to its end on zeros in place of the kernel's results, and with nothing it
    # simply runs. `Walker` adds {"walk": where to stop}.
    subject: dict[str, Any]
    shapes: dict[str, list[int]]
    leave_out: tuple[Path, ...]
    scratch: Path
    isolation: str
    timeout_s: float
    traces: bool = False
    # Of the host's memory. By default, most of what is free.
    memory_bytes: float | None = None
    # To run in place of the one test: ids, of which one without parameters stands for all of them, or files.
    tests: tuple[str, ...] = ()
    # Of those, the ones to leave out.
    but: tuple[str, ...] = ()
    # With this no test starts after so long, and the project's own -m and -k hold.
    seconds: float | None = None
    # Whether to read the machine code of the libraries that the tests build.
    reads_builds: bool = False
    # Turns cudnn.benchmark on, before the test's first convolution.
    tunes_cudnn: bool = False

    def cache_folder(self, name: str) -> Path:
        return self.scratch / f"cache-{name}"


@dataclass(frozen=True)
class TestsEnding:
    # Why each test or file did not pass, or "" if it did.
    outcomes: dict[str, str]
    # The first exception that failed one.
    raised: Raised | None
    built: tuple[Kernel, ...]


def _described(inputs: Inputs, slots: Mapping[str, Slot]) -> Message:
    return {
        "slots": {name: slot.to_json() for name, slot in slots.items()},
        "scalars": {name: value for name, value in inputs.items() if name not in slots},
    }


class Worker:
    """Implements `Runner`. The process starts at once, and runs the test while the judge goes on."""

    def __init__(
        self,
        job: Job,
        cache: str,
        *,
        source: Path | None = None,
        wrapper: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Workers with the same `cache` share compiled code. `source` is another checkout to copy."""
        self.job, self._deadline = job, math.inf
        self._source, self._wrapper, self._env = source or job.root, wrapper, env or {}
        self._folder = Path(tempfile.mkdtemp(prefix="worker-", dir=job.scratch))
        self._cache = job.cache_folder(cache)
        self.tree = self._folder / "project" / job.root.name
        self._inputs, self._outputs = Arena(new_descriptor()), Arena(new_descriptor())
        self._output_ends: dict[str, int] = {}
        self._files: Mapping[str, str] = {}
        self._state = "idle"
        self._calls = self.loads = 0
        self._process = self._start()

    def _start(self) -> Process:
        for part in self._folder.iterdir():
            shutil.rmtree(part, ignore_errors=True)
        environment = sandbox.environment(self._folder, self._cache, [self.job.cache_folder("original")]) | dict(
            self._env
        )
        prefix = [*sandbox.prefix(self.job.isolation, [self._folder, self._cache]), *self._wrapper]
        arenas = [self._inputs.descriptor, self._outputs.descriptor]
        copy_project(self._source, self.tree, self.job.leave_out)
        # A wrapper has to start the program itself.
        forked_for = None if self._wrapper else self.job.root
        process = Process(prefix, environment, self._folder, arenas, self.job.memory_bytes, forked_for=forked_for)
        process.may_pause = not self._wrapper
        self._state, self.loads = "idle", 0
        return process

    def load(self, files: Mapping[str, str] | None = None) -> "Worker":
        """Start the test with these files changed. Python files are imported again; others need a new process."""
        files = self._files if files is None else files
        if self.loads and not all(name.endswith(".py") for name in (*files, *self._files)):
            self._process.end()
        if not self._process.alive:
            self._process = self._start()
        for name in {*self._files, *files}:
            content = (
                files[name].encode(errors="surrogateescape") if name in files else (self._source / name).read_bytes()
            )
            write_into(self.tree, name, content)
        self._files, self._state, self.loads = files, "loading", self.loads + 1
        job = self.job
        self._process.take_output()  # or an earlier candidate's errors would be taken for this one's
        self._process.signal(signal.SIGCONT)
        self._process.send(
            {
                "do": "load",
                "root": str(job.root),
                "tree": str(self.tree),
                "test_id": job.test_id,
                "tests": job.tests,
                "but": job.but,
                "seconds": job.seconds,
                "ini_file": job.ini_file and str(job.ini_file),
                "cwd": str(job.cwd),
                "path": sys.path,
                "subject": job.subject,
                "changed": list(files),
                "traces": self.job.traces,
                "reads_builds": job.reads_builds,
                "tunes_cudnn": job.tunes_cudnn,
            }
        )
        return self

    @contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """For all that it is asked inside, on top of the limit on each answer."""
        self._deadline = device_lock.clock() + seconds
        try:
            yield
        finally:
            self._deadline = math.inf

    def _receive(self, timeout_s: float) -> Message:
        left = self._deadline - device_lock.clock()
        try:
            if left <= 0:
                self._process.end()
                raise WorkerTimeout
            return self._process.receive(min(timeout_s, left))
        except WorkerTimeout:
            if left < timeout_s:
                raise OutOfTime("was still being judged when the search's time ran out") from None
            raise

    def _next_stop(self, timeout_s: float) -> Message:
        """Each of several tests has the time to itself."""
        for _ in range(_MOST_TESTS):
            if "progress" not in (reply := self._receive(timeout_s)):
                return reply
        raise WorkerTimeout(f"ran more than {_MOST_TESTS:,} tests")

    def wait_until_ready(self) -> None:
        if self._state == "idle" or not self._process.alive:
            self.load()
        if self._state != "loading":
            return
        self._state = "idle"
        reply = self._next_stop(self.job.timeout_s + _START_S * (self.loads == 1))
        if "shapes" not in reply:
            raised = self._raised_in(reply) or Raised(reply.get("failure") or "the test passed without it")
            raise KernelRaised(f"did not get as far as the kernel: {raised.line}", details=raised.details)
        self._state = "ready"
        for name, shape in self.job.shapes.items():
            if reply["shapes"].get(name) != shape:
                raise PatchError(
                    f"in the copy of the project, {name} has shape {reply['shapes'].get(name)}, not {shape}"
                )

    def _raised_in(self, reply: Message) -> Raised | None:
        printed = self._process.take_output().replace(f"{self.tree}/", "")
        try:
            return from_json(Raised, reply["raised"]).with_printed(printed) if reply.get("raised") else None
        except TypeError as error:
            raise WorkerDied(f"sent an unreadable answer: {error}") from None

    def test_failure(self, timeout_s: float) -> str | None:
        """For a job with no subject: why the test did not pass."""
        reply = self._process.receive(timeout_s)
        return str(reply.get("failure") or "") or None

    def test_outcomes(self, timeout_s: float) -> dict[str, str]:
        """For a job with `tests`: why each test or file did not pass, or "" if it did."""
        return self.tests_ending(timeout_s).outcomes

    def tests_ending(self, timeout_s: float) -> TestsEnding:
        reply = self._next_stop(timeout_s)
        try:
            return dataclasses.replace(from_json(TestsEnding, reply), raised=self._raised_in(reply))
        except TypeError:
            raise WorkerDied("sent an unreadable answer") from None

    def finish(self) -> str:
        """Let the process exit by itself, and give its last output."""
        self._process.send({"do": "exit"})
        self._process.wait_for_exit(30)
        return self._process.output

    def discard_process(self) -> None:
        self._process.end()

    def close(self) -> None:
        self._process.end()
        for arena in (self._inputs, self._outputs):
            arena.release_device()
            os.close(arena.descriptor)
        del self._inputs, self._outputs
        shutil.rmtree(self._folder, ignore_errors=True)

    def run(self, inputs: Inputs, request: Request) -> Run:
        let_others_time()
        self.wait_until_ready()
        tensors, large = tensors_in(inputs), is_large(inputs)
        self._calls, usual_ends = self._calls + 1, self._output_ends
        rotates = not large and request.poison is None and not request.precise
        slots, ends = plan(
            tensors, keep_layout=True, turn=self._calls % _POOL_SIZE if rotates else 0, in_float64=request.precise
        )
        if large and not request.has_room and device_of(inputs).type == "cuda":
            torch.cuda.empty_cache()
        try:
            with torch.no_grad():
                self._inputs.reserve(ends)
                for _ in range(3):  # the first answer may only say how much room the outputs need
                    reply, round_trip_us = self._call(inputs, slots, request, large)
                    if "needs" not in reply:
                        break
                    self._output_ends = reply["needs"]
                return self._collect(reply, round_trip_us, tensors, slots, request)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            self._process.end()
            raise WorkerDied(f"sent an unreadable answer: {error!r}") from None
        finally:
            if large and not request.keeps_memory:
                self._inputs.release_device()
                self._outputs.release_device()
                if request.precise:  # or every later call would be given room for fp64 results
                    self._output_ends = usual_ends

    @contextmanager
    def looping(self, inputs: Inputs, calls: int, *, backward: bool = False) -> Iterator[Callable[[], int]]:
        """The function queues that many calls behind the last ones. On leaving, all of them have ended."""
        self.wait_until_ready()
        slots, ends = plan(tensors_in(inputs), keep_layout=True)
        with torch.no_grad():
            self._inputs.reserve(ends)
            for name, slot in slots.items():
                write(self._inputs.tensor(slot), inputs[name])
        if on_gpu := device_of(inputs).type == "cuda":
            torch.cuda.synchronize()
        message = {"do": "loop", "arena": self._inputs.describe(), "backward": backward, **_described(inputs, slots)}

        def queue(count: int) -> int:
            self._process.send(message | {"calls": count})
            if "raised" in (reply := self._receive(self.job.timeout_s)):
                self._process.end()
                raise WorkerDied(f"raised {reply['raised']}, when called in a loop")
            return count

        self._process.signal(signal.SIGCONT)
        yield lambda: queue(calls)
        queue(0)
        if not on_gpu:
            self._process.signal(signal.SIGSTOP)

    def _call(self, inputs: Inputs, slots: dict[str, Slot], request: Request, large: bool) -> tuple[Message, float]:
        if request.poison is not None:
            for span in self._inputs.spans(slots):
                span.fill_(request.poison)
        for name, slot in slots.items():
            write(self._inputs.tensor(slot), inputs[name])
        self._outputs.reserve(self._output_ends)
        on_gpu = device_of(inputs).type == "cuda" or "cuda" in self._output_ends
        if on_gpu:
            torch.cuda.synchronize()
        message = {
            "do": "call",
            "request": vars(request),
            **_described(inputs, slots),
            "arenas": [self._inputs.describe(), self._outputs.describe()],
            "release": large and not request.keeps_memory,
        }
        self._process.signal(signal.SIGCONT)
        began = time.perf_counter()
        self._process.send(message)
        reply = self._receive(self.job.timeout_s)
        round_trip_us = (time.perf_counter() - began) * 1e6
        # Stopped between calls, it can neither work ahead nor take cores from the process that is being timed.
        if not on_gpu:
            self._process.signal(signal.SIGSTOP)
        if "raised" in reply and (raised := self._raised_in(reply)):
            if reply["fatal"]:
                self._process.end()
            raise (WorkerDied if reply["fatal"] else KernelRaised)(f"raised {raised.line}", details=raised.details)
        if reply.get("unused"):
            raise PatchError(
                f"the test never imports, reads or builds {reply['unused'][0]}, so the change cannot be checked"
            )
        return reply, round_trip_us

    def _collect(
        self,
        reply: Message,
        round_trip_us: float,
        tensors: dict[str, torch.Tensor],
        slots: dict[str, Slot],
        request: Request,
    ) -> Run:
        if "needs" in reply:
            raise WorkerError("returns more data on every call")
        outputs = {name: self._outputs.tensor(Slot.from_json(slot)).clone() for name, slot in reply["outputs"].items()}
        views = {name: self._inputs.tensor(slot).detach() for name, slot in slots.items()}
        kept = have_same_bits((view.to(tensors[name].dtype), tensors[name]) for name, view in views.items())
        changed = {name: view.clone() for (name, view), is_kept in zip(views.items(), kept, strict=True) if not is_kept}
        faults = dict(reply["faults"])
        if request.poison is not None and not self._guards_intact(views, slots, request.poison):
            faults["out-of-bounds"] = "writes outside an input"
        if any(tensor.is_cuda for tensor in (*outputs.values(), *views.values())):
            torch.cuda.synchronize()
        return Run(
            outputs,
            changed,
            reply["structure"],
            tuple(reply["not_contiguous"]),
            faults,
            reply["settings"],
            float(reply["time_us"]),
            round_trip_us,
            int(reply["peak_bytes"]),
            reply["trace"],
            bool(reply["tracked"]),
            tuple(reply["tracked"]),
            tuple(reply["channels_last"]),
            dict(reply["survey"]),
            dict(reply["state"]),
            None if reply["kept_bytes"] is None else int(reply["kept_bytes"]),
            dict(reply["orders"]),
            str(reply.get("backward_error", "")),
        )

    def _guards_intact(self, views: dict[str, torch.Tensor], slots: dict[str, Slot], poison: int) -> bool:
        for view in views.values():
            pattern = torch.full((view.element_size(),), poison, dtype=torch.uint8, device=view.device)
            if view.dtype == torch.bool:  # a copy would turn the byte into 1
                view = view.view(torch.uint8)
            without_broadcast(view).copy_(pattern.view(view.dtype)[0])
        return all(int(low) == int(high) == poison for low, high in map(torch.aminmax, self._inputs.spans(slots)))
