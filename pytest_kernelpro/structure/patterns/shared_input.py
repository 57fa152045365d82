"""Linear layers with one input, as for queries, keys and values. The products add up that input's gradient."""

from torch.fx import Node

from pytest_kernelpro.structure.aliases import is_written
from pytest_kernelpro.structure.codegen.fused import size_in_bytes
from pytest_kernelpro.structure.codegen.pointwise import FLOATS
from pytest_kernelpro.structure.codegen.region import Config, MayJoin, Region, render
from pytest_kernelpro.structure.graph import example, needs_gradient, operator_of
from pytest_kernelpro.structure.patterns.algebra import layer_of
from pytest_kernelpro.structure.python_text import Names, literal


def _trained_input(node: Node) -> Node | None:
    layer = layer_of(node) if operator_of(node) == "linear" else None
    is_plain = layer and example(node).dtype in FLOATS and not any(map(is_written, node.all_input_nodes))
    return layer[0] if layer and is_plain and needs_gradient(layer[0]) else None


class SharedInput(Region):
    is_differentiable = True
    reserved = ("flat", "results", "result")

    def __init__(self, node: Node, x: Node) -> None:
        super().__init__([node])
        self._x = x

    @classmethod
    def around(cls, node: Node) -> Region | None:
        x = _trained_input(node)
        return cls(node, x) if x else None

    def grow(self, may_join: MayJoin) -> None:
        for node in self._x.users:
            is_beside = _trained_input(node) is self._x and self.members.isdisjoint(node.all_input_nodes)
            if is_beside and may_join({*self.members, node}):
                self.members.add(node)

    @property
    def saves_a_pass(self) -> bool:
        return len(self.members) > 1 and self.results == self.nodes

    def cost(self) -> float:
        return 3 * size_in_bytes(self._x) * (len(self.members) - 1)

    def configs(self) -> list[Config]:
        return [{"run": "one gradient for their input"}]

    def own_source(self, name: str, config: Config, names: Names) -> str:
        layers = list(filter(None, map(layer_of, self.nodes)))
        return render(
            "shared_input",
            **self.common(name, names),
            x=names.of(self._x),
            weights=[names.of(weight) for _, weight, _, _ in layers],
            biases=[literal(bias, names) for _, _, bias, _ in layers],
        )
