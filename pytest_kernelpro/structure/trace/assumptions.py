"""What a trace takes for granted besides its tensors: modules' settings and the constants of the source file.

Another instance of the same class may have another stride, so the patch checks all of it on every call.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Protocol
from unittest import mock

import torch
from torch import nn

from pytest_kernelpro.capture.call import TensorOutline
from pytest_kernelpro.structure.graph import CALLED, CHILDREN, CLASS, OPAQUE, Defined, Untraceable
from pytest_kernelpro.structure.graph import is_literal as is_literal
from pytest_kernelpro.structure.python_text import equality, expression_for
from pytest_kernelpro.structure.trace.containers import Containers
from pytest_kernelpro.structure.trace.global_names import GlobalNames, found_at, origin
from pytest_kernelpro.structure.trace.type_checks import TypeChecks
from pytest_kernelpro.structure.trace.watched import FreeKey, Watched, stand_in

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
# Their methods only find a module's children and tensors.
_BOOKKEEPERS = (nn.Module.__module__, nn.Sequential.__module__)
# PyTorch's layers that are one call of a function. The others are called as they are.
_PLAIN_FILES = ("activation", "conv", "container", "dropout", "flatten", "linear", "normalization", "pooling", "loss")


def summary(value: Any) -> Any:
    """What a guard asks of an input of the graph: a tensor's outline, and of a float only that it is one."""
    return float if isinstance(value, float) else TensorOutline.of(value) if isinstance(value, torch.Tensor) else value


def _is_traced_through(module: nn.Module) -> bool:
    package, _, file = type(module).__module__.rpartition(".")
    is_plain = package == "torch.nn.modules" and file in _PLAIN_FILES and not isinstance(module, nn.MultiheadAttention)
    only_looks_up = type(module) is nn.Embedding and vars(module)["max_norm"] is None
    return is_plain or only_looks_up or not package.startswith("torch")


class GraphBuilder(Protocol):
    """The tracer, as far as reads and calls of modules concern it."""

    is_evaluating: bool

    def evaluate(self, compute: Callable[[], Any]) -> Any: ...

    def attribute(self, path: str, tensor: torch.Tensor | float) -> Any: ...

    def is_symbol(self, value: Any) -> bool: ...

    def call_module(self, path: str, module: nn.Module, read: dict[str, Any], args: Any, kwargs: Any) -> Any: ...


class Assumptions:
    """With `pins_floats`, a module's floats are constants of the graph and not its inputs.

    `free_keys` and `free_sizes` are modules' whole numbers, as Python, that are to be read anew in each call.
    """

    def __init__(
        self,
        tracer: GraphBuilder,
        function: Callable[..., Any],
        *,
        pins_floats: bool = False,
        free_keys: Collection[str] = (),
        free_sizes: Collection[str] = (),
    ) -> None:
        self._free_keys, self._free_sizes = free_keys, free_sizes
        # The whole numbers of the project's own modules that have become constants of the graph.
        self.fixed_sizes: dict[str, None] = {}
        self._whole_numbers: dict[str, int] = {}
        self.keys: set[int] = set()
        self._tracer, self._globals, self._pins_floats = tracer, function.__globals__, pins_floats
        self._containers = Containers()
        self.global_names, self._type_checks = GlobalNames(function, self._containers), TypeChecks()
        self._paths: dict[int, tuple[str, str]] = {}
        self._twins: dict[int, list[tuple[str, str]]] = {}
        self.conditions: list[str] = []
        # By expression, the tensors and the code that plain objects hold.
        self.held: dict[str, Any] = {}
        self.settings: dict[str, dict[str, dict[str, Any]]] = {}
        if function.__code__.co_freevars not in ((), ("__class__",)):
            raise Untraceable("it is a closure")

    def require(self, name: str, value: Any) -> None:
        self.require_that(equality(name, value))

    def require_that(self, condition: str) -> None:
        self.conditions += [condition] if condition not in self.conditions else []

    def watched(self, name: str, value: Any) -> Watched:
        return Watched(name, value, self)

    def held_setting(self, name: str, value: Any) -> Any:
        """A copy, so that no symbol is left in the object's own."""
        return self._containers.noted(name, copy.deepcopy(value))

    def held_tensor(self, name: str, tensor: torch.Tensor) -> Any:
        self.held[name] = self._tracer.evaluate(lambda: summary(tensor))
        return self._tracer.attribute(name, tensor)

    def held_code(self, name: str, code: Any) -> None:
        self.held[name] = Defined(origin(code, self._globals))
        if inspect.isfunction(function := inspect.unwrap(code)):
            self.global_names.methods.add(function.__code__)

    def possible_keys(self) -> list[str]:
        return [name for name, value in self._whole_numbers.items() if value in self.keys]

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
            read[path] = {CLASS: self._defined_class(type(module))}
            for other_root, other_path in self._twins.get(id(module), ()):
                self.settings.setdefault(other_root, {})[other_path] = read[path]
        return read[path]

    def _defined_class(self, kind: type) -> Defined:
        is_own = kind.__module__ == self._globals["__name__"]
        home = self._globals if is_own else getattr(sys.modules.get(kind.__module__), "__dict__", {})
        if found_at(home, kind.__qualname__) is not kind:
            raise Untraceable(f"its class {kind.__qualname__} cannot be imported, so a guard could not know it")
        return Defined(origin(kind, self._globals))

    def _note_method(self, module: nn.Module, name: str) -> None:
        if name in vars(module):
            raise Untraceable(f"it calls {self._expression(module, name)}, which is not a method of its class")
        method = getattr(type(module), name)
        self._read_of(module)[name] = Defined(origin(method, self._globals), is_method=True)
        if inspect.isfunction(function := inspect.unwrap(method)):
            self.global_names.methods.add(function.__code__)

    def _expression(self, module: nn.Module, *names: str) -> str:
        return expression_for(*self._paths[id(module)], *names)

    def _on_read(self, module: nn.Module, name: str, value: Any) -> Any:
        tracer = self._tracer
        if tracer.is_evaluating or name.startswith("__") or tracer.is_symbol(value):
            return value
        if name in _BOOKKEEPING:
            if name == "_modules":
                self._read_of(module)[CHILDREN] = list(value)
        elif inspect.ismethod(value):
            if value.__module__ not in _BOOKKEEPERS or name == "forward":
                self._note_method(module, name)
        elif isinstance(value, nn.Module):
            self._read_of(value)
        elif isinstance(value, torch.Tensor) or (isinstance(value, float) and not self._pins_floats):
            self._read_of(module)[name] = tracer.evaluate(lambda: summary(value))
            return tracer.attribute(self._expression(module, name), value)
        elif type(value) is int:
            return self._whole_number(module, name, value)
        elif is_literal(value):
            self._read_of(module)[name] = value
            return self.held_setting(self._expression(module, name), value)
        else:
            expression = self._expression(module, name)
            for twin in self._twins.get(id(module), ()):
                self.require_that(f"{expression_for(*twin, name)} is {expression}")
            return stand_in(expression, value, self)
        return value

    def _whole_number(self, module: nn.Module, name: str, value: int) -> Any:
        read, expression = self._read_of(module), self._expression(module, name)
        read[name] = int if expression in (*self._free_keys, *self._free_sizes) else value
        if expression in self._free_keys:
            return FreeKey(expression, value)
        if expression in self._free_sizes:
            return self._tracer.attribute(expression, value)
        if not type(module).__module__.startswith("torch."):
            self.fixed_sizes[expression] = None
        self._whole_numbers[expression] = value
        return value

    def _on_call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        read = self._read_of(module)
        read[CALLED] = True
        self._note_method(module, "forward")
        if type(module).__call__ is not nn.Module.__call__:
            self._note_method(module, "__call__")
        if _is_traced_through(module):
            return module.forward(*args, **kwargs)
        # The types of its tensors decide those of its results.
        held = self._tracer.evaluate(
            lambda: {
                n: summary(t) for n, t in (*module.named_parameters(recurse=False), *module.named_buffers("", False))
            }
        )
        needs = self._tracer.evaluate(lambda: [each.requires_grad for each in module.parameters()])
        read |= {OPAQUE: needs, "training": module.training, **held}
        return self._tracer.call_module(self._expression(module), module, read, args, kwargs)

    def _on_frame(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and not self._tracer.is_evaluating:
            self.global_names.entered(frame)
            self._type_checks.entered(frame)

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
            stack.enter_context(self._type_checks.in_force())
            stack.callback(sys.setprofile, sys.getprofile())
            sys.setprofile(self._on_frame)
            yield
        self._containers.check()
        if self.global_names.problem:
            raise Untraceable(self.global_names.problem)
