"""Running a traced call's steps from a CUDA graph, so that the host launches once."""

import inspect
import math
from collections.abc import Callable

from torch import nn
from torch.fx import Node

from pytest_kernelpro.capture.tensors import leaves
from pytest_kernelpro.structure import aliases
from pytest_kernelpro.structure.codegen.fused import size_in_bytes
from pytest_kernelpro.structure.codegen.launcher import as_tuple
from pytest_kernelpro.structure.codegen.region import parameter_name
from pytest_kernelpro.structure.graph import Traced, Untraceable, example, is_random, is_tensor, shape_of
from pytest_kernelpro.structure.python_text import Names

# A larger argument, such as a weight or a cache, is read where it lies.
_MOST_COPIED_BYTES = 1 << 20
# Arguments that many times as large as the traced ones keep the GPU busy, and their graphs would hold much memory.
_MOST_GROWTH = 4


def _takes_a_padding_mask(call: Node) -> bool:
    given = inspect.signature(call.meta["module"].forward).bind(*call.args, **call.kwargs).arguments
    return any(name.endswith("padding_mask") and value is not None for name, value in given.items())


class Replay:
    """Raises Untraceable, with the cause, if a graph could not stand for the call."""

    def __init__(self, traced: Traced) -> None:
        nodes = list(traced.graph.nodes)
        if traced.trains:
            raise Untraceable("it needs gradients")
        if any(map(is_random, nodes)):
            raise Untraceable("it draws random numbers")
        calls = [node for node in nodes if node.op == "call_module"]
        if padded := next(filter(_takes_a_padding_mask, calls), None):
            raise Untraceable(f"{padded.target} may read its padding mask on the host")
        # The paths of the layers that are called as they are.
        self.called = list(dict.fromkeys(str(node.target) for node in calls))
        returned = [each for each in leaves(nodes[-1].args[0], "").values() if isinstance(each, Node)]
        owners = [aliases.owner_of(node) for node in returned]
        if len(set(owners)) < len(owners) or any(map(aliases.is_given, owners)):
            raise Untraceable("a result shares its memory with an argument or with another result")
        given = [node for node in nodes if node.op in ("placeholder", "get_attr") and node.users]
        tensors = list(filter(is_tensor, given))
        self._written = list(filter(aliases.is_written, tensors))
        self._arguments = [node for node in tensors if node.op == "placeholder"]
        small = (node for node in self._arguments if size_in_bytes(node) <= _MOST_COPIED_BYTES)
        self._copied = [node for node in small if node not in self._written]
        self._held = [node for node in tensors if node not in self._copied]
        self._layers = [node for node in given if isinstance(example(node), nn.Module)]
        self._numbers = [node for node in given if node not in (*tensors, *self._layers)]
        # The copies in, the graph, and the copies out.
        self.launches = len(self._copied) + 1 + len(returned)

    def parameters(self, names: Names) -> str:
        """Of the function that runs the steps. It names them in `names`."""
        given = (*self._copied, *self._held, *self._numbers, *self._layers)
        named = [names.give(node, names.fresh(parameter_name(node))) for node in given]
        names.layers = {path: names.fresh(path.rpartition(".")[2].partition("[")[0]) for path in self.called}
        return ", ".join((*named, *names.layers.values()))

    def given(self, shortened: Callable[[str], str]) -> str:
        """What `_replayed` takes after the steps. As a guard's last condition, it is what the guard gives."""
        groups = [[str(node.target) for node in group] for group in (self._copied, self._held, self._numbers)]
        groups.append([*(str(node.target) for node in self._layers), *self.called])
        groups.append([str(node.target) for node in self._written])
        return as_tuple([as_tuple(list(map(shortened, group))) for group in groups])

    def lines(self, steps: str, given: str) -> list[str]:
        """For the guarded function. `steps` is the name of the other, and `given` holds what the guard gave."""
        replayed = f"return _replayed({steps}, *{given})"
        sized = self._copied or self._arguments
        if not sized:
            return [replayed]
        limit = _MOST_GROWTH * sum(math.prod(shape_of(node)) for node in sized)
        return [
            f"if {' + '.join(f'{node.target}.numel()' for node in sized)} > {limit}:",
            f"    return {steps}({', '.join(f'*{given}[{at}]' for at in range(4))})",
            replayed,
        ]
