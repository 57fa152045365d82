"""The workers, the judge and the clocks for one kernel: all that a candidate is measured with."""

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any, TypeVar

from pytest_kernelpro.capture.call import Inputs, tensors_in
from pytest_kernelpro.capture.inspection import Inspection
from pytest_kernelpro.check.kernel_call import KernelCall
from pytest_kernelpro.check.watch import Watch, uses_tf32
from pytest_kernelpro.errors import NotChecked, WorkerError
from pytest_kernelpro.measure.clock import Clock
from pytest_kernelpro.settings import with_marker
from pytest_kernelpro.storage import scratch_folder
from pytest_kernelpro.verify.judge import Judge, is_large
from pytest_kernelpro.verify.oracle import Answer, Oracle, Unusable
from pytest_kernelpro.verify.race import Arm, TimedCallCheck
from pytest_kernelpro.verify.runner import Request
from pytest_kernelpro.verify.tolerance import Policy
from pytest_kernelpro.verify.variants import HiddenInputs, signs_in
from pytest_kernelpro.verify.widening import is_gradient
from pytest_kernelpro.worker import sandbox
from pytest_kernelpro.worker.client import Job, Worker
from pytest_kernelpro.worker.process import MANY_CORES
from pytest_kernelpro.worker.walker import FoundCall
from pytest_kernelpro.worker.warm_parent import warm_parent

W = TypeVar("W", bound=Worker)


def _shapes(inputs: Inputs) -> dict[str, list[int]]:
    return {
        name: list(t.shape) for name, t in tensors_in(inputs).items() if not name.startswith(("buffer", "variable"))
    }


class Harness:
    """A context manager: on leaving it, no worker and no scratch file is left."""

    def __init__(self, test_id: str, watch: Watch, record: KernelCall, inspection: Inspection) -> None:
        self.watch, self.settings, self._inspection = watch, watch.settings, inspection
        environment = watch.environment
        self.root = environment.project.root
        self._take_up(record, record.call.choices, has_reference=self.settings.reference is not None)
        self.times_backward = record.backward is not None
        self.clock: Clock = "device"
        # The call's time in the test's own process.
        self.tested_us = record.profile.median_us if record.profile else None
        self._workers: list[Worker] = []
        isolation = sandbox.choose(self.settings.isolation)
        warm_parent().preload()
        self._cleanup = ExitStack()
        self.job = Job(
            root=self.root,
            test_id=test_id,
            ini_file=environment.ini_file,
            cwd=environment.cwd,
            subject=record.subject,
            shapes=_shapes(record.inputs),
            leave_out=(environment.report_folder.resolve(),),
            scratch=self._cleanup.enter_context(scratch_folder()),
            isolation=isolation,
            timeout_s=self.settings.candidate_timeout + 20 * (record.profile.median_us if record.profile else 0) / 1e6,
            memory_bytes=self.settings.candidate_memory and self.settings.candidate_memory * (1 << 30),
        )

    def _take_up(self, record: KernelCall, choices: Inputs, *, has_reference: bool) -> None:
        self.record, self.has_reference = record, has_reference and not record.is_launch
        self.hidden = HiddenInputs(
            record.inputs,
            fixed_layout=record.is_launch,
            choices=choices,
            any_layout="contiguous" not in self.settings.assume,
            signs=signs_in(record.inputs) if "same-sign" in self.settings.assume else None,
        )
        self.large = is_large(record.inputs)
        self.starts_ahead = len(os.sched_getaffinity(0)) >= MANY_CORES and not self.large
        self._is_set_up = False

    def for_call(self, found: FoundCall) -> "Harness":
        """For another call of the same function, under its own test's tolerance. Its workers end with this one's."""
        harness = copy.copy(self)
        subject = self.record.subject | {"number" if self.record.is_launch else "call": found.number}
        own = with_marker(self.watch.environment.settings, found.tolerance, found.test_id)
        harness.settings = dataclasses.replace(self.settings, rtol=own.rtol, atol=own.atol, precision=own.precision)
        record = dataclasses.replace(self.record, subject=subject, inputs=found.inputs)
        harness._take_up(record, found.choices, has_reference=found.has_reference)
        harness.times_backward, harness.tested_us = found.times_backward, None
        harness.job = dataclasses.replace(
            self.job, test_id=found.test_id, subject=subject, shapes=_shapes(found.inputs)
        )
        return harness

    def on_the_wall_clock(self) -> "Harness":
        """For a patch that saves the host's time, which the device's clock leaves out. It shares the workers."""
        self.set_up()
        harness = copy.copy(self)
        harness.clock = "wall"
        return harness

    def __enter__(self) -> "Harness":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._cleanup:
            for worker in self._workers:
                worker.close()

    def worker(
        self, cache: str, files: Mapping[str, str] | None = None, job: Job | None = None, **options: Any
    ) -> Worker:
        """With `files`, it starts on the test at once."""
        worker = self.adopt(Worker(job or self.job, cache, **options))
        return worker if files is None else worker.load(files)

    def timed(self, **options: Any) -> Request:
        """The call as it is timed, which for a training call is both passes."""
        return Request(backward=self.times_backward, **options)

    def arm(self, worker: Worker, function: str = "kernel", *, is_checked: bool = True) -> Arm:
        return Arm(worker, self.timed(function=function, clock=self.clock), is_checked)

    def adopt(self, worker: W) -> W:
        self._workers.append(worker)
        return worker

    def holds(self, worker: Worker) -> bool:
        return worker in self._workers

    def release(self, *workers: Worker | None) -> None:
        for worker in workers:
            if worker in self._workers:
                self._workers.remove(worker)
                worker.close()

    def set_up(self, original: Worker | None = None) -> None:
        """Raises NotChecked if the original gives nothing to judge candidates by."""
        if self._is_set_up:
            return
        self.original = original or self.worker("original", {})
        opaque = any(kernel.origin in ("triton", "cuda", "cpu") for kernel in self._inspection.kernels)
        policy = Policy.of(self.settings, uses_tf32=uses_tf32(self._inspection))
        self.oracle = Oracle(self.original, self.hidden, policy, has_reference=self.has_reference, opaque=opaque)
        self.judge = Judge(self.oracle)
        self.judge.prepare()
        try:
            self.fresh, typical = self._fresh_inputs()
        except Unusable as problem:
            raise NotChecked(f"on the test's own inputs, {problem}") from None
        if self.times_backward and not any(map(is_gradient, typical.expected)):
            raise NotChecked("its backward pass fails in a worker; to time only the forward pass, use torch.no_grad()")
        self.check_timed_call = TimedCallCheck(self.oracle, typical)
        self._is_set_up = True

    def test_passes_on_zeros(self) -> bool:
        """Whether the user's own assertions would miss a kernel that returns zeros. It takes the original's worker."""
        if self.record.is_launch or self.has_reference or not self.judge.returns_tensors:
            return False
        self.original.job = dataclasses.replace(self.job, subject={"zeros": True})
        try:
            return self.original.load().test_failure(self.job.timeout_s) is None
        except WorkerError:
            return False

    def _fresh_inputs(self) -> tuple[Callable[[], Inputs], Answer]:
        """The most varied way of making new inputs that the original accepts."""
        request = Request(gradients=self.times_backward)
        for make in (self.hidden.refreshed, self.hidden.rescaled):
            try:
                return make, self.oracle.answer(make(), request)
            except Unusable:
                continue
        return lambda: self.hidden.base, self.oracle.answer(self.hidden.base, request)
