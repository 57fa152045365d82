"""Knowing a test's case by the values of its parameters, since an id such as `dtype0` only gives their position."""

import enum
import functools
import logging
import re
import types
from collections.abc import Mapping
from pathlib import PurePath

import torch

from pytest_kernelpro.gate.entry import digest

_log = logging.getLogger(__name__)
# It only has to tell the cases of one function apart.
_LENGTH = 4
_DEPTH, _MOST_ITEMS = 4, 64


def case_digest(parameters: Mapping[str, object]) -> str:
    """Empty for a test with no parameters."""
    described = {name: _described(value, _DEPTH) for name, value in parameters.items()}
    return digest(described)[:_LENGTH] if parameters else ""


def _described(value: object, depth: int) -> object:
    try:
        return [type(value).__name__, _contents(value, depth) if depth else None]
    except Exception:  # the user's own `__repr__` or `__getattr__`
        _log.debug("a parameter cannot be described", exc_info=True)
        return type(value).__name__


def _contents(value: object, depth: int) -> object:
    """Leaves out what differs between runs and machines: addresses, folders, and the elements of tensors."""
    inner = functools.partial(_described, depth=depth - 1)
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), list(value.shape), value.is_contiguous()]
    if isinstance(value, enum.Enum | PurePath):
        return value.name
    if isinstance(value, Mapping):
        return sorted(repr([inner(key), inner(item)]) for key, item in list(value.items())[:_MOST_ITEMS])
    if isinstance(value, list | tuple):
        return list(map(inner, value[:_MOST_ITEMS]))
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(item)) for item in value)
    if isinstance(value, functools.partial):
        return [inner(value.func), inner(value.args), inner(value.keywords)]
    if isinstance(value, types.FunctionType) and (value.__name__ == "<lambda>" or value.__closure__):
        code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        constants = [each for each in code.co_consts if not isinstance(each, types.CodeType)]
        return [value.__name__, code.co_names, *map(inner, [*constants, *cells, *(value.__defaults__ or ())])]
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    if type(value).__repr__ is object.__repr__ or hasattr(value, "__dataclass_fields__"):
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        return {name: inner(getattr(value, name, None)) for name in names if not name.startswith("_")}
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
