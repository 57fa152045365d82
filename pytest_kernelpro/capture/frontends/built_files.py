"""The frontend for shared libraries, object files and cubins, which are read whole."""

from pathlib import Path

from pytest_kernelpro.capture.frontends.frontend import Frontend, Sighting, Wanted
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.target import Target
from pytest_kernelpro.targets import elf, names


class BuiltFiles(Frontend):
    def find(self, wanted: Wanted) -> list[Sighting]:
        return [
            sighting
            for path in wanted.files
            for sighting in _in_file(path, wanted)
            if not wanted.globs or names.matches(sighting.symbol, wanted.globs)
        ]


def _in_file(path: Path, wanted: Wanted) -> list[Sighting]:
    try:
        built = elf.open_built_file(path)
        if not built.is_cuda:
            symbols = built.functions if wanted.globs else built.exported
            return [Sighting(symbol, "cpu", built.cpu_arch, path) for symbol in symbols]
        wanted.has_cuda_binaries = True
        cubins = [(elf.cubin_arch(cubin), cubin, elf.cubin_functions(cubin)) for cubin in built.cubins]
    except NotChecked as gap:
        wanted.gaps.append(str(gap))
        return []
    # Newest last, as the driver prefers the closest architecture.
    cubins = sorted((row for row in cubins if row[2]), key=lambda row: Target(row[0]).number)
    available = list(dict.fromkeys(arch for arch, _, _ in cubins))
    sightings = {}
    for arch in wanted.arches or available:
        usable = [row for row in cubins if elf.runs_on(row[0], arch)]
        if not usable:
            wanted.without_code.append((wanted.shown(path), arch, ", ".join(available) or "PTX only"))
        for _, cubin, functions in usable:
            for symbol, (_, is_kernel) in functions.items():
                if is_kernel:
                    sightings[symbol, arch] = Sighting(symbol, "cuda", arch, cubin)
    return list(sightings.values())
