"""One call or launch that is profiled, and may be searched."""

import dataclasses
import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_kernelpro import device_lock
from pytest_kernelpro.capture.call import Call, Inputs, copied, device_of, tensors_in
from pytest_kernelpro.capture.frontends import cupti
from pytest_kernelpro.capture.frontends.frontend import Sighting
from pytest_kernelpro.capture.frontends.launch_site import LaunchSite
from pytest_kernelpro.capture.project import code_of
from pytest_kernelpro.capture.tensors import is_plain, leaves, same_bits, write
from pytest_kernelpro.measure.backward import Backward, timed_call
from pytest_kernelpro.measure.clock import sample_times, time_us
from pytest_kernelpro.measure.gaps import launches_of, length_us, timeline_metrics
from pytest_kernelpro.measure.launch_class import classified
from pytest_kernelpro.measure.roofline import arch_name, device_name, roofline, scalar_flops_per_s
from pytest_kernelpro.measure.timeline import MAX_SPANS, timeline
from pytest_kernelpro.measure.work import Work, count_work, looks_elementwise, matmul_flops_from_shapes, size_in_bytes
from pytest_kernelpro.model import Kernel, Profile, Roofline, Span, Value
from pytest_kernelpro.wording import exception_line
from pytest_kernelpro.worker.warm_parent import wait_for_imports

_log = logging.getLogger(__name__)
_PROFILE_SECONDS = 0.1
# CPU code that takes this many times as long as a copy of its bytes does not wait for them.
_FAR_FROM_A_COPY = 32
NOT_YET_READ = "the run ended before they were read"


@dataclass
class KernelCall:
    name: str
    # How a worker finds it again.
    subject: dict[str, Any]
    call: Call
    # As they were before the call.
    inputs: Inputs
    sites: list[LaunchSite] = field(default_factory=list)
    kernel_names: set[str] = field(default_factory=set)
    work: Work = field(default_factory=Work)
    samples_us: list[float] = field(default_factory=list)
    timeline: tuple[Span, ...] = ()
    bytes_moved: int = 0
    flops_by_shape: int = 0
    profile: Profile | None = None
    rewritten_bytes: int = 0
    looks_elementwise: bool = False
    notes: list[str] = field(default_factory=list)
    forward_operators: int = 0
    # Of a training call, whose work, times and timeline are then those of both passes.
    backward: Backward | None = None
    backward_sightings: list[Sighting] = field(default_factory=list)
    backward_kernels: tuple[Kernel, ...] = ()

    def __post_init__(self) -> None:
        self.device, self.code = device_of(self.inputs), code_of(self.call.function)
        floating = [tensor for tensor in tensors_in(self.inputs).values() if tensor.is_floating_point()]
        self.dtype = max(floating, key=torch.numel).dtype if floating else torch.float32
        self.input_bits = 8 * max((tensor.element_size() for tensor in floating), default=8)

    @property
    def is_launch(self) -> bool:
        return "launch" in self.subject

    @property
    def autotuned(self) -> set[str]:
        """The kernels whose code an autotuner picks."""
        return {site.kernel for site in self.sites if len(site.configs) > 1}

    @property
    def number(self) -> int:
        """Among the test's calls through the fixture, or its launches of this kernel."""
        return int(self.subject.get("call", self.subject.get("number", 0)))

    @property
    def awaits_counters(self) -> bool:
        return self.profile is not None and self.profile.why_no_counters == NOT_YET_READ

    def repeat(self, around: Callable[[Callable[[], Any]], Any], function: Callable[..., Any] | None = None) -> Any:
        """Call again on copies, so that the test's own tensors stay as they are."""
        with self.call.using(copied(self.inputs)) as (args, kwargs):
            return around(lambda: (function or self.call.function)(*args, **kwargs))

    def take_up_backward(self) -> None:
        try:
            self.backward = None if self.is_launch else Backward.of(self.call, self.inputs)
        except Exception as error:  # the test has not asked for a backward pass
            _log.debug("the backward pass raised", exc_info=True)
            raised = exception_line(error, 200)
            self.notes.append(f"only the forward pass of {self.name} is timed: its backward pass raised {raised}")

    def timed_on_copies(self) -> AbstractContextManager[Callable[[], Any]]:
        return timed_call(self.call, copied(self.inputs), self._drawn_backward())

    def _drawn_backward(self) -> Backward | None:
        return self.backward and self.backward.drawn(0)

    @contextmanager
    def aid(self, name: str) -> Iterator[None]:
        """For what only advises. Neither the gate nor the search stops for want of it."""
        try:
            yield
        except Exception as error:
            _log.debug("an aid failed", exc_info=True)
            self.notes.append(f"{self.name} has no {name}: measuring it raised {exception_line(error, 200)}")

    def count(self, on_operator: Callable[[], None]) -> None:
        """Of the forward pass, which is all that the gate sees."""
        working = copied(self.inputs)
        with self.call.using(working) as (args, kwargs):
            result, self.work = count_work(lambda: self.call.function(*args, **kwargs), on_operator)
        self.forward_operators = len(self.work.operators)
        returned = list(tensors_in(leaves(result, "")).values())
        # An input that is handed back as it was, as for a backward pass, has not been written.
        kept = (t for name, t in tensors_in(working).items() if same_bits(t, self.inputs[name]))
        unwritten = {tensor.untyped_storage().data_ptr() for tensor in kept}
        returned = [t for t in returned if not (is_plain(t) and t.untyped_storage().data_ptr() in unwritten)]
        tensors = [*tensors_in(self.inputs).values(), *returned]
        addresses = {tensor.data_ptr() for tensor in returned if is_plain(tensor)}
        updated = [tensor for tensor in self._updated_in_place(working) if tensor.data_ptr() not in addresses]
        self.bytes_moved = size_in_bytes([*tensors, *updated])
        self.flops_by_shape = matmul_flops_from_shapes(tensors)
        self.looks_elementwise = looks_elementwise(tensors)

    def count_backward(self) -> None:
        """After `count`. What the pass reads again of the inputs is left out, since not every function has to."""
        if (backward := self._drawn_backward()) is None:
            return
        with timed_call(self.call, copied(self.inputs), backward) as run:
            passes, self.work = count_work(run)
        gradients = tensors_in(passes.gradients).values()
        self.bytes_moved += size_in_bytes([*backward.incoming, *gradients])
        self.flops_by_shape *= 1 + sum(gradient.dim() == 2 for gradient in gradients)

    def work_of(self, reference: Callable[..., Any]) -> Work:
        """Over the same passes as the call's own."""
        backward = self.backward and Backward.of(self.call, self.inputs, reference)
        with timed_call(self.call, copied(self.inputs), backward and backward.drawn(0), reference) as run:
            return count_work(run)[1]

    def _updated_in_place(self, after: Inputs) -> list[torch.Tensor]:
        """Inputs that are both read and written. A second call changes those again, and leaves a mere output alone."""
        changed = copied({name: t for name, t in tensors_in(after).items() if not same_bits(t, self.inputs[name])})
        if changed:
            with self.call.using(after) as (args, kwargs):
                self.call.function(*args, **kwargs)
        return [after[name] for name, once in changed.items() if not same_bits(after[name], once)]

    def time(self, changed: Sequence[str]) -> None:
        """`changed` are the inputs that the call writes, which are put back each time."""
        working, backward = copied(self.inputs), self._drawn_backward()

        def one_time() -> float:
            self._put_back(working, changed)
            with timed_call(self.call, working, backward) as run:
                return time_us(run, self.device)

        wait_for_imports()
        one_time()
        with device_lock.exclusive(self.device):
            self.samples_us = sample_times(one_time, _PROFILE_SECONDS)
        self.rewritten_bytes = size_in_bytes(self.inputs[name] for name in changed)

    def trace(self, tracer: cupti.DriverTracer | None, changed: Sequence[str]) -> None:
        """Of a short call on a GPU the middle one of three timelines, since one hiccup of the host reads as a gap."""
        if self.device.type == "cpu" or min(self.samples_us) > _PROFILE_SECONDS * 1e6:
            with device_lock.exclusive(self.device), self.timed_on_copies() as once:
                self.timeline = timeline(once, self.device, tracer, None)
            return
        working, backward = copied(self.inputs), self._drawn_backward()

        def run() -> None:
            with timed_call(self.call, working, backward) as once:
                once()

        def warm_up() -> None:
            self._put_back(working, changed)
            run()
            self._put_back(working, changed)

        with device_lock.exclusive(self.device):
            taken = [timeline(run, self.device, tracer, None, warm_up) for _ in range(3)]
        self.timeline = sorted(taken, key=length_us)[1]

    def _put_back(self, working: Inputs, changed: Sequence[str]) -> None:
        for name in changed:
            write(working[name].detach(), self.inputs[name].detach())

    def own_kernels(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        return [kernel for kernel in (*kernels, *self.backward_kernels) if kernel.name in self.kernel_names]

    def place_on_roofline(self, kernels: Sequence[Kernel], *, may_round: bool = False) -> None:
        """With `may_round`, the test allows lower precision, so tensor cores set the floor even if it uses none."""
        on_gpu = self.device.type == "cuda"
        # A kernel that an earlier call has launched too is no news to the recorder, but the timeline shows it.
        self.kernel_names |= {span.name for span in self.timeline if span.symbol} & {kernel.name for kernel in kernels}
        samples = tuple(round(sample, 3) for sample in self.samples_us)
        ceiling = None
        with self.aid("roofline"):  # there may be no room to measure the ceilings
            ceiling = self._roofline(self.own_kernels(kernels), statistics.median(samples), may_round)
        is_native = not on_gpu and any(kernel.origin == "cpu" for kernel in kernels)
        if is_native and ceiling and not ceiling.flops and min(samples) > _FAR_FROM_A_COPY * ceiling.floor_us:
            ceiling = dataclasses.replace(ceiling, bottleneck="compute-bound")
        gaps = timeline_metrics(self.timeline) if on_gpu else {}
        self.profile = Profile(
            self.name,
            device_name(self.device),
            statistics.median(samples),
            samples,
            ceiling,
            self.forward_operators,
            self.timeline[:MAX_SPANS],
            kernels=tuple(sorted(self.kernel_names)),
            launches=launches_of(self.timeline),
            times_backward=self.backward is not None,
            backward_kernels=self.backward_kernels,
        )
        metrics = self.metrics() | gaps | {"arch": arch_name(self.device)}
        self.profile = classified(dataclasses.replace(self.profile, metrics=metrics))

    def _roofline(self, kernels: Sequence[Kernel], taken_us: float, may_round: bool) -> Roofline | None:
        if self.work.uncounted:
            self.notes.append(f"{self.name} has no roofline: {self.work.uncounted}")
            return None
        traits = [kernel.reading.traits for kernel in kernels]
        has_tensor_cores = any(t.get("tensor_cores", "none") != "none" for t in traits)
        is_matrix_code = has_tensor_cores or any(t.get("scalar_dot", "none") != "none" for t in traits)
        flops = self.work.matrix_flops or (self.flops_by_shape if is_matrix_code else 0)
        is_scalar_guess = flops and not self.work.matrix_flops and not has_tensor_cores
        if is_scalar_guess and flops / taken_us * 1e6 > scalar_flops_per_s(self.device):
            flops = 0  # three matrices that fit a product, but the call is over too soon to have multiplied them
        # With its arithmetic unknown, a matrix kernel would be taken for memory-bound.
        has_scalar_product = not self.looks_elementwise and any(t.get("scalar_dot") == "matrix" for t in traits)
        unknown = not flops and (has_tensor_cores or has_scalar_product)
        if unknown or not self.bytes_moved:
            return None
        return roofline(self.device, self.dtype, flops, self.bytes_moved, tf32=has_tensor_cores or may_round)

    def metrics(self) -> dict[str, Value]:
        """Those that hold for any version of the kernel, and this one's time."""
        if self.profile is None:
            return {}
        metrics: dict[str, Value] = {
            "time_us": self.profile.median_us,
            "input_bits": self.input_bits,
            "operator_bytes": self.work.operator_bytes,
            "bytes_moved": self.bytes_moved,
            "rewritten_bytes": self.rewritten_bytes,
            "own_kernels": sum(not name.startswith("(") for name in self.kernel_names),
        }
        roof = self.profile.roofline
        return metrics | ({"floor_us": roof.floor_us, "flops": roof.flops} if roof else {})

    @property
    def bottleneck(self) -> str | None:
        return self.profile.roofline.bottleneck if self.profile and self.profile.roofline else None
