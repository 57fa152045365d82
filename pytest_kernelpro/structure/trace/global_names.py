"""The global constants and functions that a traced call has used. A library may be patched after it is imported."""

import dis
import functools
import inspect
import itertools
import logging
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from pytest_kernelpro.structure.graph import Defined, is_literal
from pytest_kernelpro.structure.python_text import literal
from pytest_kernelpro.structure.trace.containers import Containers
from pytest_kernelpro.structure.trace.type_checks import is_instance

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), sysconfig.get_path("stdlib"), "<")
_MOST_ENTRIES = 32


def origin(value: Any, names: Mapping[str, Any]) -> str:
    """As the patch's `_origin` gives it."""
    module = getattr(value, "__globals__", {}).get("__name__") or getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if "<locals>" in name:  # PyTorch's max_pool2d and max_pool3d differ in nothing else
        name += f" as {getattr(value, '__name__', '')}"
    around = f" around {origin(value.__wrapped__, names)}" if hasattr(value, "__wrapped__") else ""
    return (name if module == names["__name__"] else f"{module}.{name}") + around


def found_at(names: Mapping[str, Any], path: str) -> Any:
    first, *rest = path.split(".")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), rest, names.get(first))


def has_a_name_of_its_own(code: Any) -> bool:
    """A lambda has none, nor has an object, nor what a function or a decorator makes anew each time."""
    if inspect.isfunction(code):
        return found_at(getattr(inspect.unwrap(code), "__globals__", {}), code.__qualname__) is code
    is_bound = inspect.ismethod(code) and not inspect.isclass(code.__self__)
    return not is_bound and "<" not in getattr(code, "__qualname__", "<")


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "-packages/" in file


def _is_named_by_its_library(function: FunctionType) -> bool:
    """PyTorch makes several of its operators as closures, and gives each the name that its module keeps it under."""
    home = sys.modules.get(function.__module__)
    return _belongs_to_a_library(home) and getattr(home, function.__name__, None) is function


def _belongs_to_a_library(value: Any) -> bool:
    module = sys.modules.get(value.__module__) if inspect.isclass(value) else value
    return inspect.ismodule(module) and _is_library(getattr(module, "__file__", None) or "<built in>")


def _is_a_registry(value: Any) -> bool:
    """A short table of constants or functions. An empty one may be a cache that is yet to be filled."""
    is_short = isinstance(value, Mapping) and 0 < len(value) <= _MOST_ENTRIES
    return is_short and all(
        is_literal(key) and (is_literal(item) or inspect.isroutine(item)) for key, item in value.items()
    )


def _chains(code: CodeType) -> Iterator[list[str]]:
    """Each global that the code names, with the attributes that it takes of it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL":
            taken = itertools.takewhile(lambda later: later.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[at + 1 :])
            yield [step.argval, *(later.argval for later in taken)]


class GlobalNames:
    def __init__(self, function: Any, containers: Containers) -> None:
        self._own, self._code = function.__globals__, function.__code__
        # By module, which is "" for the function's own, and by dotted path.
        self.expected: dict[tuple[str, str], Any] = {}
        # The code of the methods that are checked on their layers.
        self.methods: set[CodeType] = set()
        self.problem = ""
        self._containers = containers
        # The objection to each nameless function, should it run. A table may hold some that never do.
        self._nameless: dict[CodeType, str] = {}

    def entered(self, frame: FrameType) -> None:
        code, names = frame.f_code, frame.f_globals
        self.problem = self._nameless.get(code, self.problem)
        is_reached_by_super = code is not self._code and code not in self.methods and "." in code.co_qualname
        is_project = names is self._own or not _is_library(code.co_filename)
        if is_reached_by_super and (is_project or code.co_name == "forward"):
            method = found_at(names, code.co_qualname)
            if inspect.isfunction(method):
                self._expect(names, code.co_qualname, method)
        for first, *attributes in _chains(code) if is_project else ():
            if names.get(first, is_instance) is not is_instance:
                self._follow(names, first, attributes)

    def _follow(self, names: Mapping[str, Any], path: str, attributes: list[str]) -> None:
        value = names[path]
        while inspect.ismodule(value) or inspect.isclass(value):
            if _belongs_to_a_library(value) or not attributes or not hasattr(value, attributes[0]):
                return
            path, value = f"{path}.{attributes[0]}", getattr(value, attributes.pop(0))
        if is_literal(value) or callable(value):
            self._expect(names, path, self._containers.noted(f"the global variable {path}", value))
        elif isinstance(value, logging.Logger):  # it decides nothing
            return
        elif _is_a_registry(value):
            self._containers.noted(f"the global variable {path}", value)
            self._expect(names, f"{path}.__len__()", len(value))
            for key in value:
                self._expect(names, f"{path}[{literal(key)}]", value[key])
        else:
            self.problem = f"it reads the global variable {path}"

    def _expect(self, names: Mapping[str, Any], path: str, value: Any) -> None:
        module = "" if names is self._own else names["__name__"]
        self.expected[module, path] = value if is_literal(value) else Defined(origin(value, self._own))
        if is_literal(value) or has_a_name_of_its_own(value):
            return
        name = getattr(value, "__qualname__", type(value).__qualname__)
        objection = f"it uses the global variable {path}, which a guard could not tell from another {name}"
        if not inspect.isfunction(value):
            self.problem = objection
        elif not _is_named_by_its_library(value):
            self._nameless[value.__code__] = objection
