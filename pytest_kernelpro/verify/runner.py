"""What the judge asks of a process that runs a kernel, and what it gets back."""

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
]

# Bytes that unwritten memory is filled with: NaN in every floating type, and a large finite number.
POISONS = (0xFF, 0x47)


@dataclass(frozen=True)
class Request:
    function: Literal["kernel", "reference", "compiled"] = "kernel"
    seed: int = 0
    clock: Clock = "device"
    # Fills new allocations and the memory around the inputs, and has them checked afterwards.
    poison: int | None = None
    # Turns the floating inputs, and the function's own float32 casts and constants, into float64.
    precise: bool = False
    gradients: bool = False
    measure_memory: bool = False
    trace: Literal["no", "fingerprint", "read"] = "no"
    # Keeps the outputs alive until the next call even when memory is short, to see whether it reuses them.
    keep_outputs: bool = False
    # Turns autograd on, even in a test that has it off.
    tracked: bool = False
    # There is room for a large call's memory to stay mapped until the next, which saves most of a call's cost.
    has_room: bool = False
    # On the wall clock, the call is the first of this many in a row, each on other values. The time is their mean.
    burst: int = 1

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


class Runner(Protocol):
    def run(self, inputs: Inputs, request: Request) -> Run:
        """Raises a WorkerError if the call raises, crashes or hangs."""
        ...

    def discard_process(self) -> None:
        """Its memory may be corrupt; the next run starts a new one."""
        ...
