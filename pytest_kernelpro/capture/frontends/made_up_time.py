"""A time for code that only prints it."""

from collections.abc import Callable
from typing import Any, NoReturn

from pytest_kernelpro.errors import NeedsTimings


def _stays_made_up(name: str) -> Callable[..., Any]:
    def operate(time: float, other: Any) -> Any:
        result = getattr(float, name)(time, other)
        return result if result is NotImplemented else MadeUpTime(result)

    return operate


class MadeUpTime(float):
    """Picking a winner takes a comparison, so no tuner can keep one that it chose by these."""

    def __lt__(self, other: object) -> NoReturn:
        raise NeedsTimings("the library compares times, and might keep a made-up winner")

    __le__ = __gt__ = __ge__ = __lt__
    __add__, __radd__, __sub__, __rsub__ = map(_stays_made_up, ("__add__", "__radd__", "__sub__", "__rsub__"))
    __mul__, __rmul__ = map(_stays_made_up, ("__mul__", "__rmul__"))
    __truediv__, __rtruediv__ = map(_stays_made_up, ("__truediv__", "__rtruediv__"))
