"""What a test's launches show beyond their machine code: grids, compiles for each size, copies, and graph breaks."""

import gc
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_kernelpro.model import Evidence, Location, Reading, Value
from pytest_kernelpro.target import LaunchShape

# What a new value of an argument causes.
Effect = Literal["shared", "tuned", "compiled"]
Sizes = Mapping[str, tuple[int, Effect]]
# A smaller copy takes about as long as a launch.
LARGE_COPY_BYTES = 4 << 20
# A copy counts if it is of this share of a launch's tensors.
_LEAST_SHARE = 1 / 16
# Fewer values than this may be a few chosen variants.
_MANY_VALUES = 4


@dataclass(frozen=True)
class _Copy:
    size_bytes: int
    location: Location | None
    storage: "weakref.ref[Any]"


@dataclass
class _Call:
    # By kernel: the size of its tensors.
    data_bytes: dict[str, int] = field(default_factory=dict)
    copies: list[_Copy] = field(default_factory=list)


class Habits:
    def __init__(self) -> None:
        # By build: its largest launch.
        self.shapes: dict[str, LaunchShape] = {}
        self._values: dict[str, dict[tuple[str, Effect], set[int]]] = {}
        self._calls: list[_Call] = []
        self._entry: object = None
        self._pieces: set[tuple[str, str]] = set()
        self._eager: list[Location] = []

    def launched(self, key: str, kernel: str, shape: LaunchShape, sizes: Sizes) -> None:
        launches = (self.shapes.get(key, shape), shape)
        self.shapes[key] = max(launches, key=lambda each: (each.data_bytes or 0, each.blocks * each.threads))
        for name, (value, effect) in sizes.items():
            self._values.setdefault(kernel, {}).setdefault((name, effect), set()).add(value)

    def _call(self, entry: object) -> _Call:
        if entry is not self._entry or not self._calls:
            self._entry = entry
            self._calls.append(_Call())
        return self._calls[-1]

    def launched_in(self, entry: object, kernel: str, shape: LaunchShape) -> None:
        """`entry` is the same for all that one call of the project's code does."""
        self._call(entry).data_bytes[kernel] = shape.data_bytes or 0

    def copied_in(self, entry: object, storage: Any, location: Location | None) -> None:
        self._call(entry).copies.append(_Copy(storage.nbytes(), location, weakref.ref(storage)))

    def graph_ran(self, file: str, function: str) -> None:
        self._pieces.add((file, function))

    def fell_to_eager(self, location: Location) -> None:
        self._eager.append(location)

    def end(self) -> None:
        """The last call's frame holds its tensors."""
        self._entry = None

    def of_kernel(self, kernel: str) -> Reading:
        """The same for each of its builds, launched or not."""
        traits: dict[str, Value] = {}
        evidence = {}
        if kernel in self._values:
            traits["sizes"], evidence["sizes"] = _on_new_sizes(self._values[kernel])
        if found := [
            _that_matter(call.copies, call.data_bytes[kernel]) for call in self._calls if kernel in call.data_bytes
        ]:
            copies = max(found, key=len)
            traits["copies"] = len(copies)
            evidence |= {"copies": Evidence("", copies[0].location)} if copies else {}
        return Reading(traits, evidence)

    def of_compiled_code(self) -> Reading:
        if not self._pieces:
            return Reading({})
        evidence = {"gave_up_compiling": Evidence("", self._eager[0])} if self._eager else {}
        return Reading({"graphs": len(self._pieces), "gave_up_compiling": bool(self._eager)}, evidence)


def is_large_copy(size_bytes: int, launch_bytes: int) -> bool:
    return size_bytes >= max(LARGE_COPY_BYTES, _LEAST_SHARE * launch_bytes)


def _that_matter(copies: list[_Copy], data_bytes: int) -> list[_Copy]:
    """One that outlives the test fills a cache, which an earlier test may have filled on another day."""
    copies = [copy for copy in copies if is_large_copy(copy.size_bytes, data_bytes)]
    if any(copy.storage() is not None for copy in copies):
        gc.collect()
    return [copy for copy in copies if copy.storage() is None]


def _on_new_sizes(values: Mapping[tuple[str, Effect], set[int]]) -> tuple[str, Evidence]:
    """Of the arguments that vary most. Powers of two are tiles or buckets, of which there are few."""
    most = max(map(len, values.values()))
    varied = {
        effect: name
        for (name, effect), seen in values.items()
        if len(seen) == most >= _MANY_VALUES and any(value & (value - 1) for value in seen)
    }
    for effect in ("compiled", "tuned", "shared"):
        if effect in varied:
            return effect, Evidence(f"{most} values of {varied[effect]}")
    return "none", Evidence("")
