"""The small language of rules' conditions and messages. It is interpreted node by node, never passed to `eval`."""

import ast
import contextlib
import operator
import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

from pytest_kernelpro.model import Value
from pytest_kernelpro.wording import duration, size, unknown_name

MAX_LENGTH, MAX_DEPTH = 2000, 30
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, group: item in group,
    ast.NotIn: lambda item, group: item not in group,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "abs": abs, "duration": duration, "size": size}
# `first(a, b)` is a, or b if a has no value. It lets a rule use counters where there are any.
_FIRST = "first"
_STRUCTURE = (
    ast.BoolOp,
    ast.BinOp,
    ast.UnaryOp,
    ast.Compare,
    ast.IfExp,
    ast.Tuple,
    ast.List,
    ast.And,
    ast.Or,
    ast.Load,
)
_FIELD = re.compile(r"\{([^{}:]+)(?::(\.\d[fg%]|,))?\}")


class NotEvaluated(Exception):
    """A metric that the expression needs was not collected, or the arithmetic has no answer."""


class Expression:
    """Raises ValueError, with the cause, for text that is not in the language."""

    def __init__(self, text: str, names: Collection[str]) -> None:
        self.text = " ".join(text.split())
        if len(self.text) > MAX_LENGTH:
            raise ValueError(f"the expression is longer than {MAX_LENGTH} characters")
        try:
            self._tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise ValueError(f"cannot read '{self.text[:80]}': {getattr(error, 'msg', 'nested too deeply')}") from None
        self.metrics: set[str] = set()
        self._check(self._tree, names, depth=0)

    @cached_property
    def needs(self) -> frozenset[str]:
        """The metrics without which it may have no value."""
        return frozenset(_needs(self._tree))

    def _check(self, node: ast.AST, names: Collection[str], depth: int) -> None:
        children = list(ast.iter_child_nodes(node))
        if depth > MAX_DEPTH:
            raise ValueError(f"the expression is nested more than {MAX_DEPTH} deep")
        if name := _metric_name(node):
            if name not in names:
                raise ValueError(unknown_name("metric", name, names).partition(" Valid:")[0])
            self.metrics.add(name)
            return
        if (
            isinstance(node, ast.Call)
            and _metric_name(node.func) in (*_FUNCTIONS, _FIRST)
            and node.args
            and not node.keywords
        ):
            children = list(node.args)
        elif not (
            isinstance(node, _STRUCTURE)
            or type(node) in _OPERATORS
            or (isinstance(node, ast.Constant) and isinstance(node.value, int | float | str))
        ):
            raise ValueError(f"'{ast.unparse(node) or type(node).__name__}' is not allowed in '{self.text[:80]}'")
        for child in children:
            self._check(child, names, depth + 1)

    def __call__(self, metrics: Mapping[str, Value]) -> Any:
        try:
            return _evaluate(self._tree, metrics)
        except KeyError as missing:
            raise NotEvaluated(f"{missing.args[0]} was not collected") from None
        except (TypeError, ValueError, ArithmeticError) as error:
            raise NotEvaluated(f"'{self.text[:80]}' has no value: {error}") from None

    def holds(self, metrics: Mapping[str, Value]) -> bool | None:
        """None if it was not evaluated."""
        try:
            return bool(self(metrics))
        except NotEvaluated:
            return None


def _metric_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _needs(node: ast.AST) -> set[str]:
    if name := _metric_name(node):
        return {name}
    children: list[ast.AST] = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):
        children = list(node.args[-1:] if _metric_name(node.func) == _FIRST else node.args)
    return set().union(*map(_needs, children))


def _evaluate(node: ast.expr, metrics: Mapping[str, Value]) -> Any:
    def value(child: ast.expr) -> Any:
        return _evaluate(child, metrics)

    match node:
        case ast.Constant():
            return node.value
        case ast.BoolOp():
            return (all if isinstance(node.op, ast.And) else any)(map(value, node.values))
        case ast.BinOp():  # on floats, so that no rule can build a huge string or integer
            return _OPERATORS[type(node.op)](float(value(node.left)), float(value(node.right)))
        case ast.UnaryOp():
            return _OPERATORS[type(node.op)](value(node.operand))
        case ast.Compare():
            sides = [value(side) for side in (node.left, *node.comparators)]
            return all(_OPERATORS[type(op)](*sides[at : at + 2]) for at, op in enumerate(node.ops))
        case ast.IfExp():
            return value(node.body if value(node.test) else node.orelse)
        case ast.Tuple() | ast.List():
            return tuple(map(value, node.elts))
        case ast.Call() if _metric_name(node.func) == _FIRST:
            for choice in node.args[:-1]:
                with contextlib.suppress(KeyError):
                    return value(choice)
            return value(node.args[-1])
        case ast.Call():
            return _FUNCTIONS[str(_metric_name(node.func))](*map(value, node.args))
    return metrics[str(_metric_name(node))]


class Template:
    """Text with `{expression}` or `{expression:.1f}` in it."""

    def __init__(self, text: str, names: Collection[str]) -> None:
        self.text = " ".join(text.split())
        self._fields = {field[1]: Expression(field[1], names) for field in _FIELD.finditer(self.text)}
        self.metrics: set[str] = set().union(*(field.metrics for field in self._fields.values()))

    def __call__(self, metrics: Mapping[str, Value]) -> str:
        def fill(field: re.Match[str]) -> str:
            try:
                return format(self._fields[field[1]](metrics), field[2] or "")
            except (NotEvaluated, ValueError, TypeError):
                return "?"

        return _FIELD.sub(fill, self.text)
