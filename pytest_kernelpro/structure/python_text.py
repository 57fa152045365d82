"""Graph nodes as Python that a person can read."""

import ast
import functools
import json
import keyword
import math
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from pytest_kernelpro.structure.aliases import is_write
from pytest_kernelpro.structure.graph import Untraceable, expect, is_tensor

WIDTH = 120
INFIX = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.pow: "**",
    operator.matmul: "@",
    operator.and_: "&",
    operator.or_: "|",
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}
PREFIX = {operator.neg: "-", operator.invert: "~"}
_RESULT_NAMES = {"add": "added", "getitem": "part", "truediv": "div", "neg": "negated", "pow": "power"}


@functools.cache
def _public_names() -> dict[int, str]:
    spaces = ("torch.fft", "torch.linalg", "torch.special", "torch.nn.functional", "torch")
    found = {id(len): "len", id(operator.abs): "abs"}
    for space in spaces:
        members = vars(functools.reduce(getattr, space.split(".")[1:], torch))
        found |= {id(value): f"{space}.{name}" for name, value in members.items() if not name.startswith("_")}
    return found


def literal(value: Any, names: "Names | None" = None) -> str:
    def inner(item: Any) -> str:
        return literal(item, names)

    if isinstance(value, Node):
        assert names is not None
        return names.of(value)
    if isinstance(value, list):
        return f"[{', '.join(map(inner, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(inner, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{inner(key)}: {inner(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    return json.dumps(value) if isinstance(value, str) else "..." if value is ... else repr(value)


def expression_for(root: str, path: str, *names: str) -> str:
    """For the layer at a submodule's path, or for its attribute."""
    steps = [step for step in (*path.split("."), *names) if step]
    return root + "".join(f"[{step}]" if step.isdigit() else f".{step}" for step in steps)


def equality(value: str, constant: Any) -> str:
    """For a guard. A tensor can equal a number too."""
    is_singleton = constant is None or constant is ... or isinstance(constant, bool)
    return f"{value} is {literal(constant)}" if is_singleton else f"_equals({value}, {literal(constant)})"


class Names:
    """The variables of one function. Sizes and a module's tensors are written out where they are used."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {
            "torch",
            "triton",
            "tl",
            "sys",
            "math",
            "len",
            "abs",
            "min",
            "max",
            "sum",
            "float",
            "range",
            *reserved,
        }
        self._given: dict[Node, str] = {}
        # By path, the layers that are called through a variable.
        self.layers: dict[str, str] = {}

    def fresh(self, wanted: str) -> str:
        stem = re.sub(r"_\d+$", "", wanted).strip("_") or "value"
        stem = _RESULT_NAMES.get(stem, stem)
        name, number = stem, 1
        while name in self._taken or keyword.iskeyword(name):
            number += 1
            name = f"{stem}{number}"
        self._taken.add(name)
        return name

    def give(self, node: Node, name: str = "") -> str:
        if name or node not in self._given:
            self._given[node] = name or self.fresh(node.name)
        return self._given[node]

    def of(self, node: Node) -> str:
        if node in self._given:
            return self._given[node]
        if node.op in ("placeholder", "get_attr"):
            return str(node.target)
        text = self.expression(node)
        return f"({text})" if node.target in INFIX or node.target in PREFIX else text

    def expression(self, node: Node) -> str:
        target, args = node.target, [literal(arg, self) for arg in node.args]
        if target in INFIX:
            left = f"({args[0]})" if args[0].startswith("-") else args[0]
            return f"{left} {INFIX[target]} {args[1]}"
        if target in PREFIX:
            return f"{PREFIX[target]}{args[0]}"
        if target is getattr:
            return f"{args[0]}.{node.args[1]}"
        if target is operator.getitem:
            return f"{args[0]}[{self._index(node.args[1])}]"
        if node.op == "call_method":
            callee = f"{args.pop(0)}.{target}"
        elif node.op == "call_module":
            callee = self.layers.get(str(target), str(target))
        elif not (callee := getattr(target, "patch_name", "") or _public_names().get(id(target), "")):
            raise Untraceable(f"it calls {target}, which has no public name in PyTorch")
        return f"{callee}({', '.join([*args, *(f'{key}={literal(arg, self)}' for key, arg in node.kwargs.items())])})"

    def _index(self, index: Any) -> str:
        if isinstance(index, tuple) and len(index) > 1:
            return ", ".join(map(self._index, index))
        if isinstance(index, slice):
            parts = ("" if part is None else literal(part, self) for part in (index.start, index.stop, index.step))
            return ":".join(parts).removesuffix(":" if index.step is None else "")
        return literal(index, self)

    def statements(self, node: Node) -> list[str]:
        if node.target is expect:
            value, traced = self.of(node.args[0]), node.args[1]  # type: ignore[arg-type]
            differs = f"{'not ' if traced else ''}{value}" if type(traced) is bool else f"{value} != {literal(traced)}"
            return [f"if {differs}:", "    return None"]
        if node.op == "output":  # None would mean that the call was not taken
            return [f"return {'True' if node.args[0] is None else literal(node.args[0], self)}"]
        if node.target is operator.setitem:
            tensor, index, assigned = node.args
            return [f"{literal(tensor, self)}[{self._index(index)}] = {literal(assigned, self)}"]
        if is_write(node) and not node.users:
            return [self.expression(node)]
        if is_written_out(node):
            return []
        expression = self.expression(node)
        return [f"{self.give(node)} = {expression}"]


def is_written_out(node: Node) -> bool:
    """Whether it has no line of its own."""
    value = node.meta["example"]
    holds_tensors = is_tensor(node) or (isinstance(value, tuple | list) and any(map(is_tensor, value)))
    return node.op in ("placeholder", "get_attr") or not (holds_tensors or node.op == "call_module")


def without_own_names(source: str) -> str:
    """Equal for two texts that differ only in what they call their functions, classes and variables."""
    tree = ast.parse(source)
    fields: dict[type, str] = {ast.FunctionDef: "name", ast.ClassDef: "name", ast.arg: "arg", ast.Name: "id"}
    named = [(node, fields[type(node)]) for node in ast.walk(tree) if type(node) in fields]
    own = (getattr(node, field) for node, field in named if not isinstance(getattr(node, "ctx", None), ast.Load))
    numbers = {name: f"_{number}" for number, name in enumerate(dict.fromkeys(own))}
    for node, field in named:
        setattr(node, field, numbers.get(getattr(node, field), getattr(node, field)))
    return ast.dump(tree)


def _split(text: str, separator: str) -> list[str]:
    """At the separators that lie outside all brackets and strings."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(rf'"[^"]*"|[(\[{{}}\])]|{re.escape(separator)}', text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == separator and not depth:
            parts.append(text[start : token.start()])
            start = token.end()
    return [*parts, text[start:]]


def wrapped(line: str) -> list[str]:
    """A long line, broken inside its last brackets, or those before a final cast."""
    closing = re.search(r"[)}\]](\.to\([\w.]+\))?[:,]?$", line)
    if len(line) <= WIDTH or not closing or "#" in line:
        return [line]
    depth, opening = 0, closing.start()
    while depth := depth + (line[opening] in ")]}") - (line[opening] in "([{"):
        opening -= 1
    indent = line[: len(line) - len(line.lstrip())]
    inside = line[opening + 1 : closing.start()]
    items = [f"{item}," for item in _split(inside, ", ")]
    if len(items) == 1:
        first, *rest = _split(inside, " and ")
        items = [first, *(f"and {item}" for item in rest)]
    filled = [f"{indent}    {items[0]}"]
    for item in items[1:]:
        if len(filled[-1]) + len(item) < WIDTH and not item.startswith("and "):
            filled[-1] += f" {item}"
        else:
            filled.append(f"{indent}    {item}")
    return [line[: opening + 1], *(part for each in filled for part in wrapped(each)), indent + closing[0]]
