"""Running the disassemblers, with each reading cached by the content that it came from."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path

from pytest_kernelpro import tools
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.metrics import SASS_TRAITS
from pytest_kernelpro.model import Reading
from pytest_kernelpro.storage import cache_folder, write_atomically
from pytest_kernelpro.target import Target
from pytest_kernelpro.targets.amd.amdgcn_traits import read_amdgcn
from pytest_kernelpro.targets.cpu import objdump
from pytest_kernelpro.targets.cpu.cpu_traits import read_cpu
from pytest_kernelpro.targets.elf import cpu_layout, cubin_functions
from pytest_kernelpro.targets.nvidia import ptx
from pytest_kernelpro.targets.nvidia.sass_traits import read_sass


@functools.cache
def _reader_version() -> bytes:
    """A change to any reader makes old cache entries unreachable."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))).digest()


@functools.lru_cache(maxsize=64)
def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _cached(content: bytes, label: str, read: Callable[[], Reading]) -> Reading:
    key = hashlib.sha256(_reader_version() + _digest(content) + label.encode()).hexdigest()
    path = cache_folder() / "readings" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        return from_json(Reading, json.loads(path.read_bytes()))
    reading = read()
    with contextlib.suppress(OSError):  # a read-only cache only costs time
        write_atomically(path, json.dumps(dataclasses.asdict(reading)))
    return reading


def disassemble_cubin(cubin: bytes, symbol: str) -> str:
    """The kernel and the device functions that it may call, with source lines."""
    functions = cubin_functions(cubin)
    if symbol not in functions:
        raise NotChecked(f"its cubin does not define {symbol}")
    wanted = [index for name, (index, is_kernel) in functions.items() if name == symbol or not is_kernel]
    with tempfile.NamedTemporaryFile(prefix="kernelpro-", suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return tools.run("nvdisasm", "-c", "-gi", "-ndf", "-fun", ",".join(map(str, wanted)), file.name)


def read_cubin(cubin: bytes, symbol: str, *, tiled: bool = False) -> Reading:
    def read() -> Reading:
        tf32 = ptx.multiplies_tf32(cubin, symbol)
        return read_sass(disassemble_cubin(cubin, symbol), symbol, tiled=tiled, tcgen05_tf32=tf32)

    return _cached(cubin, f"{symbol} {tiled}", read)


def read_gpu_code(code: bytes, symbol: str, arch: str, *, tiled: bool) -> Reading:
    """`code` is a cubin, or for AMD the compiler's assembly."""
    if Target(arch).vendor != "amd":
        return read_cubin(code, symbol, tiled=tiled)
    reading = _cached(code, symbol, lambda: read_amdgcn(code.decode(), symbol))
    return dataclasses.replace(reading, traits=SASS_TRAITS | dict(reading.traits))


def disassemble_cpu(path: Path, arch: str) -> str:
    native = "objdump" if arch == platform.machine() else f"{arch}-linux-gnu-objdump"
    if not tools.find(native) and tools.find("llvm-objdump"):
        return tools.run("llvm-objdump", "-d", "-r", "-l", "--no-show-raw-insn", path)
    return tools.run(native, "-d", "-r", "-l", "--inlines", "--no-show-raw-insn", path)


@functools.lru_cache(maxsize=4)
def _cpu_functions(path: Path, arch: str, _content: bytes) -> dict[str, objdump.Function]:
    starts, aliases = cpu_layout(path.read_bytes())
    functions = objdump.parse(disassemble_cpu(path, arch), starts)
    for group in aliases:
        if printed := next((name for name in group if name in functions), None):
            functions |= {name: objdump.Function(references={printed}) for name in group if name not in functions}
    return functions


def read_cpu_function(path: Path, symbol: str, arch: str) -> Reading:
    content = path.read_bytes()
    return _cached(content, symbol, lambda: read_cpu(_cpu_functions(path, arch, _digest(content)), symbol, arch))
