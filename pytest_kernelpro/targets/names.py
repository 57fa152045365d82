"""Kernel names: demangling, and matching the `kernels` option."""

import ctypes
import functools
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase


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
    name = demangle(symbol).replace("(anonymous namespace)::", "")
    while (shorter := re.sub(r"<[^<>]*>", "", name)) != name:
        name = shorter
    return name.partition("(")[0].rpartition(" ")[2] or symbol


def matches(symbol: str, globs: Iterable[str]) -> bool:
    qualified = qualified_name(symbol)
    names = (demangle(symbol), qualified, qualified.rpartition("::")[2])
    return any(fnmatchcase(name, glob) for glob in globs for name in names)
