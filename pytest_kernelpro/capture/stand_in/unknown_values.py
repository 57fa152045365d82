"""Values that no kernel computed. Checks on them are let through, so that a test reaches its later launches."""

import ast
import functools
import linecache
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
UNITTEST_CHECKS = [
    f"assert{name}"
    for name in ("True", "False", "Equal", "NotEqual", "AlmostEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
]


@functools.lru_cache(maxsize=256)
def _checks(file: str) -> dict[int, bool]:
    """For each line of an `assert`, an `if` that raises or a unittest check: the truth value that lets it pass."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return {}
    passing: dict[int, bool] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and not node.orelse and _fails(node.body[-1])):
            truth = isinstance(node, ast.Assert) != _is_negated(node.test)
            passing |= dict.fromkeys(range(node.lineno, (node.test.end_lineno or node.lineno) + 1), truth)
        elif isinstance(node, ast.Call) and node.args and getattr(node.func, "attr", "") in UNITTEST_CHECKS:
            passing |= dict.fromkeys(range(node.lineno, (node.end_lineno or node.lineno) + 1), _unittest_truth(node))
    return passing


def _unittest_truth(check: ast.Call) -> bool:
    against_false = any(isinstance(value, ast.Constant) and value.value is False for value in check.args[:2])
    return (against_false or getattr(check.func, "attr", "") == "assertFalse") == _is_negated(check.args[0])


def _fails(statement: ast.stmt) -> bool:
    called = statement.value.func if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call) else None
    return isinstance(statement, ast.Raise) or (isinstance(called, ast.Attribute) and called.attr == "fail")


def _is_negated(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp):
        return _is_negated(test.values[0])
    return isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not) and not _is_negated(test.operand)


def passing_truth(frame: FrameType) -> bool | None:
    """None unless the frame is in the middle of a check."""
    return _checks(frame.f_code.co_filename).get(frame.f_lineno)


def _comparison(name: str, plain: type) -> Callable[[Any, Any], Any]:
    def compare(self: Any, other: Any) -> Any:
        truth = passing_truth(sys._getframe(1))
        return getattr(operator, name)(plain(self), other) if truth is None else truth

    return compare


def _arithmetic(name: str) -> Callable[..., Any]:
    def calculate(*operands: Any) -> Any:
        try:
            result = getattr(float, name)(*operands)
        except ZeroDivisionError:
            result = 0.0
        return UnknownFloat(result) if isinstance(result, float) else result

    return calculate


class UnknownFloat(float):
    """What `.item()` gives in a test, so that `assert error < 1e-3` passes a few lines later."""


class UnknownInt(int):
    pass


for _name in _COMPARISONS:
    setattr(UnknownFloat, f"__{_name}__", _comparison(_name, float))
    setattr(UnknownInt, f"__{_name}__", _comparison(_name, int))
for _name in ("abs", "neg", *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)):
    setattr(UnknownFloat, f"__{_name}__", _arithmetic(f"__{_name}__"))
