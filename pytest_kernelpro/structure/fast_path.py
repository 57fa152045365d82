"""The text that a patch adds: helpers, kernels, and a guarded function that stands for the original."""

import ast
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_kernelpro.structure.codegen.region import Config, Region, render
from pytest_kernelpro.structure.graph import Traced
from pytest_kernelpro.structure.patterns.plan import Plan
from pytest_kernelpro.structure.python_text import Names, literal, wrapped

_IMPORTS = {
    r"\bfunctools\.": "import functools",
    r"\bmath\.": "import math",
    r"\btorch\.": "import torch",
    r"\btriton\.": "import triton",
    r"\btl\.": "import triton.language as tl",
    r"\blibdevice\.": "from triton.language.extra import libdevice",
}


@dataclass(frozen=True)
class FastPath:
    imports: list[str]
    # Top-level definitions, by name.
    definitions: dict[str, str]
    # It gives the original's result, or None for a call that it was not made for.
    call: str

    @property
    def source(self) -> str:
        return "\n\n\n".join(("\n".join(self.imports), *self.definitions.values())) + "\n"


def _definitions(source: str) -> dict[str, str]:
    lines, found = source.splitlines(), {}
    for node in ast.parse(source).body:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        while first > 1 and lines[first - 2].startswith("#"):
            first -= 1
        name = node.name if isinstance(node, ast.FunctionDef) else ast.unparse(node).partition(" ")[0]
        found[name] = "\n".join(part for line in lines[first - 1 : node.end_lineno] for part in wrapped(line))
    return found


@functools.cache
def _helpers() -> dict[str, str]:
    return _definitions(render("helpers"))


def _with_helpers(own: dict[str, str]) -> dict[str, str]:
    needed: set[str] = set()
    while missing := {
        word
        for text in (*own.values(), *(_helpers()[name] for name in needed))
        for word in re.findall(r"(?<![\w.])_\w+", text)
        if word in _helpers() and word not in needed
    }:
        needed |= missing
    return {name: text for name, text in _helpers().items() if name in needed} | own


def fast_path(
    name: str, traced: Traced, plan: Plan, choices: Mapping[str, Config], capability: tuple[int, int] | None
) -> FastPath:
    """`choices` has a configuration for each region. With a `capability`, other GPUs keep the original code."""
    functions, names = Names(), Names(traced.parameters)
    anchors = {region: anchor for anchor, region in plan.regions.items()}
    sources, lines = [], []
    for step in plan.steps:
        if isinstance(step, Region):
            function = "_" + functions.fresh("_".join((name, *step.operators[:3])))
            sources.append(step.source(function, choices[anchors[step]]))
            arguments = ", ".join(map(names.of, step.inputs))
            lines.append(f"{', '.join(map(names.give, step.outputs))} = {function}({arguments})")
        else:
            lines += names.statements(step)
    tensors = [str(node.target) for node in traced.graph.nodes if node.op == "placeholder"]
    tensors = [parameter for parameter in tensors if any(f"_summary({parameter})" in c for c in traced.conditions)]
    tables = {f"_{name}_{root}_layers".replace("_self_", "_").upper(): root for root in traced.settings}
    entry = render(
        "entry",
        name=name,
        parameters=", ".join(traced.parameters),
        tables={
            table: {literal(path): literal(read) for path, read in traced.settings[root].items()}
            for table, root in tables.items()
        },
        conditions=[
            *traced.conditions,
            *(f"_is_built_like({root}, {table})" for table, root in tables.items()),
            f"_is_plain_inference({', '.join((*tensors, *traced.settings))})",
            *([f"_capability(torch.cuda.current_device()) == {capability}"] if capability else []),
        ],
        lines=lines,
    )
    definitions = _with_helpers(_definitions("\n\n".join((*sources, entry))))
    text = "\n".join(definitions.values())
    imports = [statement for pattern, statement in _IMPORTS.items() if re.search(pattern, text)]
    return FastPath(imports, definitions, f"_fast_{name}({', '.join(traced.parameters)})")
