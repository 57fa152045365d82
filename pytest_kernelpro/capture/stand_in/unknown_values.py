"""Numbers that no kernel computed. Checks on them are let through, so that a test reaches its later launches."""

import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from pytest_kernelpro.capture.stand_in.checks import UNITTEST_CHECKS as UNITTEST_CHECKS
from pytest_kernelpro.capture.stand_in.checks import wish_of

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")


def passing_truth(frame: FrameType) -> bool | None:
    """None unless the frame is in the middle of a check."""
    wish = wish_of(frame)
    return wish.truth if wish else None


class UnknownNumber:
    # Told of each comparison that is no check.
    on_steering: Callable[[FrameType], None] = staticmethod(lambda _: None)


class UnknownFloat(UnknownNumber, float):
    """What `.item()` gives, so that `assert error < 1e-3` passes a few lines later."""


class UnknownInt(UnknownNumber, int):
    pass


def _comparison(name: str, plain: type) -> Callable[[Any, Any], Any]:
    def compare(self: UnknownNumber, other: Any) -> Any:
        if (wish := wish_of(sys._getframe(1))) is None:
            self.on_steering(sys._getframe(1))
        return getattr(operator, name)(plain(self), other) if wish is None or wish.truth is None else wish.truth

    return compare


def _arithmetic(name: str, plain: type) -> Callable[..., Any]:
    def calculate(self: UnknownNumber, *operands: Any) -> Any:
        try:
            result = getattr(plain, name)(self, *operands)
            if result is NotImplemented:  # an integer with a float
                result = getattr(float, name)(float(self), *operands)  # type: ignore[arg-type]
        except ZeroDivisionError:
            result = 0.0
        return unknown(result, self.on_steering)

    return calculate


def unknown(value: Any, on_steering: Callable[[FrameType], None]) -> Any:
    """The same number or nested list, with each number made an unknown one."""
    if isinstance(value, list):
        return [unknown(item, on_steering) for item in value]
    if not isinstance(value, int | float):
        return value
    number = UnknownInt(value) if isinstance(value, int) else UnknownFloat(value if value == value else 0.0)
    number.on_steering = on_steering
    return number


for _kind, _plain in ((UnknownFloat, float), (UnknownInt, int)):
    for _name in _COMPARISONS:
        setattr(_kind, f"__{_name}__", _comparison(_name, _plain))
    for _name in ("abs", "neg", *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)):
        setattr(_kind, f"__{_name}__", _arithmetic(f"__{_name}__", _plain))
