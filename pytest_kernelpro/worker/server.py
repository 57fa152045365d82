"""Inside a worker: making the calls that the judge asks for."""

import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from pytest_kernelpro.capture.call import Call, Inputs, copied, device_of, is_argument, tensors_in
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.capture.tensors import channels_last_format, same_bits, without_broadcast, write
from pytest_kernelpro.errors import tells_of_full_memory
from pytest_kernelpro.measure.backward import Backward, timed_call
from pytest_kernelpro.measure.clock import HEAD_START_CYCLES, counts_the_host, start_call
from pytest_kernelpro.measure.hold import hold_stream
from pytest_kernelpro.measure.work import size_in_bytes
from pytest_kernelpro.verify.precise import in_float64
from pytest_kernelpro.verify.runner import Fault, Request
from pytest_kernelpro.worker import choices, raised
from pytest_kernelpro.worker.arena import Arena, Slot, plan
from pytest_kernelpro.worker.backward_passes import BackwardPasses
from pytest_kernelpro.worker.channel import Message
from pytest_kernelpro.worker.heap import touch_spare_blocks
from pytest_kernelpro.worker.memory import GuardedAllocations, KeptMemory, start_peak
from pytest_kernelpro.worker.outputs import Memory, Outputs, add_gradients, backward, left_behind, take_apart
from pytest_kernelpro.worker.survey import Survey
from pytest_kernelpro.worker.trace import Tracing

_log = logging.getLogger(__name__)
_SETTLE_S = 0.003
_COMPILED_FROM = {"compiled": "kernel", "compiled-reference": "reference"}


def _scale(inputs: Inputs, factor: float) -> Inputs:
    for tensor in tensors_in(inputs).values():
        if tensor.is_floating_point():
            without_broadcast(tensor.detach()).mul_(factor)
    return inputs


@contextmanager
def with_other_values(inputs: Inputs) -> Iterator[Inputs]:
    """Other tensors in the same memory, which afterwards holds what it held before."""
    tensors = tensors_in(inputs)
    saved = tensors_in(copied(tensors))
    aliases = {name: tensor.detach().requires_grad_(tensor.requires_grad) for name, tensor in tensors.items()}
    try:
        yield _scale(inputs | aliases, 0.5)
    finally:
        for name, tensor in tensors.items():
            write(tensor.detach(), saved[name].detach())


def _on_other_gradients(timed_pass: Backward | None) -> Backward | None:
    return timed_pass and timed_pass.drawn(timed_pass.seed + len(timed_pass.forms))


def _followed_by(run: Callable[[], Any], later: list[Callable[[], Any]]) -> Any:
    result = run()
    for call in later:
        call()
    return result


def _kinds_of(tensors: dict[str, torch.Tensor]) -> Message:
    def is_channels_last(tensor: torch.Tensor) -> bool:
        return (layout := channels_last_format(tensor)) is not None and tensor.is_contiguous(memory_format=layout)

    def order(tensor: torch.Tensor) -> list[int]:
        dims = (dim for dim in range(tensor.dim()) if tensor.size(dim) > 1 and tensor.stride(dim))
        return sorted(dims, key=tensor.stride, reverse=True)

    strided = {name: tensor for name, tensor in tensors.items() if not tensor.is_contiguous()}
    return {
        "not_contiguous": list(strided),
        "orders": {name: order(tensor) for name, tensor in strided.items()},
        "channels_last": [name for name, tensor in tensors.items() if is_channels_last(tensor)],
        "tracked": [name for name, tensor in tensors.items() if tensor.requires_grad],
    }


class Server:
    def __init__(
        self,
        call: Call,
        reference: Callable[..., Any] | None,
        inputs: Arena,
        outputs: Arena,
        project: Project,
        tracing: Tracing | None,
    ) -> None:
        self._call, self._inputs, self._outputs = call, inputs, outputs
        self._functions = {"kernel": call.function, "reference": reference or call.function}
        self._project, self._tracing = project, tracing
        self._device = device_of(call.inputs)
        # Kept alive, so that the allocator cannot hand their memory out again.
        self._previous: list[torch.Tensor] = []
        self._busywork = torch.empty(torch.get_num_threads() << 16, dtype=torch.uint8, device="cpu")
        self._has_answered = False
        self._survey = Survey(project)
        self.backward_passes = BackwardPasses(call)
        self._usual_bytes = 2 * size_in_bytes(call.inputs.values())

    def answer(self, message: Message) -> Message:
        try:
            reply = self._answer(message)
            self._has_answered = True
        except (Exception, SystemExit) as error:
            _log.debug("the call raised", exc_info=True)
            reply = {"raised": vars(raised.described(error, self._project)), "fatal": self._context_is_lost()}
        if message["release"] and not reply.get("fatal") and self._device.type == "cuda":
            self._previous = []
            self._inputs.release_device()
            self._outputs.release_device()
        # What a check has allocated, in fp64 or at another size, would stay out of the other processes' reach.
        is_check = message["request"]["precise"] or message["request"]["poison"] is not None
        if (message["release"] or is_check) and not reply.get("fatal") and self._device.type == "cuda":
            torch.cuda.empty_cache()
        return reply

    def _context_is_lost(self) -> bool:
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            return True
        return False

    def _answer(self, message: Message) -> Message:
        request = Request(**message["request"])
        self._inputs.attach(message["arenas"][0])
        self._outputs.attach(message["arenas"][1])
        slots = {name: Slot.from_json(slot) for name, slot in message["slots"].items()}
        inputs: Inputs = {name: self._inputs.tensor(slot) for name, slot in slots.items()}
        inputs |= choices.decoded(message["scalars"])
        if request.function not in self._functions:
            self._functions[request.function] = torch.compile(self._functions[_COMPILED_FROM[request.function]])
        function = self._functions[request.function]
        trace: dict[str, Any] = {}
        guards = GuardedAllocations(request.poison) if request.poison is not None else None
        poisoning = guards.mode if guards and not request.plain_allocations else nullcontext()
        timed_pass = self.backward_passes.drawn(function, inputs, request.seed) if request.backward else None
        is_timed = request.clock == "wall" or not (guards or request.precise or request.gradients)
        is_large = message["release"] or request.has_room
        if is_timed and counts_the_host(request.clock) and self._device.type == "cuda" and not is_large:
            self._rehearse(function, inputs, _on_other_gradients(timed_pass))
        torch.default_generator.manual_seed(request.seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(request.seed)
        threads = set(threading.enumerate())
        with ExitStack() as stack:
            args, kwargs = self._set_up(stack, inputs, request)
            differentiable, before = self._call.differentiable(inputs), self._call.state(args, kwargs)
            if request.measure_memory:  # or shared pages that this process has yet to touch would count as the call's
                for span in self._inputs.spans(slots):
                    span.max()
            self._warm_up(request, inputs, released=message["release"])
            peak = start_peak(self._device) if request.measure_memory else lambda: 0
            run: Callable[[], Any] = functools.partial(function, *args, **kwargs)
            kept = KeptMemory(self._device, inputs.values()) if timed_pass and request.measure_memory else None
            if timed_pass:
                run = timed_pass.after(functools.partial(kept.weighing, run) if kept else run, self._call, inputs)
            if request.trace != "no" and self._tracing:
                run = self._traced(self._tracing, run, request, trace)
            burst = request.burst if request.clock == "wall" else 1
            if burst > 1:
                other_pass, factors = _on_other_gradients(timed_pass), (1 - n / (2 * burst) for n in range(1, burst))
                later = [self._on_other_values(function, inputs, factor, other_pass) for factor in factors]
                run = functools.partial(_followed_by, run, later)
            self._deliver_late(slots, request)
            watching = self._survey.watching() if request.survey != "no" else ExitStack()
            with poisoning, watching:
                result, elapsed_us = start_call(run, self._device, request.clock)
                started = set(threading.enumerate()) - threads
                outputs = take_apart(result.result if timed_pass else result)
            if timed_pass:
                add_gradients(outputs, result.gradients, differentiable)
            reply = self._export(outputs.tensors | outputs.gradients)
            reply |= {"time_us": elapsed_us() / burst, "peak_bytes": peak(), "kept_bytes": kept and kept.bytes}
            if "needs" in reply:
                return reply
            faults = self._faults(outputs, reply["outputs"], inputs, settle=guards is not None)
            reply["state"], further = left_behind(before, self._call.state(args, kwargs))
            is_overwritten = timed_pass is not None and timed_pass.is_overwritten()
            if request.gradients:
                written = {
                    name: t for name, t in tensors_in(inputs).items() if t.grad_fn and name not in differentiable
                }
                try:
                    with poisoning:
                        found, is_overwritten = backward(outputs.tensors | written, differentiable, request)
                    further |= found
                except Exception as error:  # it may have none; the judge sees whether the original has
                    if tells_of_full_memory(str(error)):
                        raise
                    _log.debug("the backward pass raised", exc_info=True)
                    reply["backward_error"] = raised.described(error, self._project).line
            reply |= self._export(outputs.tensors | outputs.gradients | further) if further else {}
        if is_overwritten:
            faults["overwritten-gradient"] = "overwrites the gradient that its backward pass is given"
        if started:
            faults["thread"] = "returns while a thread that it started is still running"
        if self._seeds() != {request.seed}:
            faults["seed"] = "seeds PyTorch's global random generator"
        if guards and guards.overrun():
            faults["out-of-bounds"] = "writes past the end of a tensor that it allocated"
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        reply |= _kinds_of(outputs.tensors) | {"survey": self._surveyed(request)}
        return reply | {"structure": outputs.structure, "faults": faults, "trace": trace}

    def _set_up(self, stack: ExitStack, inputs: Inputs, request: Request) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if request.tracked:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
        arguments = stack.enter_context(self._call.using(inputs))
        stack.enter_context(choices.applied(self._call, inputs, arguments))
        for generator in self._call.generators:
            generator.manual_seed(request.seed)
        if request.precise:
            stack.enter_context(in_float64())
        elif request.autocast:
            stack.enter_context(torch.autocast(self._device.type))
        return arguments

    def _traced(
        self, tracing: Tracing, run: Callable[[], Any], request: Request, trace: dict[str, Any]
    ) -> Callable[[], Any]:
        if request.trace == "timeline":
            return functools.partial(tracing.timeline, run, self._device, trace)
        if request.trace == "operators":
            return functools.partial(tracing.operators, run, self._device, trace)
        depth = {"read": request.trace != "fingerprint", "disassemble": request.trace == "disassemble"}
        return functools.partial(tracing.trace, run, self._project, self._device, trace, **depth)

    def _surveyed(self, request: Request) -> Message:
        if request.survey == "no":
            return {}
        listed = choices.listed(self._call, self._survey.names) if request.survey == "choices" else []
        return {"lines": self._survey.lines, "choices": list(map(dataclasses.asdict, listed))}

    def _seeds(self) -> set[int]:
        return {torch.initial_seed(), *([torch.cuda.initial_seed()] if self._device.type == "cuda" else [])}

    def _rehearse(self, function: Callable[..., Any], inputs: Inputs, timed_pass: Backward | None) -> None:
        """After a wait for the judge, the host takes several times as long over a call as it does in a loop.

        The call is made on other values, so that nothing kept from it can answer the timed one. They lie at the same
        addresses, since a CUDA graph is only replayed for those.
        """
        # A fault of the kernel's shows in the call that counts.
        try:
            with with_other_values(inputs) as others, timed_call(self._call, others, timed_pass, function) as run:
                run()
        except Exception:
            _log.debug("a call on other values raised", exc_info=True)

    def _on_other_values(
        self, function: Callable[..., Any], inputs: Inputs, factor: float, timed_pass: Backward | None
    ) -> Callable[[], Any]:
        """Of its arguments only: swapping a module's tensors would take the host longer than many a call."""
        arguments = _scale(copied({name: value for name, value in inputs.items() if is_argument(name)}), factor)
        with timed_call(self._call, inputs | arguments, timed_pass, function) as run:
            return run

    def _warm_up(self, request: Request, inputs: Inputs, *, released: bool) -> None:
        """Undo what waiting for the judge has cost, which a caller in a loop would not pay."""
        if request.poison is not None or request.precise:  # not timed
            return
        if self._device.type == "cpu":
            touch_spare_blocks(size_in_bytes([value]) for value in (*inputs.values(), *self._previous))
            for _ in range(3):  # wakes the thread pool, and lets the system spread it over the cores
                self._busywork.zero_()
        elif released and self._has_answered:
            # Freed at once, it stays in PyTorch's cache, so that the timed call does not wait for cudaMalloc. Not
            # before a first call, whose lasting buffers would be cut from it and keep it from being given back.
            with suppress(torch.OutOfMemoryError):
                torch.empty(self._usual_bytes * (1 + request.backward), dtype=torch.uint8, device=self._device)

    def _deliver_late(self, slots: dict[str, Slot], request: Request) -> None:
        """The inputs are garbage until just before the call's turn, which a stream that does not wait will read."""
        spans = [span for span in self._inputs.spans(slots) if span.is_cuda]
        if spans and request.clock == "device":
            words = spans[0][: len(spans[0]) // 8 * 8].view(torch.int64)
            words.bitwise_not_()
            torch.cuda.synchronize()
            hold_stream(HEAD_START_CYCLES * (20 if request.poison is not None else 1))
            words.bitwise_not_()

    def _export(self, tensors: dict[str, torch.Tensor]) -> Message:
        """Straight after the call and on its stream, as a caller would use the results."""
        slots, ends = plan(tensors, keep_layout=False)
        if not self._outputs.holds(ends):
            return {"needs": ends}
        for name, slot in slots.items():
            self._outputs.tensor(slot).copy_(tensors[name].detach())
        return {"outputs": {name: slot.to_json() for name, slot in slots.items()}}

    def _faults(
        self, outputs: Outputs, exported: dict[str, list[Any]], inputs: Inputs, *, settle: bool
    ) -> dict[Fault, str]:
        faults: dict[Fault, str] = {}
        if outputs.unreadable:
            faults["unreadable-output"] = f"returns a {outputs.unreadable[0]}, not a plain tensor or number"
        if settle and self._device.type == "cpu":
            time.sleep(_SETTLE_S)
        for name, tensor in (outputs.tensors | outputs.gradients).items():
            if not same_bits(tensor.resolve_conj().resolve_neg(), self._outputs.tensor(Slot.from_json(exported[name]))):
                faults["late-write"] = f"is still writing {name} after it returns, from another stream or thread"
        own: list[torch.Tensor] = []
        given = {name: Memory.of(tensor) for name, tensor in tensors_in(inputs).items()}
        earlier = list(map(Memory.of, self._previous))
        for name, tensor in outputs.tensors.items():
            memory = Memory.of(tensor)
            if aliased := [key for key, other in given.items() if memory.overlaps(other)]:
                faults["aliased-input"] = f"returns the memory of its input {aliased[0]}"
                continue
            # Parts of one buffer may interleave, as `chunk` gives them, and still share no element.
            if tensor.numel() and any(tensor.data_ptr() == other.data_ptr() for other in own if other.numel()):
                faults["aliased-output"] = f"returns the same memory twice, again as {name}"
            own.append(tensor.detach())
            if any(map(memory.overlaps, earlier)):
                faults["reused-output"] = (
                    "returns the same memory as an earlier call, a cached result or a reused buffer"
                )
        self._previous = own
        return faults
