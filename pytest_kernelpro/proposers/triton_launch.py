"""Rewriting a Triton launch to use other settings, for the inputs that they were tuned on and no others."""

import ast
import math
import re
from collections.abc import Iterator

from pytest_kernelpro.capture.launch_site import LaunchSite, TensorVariable
from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.source_edits import Edits, parse
from pytest_kernelpro.proposers.triton_knobs import DEFAULTS, Anatomy, Config

_LINE_LENGTH = 100


def _is_launch(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)


def _uses(node: ast.AST, name: str, context: type = ast.Load) -> list[ast.Name]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, context)]


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for inner in ast.walk(node):
        yield from (
            block
            for name in ("body", "orelse", "finalbody")
            if isinstance(block := getattr(inner, name, None), list) and block
        )


class DirectLaunch:
    """`kernel[grid](..., BLOCK=64)` in a function."""

    def __init__(self, problem: Problem, site: LaunchSite, anatomy: Anatomy) -> None:
        if site.file not in problem.sources:
            raise ProposerError(f"{site.kernel} is launched in {site.file}, which is not among its sources")
        self.path, self._problem, self._site, self._anatomy = site.file, problem, site, anatomy
        tree = parse(problem.sources[site.file])
        around = [
            n
            for n in ast.walk(tree)
            if isinstance(n, ast.Call | ast.FunctionDef) and n.lineno <= site.line <= (n.end_lineno or 0)
        ]
        calls = [node for node in around if isinstance(node, ast.Call) and _is_launch(node)]
        functions = [node for node in around if isinstance(node, ast.FunctionDef)]
        if not calls or not functions or any(word.arg is None for word in calls[0].keywords):
            raise ProposerError(
                f"the launch of {site.kernel} is not a plain `kernel[grid](...)` with its settings written out"
            )
        self._call, self._function = calls[0], functions[-1]
        self._arguments = self._find_arguments()
        tiles = [name for name in anatomy.tiles if name in site.values and self._can_change(name)]
        self.start: Config = DEFAULTS | {
            name: value for name, value in site.values.items() if name in (*tiles, *DEFAULTS)
        }
        self.largest_tile: dict[str, int] = {}

    def _find_arguments(self) -> dict[str, ast.expr]:
        """Arguments after a `*sequence` are counted from the end."""
        given, names = self._call.args, self._site.parameters[: self._site.positional_count]
        starred = [at for at, argument in enumerate(given) if isinstance(argument, ast.Starred)]
        found = dict(zip(names, given[: starred[0]] if starred else given, strict=False))
        if starred:
            found |= dict(zip(reversed(names), reversed(given[starred[-1] + 1 :]), strict=False))
        return found | {str(word.arg): word.value for word in self._call.keywords}

    def _can_change(self, knob: str) -> bool:
        argument = self._arguments.get(knob)
        if argument is None:
            return knob not in self._site.parameters[: self._site.positional_count]
        if not isinstance(argument, ast.Name):
            return True
        # One variable for two constants, or for another kernel too, cannot change for this one alone.
        launches = [node for node in ast.walk(self._function) if isinstance(node, ast.Call) and _is_launch(node)]
        passed = [a for call in launches for a in (*call.args, *(word.value for word in call.keywords))]
        first_use = min(use.lineno for use in _uses(self._function, argument.id))
        rebound = any(store.lineno >= first_use for store in _uses(self._function, argument.id, ast.Store))
        return not rebound and sum(isinstance(a, ast.Name) and a.id == argument.id for a in passed) == 1

    def rewrite(self, config: Config) -> str:
        edits = Edits(self._problem.sources[self.path])
        changed = {knob: value for knob, value in config.items() if value != self.start[knob]}
        variables = {
            knob: argument.id
            for knob in changed
            if isinstance(argument := self._arguments.get(knob), ast.Name) and knob not in DEFAULTS
        }
        statement = self._first_statement_that_needs(list(variables.values()))
        flag = self._free_name("tuned")
        lines = [f"# Tuned on {self._problem.profile.device} for inputs like these; others keep the earlier settings."]
        lines += _assignment(flag, self._conditions(config, statement), edits.indent_of(statement))
        given: list[ast.expr | ast.keyword] = [*self._call.args, *self._call.keywords]
        last = max(given, key=lambda node: (node.end_lineno, node.end_col_offset))
        for knob, value in changed.items():
            if knob in variables:
                new = self._free_name(variables[knob].lower())
                lines.append(f"{new} = {value} if {flag} else {variables[knob]}")
                for use in _uses(self._function, variables[knob]):
                    edits.replace(use, new)
            elif argument := self._arguments.get(knob):
                edits.replace(argument, f"{value} if {flag} else {edits.text_of(argument)}")
            else:
                edits.append_item(last, f"{knob}={value} if {flag} else {self.start[knob]}")
        edits.insert_before(statement, lines, above_comments=True)
        return edits.result()

    def _first_statement_that_needs(self, variables: list[str]) -> ast.stmt:
        needing = [self._call, *(use for name in variables for use in _uses(self._function, name))]
        first, last = min(node.lineno for node in needing), max(node.lineno for node in needing)
        block = [b for b in _blocks(self._function) if b[0].lineno <= first and last <= (b[-1].end_lineno or 0)][-1]
        return next(statement for statement in block if first <= (statement.end_lineno or 0))

    def _free_name(self, wanted: str) -> str:
        taken = set(re.findall(r"\w+", ast.unparse(self._function)))
        return next(
            name for name in (wanted, f"tuned_{wanted}", *(f"{wanted}_{n}" for n in range(2, 99))) if name not in taken
        )

    def _guarded_tensors(self, statement: ast.stmt) -> dict[str, TensorVariable]:
        """Those that hold, at the guard, what they held at the launch."""
        parameters = [argument.arg for argument in ast.walk(self._function.args) if isinstance(argument, ast.arg)]
        usable = {
            name: tensor
            for name, tensor in self._site.tensors.items()
            if all(store.lineno < statement.lineno for store in _uses(self._function, name, ast.Store)) and tensor.shape
        }
        chosen = {name: tensor for name, tensor in usable.items() if tensor.is_launch_argument} or usable
        if not chosen:
            raise ProposerError(
                f"no tensor is at hand before the launch of {self._site.kernel} to guard new settings by"
            )
        return {name: tensor for name, tensor in chosen.items() if name in parameters} or chosen

    def _conditions(self, config: Config, statement: ast.stmt) -> list[str]:
        tensors = self._guarded_tensors(statement)
        name, largest = max(tensors.items(), key=lambda item: math.prod(item[1].shape))
        conditions = [
            f"{name}.dtype == {largest.dtype}"
            if self._site.imports_torch
            else f"{name}.element_size() == {largest.element_bytes}"
        ]
        if self._anatomy.has_dot and self._site.imports_torch:  # another GPU may not have the shared memory
            capability = divmod(int(self._problem.arch.removeprefix("sm_")), 10)
            conditions.append(f"torch.cuda.get_device_capability({name}.device) == {capability}")
        if not self._problem.sizes_vary:
            return conditions + [f"{variable}.shape == {tensor.shape}" for variable, tensor in tensors.items()]
        conditions.append(f"{name}.numel() >= {math.prod(largest.shape) // 4:_}")
        tiles = [size for knob, size in config.items() if knob not in DEFAULTS and size != self.start[knob]]
        rounds_down = any(isinstance(node, ast.FloorDiv) for node in ast.walk(self._function))
        if tiles and (rounds_down or not self._anatomy.fully_masked):
            conditions += _whole_tiles(tensors, max(tiles))
        return conditions


def _whole_tiles(tensors: dict[str, TensorVariable], tile: int) -> list[str]:
    """Each size must be as round as the test's, up to the largest tile."""
    if all(size % tile == 0 for tensor in tensors.values() for size in tensor.shape):
        shapes = f"({', '.join(f'*{name}.shape' for name in tensors)})" if len(tensors) > 1 else f"{min(tensors)}.shape"
        return [f"all(size % {tile} == 0 for size in {shapes})"]
    conditions = []
    for name, tensor in tensors.items():
        units = {dim: math.gcd(size, tile) for dim, size in enumerate(tensor.shape) if math.gcd(size, tile) > 1}
        conditions += [f"{name}.ndim == {len(tensor.shape)}"] if units else []
        conditions += [f"{name}.shape[{dim}] % {unit} == 0" for dim, unit in units.items()]
    return conditions


def _assignment(name: str, conditions: list[str], indent: str) -> list[str]:
    line = f"{name} = {' and '.join(conditions)}"
    if len(indent + line) <= _LINE_LENGTH:
        return [line]
    step = "\t" if "\t" in indent else "    "
    return [f"{name} = (", f"{step}{conditions[0]}", *(f"{step}and {condition}" for condition in conditions[1:]), ")"]


class AutotunedLaunch:
    """A kernel under `@triton.autotune`, which gets one more configuration to choose from."""

    def __init__(self, problem: Problem, site: LaunchSite, anatomy: Anatomy) -> None:
        if site.kernel_file not in problem.sources:
            raise ProposerError(f"{site.kernel} is defined in {site.kernel_file}, which is not among its sources")
        self.path, self._source = site.kernel_file, problem.sources[site.kernel_file]
        self._last = self._find_last_config(parse(self._source), site.kernel)
        first = site.configs[0]
        self._others = {
            name: value for name, value in first.items() if name in site.parameters and name not in anatomy.tiles
        }
        self.start: Config = {name: first[name] for name in (*anatomy.tiles, *DEFAULTS) if name in first}
        # A configuration serves every size, with no guard. Without masks, a larger tile could overrun.
        safe = anatomy.fully_masked and problem.sizes_vary
        self.largest_tile = {} if safe else {name: max(c.get(name, 0) for c in site.configs) for name in anatomy.tiles}

    def _find_last_config(self, tree: ast.Module, kernel: str) -> ast.Call:
        function = next((n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == kernel), None)
        for decorator in function.decorator_list if function else ():
            if isinstance(decorator, ast.Call) and ast.unparse(decorator.func).endswith("autotune"):
                configs = (
                    next((word.value for word in decorator.keywords if word.arg == "configs"), None)
                    or decorator.args[0]
                )
                named = (
                    s.value
                    for s in tree.body
                    if isinstance(s, ast.Assign) and ast.unparse(s.targets[0]) == ast.unparse(configs)
                )
                items = getattr(next(named, configs), "elts", None)
                if items and isinstance(items[-1], ast.Call) and "pre_hook" not in ast.unparse(items[-1]):
                    return items[-1]
        raise ProposerError(f"the autotune configurations of {kernel} are not written as a plain list")

    def rewrite(self, config: Config) -> str:
        constants = {name: value for name, value in config.items() if name not in DEFAULTS} | self._others
        pairs = ", ".join(f'"{name}": {value!r}' for name, value in constants.items())
        edits = Edits(self._source)
        options = f"num_warps={config['num_warps']}, num_stages={config['num_stages']}"
        edits.append_item(self._last, f"{edits.text_of(self._last.func)}({{{pairs}}}, {options})")
        return edits.result()
