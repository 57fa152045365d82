"""Reading source for what a line wants of a value: which answer lets the test go on."""

import ast
import functools
import linecache
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FrameType

from pytest_kernelpro.capture.stand_in.callers import users_frame

_UNITTEST_COMPARISONS: dict[str, type[ast.cmpop]] = {
    "assertEqual": ast.Eq,
    "assertNotEqual": ast.NotEq,
    "assertAlmostEqual": ast.Eq,
    "assertLess": ast.Lt,
    "assertLessEqual": ast.LtE,
    "assertGreater": ast.Gt,
    "assertGreaterEqual": ast.GtE,
}
UNITTEST_CHECKS = ["assertTrue", "assertFalse", *_UNITTEST_COMPARISONS]
_HUGE = 1e30
_Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Wish:
    # None where the line wants some things true and others false.
    truth: bool | None
    # For `float()` and `int()`, whose results cannot be made to pass a comparison later.
    number: float | None = None
    # Whether the line is the check itself, and does not only feed one.
    is_direct: bool = True
    # Whether the line decides what its function returns, so that `truth` is for a caller that wants True.
    is_returned: bool = False


def _leaves(test: ast.expr, truth: bool) -> Iterator[tuple[ast.expr, bool]]:
    """The parts of a condition, each with the truth that gives the whole this one."""
    match test:
        case ast.UnaryOp(op=ast.Not()):
            yield from _leaves(test.operand, not truth)
        case ast.BoolOp():
            for value in test.values:
                yield from _leaves(value, truth)
        case ast.Compare(ops=[op], comparators=[ast.Constant(value=bool() as constant)]):
            yield from _leaves(test.left, truth == (constant == isinstance(op, ast.Is | ast.Eq)))
        case ast.Call(func=ast.Name(id="all" | "any"), args=[ast.GeneratorExp() | ast.ListComp() as each]):
            yield from _leaves(each.elt, truth)
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            pass
        case _:
            yield test, truth


def _number(leaf: ast.expr, truth: bool) -> float | None:
    if not isinstance(leaf, ast.Compare):
        return None
    op, is_mirrored = leaf.ops[0], isinstance(leaf.left, ast.Constant)
    other = leaf.left if is_mirrored else leaf.comparators[0]
    bound = other.value if isinstance(other, ast.Constant) and isinstance(other.value, int | float) else None
    if isinstance(op, ast.Eq | ast.NotEq):
        return (bound or 0.0) + (isinstance(op, ast.Eq) != truth)
    if isinstance(op, ast.Lt | ast.LtE) == (truth != is_mirrored):
        return 0.0
    return _HUGE if bound is None else math.nextafter(bound, math.inf)


def _wish(test: ast.expr, truth: bool) -> Wish:
    leaves = list(_leaves(test, truth))
    truths, numbers = {wanted for _, wanted in leaves}, (_number(*leaf) for leaf in leaves)
    return Wish(truths.pop() if len(truths) == 1 else None, next((n for n in numbers if n is not None), None))


def _fails(block: list[ast.stmt]) -> bool:
    match block[-1:]:
        case [ast.Raise() | ast.Assert(test=ast.Constant(value=False))]:
            return True
        case [ast.Expr(value=ast.Call(func=ast.Attribute(attr="fail")))]:
            return True
    return False


def _returned_constant(block: list[ast.stmt]) -> bool | None:
    match block[-1]:
        case ast.Return(
            value=ast.Constant(value=bool() as truth) | ast.Tuple(elts=[ast.Constant(bool() as truth), *_])
        ):
            return truth
    return None


def _checked(node: ast.AST) -> tuple[ast.expr, bool] | None:
    """A check's condition, and the truth that passes."""
    match node:
        case ast.Assert():
            return node.test, True
        case ast.If() if _fails(node.body) != _fails(node.orelse):
            return node.test, _fails(node.orelse)
        case ast.Call(func=ast.Attribute(attr="assertTrue" | "assertFalse" as name), args=[first, *_]):
            return first, name == "assertTrue"
        case ast.Call(func=ast.Attribute(attr=name), args=[first, second, *_]) if name in _UNITTEST_COMPARISONS:
            return ast.copy_location(ast.Compare(first, [_UNITTEST_COMPARISONS[name]()], [second]), node), True
    return None


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, _Scope):
            yield child
            yield from _own_nodes(child)


def _wishes_in(scope: _Scope) -> Iterator[tuple[ast.AST, ast.expr, Wish]]:
    """From the last line up, so that an assignment meets the checks that follow it."""
    of_names: dict[str, Wish] = {}
    for node in reversed(list(_own_nodes(scope))):
        match node:
            case _ if checked := _checked(node):
                (test, truth), kind = checked, Wish(None)
            case ast.If() if (returned := _returned_constant(node.body)) is not None:
                test, truth, kind = node.test, returned, Wish(None, is_direct=False, is_returned=True)
            case ast.Return(value=ast.expr() as test):
                truth, kind = True, Wish(None, is_direct=False, is_returned=True)
            case ast.Assign(targets=[ast.Name(id=name)], value=test) if name in of_names:
                kind = of_names[name]
                truth = kind.truth is not False
            case _:
                continue
        if not kind.is_direct and any(isinstance(each, ast.IfExp) for each in ast.walk(test)):
            continue  # the value may only choose what is checked
        wish = _wish(test, truth)
        yield node, test, replace(kind, truth=wish.truth, number=kind.number if wish.number is None else wish.number)
        for leaf, wanted in _leaves(test, truth):
            number = _number(leaf, wanted)
            for name in (each.id for each in ast.walk(leaf) if isinstance(each, ast.Name)):
                of_names[name] = Wish(wanted, kind.number if number is None else number, False, kind.is_returned)


@functools.lru_cache(maxsize=256)
def _wishes(file: str) -> dict[int, Wish]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return {}
    return {
        line: wish
        for scope in ast.walk(tree)
        if isinstance(scope, _Scope)
        for node, test, wish in _wishes_in(scope)
        for line in range(getattr(node, "lineno", test.lineno), (test.end_lineno or test.lineno) + 1)
    }


def wish_of(frame: FrameType) -> Wish | None:
    """None unless what the frame is working out ends in a check, here or in its callers."""
    frame = users_frame(frame)
    wish = _wishes(frame.f_code.co_filename).get(frame.f_lineno)
    if wish is None or not wish.is_returned:
        return wish
    outer = wish_of(frame.f_back) if frame.f_back else None
    if outer is None:
        return None
    truth = None if wish.truth is None or outer.truth is None else wish.truth == outer.truth
    return Wish(truth, outer.number if wish.number is None else wish.number, is_direct=False)
