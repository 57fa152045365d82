"""Checks that libraries offer, made to pass on unknown values. Shapes and types are known, and still count."""

import functools
import math
import sys
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest
import torch

from pytest_kernelpro.capture.import_hooks import when_imported
from pytest_kernelpro.capture.stand_in.checks import UNITTEST_CHECKS
from pytest_kernelpro.capture.stand_in.progress import Progress
from pytest_kernelpro.capture.stand_in.stops import is_for_want_of_a_gpu
from pytest_kernelpro.capture.stand_in.unknown_values import UnknownNumber, passing_truth
from pytest_kernelpro.wording import exception_line

_NUMPY_CHECKS = ("assert_allclose", "assert_array_equal", "assert_almost_equal", "assert_array_almost_equal")
Check = Callable[..., Any]


def install(progress: Progress) -> None:
    def wrap(owner: object, wrapper: Callable[[Progress, Check], Check], *names: str) -> None:
        for name in names:
            if check := getattr(owner, name, None):
                setattr(owner, name, functools.wraps(check)(wrapper(progress, check)))

    wrap(torch.testing, _lenient, "assert_close", "assert_allclose")
    wrap(math, _lenient, "isclose")
    wrap(unittest.TestCase, _lenient_method, *UNITTEST_CHECKS)
    wrap(unittest.TestCase, _stopping_alone, "subTest")
    wrap(getattr(pytest, "Subtests", None), _stopping_alone, "test")
    when_imported("numpy", lambda: wrap(sys.modules["numpy"], _lenient, "allclose", "array_equal"))
    when_imported("numpy.testing", lambda: wrap(sys.modules["numpy.testing"], _lenient, *_NUMPY_CHECKS))


def _lenient(progress: Progress, check: Check) -> Check:
    def lenient(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        shapes = {tensor.shape for tensor in args[:2] if isinstance(tensor, torch.Tensor)}
        if not progress.values_unknown or len(shapes) > 1:
            progress.values_read |= progress.gpu_used and len(shapes) <= 1
            return check(*args, **kwargs)
        if check.__name__.startswith("assert"):
            return None
        truth = passing_truth(sys._getframe(1))
        return check(*args, **kwargs) if truth is None and check.__name__ == "isclose" else truth is not False

    return lenient


def _lenient_method(progress: Progress, check: Check) -> Check:
    def lenient(case: unittest.TestCase, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        unknown = any(isinstance(value, torch.Tensor | UnknownNumber) for value in args[:2])
        if not (progress.values_unknown and unknown):
            check(case, *args, **kwargs)

    return lenient


def _stopping_alone(progress: Progress, subtest: Check) -> Check:
    """A subtest that stops for want of a GPU is a gap in its test, as the test's own stop would be."""

    @contextmanager
    def stopping_alone(*args: Any, **kwargs: Any) -> Iterator[None]:
        __tracebackhide__ = True
        with subtest(*args, **kwargs):
            try:
                yield
            except (KeyboardInterrupt, pytest.skip.Exception, unittest.SkipTest):
                raise
            except BaseException as error:
                if not is_for_want_of_a_gpu(progress, error, native_launches=False):
                    raise
                progress.gaps.append(f"with no GPU a subtest stopped early: {exception_line(error, 120)}")

    return stopping_alone
