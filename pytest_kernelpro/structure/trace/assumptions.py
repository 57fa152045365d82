"""What a trace takes for granted besides its tensors: modules' settings and the constants of the source file.

Another instance of the same class may have another stride, so the patch checks all of it on every call.
"""

import dis
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, Protocol
from unittest import mock

import torch
from torch import nn

from pytest_kernelpro.capture.call import TensorOutline
from pytest_kernelpro.structure.graph import Untraceable
from pytest_kernelpro.structure.python_text import literal

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList)
# PyTorch's layers that are one call of a function. The others are called as they are.
_PLAIN_FILES = ("activation", "conv", "container", "dropout", "flatten", "linear", "normalization", "pooling", "loss")
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), sysconfig.get_path("stdlib"), "<")
_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


def is_literal(value: Any) -> bool:
    return all(map(is_literal, value)) if isinstance(value, tuple | list) else isinstance(value, _LITERALS)


def summary(value: Any) -> Any:
    """As the patch's `_summary` gives it."""
    if isinstance(value, TensorOutline):
        return f"{len(value.shape)}D {value.dtype} on {value.device}"
    return value.__name__ if inspect.isroutine(value) else value


def _is_traced_through(module: nn.Module) -> bool:
    package, _, file = type(module).__module__.rpartition(".")
    is_plain = package == "torch.nn.modules" and file in _PLAIN_FILES and not isinstance(module, nn.MultiheadAttention)
    return is_plain or not package.startswith("torch")


class GraphBuilder(Protocol):
    """The tracer, as far as reads and calls of modules concern it."""

    is_evaluating: bool

    def evaluate(self, compute: Callable[[], Any]) -> Any: ...

    def attribute(self, path: str, tensor: torch.Tensor) -> Any: ...

    def call_module(self, path: str, module: nn.Module, read: dict[str, Any], args: Any, kwargs: Any) -> Any: ...


class Assumptions:
    def __init__(self, tracer: GraphBuilder, function: Callable[..., Any]) -> None:
        self._tracer, self._globals = tracer, function.__globals__
        self._paths: dict[int, tuple[str, str]] = {}
        self._twins: dict[int, list[tuple[str, str]]] = {}
        self._problem = ""
        self.conditions: list[str] = []
        self.settings: dict[str, dict[str, dict[str, Any]]] = {}
        if function.__code__.co_freevars not in ((), ("__class__",)):
            raise Untraceable("it is a closure")

    def require(self, name: str, value: Any) -> None:
        is_singleton = value is None or isinstance(value, bool)
        condition = f"{name} {'is' if is_singleton else '=='} {literal(value)}"
        self.conditions += [condition] if condition not in self.conditions else []

    def add_root(self, name: str, root: nn.Module) -> None:
        for path, module in root.named_modules(remove_duplicate=False):
            first = self._paths.setdefault(id(module), (name, path))
            if first != (name, path):  # another instance need not share the layer
                self._twins.setdefault(id(module), []).append((name, path))
        self._read_of(root)

    def _read_of(self, module: nn.Module) -> dict[str, Any]:
        if id(module) not in self._paths:
            raise Untraceable(f"it uses a {type(module).__name__} that is not part of an argument")
        root, path = self._paths[id(module)]
        read = self.settings.setdefault(root, {})
        if path not in read:
            if id(module) in self._twins and self._tracer.evaluate(lambda: module.state_dict()):
                raise Untraceable("it holds a layer with weights under two names")
            read[path] = {"class": type(module).__name__}
            if isinstance(module, _CONTAINERS):
                read[path]["length"] = self._tracer.evaluate(lambda: len(module))
            for other_root, other_path in self._twins.get(id(module), ()):
                self.settings.setdefault(other_root, {})[other_path] = read[path]
        return read[path]

    def _expression(self, module: nn.Module, *names: str) -> str:
        root, path = self._paths[id(module)]
        steps = [step for step in (*path.split("."), *names) if step]
        return root + "".join(f"[{step}]" if step.isdigit() else f".{step}" for step in steps)

    def _on_read(self, module: nn.Module, name: str, value: Any) -> Any:
        if self._tracer.is_evaluating or name in _BOOKKEEPING or name.startswith("__") or inspect.ismethod(value):
            return value
        if isinstance(value, nn.Module):
            self._read_of(value)
        elif isinstance(value, torch.Tensor):
            self._read_of(module)[name] = summary(self._tracer.evaluate(lambda: TensorOutline.of(value)))
            return self._tracer.attribute(self._expression(module, name), value)
        elif is_literal(value) or (inspect.isroutine(value) and str(value.__module__).startswith("torch")):
            self._read_of(module)[name] = summary(value)
        else:
            raise Untraceable(f"it reads {self._expression(module, name)}, a {type(value).__name__}")
        return value

    def _on_call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        read = self._read_of(module)
        if _is_traced_through(module):
            return module.forward(*args, **kwargs)
        read["training"] = module.training
        return self._tracer.call_module(self._expression(module), module, read, args, kwargs)

    def _on_frame(self, frame: FrameType, event: str, _: Any) -> None:
        """The global constants that each function of the project names."""
        code = frame.f_code
        is_library = code.co_filename.startswith(_LIBRARIES) or "-packages/" in code.co_filename
        if event != "call" or self._tracer.is_evaluating or (is_library and frame.f_globals is not self._globals):
            return
        for name in sorted({step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}):
            value = frame.f_globals.get(name)
            if name not in frame.f_globals or inspect.ismodule(value) or callable(value):
                continue
            if is_literal(value) and frame.f_globals is self._globals:
                self.require(name, value)
            else:
                self._problem = f"it reads the global variable {name}"

    @contextmanager
    def watching(self) -> Iterator[None]:
        tracer, registered, call, assign = (
            self._tracer,
            nn.Module.__getattr__,
            nn.Module.__call__,
            nn.Module.__setattr__,
        )

        def read(module: nn.Module, name: str) -> Any:
            return self._on_read(module, name, object.__getattribute__(module, name))

        def read_registered(module: nn.Module, name: str) -> Any:
            try:
                return self._on_read(module, name, registered(module, name))
            except AttributeError:
                self._on_read(module, name, ...)
                raise

        def called(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return call(module, *args, **kwargs) if tracer.is_evaluating else self._on_call(module, args, kwargs)

        def assigned(module: nn.Module, name: str, value: Any) -> None:
            if not tracer.is_evaluating:
                raise Untraceable(f"it sets the attribute {name} of a module")
            assign(module, name, value)

        hooks = {"__getattribute__": read, "__getattr__": read_registered, "__call__": called, "__setattr__": assigned}
        with ExitStack() as stack:
            for name, hook in hooks.items():
                stack.enter_context(mock.patch.object(nn.Module, name, hook))
            stack.callback(sys.setprofile, sys.getprofile())
            sys.setprofile(self._on_frame)
            yield
        if self._problem:
            raise Untraceable(self._problem)
