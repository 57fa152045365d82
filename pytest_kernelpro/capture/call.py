"""A call of a kernel, taken apart so that it can be made again on other inputs."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch

from pytest_kernelpro.capture.project import Project, code_of
from pytest_kernelpro.capture.reachable import Reach, Snapshot, holding
from pytest_kernelpro.capture.tensors import duplicate, is_plain, leaves, map_leaves

# By name: `args[0]`, `kwargs['beta']`, `parameter weight`, `buffer mean` or `variable x`.
Inputs = dict[str, Any]
# Two more names are for what a caller may choose and the test did not: a module's mode, and `default beta`.
TRAINING, DEFAULT = "training mode", "default "
# If this one is true, each argument that is a list or a tuple is passed as an iterator.
ITERATORS = "iterators"
_ATTRIBUTE = "attribute "
_MOST_SHAPES = _FEW = 3
_POSITION = re.compile(r"(?<=\])\[\d+\]|\[#\d+\]|\b\d+\.")
_CODE = (type, ModuleType, FunctionType, functools.partial)


def is_argument(name: str) -> bool:
    return name.startswith(("args[", "kwargs["))


def representatives(names: Iterable[str]) -> list[str]:
    """Of a long list's items, or a stack's layers, only the last."""
    families: dict[str, list[str]] = {}
    for name in names:
        families.setdefault(_POSITION.sub("", name), []).append(name)
    return [name for family in families.values() for name in (family if len(family) <= _FEW else family[-1:])]


def copied(inputs: Inputs) -> Inputs:
    return {name: duplicate(value) if is_plain(value) else value for name, value in inputs.items()}


def tensors_in(values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


def device_of(inputs: Inputs) -> torch.device:
    return next((tensor.device for tensor in tensors_in(inputs).values() if tensor.is_cuda), torch.device("cpu"))


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    name = str(getattr(function, "__name__", type(function).__name__))
    return str(getattr(function, "__qualname__", name)).removesuffix(".apply") if name == "apply" else name


def identity_of(function: Callable[..., Any], project: Project) -> str:
    """The same for every call of one function, in any copy of the project."""
    code = code_of(function)
    if code is None:
        return name_of(function)
    line = f":{code.co_firstlineno}" if code.co_name == "<lambda>" else ""
    return f"{project.relative(code.co_filename) or code.co_filename}{line}::{code.co_qualname}::{name_of(function)}"


def shapes_in_words(inputs: Inputs) -> str:
    """Such as `512×32, 16×32 float32`."""
    tensors = {name: tensor for name, tensor in tensors_in(inputs).items() if tensor.dim()}
    shown = [tensor for name, tensor in tensors.items() if is_argument(name)] or list(tensors.values())
    shapes = list(dict.fromkeys("×".join(map(str, tensor.shape)) for tensor in shown))
    dtype = str(max(shown, key=torch.numel).dtype).removeprefix("torch.") if shown else "no tensor"
    return f"{', '.join(shapes[:_MOST_SHAPES])}{', ...' if shapes[_MOST_SHAPES:] else ''} {dtype}".strip()


@dataclass(frozen=True)
class TensorOutline:
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: str
    requires_grad: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorOutline":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type, tensor.requires_grad)


@dataclass(frozen=True)
class CallOutline:
    """A call with a TensorOutline for each tensor argument: enough to trace it, and no input to learn from."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    needs_gradients: bool
    # Of "conv" and "matmul", those for which PyTorch was set to allow TF32.
    tf32: tuple[str, ...] = ()


class Call:
    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], project: Project
    ) -> None:
        self.function, self._args, self._kwargs = function, args, kwargs
        arguments = leaves(args, "args") | leaves(kwargs, "kwargs")
        carried = _carried(function, project) | {
            f"{name}.": value for name, value in arguments.items() if isinstance(value, torch.nn.Module)
        }
        held = {f"variable {name}": value for name, value in tensors_in(carried).items()}
        roots = {prefix: value for prefix, value in carried.items() if isinstance(value, torch.nn.Module)}
        for prefix, root in roots.items():
            held |= _module_state(root, prefix)
        self._roots = list(roots.values())
        # By prefix, the modules, or else the object whose method it is.
        owner = getattr(function, "__self__", function)
        is_object = hasattr(owner, "__dict__") and not isinstance(owner, _CODE)
        self.owners: dict[str, Any] = ({"": owner} if is_object else {}) | roots
        self._modules = [module for root in self._roots for module in root.modules()]
        given, own = Reach({"args": args, "kwargs": kwargs}), Reach(self._public_attributes())
        self._as_given = Snapshot(given.tables.values())
        # An owner may fill a cache on its first call, so only what it holds already is put back and compared.
        self._own_names = {name for name, value in own.leaves.items() if isinstance(value, torch.Tensor | int | float)}
        self._own_places = [(*own.places[name], own.leaves[name]) for name in self._own_names & own.places.keys()]
        if is_object and not isinstance(owner, torch.nn.Module):
            fields = vars(owner)
            self._own_places += [(fields, key, fields[key]) for key in fields if _ATTRIBUTE + key in self._own_names]
        reached = {f"variable {name}": tensor for name, tensor in tensors_in(given.leaves).items()}
        reached |= {f"buffer {name.removeprefix(_ATTRIBUTE)}": t for name, t in tensors_in(own.leaves).items()}
        reached |= tensors_in({f"{name}.grad": tensor.grad for name, tensor in reached.items() if tensor.is_leaf})
        everything = (*given.leaves.values(), *own.leaves.values())
        self.generators = {each: each.get_state() for each in everything if isinstance(each, torch.Generator)}
        named = set(map(id, (held | arguments).values()))
        held |= {name: tensor for name, tensor in reached.items() if id(tensor) not in named}
        self.choices: Inputs = _unused_defaults(function, args, kwargs)
        if self._roots:
            self.choices[TRAINING] = self._roots[0].training
        self.inputs: Inputs = {}
        # A tensor that is passed twice is one input, so that it is still one tensor in every later call.
        self._first_name: dict[int, str] = {}
        for name, value in (held | arguments).items():
            if (is_plain(value) and self._first_name.setdefault(id(value), name) == name) or isinstance(
                value, bool | int | float
            ):
                self.inputs[name] = value
        self._held = {name: tensor for name, tensor in tensors_in(self.inputs).items() if not is_argument(name)}
        outlines = map_leaves((args, kwargs), lambda _, leaf: TensorOutline.of(leaf) if is_plain(leaf) else leaf, "")
        tracked = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(self.inputs).values())
        backends = {"conv": torch.backends.cudnn.conv, "matmul": torch.backends.cuda.matmul}  # type: ignore[attr-defined]
        tf32 = tuple(kind for kind, backend in backends.items() if backend.fp32_precision == "tf32")
        self.outline = CallOutline(function, outlines[0], outlines[1], tracked, tf32)

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._args, self._kwargs

    @contextmanager
    def using(self, inputs: Inputs) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Give the arguments for these inputs. Meanwhile the tensors that the function holds point at them too.

        Objects and containers are as they were before the test's call, and no change to them lasts.
        """
        with self._as_given.in_force(), holding(self._own_places), self._substituted(inputs) as arguments:
            now = {generator: generator.get_state() for generator in self.generators}
            _set_states(self.generators)
            try:
                yield arguments
            finally:
                _set_states(now)

    @contextmanager
    def _substituted(self, inputs: Inputs) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        def substitute(name: str, value: Any) -> Any:
            name = self._first_name.get(id(value), name) if isinstance(value, torch.Tensor) else name
            return self._held[name] if name in self._held else inputs.get(name, value)

        saved = [(tensor, tensor.data, tensor.grad if tensor.is_leaf else None) for tensor in self._held.values()]
        needs = [(tensor, tensor.requires_grad) for tensor in self._held.values() if tensor.is_leaf]
        attributes = [(module, _state_attributes(module)) for module in self._modules]
        modes = [(root, root.training) for root in self._roots] if TRAINING in inputs else []
        chosen = {name.removeprefix(DEFAULT): value for name, value in inputs.items() if name.startswith(DEFAULT)}
        try:
            for root, _ in modes:
                root.train(inputs[TRAINING])
            for name, tensor in self._held.items():
                if name in inputs:
                    tensor.data = inputs[name].detach()
                    if tensor.is_leaf:
                        if id(tensor.grad) not in self._first_name:  # or else it is an input, as to an optimiser
                            tensor.grad = None
                        _set_need(tensor, inputs[name].requires_grad)
            args, kwargs = map_leaves(self._args, substitute, "args"), map_leaves(self._kwargs, substitute, "kwargs")
            if inputs.get(ITERATORS):
                args, kwargs = tuple(map(_iterated, args)), {word: _iterated(each) for word, each in kwargs.items()}
            yield args, kwargs | chosen
        finally:
            for root, was_training in modes:
                root.train(was_training)
            for module, before in attributes:
                for name, value in before.items():
                    if getattr(module, name, None) is not value:
                        setattr(module, name, value)
            for tensor, needed in needs:
                _set_need(tensor if tensor.is_leaf else tensor.detach_(), needed)
            for tensor, data, grad in saved:
                tensor.data = data
                if tensor.is_leaf and tensor.grad is not grad:
                    tensor.grad = grad

    def _public_attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for prefix, owner in self.owners.items():
            for path, part in owner.named_modules() if isinstance(owner, torch.nn.Module) else [("", owner)]:
                buffers = dict(part.named_buffers(recurse=False)) if isinstance(part, torch.nn.Module) else {}
                found |= {
                    f"{_ATTRIBUTE}{prefix}{path}{'.' * bool(path)}{name}": each
                    for name, each in (vars(part) | buffers).items()
                    if not name.startswith("_")
                }
        return found

    def state(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Inside `using`: all that a call could replace in its arguments, and in its modules' public attributes."""
        attributes = self._public_attributes()
        own = {
            name: value
            for name, value in Reach(attributes).leaves.items()
            if name in self._own_names or (name in attributes and not isinstance(value, torch.Tensor))
        }
        return leaves(args, "args") | leaves(kwargs, "kwargs") | Reach({"args": args, "kwargs": kwargs}).leaves | own

    def differentiable(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        """Inside `using`: the tensors whose gradients the call defines."""
        tensors = {name: self._held.get(name, tensor) for name, tensor in tensors_in(inputs).items()}
        return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}

    def let_go(self) -> None:
        """No more calls will be made, so the test's tensors need not be kept alive."""
        self.inputs, self._held, self._args, self._kwargs = {}, {}, (), {}
        self._as_given, self._own_places = Snapshot([]), []

    def forget_values(self) -> None:
        """Free the test's own arguments, in a process that will only ever call with others."""
        for name, tensor in tensors_in(self.inputs).items():
            if is_argument(name) and tensor.untyped_storage().resizable():
                tensor.untyped_storage().resize_(0)


def _iterated(value: Any) -> Any:
    return iter(value) if type(value) in (list, tuple) and not all(type(each) is int for each in value) else value


def _set_states(generators: Mapping[torch.Generator, torch.Tensor]) -> None:
    for generator, state in generators.items():
        generator.set_state(state)


def _set_need(tensor: torch.Tensor, needs_gradient: bool) -> None:
    if tensor.requires_grad != needs_gradient and not tensor.is_inference():
        tensor.requires_grad_(needs_gradient)


def _unused_defaults(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        given = signature.bind_partial(*args, **kwargs).arguments
    except (TypeError, ValueError):  # a built-in has no signature
        return {}
    return {
        DEFAULT + name: parameter.default
        for name, parameter in signature.parameters.items()
        if type(parameter.default) in (bool, int, float)
        and parameter.kind is not parameter.POSITIONAL_ONLY
        and name not in given
        and not name.startswith("_")
    }


def _state_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Counters and caches that a call may rebind."""
    attributes = vars(module) | dict(module.named_buffers(recurse=False))
    return {name: value for name, value in attributes.items() if isinstance(value, torch.Tensor | int | float)}


def _module_state(module: torch.nn.Module, prefix: str) -> dict[str, torch.Tensor]:
    module = getattr(module, "_orig_mod", module)
    state: dict[str, torch.Tensor] = {f"parameter {prefix}{name}": value for name, value in module.named_parameters()}
    for path, part in module.named_modules():
        dotted = f"{prefix}{path}." if path else prefix
        state |= {f"buffer {dotted}{name}": value for name, value in tensors_in(_state_attributes(part)).items()}
    return state


def _carried(function: Any, project: Project) -> dict[str, Any]:
    """What a module, partial, method, object or closure brings to the call. A module's name is a prefix."""
    if isinstance(function, torch.nn.Module):
        return {"": function}
    if inspect.ismethod(function):
        return _carried(function.__self__, project)
    variables: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        variables = leaves(function.args, "partial") | leaves(function.keywords, "partial")
    elif inspect.isfunction(function):
        # In the kernel's own module such variables are tables and caches, which a candidate is free to change.
        if project.role(function.__code__.co_filename) == "test":
            closure = inspect.getclosurevars(function)
            variables = {**closure.globals, **closure.nonlocals}
    elif not (inspect.ismodule(function) or inspect.isclass(function)):
        variables = getattr(function, "__dict__", {})
    inner = _carried(function.func, project) if isinstance(function, functools.partial) else {}
    return inner | {
        f"{name}." if isinstance(value, torch.nn.Module) else name: value for name, value in variables.items()
    }
