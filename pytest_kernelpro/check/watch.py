"""Watching one test: what stands behind the `kernelpro` fixture and `region()`."""

import functools
import logging
import os
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

import pytest_kernelpro
from pytest_kernelpro import device_lock
from pytest_kernelpro.capture.call import Call, copied, name_of, tensors_in
from pytest_kernelpro.capture.frontends.launch_request import LaunchRequest
from pytest_kernelpro.capture.frontends.launch_site import site_of
from pytest_kernelpro.capture.inspection import Inspection, Inspector
from pytest_kernelpro.capture.project import code_of
from pytest_kernelpro.capture.recorder import Recorder
from pytest_kernelpro.capture.tensors import same_bits
from pytest_kernelpro.check.backward_kernels import read_backward_kernels
from pytest_kernelpro.check.environment import CPU_ARCH, Environment
from pytest_kernelpro.check.kernel_call import KernelCall
from pytest_kernelpro.diagnose.rulebook import WRONG_RESULT, Subject
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.gate import baseline
from pytest_kernelpro.keys import WORKER_VARIABLE
from pytest_kernelpro.model import Finding, Kernel, Location
from pytest_kernelpro.own_work import own_work
from pytest_kernelpro.settings import Settings
from pytest_kernelpro.verify.reference import ReferenceCheck, results_of
from pytest_kernelpro.verify.tolerance import Policy
from pytest_kernelpro.wording import exception_line

_log = logging.getLogger(__name__)

# A test that calls in a loop has each call checked, but only this many distinct ones profiled.
MAX_PROFILES = 8
_ONLY_IDLE_CALLS = "its calls launch nothing, and only that is gated; for C or C++, name the built file with binaries="


def random_state() -> Callable[[], None]:
    """The function puts every generator back to where it is now."""
    python, cpu = random.getstate(), torch.get_rng_state()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore() -> None:
        random.setstate(python)
        torch.set_rng_state(cpu)
        if gpus:
            torch.cuda.set_rng_state_all(gpus)

    return restore


class Watch:
    def __init__(
        self, environment: Environment, settings: Settings, test_file: Path, *, time_launches: bool = False
    ) -> None:
        self.environment, self.settings, self.test_file = environment, settings, test_file
        arch = environment.gpu_arches[0] if environment.gpu_arches else CPU_ARCH
        if environment.has_gpu:
            environment.resume_tracing()
        self.recorder = Recorder(environment.project, code_of(settings.reference), environment.tracer, arch)
        self.inspector = Inspector(environment.project, settings.kernels, environment.gpu_arches, environment.cubin_of)
        self.inspector.recorded_signatures = functools.cache(functools.partial(_recorded_signatures, test_file))
        self.inspector.habits = self.recorder.habits
        self.calls: list[KernelCall] = []
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.references_checked = 0
        self.used_fixture = False
        # By name: calls through the fixture, and launches outside it.
        self.times_called: Counter[str] = Counter()
        self._calls_made = 0
        self._profiled: set[object] = set()
        self._current: KernelCall | None = None
        self._launches: list[KernelCall] = []
        if environment.stand_in:
            self.recorder.on_triton_launch = self._values_become_unknown
            self.recorder.sees_copies = True
        elif settings.optimize or settings.against or time_launches:
            self.recorder.on_request = self._on_launch_request

    @contextmanager
    def watching(self) -> Iterator[None]:
        pytest_kernelpro._region_openers.append(self._region)
        stand_in = self.environment.stand_in
        try:
            with self.recorder.recording(), stand_in.sparing(self.recorder.copied) if stand_in else nullcontext():
                yield
        finally:
            pytest_kernelpro._region_openers.pop()
            self.recorder.gaps += stand_in.gaps if stand_in else []

    @contextmanager
    def _region(self, name: str) -> Iterator[None]:
        with self.recorder.scope(name) as tally:
            yield
            tally.is_observed = self._sees_launches and bool(self.recorder.sightings)

    @property
    def _sees_launches(self) -> bool:
        return self.environment.tracer is not None and self.environment.tracer.subscribed

    def _values_become_unknown(self) -> None:
        assert self.environment.stand_in
        self.environment.stand_in.values_unknown = self.environment.stand_in.gpu_used = True

    def find_file(self, name: str) -> Path:
        """A relative path is from the test's folder, or else from the root."""
        near, far = self.test_file.parent / name, self.environment.project.root / name
        return near if near.exists() or not far.exists() else far

    def inspect(self) -> Inspection:
        binaries = [self.find_file(name) for name in self.settings.binaries]
        with device_lock.off_the_gpu():
            found = self.inspector.inspect(
                self.recorder.sightings,
                binaries,
                scoped=self.recorder.has_scopes,
                sampled=True,
                called=self.recorder.called_files,
            )
        # Any might run, but an expectation is only of the one that does.
        found.unpicked = list(filter(self._meets_expectations, found.unpicked))
        if self.environment.stand_in:  # with no winner, each is advised on too
            found.kernels, found.unpicked = found.gated, []
        self.notes += [*found.notes, *sorted(self.recorder.notes)]
        calls = self.recorder.calls()
        if calls and not found.kernels and not any(call.reading.traits["launches"] for call in calls):
            found.gaps.append(_ONLY_IDLE_CALLS)
        return found

    def _meets_expectations(self, kernel: Kernel) -> bool:
        rules, subject = (
            self.environment.rules,
            Subject.of(kernel.name, kernel.arch, kernel.reading, origin=kernel.origin),
        )
        of_each = (
            name for name in self.settings.expect if not getattr(rules.expecting(name).expect, "of_any_kernel", False)
        )
        return not any(rules.unmet(name, [subject]) for name in of_each)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The fixture."""
        __tracebackhide__ = True
        if not callable(function):
            raise TypeError(f"kernelpro(fn, *args) takes the function to call, not {type(function).__name__}")
        name, number = name_of(function), self._calls_made
        self._calls_made, self.used_fixture = number + 1, True
        self.times_called[name] += 1
        stand_in = self.environment.stand_in
        record = (
            None if stand_in and stand_in.gpu_used else self._before(name, {"call": number}, function, args, kwargs)
        )
        seed_as_before, seen_before = random_state(), self.recorder.sightings if self.recorder.has_scopes else []
        self._current = record
        try:
            with self.recorder.scope(name, counted=False):
                result = function(*args, **kwargs)
        finally:
            self._current = None
        if record and not (stand_in and stand_in.gpu_used):
            record.kernel_names = {self.inspector.name_of(s) for s in self.recorder.sightings if s not in seen_before}
            seed_as_after = random_state()
            try:
                with own_work(), self.recorder.paused():
                    self._check_reference(record, result, seed_as_before)
                    self._profile_call(record)
            finally:
                seed_as_after()
        return result

    def _before(
        self,
        name: str,
        subject: dict[str, Any],
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> KernelCall | None:
        with own_work(), self.recorder.paused():
            try:
                call = Call(function, args, kwargs, self.environment.project)
                return KernelCall(name, subject, call, copied(call.inputs))
            except (RuntimeError, ValueError, TypeError) as error:  # too large to copy, or of a kind that cannot be
                self.recorder.gaps.append(
                    f"{name} was not profiled or checked: copying its inputs raised {exception_line(error)}"
                )
                return None

    def _on_launch_request(self, request: LaunchRequest) -> None:
        if self._current:
            if request.name not in [site.kernel for site in self._current.sites]:
                self._current.sites.append(site_of(request))
            return
        self.times_called[request.name] += 1
        is_first = request.name not in [launch.name for launch in self._launches]
        if is_first and not torch.cuda.is_current_stream_capturing():
            record = self._before(request.name, {"launch": request.name}, request.launch, request.args, request.kwargs)
            if record:
                record.sites, record.kernel_names = [site_of(request)], {request.name}
                self._launches.append(record)

    def profile_launches(self) -> None:
        """After a test with no fixture: time the first launch of each Triton kernel."""
        seed_as_before = random_state()
        watched = {sighting.symbol for sighting in self.recorder.sightings}
        for record in (
            [] if self.used_fixture else [launch for launch in self._launches if launch.name in watched][:MAX_PROFILES]
        ):
            self._profile(record, list(tensors_in(record.inputs)))
        self._launches = []
        seed_as_before()

    def _profile_call(self, record: KernelCall) -> None:
        shapes = (record.name, *((tensor.shape, tensor.dtype) for tensor in tensors_in(record.inputs).values()))
        if shapes in self._profiled or len(self._profiled) >= MAX_PROFILES:
            return
        self._profiled.add(shapes)
        changed = [
            name for name, now in tensors_in(record.call.inputs).items() if not same_bits(now, record.inputs[name])
        ]
        self._profile(record, changed)

    def _count_launches(self, record: KernelCall) -> None:
        """On a second call: a first one also loads libraries and fills caches, unless an earlier test has."""
        arch = self.environment.arch_of(record.device)
        if record.device.type == "cpu":
            with self.recorder.scope(record.name, arch=arch) as tally:
                tally.is_observed = True
                record.count(lambda: tally.places["launches"].append(self.recorder.location()))
            return

        def tallied(run: Callable[[], Any]) -> None:
            with self.recorder.paused(False), self.recorder.scope(record.name, arch=arch) as tally:
                tally.is_observed = self._sees_launches
                run()

        record.repeat(tallied)

    def _count_work(self, record: KernelCall) -> None:
        if record.is_launch or record.device.type != "cpu":  # on a CPU, its operators are the gate's launches
            record.count(lambda: None)
        record.count_backward()
        if self.settings.reference and not (record.is_launch or record.work.matrix_flops or self.findings):
            work = record.work_of(self.settings.reference)
            record.work.matrix_flops, record.work.uncounted = work.needed_flops, work.uncounted

    def _profile(self, record: KernelCall, changed: list[str]) -> None:
        try:
            if not record.is_launch:
                self._count_launches(record)
            record.take_up_backward()
            with record.aid("count of its work"):
                self._count_work(record)
            record.time(changed)
            # A timeline only advises: the lack of one is no gap in the gate, and a search's gate needs none.
            if not os.environ.get(WORKER_VARIABLE):
                with record.aid("timeline"):
                    record.trace(self.environment.tracer, changed)
                if record.backward and record.device.type == "cuda":
                    with record.aid("diagnosis of its backward kernels"):
                        read_backward_kernels(record, self.environment, self.recorder)
        except Exception as error:  # the test's own call went well, so this must not fail it
            _log.debug("profiling a call failed", exc_info=True)
            self.recorder.gaps.append(
                f"{record.name} was not profiled: called again on copies, it raised {exception_line(error)}"
            )
            return
        if not (self.settings.optimize or self.settings.against or self.settings.candidate):
            record.inputs = {}
        record.call.let_go()
        self.calls.append(record)

    def _check_reference(self, record: KernelCall, result: Any, seed_as_before: Callable[[], None]) -> None:
        reference = self.settings.reference
        if reference is None:
            return
        check = ReferenceCheck(record.call, record.inputs, reference, seed_as_before)
        policy = Policy.of(self.settings)
        try:
            results = results_of(result, record.inputs, record.call.inputs)
            problem = check.mismatch(results, policy)
            if problem and not policy.explicit and not policy.precision and uses_tf32(self.inspect()):
                problem = check.mismatch(results, Policy(precision="tf32"))
                self.notes.append(f"{record.name} uses TF32, and is checked to that precision")
        except (NotChecked, RuntimeError) as gap:
            self.recorder.gaps.append(f"{record.name} was not compared with its reference: {exception_line(gap)}")
            return
        self.references_checked += 1
        self.notes += check.notes
        if policy.explicit or policy.precision:
            self.notes.append(f"tolerance: {policy.describe()}")
        if problem:
            code = record.code
            location = code and self.environment.project.localise(Location(code.co_filename, code.co_firstlineno))
            self.findings.append(
                self.environment.rules.failure(WRONG_RESULT, f"{record.name} {problem}", location=location)
            )


def _recorded_signatures(test_file: Path, name: str) -> list[dict[str, Any]]:
    entries = (entry for test in baseline.load(baseline.path_for(test_file)).values() for entry in test.values())
    forms = (form for entry in entries if name in entry.kernels for form in entry.kernels[name].forms)
    return [form.signature for form in forms if form.signature]


def uses_tf32(inspection: Inspection) -> bool:
    return any("tf32" in str(kernel.reading.traits.get("tensor_cores")) for kernel in inspection.kernels)
