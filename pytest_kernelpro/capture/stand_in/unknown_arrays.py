"""What `.numpy()` gives of values that no kernel computed."""

import sys
from typing import Any

import numpy as np

from pytest_kernelpro.capture.stand_in.checks import wish_of
from pytest_kernelpro.capture.stand_in.unknown_values import passing_truth, unknown

_AS_IF_EQUAL = {np.subtract: 0, np.equal: True, np.not_equal: False, np.isnan: False, np.isfinite: True}


class UnknownArray(np.ndarray[Any, Any]):
    """Whatever is worked out from one is one too, even a single number."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_plain, kwargs["out"]))
        with np.errstate(all="ignore"):
            result = getattr(ufunc, method)(*map(_plain, inputs), **kwargs)
        if not isinstance(result, np.ndarray | np.generic):
            return result
        result = np.asarray(result)
        if method == "__call__" and ufunc in _AS_IF_EQUAL:
            result.fill(_AS_IF_EQUAL[ufunc])
        return result.view(UnknownArray)

    def __bool__(self) -> bool:
        truth = passing_truth(sys._getframe(1))
        return bool(_plain(self)) if truth is None else truth

    def __float__(self) -> float:
        wish = wish_of(sys._getframe(1))
        return float(np.nan_to_num(_plain(self)) if wish is None or wish.number is None else wish.number)

    def item(self, *index: Any) -> Any:
        return unknown(_plain(self).item(*index), lambda _: None)

    def tolist(self) -> Any:
        return unknown(_plain(self).tolist(), lambda _: None)


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, UnknownArray) else value
