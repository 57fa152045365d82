"""Opening built files: which architecture they are for, and which kernels and cubins they hold."""

import functools
import hashlib
import io
import re
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_kernelpro import tools
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.target import Target
from pytest_kernelpro.targets import names

_CUDA_ENTRY = 0x10
_LIBRARY_BYTES = 512 << 10
_FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
# A 64-bit ELF header whose machine is EM_CUDA.
_CUBIN_HEADER = re.compile(rb"\x7fELF\x02\x01\x01.{11}\xbe\x00.{44}", re.DOTALL)
_FATBIN_SECTIONS = (".nv_fatbin", "__nv_relfatbin")
_COMPILER_STAMPS = {
    "gcc": rb"GCC: \([^)]*\) (\d[\d.]*)",
    "clang": rb"clang version (\d[\d.]*)",
    "nvcc": rb"Cuda compilation tools, release [\d.]+, V(\d[\d.]*)",
}
# The second is an ifunc, such as a function with target_clones.
_FUNCTION_TYPES = ("STT_FUNC", "STT_LOOS")
# The version and encodings that every linker writes: a count, then pairs of 32-bit offsets.
_UNWIND_INDEX = bytes((1, 0x1B, 0x03, 0x3B))
_CPU_ARCHES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}


@dataclass(frozen=True)
class BuiltFile:
    is_cuda: bool
    cubins: tuple[bytes, ...] = ()
    cpu_arch: str = ""
    exported: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Any]:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        yield ELFFile(io.BytesIO(data))
    except (ELFError, struct.error) as error:
        raise NotChecked(f"{name} is not a readable ELF file: {error}") from None


def cubin_arch(cubin: bytes) -> str:
    abi_version, flags = cubin[8], struct.unpack_from("<I", cubin, 48)[0]
    return Target.nvidia((flags >> 8 if abi_version >= 8 else flags) & 0xFF).name


@functools.lru_cache(maxsize=8)
def compilers_of(code: bytes | Path) -> dict[str, str]:
    data = code.read_bytes() if isinstance(code, Path) else code
    return {name: match[1].decode() for name, stamp in _COMPILER_STAMPS.items() if (match := re.search(stamp, data))}


def code_digest(code: bytes | Path) -> str:
    """Of the instructions and their constants, without names and line tables."""
    return _code_digest(code.read_bytes() if isinstance(code, Path) else code)


@functools.lru_cache(maxsize=32)
def _code_digest(data: bytes) -> str:
    if len(data) > _LIBRARY_BYTES:  # not built from the candidate's text, and slow to take apart
        return hashlib.sha256(data).hexdigest()
    with _opened(data, "compiled code") as elf:
        sections = (s for s in elf.iter_sections() if s.name.startswith((".text", ".rodata", ".nv.constant")))
        return hashlib.sha256(b"".join(section.data() for section in sections)).hexdigest()


def runs_on(built_for: str, target: str) -> bool:
    return Target(target).runs(Target(built_for))


def cubin_functions(cubin: bytes) -> dict[str, tuple[int, bool]]:
    """Each function that has a section of its own: its index in the symbol table, and whether it is a kernel."""
    with _opened(cubin, "a cubin") as elf:
        table = elf.get_section_by_name(".symtab")
        if table is None:
            return {}
        rows, strings = table.data(), table.stringtable.data()
    functions = {}
    # Library cubins hold many thousands of symbols, which pyelftools would take seconds to build one by one.
    for index, (name_at, info, other, section, _, _) in enumerate(struct.iter_unpack("<IBBHQQ", rows)):
        if info & 0xF == 2 and section:
            name = strings[name_at : strings.index(b"\0", name_at)].decode()
            if not name.startswith("$"):
                functions[name] = index, bool(other & _CUDA_ENTRY)
    return functions


def open_built_file(path: Path) -> BuiltFile:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise NotChecked(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(_FATBIN_MAGIC):
        return BuiltFile(is_cuda=True, cubins=_extract_cubins(data))
    with _opened(data, str(path)) as elf:
        if elf["e_machine"] == "EM_CUDA":
            return BuiltFile(is_cuda=True, cubins=(data,))
        if fatbins := [section.data() for name in _FATBIN_SECTIONS if (section := elf.get_section_by_name(name))]:
            return BuiltFile(is_cuda=True, cubins=_extract_cubins(fatbins[0]))
        if elf["e_machine"] not in _CPU_ARCHES:
            raise NotChecked(f"{path} is built for {elf['e_machine']}; only x86-64 and AArch64 can be read")
        symbols = _cpu_symbols(elf)
        exported = [s for s in symbols if s["st_info"]["bind"] == "STB_GLOBAL" and s.name not in ("_init", "_fini")]
        exported += _instantiations(elf, symbols)
        return BuiltFile(
            is_cuda=False,
            cpu_arch=_CPU_ARCHES[elf["e_machine"]],
            exported=tuple(symbol.name for symbol in exported),
            functions=tuple(symbol.name for symbol in symbols if "." not in symbol.name),
        )


def _cpu_symbols(elf: Any) -> list[Any]:
    table = elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")
    return [
        symbol
        for symbol in (table.iter_symbols() if table else ())
        if symbol["st_info"]["type"] in _FUNCTION_TYPES and symbol["st_size"] and symbol["st_shndx"] != "SHN_UNDEF"
    ]


def _instantiations(elf: Any, symbols: list[Any]) -> list[Any]:
    """Templates that were instantiated for other files. Those that this file calls are read with their callers."""
    weak = [s for s in symbols if s["st_info"]["bind"] == "STB_WEAK" and _is_users_template(s.name)]
    used: set[str] = set()
    for section in elf.iter_sections("SHT_RELA") if weak else ():
        table = elf.get_section(section["sh_link"])
        indices = {info >> 32 for _, info, _ in struct.iter_unpack("<QQq", section.data())} - {0}
        used.update(table.get_symbol(index).name for index in indices)
    return [symbol for symbol in weak if symbol.name not in used]


def _is_users_template(symbol: str) -> bool:
    is_template = "." not in symbol and "<" in names.demangle(symbol).partition("(")[0]
    return is_template and not names.qualified_name(symbol).startswith(("std::", "__"))


def cpu_layout(data: bytes) -> tuple[frozenset[int], list[list[str]]]:
    """What objdump does not print: where a stripped file's functions start, and which names share one function."""
    with _opened(data, "a built file") as elf:
        places: dict[tuple[int, int], list[str]] = {}
        for symbol in _cpu_symbols(elf):
            places.setdefault((symbol["st_shndx"], symbol["st_value"]), []).append(symbol.name)
        starts: frozenset[int] = frozenset()
        index = None if elf.get_section_by_name(".symtab") else elf.get_section_by_name(".eh_frame_hdr")
        if index and (table := index.data()).startswith(_UNWIND_INDEX):
            starts = frozenset(index["sh_addr"] + offset for offset, _ in struct.iter_unpack("<ii", table[12:]))
        return starts, [group for group in places.values() if len(group) > 1]


def embedded_cubins(data: bytes) -> tuple[bytes, ...]:
    """Those in a compiler's own container: in fatbins, or else bare."""
    if _FATBIN_MAGIC + b"\1\0" in data:
        return _extract_cubins(data)
    cubins = []
    for header in _CUBIN_HEADER.finditer(data):
        programs, sections, program_size, program_count, section_size, section_count = struct.unpack_from(
            "<QQ6xHHHH", data, header.start() + 32
        )
        length = max(programs + program_size * program_count, sections + section_size * section_count)
        cubins.append(data[header.start() : header.start() + length])
    return tuple(cubins)


def _extract_cubins(fatbins: bytes) -> tuple[bytes, ...]:
    """One container at a time: given a whole library, cuobjdump writes cubins of the same name over each other."""
    cubins: list[bytes] = []
    start = fatbins.find(_FATBIN_MAGIC)
    while 0 <= start <= len(fatbins) - 16:
        header_size, size = struct.unpack_from("<HQ", fatbins, start + 6)
        end = start + max(header_size + size, 16)
        with tempfile.TemporaryDirectory(prefix="kernelpro-") as name:
            folder = Path(name)
            (folder / "code.fatbin").write_bytes(fatbins[start:end])
            tools.run("cuobjdump", "-xelf", "all", "code.fatbin", cwd=folder)
            cubins += [cubin.read_bytes() for cubin in sorted(folder.glob("*.cubin"))]
        start = fatbins.find(_FATBIN_MAGIC, end)
    return tuple(cubins)
