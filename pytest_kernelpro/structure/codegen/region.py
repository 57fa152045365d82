"""A region: the nodes that one function of the patch computes, with PyTorch's own operators as its fallback."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jinja2
from torch.fx import Node

from pytest_kernelpro.structure.aliases import is_write
from pytest_kernelpro.structure.codegen.pointwise import constant_of
from pytest_kernelpro.structure.graph import is_tensor, operator_of
from pytest_kernelpro.structure.python_text import Names

Config = dict[str, Any]
# Whether these nodes are free to join, and could run as one step without waiting for their own result.
MayJoin = Callable[[Iterable[Node]], bool]
EAGER: Config = {"run": "eager"}
INDUCTOR: Config = {"run": "inductor"}
_UNNAMED = ("float", "to", "type_as", "clone", "detach", "tensor", "neg", "eq", "dropout", "copy")


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    return jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def render(template: str, /, **values: Any) -> str:
    return _environment().get_template(f"{template}.py.j2").render(**values).strip() + "\n"


def parameter_name(node: Node) -> str:
    """`conv_bias` for self.conv.bias."""
    steps = re.findall(r"[A-Za-z_]\w*", str(node.target))[1:] if node.op == "get_attr" else []
    return "_".join(steps[-2:]) or node.name


class Region(ABC):
    # Names that its template uses.
    reserved: tuple[str, ...] = ()
    # Whether it does a library's work, so that leaving that to the library frees the rest for other kernels.
    rivals_a_library = False
    # Whether its function has a backward pass of its own.
    is_differentiable = False
    # Whether it is part of a backward pass, which autograd may want to differentiate or map over a batch.
    is_backward = False

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.members = set(nodes)

    @abstractmethod
    def configs(self) -> list[Config]:
        """The settings of its kernel that are worth timing, the likeliest first."""

    @abstractmethod
    def own_source(self, name: str, config: Config, names: Names) -> str:
        """Its kernel, and the function `name` that launches it or falls back."""

    @abstractmethod
    def cost(self) -> float:
        """Roughly the bytes that it moves, with arithmetic counted as the bytes that take as long."""

    @property
    def saves_a_pass(self) -> bool:
        """False where PyTorch's own operator does just what its kernel would."""
        return True

    def grow(self, may_join: MayJoin) -> None:  # noqa: B027
        """Take in the neighbours that its kernel can compute too."""

    @property
    def nodes(self) -> list[Node]:
        return sorted(self.members)

    @property
    def inputs(self) -> list[Node]:
        given = (source for node in self.nodes for source in node.all_input_nodes if source not in self.members)
        return [source for source in dict.fromkeys(given) if constant_of(source) is None]

    @property
    def outputs(self) -> list[Node]:
        return [node for node in self.nodes if is_write(node) or not self.members.issuperset(node.users)]

    @property
    def results(self) -> list[Node]:
        """The outputs that its function returns."""
        return [node for node in self.outputs if not is_write(node)]

    def backward_guards(self, names: Names) -> list[str]:
        tensors = ", ".join(names.of(node) for node in self.inputs if is_tensor(node))
        return [f"_is_first_derivative({tensors})"] if self.is_backward else []

    @property
    def operators(self) -> list[str]:
        named = (operator_of(node).strip("_") for node in self.nodes if is_tensor(node))
        return [name for name in dict.fromkeys(named) if name not in _UNNAMED] or ["copy"]

    def source(self, name: str, config: Config) -> str:
        names = Names(self.reserved)
        for node in self.inputs:
            names.give(node, names.fresh(parameter_name(node)))
        if config in (EAGER, INDUCTOR):
            return render("in_pytorch", **self.common(name, names), compiled=config == INDUCTOR)
        return self.own_source(name, config, names)

    def common(self, name: str, names: Names) -> dict[str, Any]:
        """What every template is given. Call it before any other variable is named."""
        parameters = [names.of(node) for node in self.inputs]
        local = Names((*parameters, *self.reserved))
        for node, parameter in zip(self.inputs, parameters, strict=True):
            local.give(node, parameter)
        *first, last = self.nodes
        lines = [line for node in first for line in local.statements(node)]
        if self.outputs == [last] and not is_write(last):
            lines.append(f"return {local.expression(last)}")
        else:
            lines += [*local.statements(last), f"return {', '.join(map(local.of, self.results))}".rstrip()]
        *most, final = self.operators
        does = f"{', '.join(most)} and {final}" if most else final
        return {"name": name, "parameters": ", ".join(parameters), "fallback": lines, "does": does}
