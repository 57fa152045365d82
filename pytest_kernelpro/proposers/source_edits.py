"""Small edits to Python source that leave the rest of the file exactly as it is."""

import ast
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_kernelpro.patch import split_lines, with_line_ends_of, without_mark


def parse(text: str) -> ast.Module:
    return ast.parse(without_mark(text))


def function_at(text: str, line: int) -> ast.FunctionDef | None:
    """The line is that of its `def` or of a decorator."""
    functions = (node for node in ast.walk(parse(text)) if isinstance(node, ast.FunctionDef))
    return next((f for f in functions if line in (f.lineno, *(d.lineno for d in f.decorator_list))), None)


@dataclass
class Edits:
    original: str
    _changes: list[tuple[int, int, str]] = field(default_factory=list)
    _new_names: set[tuple[int, str]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._lines = split_lines(without_mark(self.original))
        self._starts = [len(self.original) - len(without_mark(self.original))]
        for line in self._lines:
            self._starts.append(self._starts[-1] + len(line))

    def _offset(self, line: int, column: int) -> int:
        """Python counts columns in bytes of UTF-8."""
        return self._starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())

    def _span(self, node: ast.expr | ast.stmt | ast.keyword | ast.arg) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno or 0, node.end_col_offset or 0)

    def text_of(self, node: ast.expr) -> str:
        return self.original[slice(*self._span(node))]

    def indent_of(self, node: ast.expr | ast.stmt | ast.keyword) -> str:
        line = self._lines[node.lineno - 1]
        return line[: len(line) - len(line.lstrip())]

    def replace(self, node: ast.expr | ast.arg, text: str) -> None:
        self._changes.append((*self._span(node), text))

    def surround(self, node: ast.expr, before: str, after: str) -> None:
        start, end = self._span(node)
        self._changes += [(start, start, before), (end, end, after)]

    def remove_item(self, item: ast.keyword, following: ast.expr | ast.keyword) -> None:
        self._changes.append((self._span(item)[0], self._span(following)[0], ""))

    def starts_line(self, node: ast.expr | ast.stmt | ast.keyword) -> bool:
        return len(self.indent_of(node)) == node.col_offset

    def new_name(self, wanted: str, scope: ast.AST) -> str:
        """One that neither the scope nor an earlier edit of it uses."""
        taken, line = set(re.findall(r"\w+", ast.unparse(scope))), getattr(scope, "lineno", 0)
        options = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
        name = next(name for name in options if name not in taken and (line, name) not in self._new_names)
        self._new_names.add((line, name))
        return name

    def add_import(self, module: str) -> None:
        tree = parse(self.original)
        imports = [s for s in tree.body if isinstance(s, ast.Import | ast.ImportFrom)]
        if (0, module) not in self._new_names and f"import {module}" not in map(ast.unparse, imports):
            self._new_names.add((0, module))
            first = next((s for s in imports if getattr(s, "module", "") != "__future__"), None)
            self.insert_before(first or tree.body[len(imports) + bool(ast.get_docstring(tree))], [f"import {module}"])

    def append_item(self, last: ast.expr | ast.keyword, text: str) -> None:
        """After the last argument or element; on a line of its own if that one has."""
        alone = self.starts_line(last)
        end = self._span(last)[1]
        self._changes.append((end, end, f",\n{self.indent_of(last)}{text}" if alone else f", {text}"))

    def insert_before(self, statement: ast.stmt, lines: list[str], *, above_comments: bool = False) -> None:
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        while above_comments and first > 1 and self._lines[first - 2].lstrip().startswith("#"):
            first -= 1
        self.insert_at_line(first, [line and self.indent_of(statement) + line for line in lines])

    def insert_at_line(self, number: int, lines: list[str]) -> None:
        start = self._starts[number - 1]
        self._changes.append((start, start, "".join(f"{line}\n" for line in lines)))

    def result(self) -> str:
        text = self.original
        # From the end, so that earlier offsets stay right; changes at one place keep the order that they were made in.
        for start, end, new in sorted(self._changes, key=lambda change: change[:2])[::-1]:
            text = text[:start] + with_line_ends_of(self.original, new) + text[end:]
        return text


class Draft(dict[str, Edits]):
    """The edits of one patch, by path."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources

    def __missing__(self, path: str) -> Edits:
        return self.setdefault(path, Edits(self._sources[path]))

    def results(self) -> dict[str, str]:
        return {path: edits.result() for path, edits in self.items()}
