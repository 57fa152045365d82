"""The traced graph: torch.fx nodes, each with an example of its value on the meta device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from pytest_kernelpro.capture.tensors import memory_order
from pytest_kernelpro.errors import ProposerError


class Untraceable(ProposerError):
    """The function does something that straight-line code with guards cannot stand for."""


def expect(value: object, traced: object) -> None:
    """As a node: the rest of the graph holds only if the value is the one that was traced."""


# What is noted of a layer beside its attributes, under keys that no attribute has. An opaque one is called as it is.
CLASS, CALLED, OPAQUE, CHILDREN = "class", "is called", "is opaque", "its children"
_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


@dataclass(frozen=True)
class Defined:
    """A class or a function, by where it was defined and what is wrapped around it."""

    origin: str
    is_method: bool = False


@dataclass(frozen=True)
class Folding:
    """Calls of `other_ranks` can be made on views that have the traced `rank`."""

    # The parameters that hold the rows.
    names: tuple[str, ...]
    rank: int
    other_ranks: tuple[int, ...]


@dataclass
class Traced:
    graph: Graph
    parameters: list[str]
    # Python conditions on the arguments, under which the graph is the function.
    conditions: list[str] = field(default_factory=list)
    # By the parameter that holds a module, then by a submodule's path: what the trace read of it.
    settings: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    # Of the arguments and what plain objects among them hold: a TensorOutline, `float` or Defined.
    arguments: dict[str, Any] = field(default_factory=dict)
    # Constants and functions, by module and dotted path. The function's own module is "".
    globals: dict[tuple[str, str], Any] = field(default_factory=dict)
    # Whether it was traced with autograd on.
    trains: bool = False
    # As Python, the modules' whole numbers that it was traced for, and that another trace might leave free.
    fixed_sizes: list[str] = field(default_factory=list)
    folding: Folding | None = None

    @property
    def returns_nothing(self) -> bool:
        return self.graph.output_node().args[0] is None


def is_literal(value: Any) -> bool:
    return all(map(is_literal, value)) if isinstance(value, tuple | list) else isinstance(value, _LITERALS)


def stride_pattern(shape: Sequence[int], strides: Sequence[int]) -> tuple[int | None, ...]:
    """As the patch's `_lies_in` takes it."""
    return tuple(dim if strides[dim] else None for dim in memory_order(shape, strides))


def order_of(node: Any) -> tuple[int, ...]:
    return memory_order(shape_of(node), example(node).stride())


def example(value: Any) -> Any:
    return value.meta["example"] if isinstance(value, Node) else value


def is_tensor(value: Any) -> bool:
    return isinstance(example(value), torch.Tensor)


def shape_of(node: Any) -> tuple[int, ...]:
    return tuple(example(node).shape)


def needs_gradient(value: Any) -> bool:
    return is_tensor(value) and bool(example(value).requires_grad)


def may_use_tensor_cores(node: Node, kind: str) -> bool:
    """For float32, only if TF32 was allowed for this kind, "conv" or "matmul", when the test made the call."""
    return bool(example(node).dtype != torch.float32 or kind in node.meta["tf32"])


def has_effect(node: Node) -> bool:
    """It draws random numbers or calls a module that may keep state, so it has to keep its place."""
    return is_random(node) or bool(node.meta.get("effect"))


def is_random(node: Node) -> bool:
    return bool(node.meta.get("random"))


def operator_of(node: Any) -> str:
    """One name for a function, its method and its operator: `torch.mul`, `x.mul` and `*` are all "mul"."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    name = node.target if isinstance(node.target, str) else node.target.__name__
    name = name.removeprefix("linalg_").removeprefix("special_")
    return _SYNONYMS.get(name, name)


_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "clip": "clamp",
    "expit": "sigmoid",
    "bmm": "matmul",
    "mm": "matmul",
    "concat": "cat",
    "concatenate": "cat",
}


@dataclass(frozen=True)
class Helper:
    """A function in one of the templates of helpers, which the patch brings along."""

    patch_name: str

    @property
    def __name__(self) -> str:
        return self.patch_name

    def __call__(self) -> None:
        raise NotImplementedError("it exists only in the patch")


def bound(node: Node, signature: Callable[..., Any]) -> Any:
    """What `signature` makes of the node's arguments, or None if they do not fit it."""
    try:
        return signature(*node.args, **node.kwargs)
    except TypeError:
        return None


def is_constant(*values: Any) -> bool:
    """Whether none of them is only known at run time."""
    found: list[Node] = []
    torch.fx.node.map_arg(values, found.append)
    return not found


def add_node(before: Node, target: Any, args: tuple[Any, ...], value: Any, name: str = "") -> Node:
    """A string as the target is a method of the first argument."""
    with before.graph.inserting_before(before):
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = before.graph.create_node(kind, target, args, {}, name or None)
    node.meta["example"] = value
    return node


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
