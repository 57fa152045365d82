"""The file that a patch adds: helpers, kernels, and a guarded function that stands for the original."""

import ast
import copy
import dataclasses
import functools
import re
import symtable
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_kernelpro.structure.codegen.guard import Guard
from pytest_kernelpro.structure.codegen.region import Config, render
from pytest_kernelpro.structure.codegen.replay import Replay
from pytest_kernelpro.structure.graph import Traced, Untraceable
from pytest_kernelpro.structure.patterns.plan import Plan
from pytest_kernelpro.structure.python_text import Names, wrapped

# Should a release of PyTorch drop one of the private names, the import fails and the original code runs.
_IMPORTS = {
    "functools": "import functools",
    "importlib": "import importlib.util",
    "math": "import math",
    "os": "import os",
    "shutil": "import shutil",
    "sys": "import sys",
    "threading": "import threading",
    "types": "import types",
    "warnings": "import warnings",
    "torch": "import torch",
    "triton": "import triton",
    "tl": "import triton.language as tl",
    "_are_functorch_transforms_active": "from torch._C import _are_functorch_transforms_active",
    "_has_storage": "from torch._C import _has_storage",
    "_len_torch_dispatch_stack": "from torch._C import _len_torch_dispatch_stack",
    "forward_ad": "from torch.autograd import forward_ad",
    "_modules": "from torch.nn.modules import module as _modules",
    "tree_map_only": "from torch.utils._pytree import tree_map_only",
    "libdevice": "from triton.language.extra import libdevice",
}


@dataclass(frozen=True)
class FastPath:
    imports: list[str]
    # Top-level definitions, by name.
    definitions: dict[str, str]
    # It gives the original's result, or None for a call that it was not made for.
    call: str
    # If so, the original's result is None, and `call` gives True once it has done the work.
    returns_nothing: bool = False

    @property
    def source(self) -> str:
        standard = [line for line in self.imports if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
        groups = filter(None, (standard, [line for line in self.imports if line not in standard]))
        constants = [text for name, text in self.definitions.items() if name.isupper()]
        head = "\n\n".join(map("\n".join, (*groups, constants))).rstrip()
        return "\n\n\n".join((head, *(text for name, text in self.definitions.items() if not name.isupper()))) + "\n"


def _definitions(source: str) -> dict[str, str]:
    lines, found = source.splitlines(), {}
    for node in ast.parse(source).body:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        while first > 1 and lines[first - 2].startswith("#"):
            first -= 1
        name = node.name if isinstance(node, ast.FunctionDef | ast.ClassDef) else ast.unparse(node).partition(" ")[0]
        found[name] = "\n".join(part for line in lines[first - 1 : node.end_lineno] for part in wrapped(line))
    return found


@functools.cache
def _helpers() -> dict[str, str]:
    templates = ("guards", "helpers", "order_helpers", "gradient_helpers", "loss_helpers", "graphs")
    return _definitions("\n\n".join(map(render, templates)))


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
    name: str,
    traced: Traced,
    plan: Plan,
    choices: Mapping[str, Config],
    capability: tuple[int, int] | None,
    replay: Replay | None = None,
) -> FastPath:
    """`choices` has a configuration for each region. With a `capability`, other GPUs keep the original code."""
    names = Names(() if replay else traced.parameters)
    steps: dict[str, object] = {"parameters": replay.parameters(names)} if replay else {}
    sources, lines = plan.written(name, choices, names)
    guard, parameters = Guard(traced, capability), ", ".join(traced.parameters)
    conditions = guard.conditions()
    if replay:
        if len(guard.devices) > 1:
            raise Untraceable("it takes a tensor that lies on the CPU")
        given = Names(traced.parameters).fresh("given")
        steps |= {"lines": lines, "given": given}
        conditions, lines = [*conditions, replay.given(guard.shortened)], replay.lines(f"_steps_of_{name}", given)
    body = {"lines": lines, "steps": steps, "folding": None if replay else traced.folding}
    entry = render("entry", name=name, parameters=parameters, names=guard.names, conditions=conditions, **body)
    whole = _whole("\n\n".join((*sources, entry)), f"_fast_{name}({parameters})")
    return dataclasses.replace(whole, returns_nothing=traced.returns_nothing)


def compiled_path(name: str, function: ast.FunctionDef, device: str, options: str) -> FastPath:
    """Its `call` is a decorator that puts the function under torch.compile, with these keyword arguments."""
    bare = copy.deepcopy(function.args)
    bare.defaults, bare.kw_defaults = [], [None] * len(bare.kwonlyargs)
    parameters = [node for node in ast.walk(bare) if isinstance(node, ast.arg)]
    for parameter in parameters:
        parameter.annotation = None
    positional = [each.arg for each in (*bare.posonlyargs, *bare.args)] + (
        [f"*{bare.vararg.arg}"] if bare.vararg else []
    )
    keywords, others = [each.arg for each in bare.kwonlyargs], [bare.kwarg.arg] if bare.kwarg else []
    variables = Names((function.name, *(each.arg for each in parameters)))
    source = render(
        "compiled",
        name=name,
        function=function.name + "_" * (function.name in ("types", "functools", "wrapper", "_choose")),
        device=device,
        options=options,
        original=variables.fresh("original"),
        choose=variables.fresh("choose"),
        signature=ast.unparse(bare),
        given=[*positional, *keywords, *(f"*{each}.values()" for each in others)],
        passed=", ".join((*positional, *(f"{each}={each}" for each in keywords), *(f"**{each}" for each in others))),
    )
    return _whole(source, f"_fast_{name}")


def _whole(source: str, call: str) -> FastPath:
    definitions = _with_helpers(_definitions(source))
    scopes = [symtable.symtable("\n".join(definitions.values()), "patch", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
    used = {symbol.get_name() for scope in scopes for symbol in scope.get_symbols() if symbol.is_global()}
    return FastPath([statement for name, statement in _IMPORTS.items() if name in used], definitions, call)
