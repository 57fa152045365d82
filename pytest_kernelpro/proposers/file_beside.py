"""Putting generated code into a file beside the function's, and the few lines that make the function use it."""

import ast
import itertools
import re
import sys
from pathlib import PurePosixPath

from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.patch import objection_to_new_file
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.scope import names_set
from pytest_kernelpro.proposers.source_edits import Edits, parse
from pytest_kernelpro.structure.fast_path import FastPath


class FileBeside:
    """Each function gets a file and an import of its own, so that patches to neighbours apply in any order."""

    def __init__(self, problem: Problem) -> None:
        function = problem.function
        assert problem.definition and function
        self._problem, self._function = problem, function
        self._path = PurePosixPath(problem.definition[0])
        self._text = problem.sources[problem.definition[0]]
        self._body = parse(self._text).body
        self._holder = holder = next(s for s in self._body if function.lineno <= (s.end_lineno or 0))
        owners = [holder.name] if isinstance(holder, ast.ClassDef) else []
        self._title = ".".join((*owners, function.name))
        rivals = [_plain(getattr(statement, "name", "")) for statement in self._body if statement is not holder]
        is_clear = owners and function.name == "forward" and _plain(owners[0]) not in rivals
        wanted = _plain(owners[0] if is_clear else self._title) or "function"
        options = itertools.chain([wanted], (f"{wanted}_{number}" for number in range(2, 100)))
        self.name = next((name for name in options if self._is_free(name)), wanted)

    def _module(self, name: str) -> str:
        return f"_{_plain(self._path.stem)}_{name}_fast"

    def _is_free(self, name: str) -> bool:
        file = self._problem.root / self._path.with_name(f"{self._module(name)}.py")
        return not re.search(rf"\b_fast_{name}\b", self._text) and not objection_to_new_file(file)

    def tried_first(self, path: FastPath, what: str) -> dict[str, str]:
        """The new texts. The function stays as it is, behind lines that TorchScript passes over."""
        edits, function = Edits(self._text), self._function
        if "torch" in names_set(function) or any(map(_imports_torch, ast.walk(function))):
            raise ProposerError("it has a variable of its own by the name torch")
        has_torch = any(_imports_torch(each) for each in self._body if each.lineno < self._holder.lineno)
        self._import(edits, "Triton is missing", [f"_fast_{self.name} = None"], with_torch=not has_torch)
        first, result = function.body[ast.get_docstring(function) is not None], edits.new_name("fast", function)
        step = self._step(edits)
        lines = [
            "if not torch.jit.is_scripting():  # A fused copy of the code below. Change both, or delete it.",
            f"{step}{result} = {path.call} if _fast_{self.name} else None",
            f"{step}if {result} is not None:",
            f"{step}{step}return {None if path.returns_nothing else result}",
        ]
        edits.insert_before(first, lines, above_comments=True)
        return self._files(edits, path, what)

    def decorating(self, path: FastPath, what: str) -> dict[str, str]:
        edits = Edits(self._text)
        unchanged = ["", f"def _fast_{self.name}(function):", f"{self._step(edits)}return function"]
        self._import(edits, "The function stays as it is", unchanged, with_torch=False)
        # Innermost, so that staticmethod and the like still wrap it.
        edits.insert_at_line(self._function.lineno, [f"{edits.indent_of(self._function)}@{path.call}"])
        return self._files(edits, path, what)

    def _step(self, edits: Edits) -> str:
        return edits.indent_of(self._function.body[0]).removeprefix(edits.indent_of(self._function)) or "    "

    def _import(self, edits: Edits, remark: str, otherwise: list[str], *, with_torch: bool) -> None:
        step, dot = self._step(edits), "." * self._is_in_a_package
        lines = ["import torch", ""] if with_torch else []
        lines += ["try:", f"{step}from {dot}{self._module(self.name)} import _fast_{self.name}"]
        lines += [f"except ImportError:  # {remark}.", *(line and step + line for line in otherwise), "", ""]
        edits.insert_before(self._holder, lines, above_comments=True)

    @property
    def _is_in_a_package(self) -> bool:
        """As the test has imported it, which tells a namespace package from a folder of scripts."""
        file = self._problem.root / self._path
        loaded = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        packages = (bool(names.get("__package__")) for names in loaded if names.get("__file__") == str(file))
        return next(packages, file.with_name("__init__.py").is_file())

    def _files(self, edits: Edits, path: FastPath, what: str) -> dict[str, str]:
        header = f'"""{what} for `{self._title}`. Calls that the guard does not know run the original code."""\n\n'
        added = self._path.with_name(f"{self._module(self.name)}.py")
        return {str(self._path): edits.result(), str(added): header + path.source}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_").lower()


def _imports_torch(statement: ast.AST) -> bool:
    names = statement.names if isinstance(statement, ast.Import) else []
    return any((alias.asname or alias.name.partition(".")[0]) == "torch" for alias in names)
