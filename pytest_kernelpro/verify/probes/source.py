"""What the original's source says about calls that it was written for, and which of its lines no call has reached."""

import ast
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# These compute no result, and some leave no trace when they run.
_IDLE = (ast.Raise, ast.Assert, ast.Pass, ast.Global, ast.Nonlocal, ast.ClassDef, *_FUNCTIONS)


class Source:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._trees: dict[str, ast.Module] = {}
        self._reached: dict[str, set[int]] = defaultdict(set)

    def take_in(self, lines: Mapping[str, list[int]]) -> bool:
        """Whether any of them is new."""
        is_new = any(not self._reached[file].issuperset(numbers) for file, numbers in lines.items())
        for file, numbers in lines.items():
            self._reached[file].update(numbers)
            if file not in self._trees:
                with contextlib.suppress(OSError, SyntaxError):  # the test may have generated it
                    self._trees[file] = ast.parse((self._root / file).read_bytes())
        return is_new

    def unreached(self) -> dict[str, list[int]]:
        """By file, the first line of each block that never ran, in the functions that did."""
        found = {file: sorted(self._unreached_in(tree, self._reached[file])) for file, tree in self._trees.items()}
        return {file: lines for file, lines in found.items() if lines}

    def _unreached_in(self, tree: ast.Module, reached: set[int]) -> Iterator[int]:
        def has_run(statement: ast.stmt) -> bool:
            return not reached.isdisjoint(range(statement.lineno, (statement.end_lineno or statement.lineno) + 1))

        def blocks_left_out(body: list[ast.stmt]) -> Iterator[int]:
            working = [statement for statement in body if not _is_idle(statement)]
            first = next((statement for statement in working if not has_run(statement)), None)
            if first and not isinstance(body[-1], ast.Raise):
                yield first.lineno
            for statement in filter(has_run, working):
                for holder in (statement, *getattr(statement, "cases", ())):
                    yield from blocks_left_out(getattr(holder, "body", []))
                    yield from blocks_left_out(getattr(holder, "orelse", []))

        for function in (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)):
            if any(has_run(statement) for statement in function.body if not _is_idle(statement)):
                yield from blocks_left_out(function.body)

    def compared_with(self, name: str, value: object) -> list[object]:
        """Constants that a variable of this name is compared with, and strings that are listed beside its value."""
        found: list[object] = []
        for subject, constants in self._constants().items():
            is_listed = isinstance(value, str) and value in constants
            if is_listed or subject.rpartition(".")[2].lstrip("_") == name.lstrip("_"):
                found += constants
        return [each for each in dict.fromkeys(found) if each != value and each is not None]

    def _constants(self) -> dict[str, list[object]]:
        groups: dict[str, list[object]] = defaultdict(list)
        for node in (node for tree in self._trees.values() for node in ast.walk(tree)):
            if isinstance(node, ast.Compare):
                groups[ast.unparse(node.left)] += _literals(*node.comparators)
            elif isinstance(node, ast.Match):
                values = (each for each in ast.walk(node) if isinstance(each, ast.MatchValue))
                groups[ast.unparse(node.subject)] += _literals(*(each.value for each in values))
            elif isinstance(node, ast.Dict | ast.Tuple | ast.List | ast.Set):
                groups[str(id(node))] += _literals(*filter(None, node.keys if isinstance(node, ast.Dict) else [node]))
        return groups

    def turns_on(self, keyword: str) -> bool:
        """Whether a line that has run passes True by that name."""
        return any(
            isinstance(node, ast.keyword)
            and ast.unparse(node) == f"{keyword}=True"
            and node.lineno in self._reached[file]
            for file, tree in self._trees.items()
            for node in ast.walk(tree)
        )

    def mentions(self, *names: str) -> bool:
        nodes = (node for tree in self._trees.values() for node in ast.walk(tree))
        return any(getattr(node, "attr", getattr(node, "id", None)) in names for node in nodes)


def _is_idle(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return (
        is_docstring or isinstance(statement, _IDLE) or (isinstance(statement, ast.AnnAssign) and not statement.value)
    )


def _literals(*nodes: ast.expr) -> Iterator[object]:
    for node in nodes:
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            yield from _literals(*node.elts)
        elif isinstance(node, ast.Constant | ast.UnaryOp):
            with contextlib.suppress(ValueError):
                if type(value := ast.literal_eval(node)) in (int, float, str):
                    yield value
