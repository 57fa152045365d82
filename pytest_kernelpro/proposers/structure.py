"""Writes fused Triton kernels for plain PyTorch code, matched on its traced graph, and then tunes them."""

import ast
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.proposers.fusion import Fusion
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.source_edits import Edits, parse
from pytest_kernelpro.search.tree import Node, Proposal, Tree
from pytest_kernelpro.structure.codegen.region import EAGER, INDUCTOR, Config
from pytest_kernelpro.structure.fast_path import FastPath, fast_path
from pytest_kernelpro.structure.patterns.convolution import Convolution
from pytest_kernelpro.structure.patterns.plan import Plan, plan
from pytest_kernelpro.structure.patterns.rewrites import simplify
from pytest_kernelpro.structure.trace.tracer import trace
from pytest_kernelpro.target import Target

# {"libraries": the convolutions that are left to cuDNN, "choices": a configuration for each region}
State = dict[str, Any]
# A region with less than this share of the work is not worth a candidate of its own.
_LEAST_SHARE = 0.1
_NEAR_BEST = 0.99


class Structure:
    """Raises ProposerError, with the cause, if it has no kernel to offer."""

    name, concurrency = "structure", 0

    def __init__(self, problem: Problem) -> None:
        function, outline = problem.function, problem.outline
        if importlib.util.find_spec("triton") is None:
            raise ProposerError("Triton is not installed")
        if function is None or outline is None or function.body[0].lineno == function.lineno:
            raise ProposerError("it is not a `def` with a body of its own in one of its sources")
        if outline.needs_gradients:
            raise ProposerError("the call needs gradients, and these kernels are for calls under torch.no_grad()")
        self._problem, self._function = problem, function
        self._traced = trace(outline)
        simplify(self._traced.graph)
        self._plans: dict[tuple[str, ...], Plan] = {}
        if not self._plan([]).regions:
            raise ProposerError("its operators are library calls with nothing to fuse")
        self._patched(self._start([]))

    def _plan(self, libraries: list[str]) -> Plan:
        if tuple(libraries) not in self._plans:
            self._plans[tuple(libraries)] = plan(self._traced.graph, libraries)
        return self._plans[tuple(libraries)]

    def _start(self, libraries: list[str], kept: dict[str, Config] | None = None) -> State:
        regions = self._plan(libraries).regions
        choices = {anchor: region.configs()[0] for anchor, region in regions.items()}
        choices |= {a: c for a, c in (kept or {}).items() if a in regions and c in (*regions[a].configs(), EAGER)}
        return {"libraries": libraries, "choices": choices}

    def _neighbours(self, state: State) -> Iterator[State]:
        """One region changed at a time, those with the most work first and most often."""
        regions = self._plan(state["libraries"]).regions
        total = sum(region.cost() for region in regions.values())
        moves: list[tuple[float, State]] = []
        for anchor, region in regions.items():
            share = region.cost() / total
            others = [
                {**state, "choices": state["choices"] | {anchor: c}} for c in (*region.configs(), EAGER, INDUCTOR)
            ]
            if isinstance(region, Convolution):
                others[-2:] = []
                others.insert(2, self._start(sorted([*state["libraries"], anchor]), state["choices"]))
            elif self._plan(state["libraries"]).is_one_region and not Fusion(self._problem).obstacle:
                others.pop()  # Inductor for all of it is fusion's patch, which is one line
            moves += [(rank / share, other) for rank, other in enumerate(others, 1) if share >= _LEAST_SHARE]
        ordered = (other for _, other in sorted(moves, key=lambda move: move[0]))
        return (other for other in ordered if any(config != EAGER for config in other["choices"].values()))

    def _next_state(self, node: Node) -> State | None:
        *_, root = node.lineage()
        own = [each for each in _below(root) if each.proposal.proposer == self.name]
        best = max((each.speedup for each in own), default=0.0)
        options: Iterator[State] = iter(())
        if node is root:
            options = itertools.chain([self._start([])], () if best else self._neighbours(self._start([])))
        elif node in own and node.evaluation.works and node.speedup >= _NEAR_BEST * best:
            options = self._neighbours(node.proposal.state)
        tried = [each.proposal.state for each in own]
        return next((state for state in options if state not in tried), None)

    def offers(self, node: Node) -> bool:
        return self._next_state(node) is not None

    def begin(self, node: Node, tree: Tree) -> Callable[[], Proposal]:
        state = self._next_state(node)
        assert state is not None
        return lambda: Proposal(
            self.name, self._idea(state), make_diff(self._problem.root, self._patched(state)), state
        )

    def _idea(self, state: State) -> str:
        parts = []
        for anchor, region in self._plan(state["libraries"]).regions.items():
            config = state["choices"][anchor]
            how = config.get("run") or " ".join(f"{key}={value}" for key, value in config.items() if value)
            parts += [f"{' + '.join(region.operators)} ({how})"] if config != EAGER else []
        return f"fuse {'; '.join(parts[:3])}" + (f", and {len(parts) - 3} more" if len(parts) > 3 else "")

    def _patched(self, state: State) -> dict[str, str]:
        problem, function = self._problem, self._function
        assert problem.definition
        major, minor = Target(problem.arch).capability
        text = problem.sources[problem.definition[0]]
        holder = next(s for s in parse(text).body if s.lineno <= function.lineno <= (s.end_lineno or 0))
        name = (
            holder.name if isinstance(holder, ast.ClassDef) and function.name == "forward" else function.name
        ).lower()
        path = fast_path(
            name.strip("_"), self._traced, self._plan(state["libraries"]), state["choices"], (major, minor)
        )
        return {problem.definition[0]: _inserted(path, text, holder, function)}


def _below(node: Node) -> Iterator[Node]:
    for child in node.children:
        yield child
        yield from _below(child)


def _inserted(path: FastPath, text: str, holder: ast.stmt, function: ast.FunctionDef) -> str:
    """The original stays as it is, behind a first line that tries the fast path."""
    edits, body = Edits(text), parse(text).body
    imports = [s for s in body if isinstance(s, ast.Import | ast.ImportFrom) and s.lineno < holder.lineno]
    added = {statement: statement for statement in path.imports} | path.definitions
    missing = {key: code for key, code in added.items() if not _is_there(code, body, holder)}
    new_imports = [code for key, code in missing.items() if key in path.imports]
    definitions = [
        line for key, code in missing.items() if key not in path.imports for line in (*code.split("\n"), "", "")
    ]
    if imports:
        _add_imports(edits, imports, new_imports)
    edits.insert_before(holder, definitions if imports else [*new_imports, "", "", *definitions], above_comments=True)
    used = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    used |= {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    result = next(name for name in ("fast" + "_" * count for count in itertools.count()) if name not in used)
    first = function.body[ast.get_docstring(function) is not None]
    edits.insert_before(
        first, [f"if ({result} := {path.call}) is not None:", f"    return {result}"], above_comments=True
    )
    return edits.result()


def _add_imports(edits: Edits, present: Sequence[ast.stmt], new: list[str]) -> None:
    """The standard library's go with their like, above the others."""
    standard = [line for line in new if _is_standard(ast.parse(line).body[0])]
    if leading := list(itertools.takewhile(_is_standard, present)):
        edits.insert_at_line((leading[-1].end_lineno or 0) + 1, standard)
    elif standard:
        edits.insert_at_line(present[0].lineno, [*standard, ""])
    edits.insert_at_line((present[-1].end_lineno or 0) + 1, [line for line in new if line not in standard])


def _is_standard(statement: ast.stmt) -> bool:
    return ast.unparse(statement).split()[1].partition(".")[0] in sys.stdlib_module_names


def _bindings(statement: ast.stmt) -> dict[str, str]:
    """The names that a top-level statement defines, each with what it stands for."""
    if isinstance(statement, ast.Import):
        return {
            a.asname or a.name.partition(".")[0]: a.name if a.asname else a.name.partition(".")[0]
            for a in statement.names
        }
    if isinstance(statement, ast.ImportFrom):
        return {alias.asname or alias.name: f"{statement.module}.{alias.name}" for alias in statement.names}
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name: ast.dump(statement)}
    stored = (node for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return {node.id: ast.dump(statement) for node in stored}


def _is_there(code: str, body: list[ast.stmt], holder: ast.stmt) -> bool:
    """Whether the file has defined it alike. Raises ProposerError if its name means something else there."""
    ((name, meaning),) = _bindings(ast.parse(code).body[0]).items()
    found = [(statement, _bindings(statement)[name]) for statement in body if name in _bindings(statement)]
    if any(other != meaning for _, other in found):
        raise ProposerError(f"its file has something else by the name {name}")
    return any(statement.lineno < holder.lineno or not code.startswith(("import", "from")) for statement, _ in found)
