"""Answering a test's questions about values that no kernel computed, as if the kernels had been right."""

import math
from collections.abc import Callable
from types import FrameType
from typing import Any

from pytest_kernelpro.capture.stand_in.checks import Wish, wish_of
from pytest_kernelpro.capture.stand_in.marks import UNKNOWN, set_mark, tensors_among
from pytest_kernelpro.capture.stand_in.progress import Progress
from pytest_kernelpro.capture.stand_in.skipped_work import LARGE_ELEMENTS, set_bytes
from pytest_kernelpro.capture.stand_in.unknown_values import unknown
from pytest_kernelpro.capture.tensors import is_plain

_VERDICTS = ("allclose", "equal", "__bool__", "is_nonzero", "__contains__")
_NUMBERS = ("item", "tolist", "__float__", "__int__", "__index__", "numpy", "__array__")
READS = frozenset((*_VERDICTS, *_NUMBERS))
_HEALTHY = {"isnan": False, "isinf": False, "isposinf": False, "isneginf": False, "isfinite": True, "isclose": True}
_AS_IF_EQUAL = {"sub": 0, "__sub__": 0, "eq": True, "__eq__": True, "ne": False, "__ne__": False}
INSPECTIONS = frozenset((*_HEALTHY, *_AS_IF_EQUAL))


def answer(progress: Progress, name: str, args: tuple[Any, ...], value: Any, caller: FrameType) -> Any:
    """In place of `value`, which one of the READS gave."""
    tensors = tensors_among(args[:2])
    is_unknown = progress.is_unknown(tensors)
    progress.values_read |= progress.gpu_used
    if not (is_unknown or progress.values_unknown):
        return value
    wish = wish_of(caller)
    # Marks do not follow values everywhere, so a check itself passes on any. Other code gets what is known as it is.
    if not is_unknown and not (wish and wish.is_direct):
        return value
    if name == "equal" and len({tensor.shape for tensor in tensors}) > 1:
        return value
    if name in _VERDICTS or isinstance(value, bool):
        if wish is None:
            progress.steered(caller)
        return wish.truth if wish and wish.truth is not None else value or name in ("allclose", "equal")
    if is_unknown:
        return _number(name, value, wish, caller, progress.steered)
    return unknown(value, lambda _: None) if name == "item" else value


def _number(name: str, value: Any, wish: Wish | None, caller: FrameType, steered: Callable[[FrameType], None]) -> Any:
    if name in ("numpy", "__array__"):
        from pytest_kernelpro.capture.stand_in.unknown_arrays import UnknownArray

        steered(caller)
        return value.view(UnknownArray)
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    # An integer may be a size as well as checked. A float from item() tells when it is compared; float() cannot.
    is_harmless = (wish is not None or name != "__float__") if isinstance(first, float) else wish and wish.is_direct
    if not is_harmless:
        steered(caller)
    if name in ("item", "tolist"):
        return unknown(value, steered)
    wanted = wish.number if wish and name != "__index__" else None
    if name == "__float__":
        return float(wanted) if wanted is not None else value if math.isfinite(value) else 0.0
    return value if wanted is None else math.ceil(wanted)


def as_if_right(progress: Progress, name: str, args: tuple[Any, ...], result: Any) -> None:
    """After one of the INSPECTIONS: unknown values are finite, and equal to whatever they are set against."""
    operands = tensors_among(args[:2])
    if not is_plain(result) or not progress.is_unknown(operands):
        return
    if name in _AS_IF_EQUAL and (len(operands) < 2 or operands[0].shape != operands[1].shape):
        return
    value = (_HEALTHY | _AS_IF_EQUAL)[name]
    if value or result.numel() < LARGE_ELEMENTS:  # a large result is blank already
        set_bytes(result, int(value))
    set_mark([result], UNKNOWN)
