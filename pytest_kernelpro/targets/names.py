"""Kernel names: demangling, and matching the `kernels` option."""

import ctypes
import functools
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

# CuTe DSL adds its arguments' types and layouts to a kernel's name, and those change with harmless edits.
_CUTE_KERNEL = re.compile(
    r"kernel_cutlass_(\w+?)(?:_(?:object_at|tensor(?:ptr|\d)|ptr[a-z]+\d|Tiled[A-Z]|CopyAtom)\w*|(?:_\d+)+)"
)


@functools.cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL("libstdc++.so.6")


@functools.cache
def demangle(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return symbol
    function = _runtime()["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    pointer = function(symbol.encode(), None, None, None)
    if not pointer:
        return symbol
    name = ctypes.string_at(pointer).decode()
    _runtime().free(ctypes.c_void_p(pointer))
    return name


def qualified_name(symbol: str) -> str:
    """`ns::gemm` from `void ns::gemm<64, half>(half const*)`."""
    if cute := _CUTE_KERNEL.fullmatch(symbol):
        return cute[1]
    name = demangle(symbol).replace("(anonymous namespace)::", "")
    while (shorter := re.sub(r"<[^<>]*>", "", name)) != name:
        name = shorter
    return name.partition("(")[0].rpartition(" ")[2] or symbol


def matches(symbol: str, globs: Iterable[str]) -> bool:
    qualified = qualified_name(symbol)
    names = (demangle(symbol), qualified, qualified.rpartition("::")[2])
    return any(fnmatchcase(name, glob) for glob in globs for name in names)
