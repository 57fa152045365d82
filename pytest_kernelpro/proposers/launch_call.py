"""A launch's call in its source: which expression gives which argument, and what a guard before it can read."""

import ast
import re

from pytest_kernelpro.capture.frontends.launch_frame import call_ending_at
from pytest_kernelpro.capture.frontends.launch_site import LaunchSite, TensorVariable
from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.proposers.launch_guard import Visible
from pytest_kernelpro.proposers.scope import Scope, always_evaluated, bindings, names_read, names_set, start_of
from pytest_kernelpro.proposers.source_edits import Edits, parse

_PURE_CALLS = ("min", "max", "len", "int", "bool", "cdiv", "next_power_of_2", "size", "stride", "numel", "dim")
_TENSOR_ATTRIBUTES = ("shape", "stride", "numel", "device", "contiguous", "is_contiguous", "view", "is_cuda", "dim")
_ALLOCATION = re.compile(r"(torch\.|\w+\.new_)(empty|zeros|ones|full)\w*\(")
_SIZE = re.compile(r"\w+\.(shape(\[.*\])?|size\(.*\))")
_SAME_TENSOR = re.compile(r"(\w+)\.(view|reshape|contiguous|flatten|to)\(")


def is_pure(expression: ast.expr) -> bool:
    """Whether it can be evaluated once more to no effect."""
    calls = [ast.unparse(node.func) for node in ast.walk(expression) if isinstance(node, ast.Call)]
    return not names_set(expression) and all(call.rpartition(".")[2] in _PURE_CALLS for call in calls)


def _written(expression: ast.expr) -> str:
    """As an operand of a comparison."""
    text = ast.unparse(expression)
    text = text if '"' in text else text.replace("'", '"')
    return f"({text})" if isinstance(expression, ast.Compare | ast.BoolOp | ast.IfExp | ast.UnaryOp) else text


class LaunchCall:
    """Raises ProposerError if no statement can be put before the call, or if it may launch other kernels too."""

    def __init__(self, source: str, site: LaunchSite) -> None:
        tree, self.site = parse(source), site
        call = call_ending_at(tree, site.call_end) if site.call_end else _subscript_call_at(tree, site.line)
        if call is None:
            raise ProposerError(f"the launch of {site.kernel} was not found in {site.file}")
        self.node, self.scope = call, Scope(tree, call)
        self.statement = self.scope.statement_of(call)
        if call not in ast.iter_child_nodes(self.statement) or not self._can_precede(Edits(source)):
            raise ProposerError(f"the launch of {site.kernel} is not a statement of its own")
        if site.through_torch and not self._is_wrapped_launch():
            raise ProposerError(f"{site.kernel} is launched by PyTorch")
        self.unpacked = [word for word in call.keywords if word.arg is None]
        is_starred = any(isinstance(argument, ast.Starred) for argument in call.args)
        # In `launch(kernel, grid, x, y)`, the first two.
        leading = [] if is_starred else call.args[: max(0, len(call.args) - site.positional_count)]
        self.arguments = self._find_arguments()
        self.grid_parts = [call.func, *leading, *(word.value for word in call.keywords if word.arg == "grid")]
        kernel = next((part for part in leading if site.kernel in ast.unparse(part)), None)
        if not self._is_one_kernel(kernel or (leading[0] if leading else call.func)):
            raise ProposerError(f"the call that launches {site.kernel} may launch other kernels too")

    def _is_wrapped_launch(self) -> bool:
        """As against a call of an operator or of a compiled function, whose launch is PyTorch's own."""
        function = self.node.func
        values = (b.value for s in self.scope.before(function) for b in bindings(s) if ast.unparse(function) in b.names)
        return any(isinstance(each, ast.Subscript) for each in (function, *values))

    def _can_precede(self, edits: Edits) -> bool:
        return isinstance(self.statement, ast.Expr | ast.Assign | ast.Return) and edits.starts_line(self.statement)

    def _find_arguments(self) -> dict[str, ast.expr]:
        """Counted from the end, since a wrapper may take or add some at the start."""
        given, names = self.node.args, self.site.parameters[: self.site.positional_count]
        starred = [at for at, argument in enumerate(given) if isinstance(argument, ast.Starred)]
        found = {}
        if starred and isinstance(self.node.func, ast.Subscript):
            found = dict(zip(names, given[: starred[0]], strict=False))
        if not (starred and self.site.through_torch):
            found |= dict(zip(reversed(names), reversed(given[starred[-1] + 1 :] if starred else given), strict=False))
        return found | {word.arg: word.value for word in self.node.keywords if word.arg}

    def _is_one_kernel(self, node: ast.AST, *, has_grid: bool = True) -> bool:
        if isinstance(node, ast.Subscript):
            return has_grid and self._is_one_kernel(node.value, has_grid=False)
        if isinstance(node, ast.Attribute):
            return self._is_one_kernel(node.value, has_grid=False)
        if isinstance(node, ast.Call):  # `wrap_triton(kernel)`, `partial(kernel[grid], ...)`
            return bool(node.args) and self._is_one_kernel(node.args[0], has_grid=has_grid)
        if not isinstance(node, ast.Name):
            return isinstance(node, ast.FunctionDef)
        if node.id not in self.scope.variables:
            return True
        values = [b.value for s in self.scope.before(node) for b in bindings(s) if b.names == {node.id}]
        is_set_once = len(values) == 1 and len(self.scope.stores(node.id)) <= 1
        return is_set_once and self._is_one_kernel(values[0], has_grid=has_grid)

    def is_inherited(self, parameter: str) -> bool:
        """Whether the argument is, unchanged, one of the function's own or a size of a tensor."""
        value: ast.AST | None = self.arguments.get(parameter)
        for statement in reversed(self.scope.before(self.statement)):
            values = (b.value for b in bindings(statement) if isinstance(value, ast.Name) and value.id in b.names)
            value = next(values, value)
        if isinstance(value, ast.Name):
            return value.id in self.scope.parameters
        return value is not None and bool(_SIZE.fullmatch(ast.unparse(value)))

    def can_read(self, expression: ast.expr, statement: ast.stmt) -> bool:
        """Whether an argument, read before that statement, cannot raise and gives what the launch gets."""
        if statement is self.statement:
            return is_pure(expression)
        return isinstance(expression, ast.Constant) or (
            isinstance(expression, ast.Name) and self._is_settled(expression.id, statement)
        )

    def _is_settled(self, name: str, statement: ast.stmt) -> bool:
        return self.scope.is_bound(name, statement) and self.scope.stays(name, statement, self.statement)

    def visible_at(self, statement: ast.stmt) -> Visible:
        readable = {name: value for name, value in self.arguments.items() if self.can_read(value, statement)}
        tensors = self._tensors_at(statement, readable)
        constants = {name: _written(value) for name, value in readable.items()}
        same_always = {name for name, value in self.arguments.items() if not names_read(value) & self.scope.variables}
        if len(self.unpacked) == 1 and isinstance(options := self.unpacked[0].value, ast.Name):
            in_options = set(self.site.given) - {*self.arguments, *self.site.parameters[: self.site.positional_count]}
            constants |= {name: f'{options.id}.get("{name}")' for name in in_options if statement is self.statement}
        return Visible(
            tensors,
            unsure=frozenset(name for name in tensors if not self._is_surely_a_tensor(name, statement)),
            constants={
                name: None if name in same_always else text
                for name, text in (dict.fromkeys(same_always) | constants).items()
                if not self.site.is_imposed(name)
            },
            has_torch=self.site.imports_torch and "torch" not in self.scope.variables,
        )

    def _tensors_at(self, statement: ast.stmt, readable: dict[str, ast.expr]) -> dict[str, TensorVariable]:
        passed = {_written(readable[name]): tensor for name, tensor in self.site.arguments.items() if name in readable}
        at_hand = {name: tensor for name, tensor in self.site.tensors.items() if self._is_settled(name, statement)}
        at_hand |= passed
        # What the function allocates follows from its inputs, and may have one type whatever theirs is.
        allocated = {
            name
            for node in ast.walk(self.scope.node)
            if isinstance(node, ast.Assign) and _ALLOCATION.match(ast.unparse(node.value))
            for name in names_set(node)
        }
        launched = passed or {name: tensor for name, tensor in at_hand.items() if tensor.is_launch_argument}
        options = ({name: tensor for name, tensor in launched.items() if name not in allocated}, launched, at_hand)
        return next((tensors for tensors in options if tensors), {})

    def _is_surely_a_tensor(self, name: str, statement: ast.stmt) -> bool:
        """True if the code would have raised by then, or would in the launch, were it anything else."""
        is_sure = False
        for earlier in [*self.scope.before(statement), *([statement] if statement is self.statement else [])]:
            uses = (node for node in always_evaluated(earlier) if isinstance(node, ast.Attribute))
            is_sure |= any(ast.unparse(use.value) == name and use.attr in _TENSOR_ATTRIBUTES for use in uses)
            if name in names_set(earlier) and earlier is not statement:
                values = [ast.unparse(binding.value) for binding in bindings(earlier) if binding.names == {name}]
                is_sure = any(_ALLOCATION.match(value) or _SAME_TENSOR.match(value) for value in values)
        # An enclosing `for` or `with` may set it anew.
        statements = self.scope.before(statement)
        seen = {id(node) for each in statements for node in ast.walk(each)}
        earlier_stores = (store for store in self.scope.stores(name) if start_of(store) < start_of(statement))
        return is_sure and all(id(store) in seen for store in earlier_stores)


def _subscript_call_at(tree: ast.Module, line: int) -> ast.Call | None:
    """For a Python that keeps no columns."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript))
    return next((call for call in calls if call.lineno <= line <= (call.end_lineno or 0)), None)
