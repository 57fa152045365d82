"""From what ran, and the marker's options, to the kernels that are gated."""

import dataclasses
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_kernelpro.capture.frontends.frontend import Sample, Sighting, Wanted
from pytest_kernelpro.capture.frontends.generated_source import users_line
from pytest_kernelpro.capture.frontends.registry import frontends
from pytest_kernelpro.capture.habits import Habits
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.metrics import default_traits, is_gpu
from pytest_kernelpro.model import Evidence, Kernel, Reading
from pytest_kernelpro.target import Target
from pytest_kernelpro.targets import elf, names, reader
from pytest_kernelpro.targets.nvidia import latency, ptx
from pytest_kernelpro.wording import exception_line, size

_log = logging.getLogger(__name__)

# Kernels whose names and number are the compiler's or the library's business are gated together, as one.
GROUPS = {"library": "(library)", "inductor": "(inductor)"}
# PyTorch's elementwise and reduction kernels, which hold no matrix code and come in cubins of many megabytes.
_PLAIN_TORCH_KERNEL = "_ZN2at6native"
_SPILL_ORDER = ("none", "light", "moderate", "heavy")


@dataclass
class Inspection:
    kernels: list[Kernel] = field(default_factory=list)
    # What could not be read, and of which kernels.
    gaps: list[str] = field(default_factory=list)
    unread: set[str] = field(default_factory=set)
    # Built files with no code for an architecture: (file, architecture, what they do have).
    without_code: list[tuple[str, str, str]] = field(default_factory=list)
    has_cuda_binaries: bool = False
    compilers: dict[str, str] = field(default_factory=dict)
    alternatives: dict[tuple[str, str], list[Callable[[], Iterator[Reading]]]] = field(default_factory=dict)
    # Autotune configurations that did not run, but might on another day or another GPU.
    unpicked: list[Kernel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def gated(self) -> list[Kernel]:
        return [*self.kernels, *self.unpicked]


def loaded_libraries(project: Project) -> list[Path]:
    """The project's own shared libraries that this process has loaded."""
    mapped = dict.fromkeys(re.findall(r" (/.*\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE))
    return [Path(path) for path in mapped if project.relative(path)]


class Inspector:
    def __init__(
        self, project: Project, globs: Sequence[str], arches: Sequence[str], cubin_of: Callable[[str], bytes | None]
    ) -> None:
        self._project, self._globs, self._arches, self._cubin_of = project, globs, arches, cubin_of
        # By a kernel's name: the signatures that the baseline has of it.
        self.habits = Habits()
        self.recorded_signatures: Callable[[str], list[dict[str, Any]]] = lambda _: []

    def inspect(
        self,
        ran: Sequence[Sighting],
        binaries: Sequence[Path],
        *,
        scoped: bool,
        sampled: bool = False,
        called: Sequence[Path] = (),
    ) -> Inspection:
        """With `sampled`, also the configurations that autotuners did not pick."""
        chosen = self._choose(ran, scoped)
        if self._globs and not chosen and not binaries:
            binaries = list(dict.fromkeys([*loaded_libraries(self._project), *called]))
        wanted = Wanted(binaries, self._globs, self._arches, lambda path: self._project.relative(path) or str(path))
        wanted.called = called
        built = [sighting for frontend in frontends() for sighting in frontend.find(wanted)]
        found = Inspection(
            gaps=wanted.gaps,
            unread={"*"} if wanted.gaps else set(),
            without_code=wanted.without_code,
            has_cuda_binaries=wanted.has_cuda_binaries,
        )
        in_files = {sighting.symbol for sighting in built}
        chosen = [*built, *(sighting for sighting in chosen if sighting.symbol not in in_files)]
        if self._globs and not chosen and not found.gaps and not found.without_code:
            seen = sorted({names.qualified_name(sighting.symbol) for sighting in ran})
            found.gaps.append(f"no kernel matches kernels={list(self._globs)}; seen: {', '.join(seen[:8]) or 'none'}")
        samples = [_sample_of(sighting, found) if sampled else None for sighting in chosen]
        found.kernels = [
            self._with(kernel, self.habits.of_compiled_code()) if kernel.origin == "inductor" else kernel
            for kernel in _with_groups_merged(self._kernels(chosen, found))
        ]
        found.unpicked = self._kernels(_unpicked(chosen, samples), found)
        for sighting, sample in zip(chosen, samples, strict=True):
            self._note_toolchain(sighting, found)
            if sighting.alternatives:
                found.alternatives.setdefault((self.name_of(sighting), sighting.arch), []).append(
                    self._alternatives(sighting, sample)
                )
        return found

    def _kernels(self, sightings: Sequence[Sighting], found: Inspection) -> list[Kernel]:
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            readings = list(pool.map(self._read, sightings) if len(sightings) > 1 else map(self._read, sightings))
        kernels = []
        for sighting, reading in zip(sightings, readings, strict=True):
            name = self.name_of(sighting)
            if isinstance(reading, str):
                found.gaps.append(f"{names.qualified_name(sighting.symbol)} was not read: {reading}")
                found.unread.add(name)
            else:
                kernel = Kernel(name, sighting.arch, sighting.origin, reading, sighting.signature)
                kernels.append(self._with(kernel, self._as_launched(sighting, reading)))
        return kernels

    def _as_launched(self, sighting: Sighting, reading: Reading) -> Reading:
        key, target = sighting.key or sighting.symbol, Target(sighting.arch)
        card = target.card if target.vendor == "nvidia" else None
        habits = self.habits.of_kernel(sighting.symbol)
        if card and (shape := self.habits.shapes.get(key)):
            habits.traits["grid"] = latency.grid(reading.facts, shape, card)
            shared = f" and {size(shape.shared_bytes)} of shared memory" if shape.shared_bytes else ""
            habits.evidence["grid"] = Evidence(f"{shape.blocks:,} blocks of {shape.threads} threads{shared}")
        return habits

    def _with(self, kernel: Kernel, more: Reading) -> Kernel:
        old, localise = kernel.reading, self._project.localise
        evidence = {topic: Evidence(seen.text, localise(seen.location)) for topic, seen in more.evidence.items()}
        reading = dataclasses.replace(old, traits=old.traits | more.traits, evidence=old.evidence | evidence)
        return dataclasses.replace(kernel, reading=reading)

    def _note_toolchain(self, sighting: Sighting, found: Inspection) -> None:
        is_native = sighting.origin in ("cuda", "cpu", "extension") and self.name_of(sighting) not in found.unread
        if is_native and (code := sighting.code or self._cubin_of(sighting.symbol)):
            found.compilers |= elf.compilers_of(code)
        found.compilers |= sighting.toolchain

    def _choose(self, ran: Sequence[Sighting], scoped: bool) -> list[Sighting]:
        if self._globs:
            return [sighting for sighting in ran if names.matches(sighting.symbol, self._globs)]
        if scoped:
            return [sighting for sighting in ran if not sighting.symbol.startswith(_PLAIN_TORCH_KERNEL)]
        written = [sighting for sighting in ran if sighting.origin != "library"]
        # Where the project is installed rather than checked out, none of its code lies under the root.
        return [sighting for sighting in written if sighting.from_project] or written

    def name_of(self, sighting: Sighting) -> str:
        named = self._globs and sighting.origin != "inductor"
        return (
            GROUPS[sighting.origin]
            if sighting.origin in GROUPS and not named
            else names.qualified_name(sighting.symbol)
        )

    def _read(self, sighting: Sighting) -> Reading | str:
        """The reading, or why there is none."""
        code = sighting.code or self._cubin_of(sighting.symbol)
        try:
            if code is None:
                raise NotChecked("its module was loaded while another profiler held CUPTI")
            if isinstance(code, Path):
                reading = reader.read_cpu_function(code, sighting.symbol, sighting.arch)
            else:
                tiled = sighting.origin in ("triton", "inductor")
                reading = reader.read_gpu_code(code, sighting.symbol, sighting.arch, tiled=tiled)
        except NotChecked as gap:
            return str(gap)
        evidence = {
            topic: Evidence(
                seen.text, self._project.localise(users_line(ptx.true_location(seen, sighting.ptx)), sighting.file)
            )
            for topic, seen in reading.evidence.items()
        }
        return dataclasses.replace(reading, evidence=evidence)

    def _alternatives(self, sighting: Sighting, sample: Sample | None) -> Callable[[], Iterator[Reading]]:
        """Configurations that are not gated. They excuse a difference that comes of gating others than last time."""

        def cubins() -> Iterator[bytes]:
            if sample and any(build.key == sighting.key for build in sample.builds):
                return sample.rest(self.recorded_signatures(sighting.symbol))
            return sighting.alternatives() if sighting.alternatives else iter(())

        def readings() -> Iterator[Reading]:
            for cubin in cubins():
                if isinstance(reading := self._read(dataclasses.replace(sighting, code=cubin)), Reading):
                    yield reading

        return readings


def _sample_of(sighting: Sighting, found: Inspection) -> Sample | None:
    if sighting.sample is None:
        return None
    try:
        sample = sighting.sample()
    except Exception as error:  # the kernel's own pruning or heuristics, which ran without its tensors' values
        _log.debug("sampling configurations failed", exc_info=True)
        found.notes.append(f"{sighting.symbol}: only the configuration that ran is gated: {exception_line(error, 200)}")
        return None
    found.gaps += sample.gaps
    found.notes += filter(None, [sample.note])
    return sample


def _unpicked(launched: Sequence[Sighting], samples: Sequence[Sample | None]) -> list[Sighting]:
    builds = {build.key: build for sample in samples if sample for build in sample.builds}
    keys = {sighting.key for sighting in launched}
    return [Sighting.of(build) for key, build in builds.items() if key not in keys]


def _with_groups_merged(kernels: list[Kernel]) -> list[Kernel]:
    merged = [kernel for kernel in kernels if kernel.name not in GROUPS.values()]
    for name, arch in dict.fromkeys((kernel.name, kernel.arch) for kernel in kernels if kernel.name in GROUPS.values()):
        members = [kernel for kernel in kernels if (kernel.name, kernel.arch) == (name, arch)]
        merged.append(Kernel(name, arch, members[0].origin, _merge([member.reading for member in members], name, arch)))
    return merged


def _merge(readings: list[Reading], name: str, arch: str) -> Reading:
    def largest(trait: str) -> int:
        return max(int(reading.traits[trait]) for reading in readings)

    traits = dict(default_traits(arch))
    if not is_gpu(arch):
        traits |= {"vector_bits": largest("vector_bits"), "vector_loops": int(largest("vector_loops") > 0)}
    else:
        kinds = {kind for reading in readings for kind in str(reading.traits["tensor_cores"]).split(", ")} - {"none"}
        traits["tensor_cores"] = ", ".join(sorted(kinds)) or "none"
        traits["scalar_dot"] = "matrix" if any(r.traits["scalar_dot"] == "matrix" for r in readings) else "none"
        # A library's widths and spills follow its own choice of kernel for the size, which no user can mend.
        if name == GROUPS["inductor"]:
            traits |= {
                "load_bits": largest("load_bits"),
                "store_bits": largest("store_bits"),
                "fp64": bool(largest("fp64")),
                "generated_kernels": len(readings),
            }
            traits["spills"] = max((str(reading.traits["spills"]) for reading in readings), key=_SPILL_ORDER.index)
    evidence = {topic: seen for reading in readings for topic, seen in reading.evidence.items()}
    return Reading(
        traits, evidence, max((reading.instruction_mix for reading in readings), key=lambda m: sum(m.values()))
    )
