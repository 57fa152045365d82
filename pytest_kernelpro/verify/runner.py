"""What the judge asks of a process that runs a kernel, and what it gets back."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch

from pytest_kernelpro.capture.call import Inputs
from pytest_kernelpro.measure.clock import Clock

Fault = Literal[
    "out-of-bounds",
    "late-write",
    "reused-output",
    "aliased-input",
    "aliased-output",
    "thread",
    "unreadable-output",
    "seed",
    "overwritten-gradient",
]

# Bytes that unwritten memory is filled with: NaN in every floating type, and a large finite number.
POISONS = (0xFF, 0x47)
# Among a run's outputs, this and an input's name.
GRADIENT = "the gradient of "
# In a run's `state`.
NEW_TENSOR, GONE = "a new tensor", "gone"
# Among a call's inputs, whether a hook changes the results of its module's layers, or of those that it was built from.
HOOKS, GIVEN_LAYERS = "hooks", "given layers"
# Likewise, whether the objects that hold its state are as their constructors leave them.
AS_NEW = "as new"


@dataclass(frozen=True)
class Choice:
    """An argument, a default or an attribute that a caller could give another value."""

    # Among the call's inputs, and for a reader.
    name: str
    label: str
    # A data type is {"dtype": its name}.
    value: Any
    # Its annotation.
    hint: str = ""
    # Whether it lies inside a module, where only code that alters a built model would change it.
    is_inner: bool = False

    @property
    def word(self) -> str:
        """Its name in the code."""
        return str(re.findall(r"[^\W\d]\w*", self.label)[-1])


@dataclass(frozen=True)
class Request:
    function: Literal["kernel", "reference", "compiled", "compiled-reference"] = "kernel"
    seed: int = 0
    clock: Clock = "device"
    # Fills new allocations and the memory around the inputs, and has them checked afterwards.
    poison: int | None = None
    # Turns the floating inputs, and the function's own float32 casts and constants, into float64.
    precise: bool = False
    gradients: bool = False
    measure_memory: bool = False
    # Up to "disassemble", each adds to the one before. A "timeline" is taken alone, and so are "operators".
    trace: Literal["no", "fingerprint", "read", "disassemble", "timeline", "operators"] = "no"
    # Keeps the outputs alive until the next call even when memory is short, to see whether it reuses them.
    keep_outputs: bool = False
    # Turns autograd on, even in a test that has it off.
    tracked: bool = False
    # There is room for a large call's memory to stay mapped until the next, which saves most of a call's cost.
    has_room: bool = False
    # On the wall clock, the call is the first of this many in a row, each on other values. The time is their mean.
    burst: int = 1
    # Reports the project's lines that have run, and perhaps what a caller could choose otherwise.
    survey: Literal["no", "lines", "choices"] = "no"
    # The backward pass starts from a gradient that is expanded from one row.
    odd_backward: bool = False
    autocast: bool = False
    # The backward pass is part of the call: it is timed, traced and weighed, and its gradients are among the outputs.
    backward: bool = False
    # The gradients are those of a second backward pass through the same graph.
    second_backward: bool = False
    # With `poison`: new allocations are left as they are, so that the call meets no dispatch mode.
    plain_allocations: bool = False

    @property
    def keeps_memory(self) -> bool:
        return self.keep_outputs or self.has_room


@dataclass(frozen=True)
class Run:
    # Returned tensors and gradients, then inputs that the call changed.
    outputs: dict[str, torch.Tensor]
    changed: dict[str, torch.Tensor]
    # The type of each returned value, or the value itself if it is no tensor.
    structure: dict[str, str] = field(default_factory=dict)
    not_contiguous: tuple[str, ...] = ()
    faults: dict[Fault, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    time_us: float = 0.0
    # From request to reply on the judge's own clock, which the kernel's process cannot touch.
    round_trip_us: float = 0.0
    peak_bytes: int = 0
    trace: dict[str, Any] = field(default_factory=dict)
    # Whether autograd follows any of its results.
    is_tracked: bool = False
    # The results that it follows, and those that are in the channels-last format.
    tracked: tuple[str, ...] = ()
    channels_last: tuple[str, ...] = ()
    survey: dict[str, Any] = field(default_factory=dict)
    # Counters, flags and tensors that the call replaced in its arguments and modules, each with what is there now.
    state: dict[str, str] = field(default_factory=dict)
    # With `backward` and `measure_memory`: what was held between the passes, besides the inputs and results.
    kept_bytes: int | None = None
    # For each result that is not contiguous, its dimensions from the outermost in memory, without those of size 1.
    orders: dict[str, list[int]] = field(default_factory=dict)
    # With `gradients`: what the backward pass raised, and where.
    backward_error: str = ""


class Runner(Protocol):
    def run(self, inputs: Inputs, request: Request) -> Run:
        """Raises a WorkerError if the call raises, crashes or hangs."""
        ...

    def discard_process(self) -> None:
        """Its memory may be corrupt; the next run starts a new one."""
        ...
