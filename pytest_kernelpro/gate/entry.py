"""What a baseline holds, whatever the format of its file."""

import base64
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pytest_kernelpro.metrics import LAUNCH_TRAITS
from pytest_kernelpro.model import CallLaunches, Kernel, Origin, Value

# In the toolchain of CPU code: which functions of a built file were listed. The first release wrote none.
READER, READER_VERSION = "reader", "2"
# In place of an architecture: a merge has left two versions of the test's entry, or only part of one.
UNSETTLED = "unsettled"
# Every baseline knows these, and format 1 knows no others.
FIRST_TRAITS = frozenset(
    (
        *("tensor_cores", "mma_sites", "scalar_dot", "load_bits", "store_bits", "async_copies", "async_sites"),
        *("tile_copies", "wide_loops", "narrow_loops", "serialised_mma", "spills", "helpers", "fp64", "debug_build"),
        *("vector_bits", "vector_loops", "scalar_loops", "scalar_reduction", "loop_calls", "vector_loads"),
        *("float_bits", "launches", "host_syncs", "transfers"),
    )
)


@dataclass(frozen=True)
class Form:
    # Without those that the release which recorded it did not read.
    traits: dict[str, Value]
    signature: dict[str, Any] | None = None


@dataclass(frozen=True)
class Recorded:
    """One kernel: how many ways it was compiled, and the distinct forms among them."""

    origin: Origin
    builds: int
    forms: tuple[Form, ...]


@dataclass(frozen=True)
class Entry:
    """One test on one architecture."""

    kernels: dict[str, Recorded] = field(default_factory=dict)
    calls: dict[str, dict[str, Value]] = field(default_factory=dict)
    toolchain: dict[str, str] = field(default_factory=dict)
    # What was not compared when it was recorded, as `gaps.as_stored` gives it.
    gaps: tuple[str, ...] = ()
    # A digest of the values of its parameters.
    case: str = ""
    # Whether only --kernelpro-all watches it.
    unmarked: bool = False

    @property
    def has_code(self) -> bool:
        return bool(self.kernels or self.calls)


# By test, then by architecture.
Baseline = dict[str, dict[str, Entry]]


def entry_of(kernels: Iterable[Kernel], calls: Iterable[CallLaunches], toolchain: dict[str, str]) -> Entry:
    recorded: dict[str, Recorded] = {}
    for kernel in kernels:
        before = recorded.get(kernel.name, Recorded(kernel.origin, 0, ()))
        form = Form(kernel.reading.traits, kernel.signature)
        forms = before.forms if form in before.forms else (*before.forms, form)
        recorded[kernel.name] = Recorded(kernel.origin, before.builds + 1, forms)
    return Entry(recorded, {call.name: call.reading.traits for call in calls}, toolchain)


def with_launch_traits(now: Recorded, earlier: Recorded | None) -> Recorded:
    """Each form keeps those that it had, with the same signature."""

    def kept(form: Form) -> Form:
        before = (each for each in (earlier.forms if earlier else ()) if each.signature == form.signature)
        traits = {name: value for each in before for name, value in each.traits.items() if name in LAUNCH_TRAITS}
        return Form(form.traits | traits, form.signature)

    return Recorded(now.origin, now.builds, tuple(map(kept, now.forms)))


def digest(value: object) -> str:
    """Of a JSON value, in letters and digits."""
    text = json.dumps(value, sort_keys=True)
    return base64.b32encode(hashlib.sha256(text.encode()).digest()).decode().lower().rstrip("=")
