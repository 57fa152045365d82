"""From what ran, and the marker's options, to the kernels that are gated."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.capture.recorder import Sighting
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.metrics import default_traits, is_gpu
from pytest_kernelpro.model import Evidence, Kernel, Reading
from pytest_kernelpro.target import Target
from pytest_kernelpro.targets import elf, names, reader
from pytest_kernelpro.targets.nvidia import ptx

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


def loaded_libraries(project: Project) -> list[Path]:
    """The project's own shared libraries that this process has loaded."""
    mapped = dict.fromkeys(re.findall(r" (/.*\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE))
    return [Path(path) for path in mapped if project.relative(path)]


class Inspector:
    def __init__(
        self, project: Project, globs: Sequence[str], arches: Sequence[str], cubin_of: Callable[[str], bytes | None]
    ) -> None:
        self._project, self._globs, self._arches, self._cubin_of = project, globs, arches, cubin_of

    def inspect(self, ran: Sequence[Sighting], binaries: Sequence[Path], *, scoped: bool) -> Inspection:
        found = Inspection()
        chosen = self._choose(ran, scoped)
        if self._globs and not chosen and not binaries:
            binaries = loaded_libraries(self._project)
        built = [sighting for path in binaries for sighting in self._from_file(path, found)]
        in_files = {sighting.symbol for sighting in built}
        chosen = [*built, *(sighting for sighting in chosen if sighting.symbol not in in_files)]
        if self._globs and not chosen and not found.gaps and not found.without_code:
            seen = sorted({names.qualified_name(sighting.symbol) for sighting in ran})
            found.gaps.append(f"no kernel matches kernels={list(self._globs)}; seen: {', '.join(seen[:8]) or 'none'}")
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            readings = list(pool.map(self._read, chosen)) if len(chosen) > 1 else list(map(self._read, chosen))
        for sighting, reading in zip(chosen, readings, strict=True):
            name = self.name_of(sighting)
            if isinstance(reading, str):
                found.gaps.append(f"{names.qualified_name(sighting.symbol)} was not read: {reading}")
                found.unread.add(name)
                continue
            found.kernels.append(Kernel(name, sighting.arch, sighting.origin, reading, sighting.signature))
            if sighting.origin in ("cuda", "cpu") and (code := sighting.code or self._cubin_of(sighting.symbol)):
                found.compilers |= elf.compilers_of(code)
            if sighting.alternatives:
                found.alternatives.setdefault((name, sighting.arch), []).append(self._alternatives(sighting))
        found.kernels = _with_groups_merged(found.kernels)
        return found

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

    def _wanted(self, symbol: str) -> bool:
        return not self._globs or names.matches(symbol, self._globs)

    def _from_file(self, path: Path, found: Inspection) -> list[Sighting]:
        shown = self._project.relative(path) or str(path)
        try:
            built = elf.open_built_file(path)
            if not built.is_cuda:
                symbols = built.functions if self._globs else built.exported
                return [Sighting(symbol, "cpu", built.cpu_arch, path) for symbol in symbols if self._wanted(symbol)]
            found.has_cuda_binaries = True
            cubins = [(elf.cubin_arch(cubin), cubin, elf.cubin_functions(cubin)) for cubin in built.cubins]
        except NotChecked as gap:
            found.gaps.append(str(gap))
            found.unread.add("*")
            return []
        # Newest last, as the driver prefers the closest architecture.
        cubins = sorted((row for row in cubins if row[2]), key=lambda row: Target(row[0]).number)
        available = list(dict.fromkeys(arch for arch, _, _ in cubins))
        sightings = {}
        for arch in self._arches or available:
            usable = [row for row in cubins if elf.runs_on(row[0], arch)]
            if not usable:
                found.without_code.append((shown, arch, ", ".join(available) or "PTX only"))
            for _, cubin, functions in usable:
                for symbol, (_, is_kernel) in functions.items():
                    if is_kernel and self._wanted(symbol):
                        sightings[symbol, arch] = Sighting(symbol, "cuda", arch, cubin)
        return list(sightings.values())

    def _read(self, sighting: Sighting) -> Reading | str:
        """The reading, or why there is none."""
        code = sighting.code or self._cubin_of(sighting.symbol)
        try:
            if code is None:
                raise NotChecked("its module was loaded while another profiler held CUPTI")
            if isinstance(code, Path):
                reading = reader.read_cpu_function(code, sighting.symbol, sighting.arch)
            else:
                reading = reader.read_cubin(code, sighting.symbol, tiled=sighting.origin in ("triton", "inductor"))
        except NotChecked as gap:
            return str(gap)
        evidence = {
            topic: Evidence(seen.text, self._project.localise(ptx.true_location(seen, sighting.ptx), sighting.file))
            for topic, seen in reading.evidence.items()
        }
        return dataclasses.replace(reading, evidence=evidence)

    def _alternatives(self, sighting: Sighting) -> Callable[[], Iterator[Reading]]:
        def readings() -> Iterator[Reading]:
            for cubin in sighting.alternatives() if sighting.alternatives else ():
                if isinstance(reading := self._read(dataclasses.replace(sighting, code=cubin)), Reading):
                    yield reading

        return readings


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
            }
            traits["spills"] = max((str(reading.traits["spills"]) for reading in readings), key=_SPILL_ORDER.index)
    evidence = {topic: seen for reading in readings for topic, seen in reading.evidence.items()}
    return Reading(
        traits, evidence, max((reading.instruction_mix for reading in readings), key=lambda m: sum(m.values()))
    )
