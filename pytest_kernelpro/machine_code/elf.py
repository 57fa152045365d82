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

_CUDA_ENTRY = 0x10
_LIBRARY_BYTES = 512 << 10
_FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
_FATBIN_SECTIONS = (".nv_fatbin", "__nv_relfatbin")
_COMPILER_STAMPS = {
    "gcc": rb"GCC: \([^)]*\) (\d[\d.]*)",
    "clang": rb"clang version (\d[\d.]*)",
    "nvcc": rb"Cuda compilation tools, release [\d.]+, V(\d[\d.]*)",
}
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
    return f"sm_{(flags >> 8 if abi_version >= 8 else flags) & 0xFF}"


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
    """A cubin runs on later GPUs of its own major version."""
    built, wanted = int(built_for.removeprefix("sm_")), int(target.removeprefix("sm_"))
    return built // 10 == wanted // 10 and built <= wanted


def cubin_functions(cubin: bytes) -> dict[str, tuple[int, bool]]:
    """Each function that has a section of its own: its index in the symbol table, and whether it is a kernel."""
    with _opened(cubin, "a cubin") as elf:
        table = elf.get_section_by_name(".symtab")
        if table is None:
            return {}
        rows, names = table.data(), table.stringtable.data()
    functions = {}
    # Library cubins hold many thousands of symbols, which pyelftools would take seconds to build one by one.
    for index, (name_at, info, other, section, _, _) in enumerate(struct.iter_unpack("<IBBHQQ", rows)):
        if info & 0xF == 2 and section:
            name = names[name_at : names.index(b"\0", name_at)].decode()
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
        table = elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")
        symbols = [
            symbol
            for symbol in (table.iter_symbols() if table else ())
            if symbol["st_info"]["type"] == "STT_FUNC" and symbol["st_size"] and symbol["st_shndx"] != "SHN_UNDEF"
        ]
        exported = [s for s in symbols if s["st_info"]["bind"] == "STB_GLOBAL" and s.name not in ("_init", "_fini")]
        return BuiltFile(
            is_cuda=False,
            cpu_arch=_CPU_ARCHES[elf["e_machine"]],
            exported=tuple(symbol.name for symbol in exported),
            functions=tuple(symbol.name for symbol in symbols if "." not in symbol.name),
        )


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
