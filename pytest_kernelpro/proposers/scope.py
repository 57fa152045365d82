"""What can be told from a function's source about its variables: where they are set, and what surely runs first."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

Located = ast.expr | ast.stmt
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def start_of(node: Located | ast.keyword) -> tuple[int, int]:
    return node.lineno, node.col_offset


def end_of(node: Located | ast.keyword) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def contains(outer: Located, inner: Located) -> bool:
    return start_of(outer) <= start_of(inner) and end_of(inner) <= end_of(outer)


def loads(node: ast.AST) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)]


def names_read(node: ast.AST) -> set[str]:
    return {name.id for name in loads(node)}


def names_set(node: ast.AST) -> set[str]:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load)}
    return names | {each.name for each in ast.walk(node) if isinstance(each, _FUNCTIONS)}


def always_evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of a statement or an expression that no condition can skip."""
    yield node
    if isinstance(node, ast.If | ast.IfExp | ast.While):
        yield from always_evaluated(node.test)
    elif isinstance(node, ast.BoolOp):
        yield from always_evaluated(node.values[0])
    elif isinstance(node, _SIMPLE) or not isinstance(node, (ast.stmt, ast.Lambda, *_COMPREHENSIONS)):
        for child in ast.iter_child_nodes(node):
            yield from always_evaluated(child)


@dataclass(frozen=True)
class Binding:
    names: frozenset[str]
    value: Located


def bindings(statement: ast.stmt) -> list[Binding]:
    """What it sets whenever it runs. `a, b = x, y` is two bindings."""
    if isinstance(statement, _FUNCTIONS):
        return [Binding(frozenset([statement.name]), statement)]
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign) or statement.value is None:
        return []
    pairs: list[tuple[ast.expr, Located]] = []
    value = statement.value
    for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            pairs += zip(target.elts, value.elts, strict=True)
        else:
            pairs.append((target, value))
    # `options["key"] = value` changes `options`.
    return [Binding(frozenset(names_set(target) or names_read(target)), value) for target, value in pairs]


def replaced_by(statement: ast.stmt) -> set[str]:
    """The names whose earlier values are surely gone after it."""
    if isinstance(statement, _FUNCTIONS):
        return {statement.name}
    is_plain = bindings(statement) and not isinstance(statement, ast.AugAssign)
    return (
        {name for binding in bindings(statement) for name in binding.names} & names_set(statement)
        if is_plain
        else set()
    )


class Scope:
    """The innermost function around a node, or else the module."""

    def __init__(self, tree: ast.Module, inner: Located) -> None:
        functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS) and contains(node, inner)]
        self.node: ast.Module | ast.FunctionDef | ast.AsyncFunctionDef = functions[-1] if functions else tree
        own = ast.walk(functions[-1].args) if functions else ()
        self.parameters = {argument.arg for argument in own if isinstance(argument, ast.arg)}
        # A closure's variables differ from call to call as its own do.
        outer = functions[0] if functions else tree
        arguments = {node.arg for node in ast.walk(outer) if isinstance(node, ast.arg)} if functions else set()
        self.variables = arguments.union(*map(names_set, outer.body))

    def _blocks_around(self, inner: Located) -> Iterator[tuple[list[ast.stmt], int]]:
        for node in ast.walk(self.node):
            for field in ("body", "orelse", "finalbody"):
                if isinstance(block := getattr(node, field, None), list):
                    yield from ((block, at) for at, statement in enumerate(block) if contains(statement, inner))

    def statement_of(self, inner: Located) -> ast.stmt:
        *_, (block, at) = self._blocks_around(inner)
        return block[at]

    def before(self, inner: Located) -> list[ast.stmt]:
        """The statements that have run to their end whenever it is reached, in order."""
        return [statement for block, at in self._blocks_around(inner) for statement in block[:at]]

    def stores(self, name: str) -> list[ast.Name]:
        names = (node for node in ast.walk(self.node) if isinstance(node, ast.Name))
        return [node for node in names if node.id == name and not isinstance(node.ctx, ast.Load)]

    def is_bound(self, name: str, statement: ast.stmt) -> bool:
        if name in self.parameters or not self.stores(name):
            return True
        return any(_surely_sets(earlier, name) for earlier in self.before(statement))

    def stays(self, name: str, first: ast.stmt, last: ast.stmt) -> bool:
        """Whether it holds at `last` what it held at `first`, also on a later turn of a loop between them."""
        around = (block[at] for block, at in self._blocks_around(last))
        loops = [s for s in around if isinstance(s, ast.For | ast.While) and not contains(s, first)]
        end = end_of(loops[0]) if loops else start_of(last)
        return not any(start_of(first) <= start_of(store) < end for store in self.stores(name))


def _surely_sets(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.If):
        return all(any(_surely_sets(s, name) for s in branch) for branch in (statement.body, statement.orelse))
    return name in replaced_by(statement)
