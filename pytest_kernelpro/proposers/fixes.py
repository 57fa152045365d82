"""The fixes that go with rules: small edits to the user's own Triton and CUDA source, made when a rule has fired."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.source_edits import Edits, parse
from pytest_kernelpro.search.tree import Node, Proposal, Tree

_NOT_CODE = r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"'
_DOUBLE = r"(?<![\w.])(?:(?:\d+\.\d*|\.\d+)(?:[eE][+-]?\d+)?|\d+[eE][+-]?\d+)(?![\w.])"


def _triton_kernels(text: str) -> Iterator[ast.FunctionDef]:
    for node in ast.walk(parse(text)):
        if isinstance(node, ast.FunctionDef) and any("jit" in ast.unparse(each) for each in node.decorator_list):
            yield node


def _is_call_of(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", None) == name


def _before_upcast(node: ast.expr) -> ast.expr | None:
    is_upcast = isinstance(node, ast.Call) and _is_call_of(node, "to") and ast.unparse(node).endswith("float32)")
    return node.func.value if is_upcast else None  # type: ignore[attr-defined]


def drop_upcasts(name: str, text: str) -> str:
    """A product of 16-bit values is exact in its float32 accumulator, so widening them first gains nothing."""
    edits = Edits(text)
    for kernel in _triton_kernels(text) if name.endswith(".py") else ():
        nodes = list(ast.walk(kernel))
        for dot in (node for node in nodes if isinstance(node, ast.Call) and _is_call_of(node, "dot")):
            operands = [_where_made(operand, nodes) for operand in dot.args[:2]]
            narrow = [_before_upcast(operand) for operand in operands]
            for operand, original in zip(operands, narrow, strict=True) if all(narrow) else ():
                edits.replace(operand, edits.text_of(original))  # type: ignore[arg-type]
    return edits.result()


def _where_made(operand: ast.expr, nodes: list[ast.AST]) -> ast.expr:
    """The value of a variable that is set once and used for nothing else."""
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == getattr(operand, "id", None)]
    settings = [node.value for node in nodes if isinstance(node, ast.Assign) and node.targets[0] in uses]
    return settings[0] if len(uses) == 2 and settings else operand


def restore_specialisation(name: str, text: str) -> str:
    """Triton widens accesses only if it may note which strides are 1, and which addresses are multiples of 16."""
    edits = Edits(text)
    for kernel in _triton_kernels(text) if name.endswith(".py") else ():
        for decorator in (each for each in kernel.decorator_list if isinstance(each, ast.Call)):
            kept = [keyword for keyword in decorator.keywords if not str(keyword.arg).startswith("do_not_specialize")]
            if kept != decorator.keywords:
                arguments = f"({', '.join(map(ast.unparse, kept))})" if kept else ""
                edits.replace(decorator, edits.text_of(decorator.func) + arguments)
        casts = []
        for parameter in kernel.args.args:
            if parameter.annotation and re.fullmatch(r"\w+\.int(32|64)", kind := ast.unparse(parameter.annotation)):
                edits.replace(parameter, parameter.arg)
                casts.append(f"{parameter.arg} = {kind.partition('.')[0]}.cast({parameter.arg}, {kind})")
        if casts:
            comment = "# Cast here, since an annotation would hide their alignment from the compiler."
            edits.insert_before(
                kernel.body[ast.get_docstring(kernel) is not None], [comment, *casts], above_comments=True
            )
    return edits.result()


def _device_functions(text: str) -> Iterator[tuple[int, int]]:
    """Where each begins and ends, in a CUDA file or in a string of a Python file."""
    end = 0
    for start in re.finditer(r"__(global|device)__[^;{]*\{", text):
        depth = 0
        for token in re.compile(rf"{_NOT_CODE}|[{{}}]", re.DOTALL).finditer(text, start.end() - 1):
            depth += (token[0] == "{") - (token[0] == "}")
            if not depth and start.start() >= end:
                end = token.end()
                yield start.start(), end
            if not depth:
                break


def single_literals(name: str, text: str) -> str:
    """In C, 0.5 is a double, and takes the arithmetic around it along. A function that says `double` means it."""
    for start, end in reversed(list(_device_functions(text))):
        code = text[start:end]
        if not re.search(r"\bdouble\d?\b", re.sub(_NOT_CODE, "", code, flags=re.DOTALL)):
            code = re.sub(
                rf"{_NOT_CODE}|({_DOUBLE})", lambda found: found[0] + "f" * bool(found[1]), code, flags=re.DOTALL
            )
        text = text[:start] + code + text[end:]
    return text


def single_precision(name: str, text: str) -> str:
    """A Triton kernel says float64 on purpose, so it is for the verifier to say whether float32 will do."""
    edits = Edits(text)
    for kernel in _triton_kernels(text) if name.endswith(".py") else ():
        for node in (node for statement in kernel.body for node in ast.walk(statement)):
            if isinstance(node, ast.Attribute) and node.attr == "float64":
                edits.replace(node, f"{edits.text_of(node.value)}.float32")
    return edits.result()


@dataclass(frozen=True)
class Fix:
    rules: tuple[str, ...]
    idea: str
    edit: Callable[[str, str], str]


# Retiling, the fix of several other rules, is the tuner's.
FIXES = (
    Fix(("KP101", "KP103"), "give tl.dot its operands as they were loaded", drop_upcasts),
    Fix(("KP105", "KP106", "KP107"), "let Triton see strides and alignment", restore_specialisation),
    Fix(("KP109",), "write the constants as floats", single_literals),
    Fix(("KP109",), "compute in float32", single_precision),
)


class Fixes:
    """Offers all that apply together, and then each alone."""

    name, concurrency = "fixes", 0

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        fired = {finding.code for finding in problem.findings}
        apply = [fix for fix in FIXES if fired & set(fix.rules) and self._edited([fix])]
        self.edits = [apply, *([fix] for fix in apply)] if len(apply) > 1 else [[fix] for fix in apply]

    def _edited(self, fixes: list[Fix]) -> dict[str, str]:
        texts = dict(self._problem.sources)
        for fix in fixes:
            texts = {name: fix.edit(name, text) for name, text in texts.items()}
        return {name: text for name, text in texts.items() if text != self._problem.sources[name]}

    def _made(self, node: Node) -> int:
        return sum(child.proposal.proposer == self.name for child in node.children)

    def offers(self, node: Node) -> bool:
        return node.parent is None and self._made(node) < len(self.edits)

    def begin(self, node: Node, tree: Tree) -> Callable[[], Proposal]:
        fixes = self.edits[self._made(node)]
        diff = make_diff(self._problem.root, self._edited(fixes))
        return lambda: Proposal(self.name, ", and ".join(fix.idea for fix in fixes), diff)
