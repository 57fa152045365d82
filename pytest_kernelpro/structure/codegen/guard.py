"""The conditions under which a traced graph is the function, as Python. Their helpers are in templates/guards.py.j2."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_kernelpro.capture.call import TensorOutline
from pytest_kernelpro.structure.aliases import is_written
from pytest_kernelpro.structure.graph import CALLED, CHILDREN, CLASS, OPAQUE, Defined, Traced, is_tensor, stride_pattern
from pytest_kernelpro.structure.python_text import Names, equality, expression_for, literal


class Guard:
    """With a `capability`, other GPUs keep the original code."""

    def __init__(self, traced: Traced, capability: tuple[int, int] | None) -> None:
        self._traced, self._capability = traced, capability
        self._variables = Names(
            (
                *traced.parameters,
                "sys",
                "type",
                "list",
                "getattr",
                "hasattr",
                "isinstance",
                "each",
                "int",
                "tuple",
                "dict",
            )
        )
        # The variable that holds the globals of the patched file.
        self.names = self._variables.fresh("names")
        self._gpu = ""
        self.devices: set[str] = set()
        # By a layer's expression, the variable that holds it.
        self._held_layers: dict[str, str] = {}

    def shortened(self, expression: str) -> str:
        """After the conditions, which have looked its layer up. Each step to a layer takes the host a microsecond."""
        if expression in self._held_layers:
            return self._held_layers[expression]
        owner, _, name = expression.rpartition(".")
        return f"{self._held_layers[owner]}.{name}" if owner in self._held_layers else expression

    def conditions(self) -> list[str]:
        traced = self._traced
        found = [*traced.conditions, *(self._is(name, expected) for name, expected in traced.arguments.items())]
        for root, layers in traced.settings.items():
            found += self._layers(root, layers)
        for (module, path), expected in traced.globals.items():
            first = re.split(r"[.\[]", path)[0]
            start = f"sys.modules[{literal(module)}].{first}" if module else f"{self.names}[{literal(first)}]"
            found.append(self._is(start + path.removeprefix(first), expected))
        given = [node for node in traced.graph.nodes if node.op in ("placeholder", "get_attr") and is_tensor(node)]
        if written := [node.target for node in given if is_written(node)]:
            others = [node.target for node in given if node.target not in written]
            found.append(f"_are_apart([{', '.join(written)}], [{', '.join(others)}])")
        return found + [f"not torch.is_autocast_enabled({literal(device)})" for device in sorted(self.devices)]

    def _is(self, value: str, expected: Any) -> str:
        if isinstance(expected, TensorOutline):
            order = stride_pattern(expected.shape, expected.strides)
            needs = ", needs_gradient=True" if self._traced.trains and expected.requires_grad else ""
            return f"_is_tensor({value}, {self._device(value, expected.device)}, {expected.dtype}, {order}{needs})"
        if isinstance(expected, Defined):
            return f"_is({value}, {literal(expected.origin)}, {self.names})"
        if expected is int:
            return f"type({value}) is int"
        return f"isinstance({value}, float)" if expected is float else equality(value, expected)

    def _device(self, tensor: str, kind: str) -> str:
        self.devices.add(kind)
        if kind == "cpu":
            return "_CPU"
        if self._gpu:
            return self._gpu
        self._gpu = self._variables.fresh("gpu")
        return f"{self._gpu} := _gpu_of({tensor}, {self._capability})"

    def _layers(self, root: str, layers: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
        known = {"": root}

        def reach(path: str) -> str:
            parent, _, step = path.rpartition(".")
            return known[path] if path in known else _attribute(reach(parent), step)

        for path, read in sorted(layers.items(), key=lambda item: item[0].count(".") + bool(item[0])):
            layer = first_use = reach(path)
            if path:
                step = path.rpartition(".")[2]
                layer = known[path] = self._variables.fresh(step if step.isidentifier() else "layer")
                first_use = f"{layer} := {first_use}"
                self._held_layers[expression_for(root, path)] = layer
            yield self._is(f"type({first_use})", read[CLASS])
            yield from self._settings(layer, read)

    def _settings(self, layer: str, read: Mapping[str, Any]) -> Iterator[str]:
        only_runs_forward = CALLED in read and "__call__" not in read
        for name, expected in read.items():
            if name == CLASS or (name == "forward" and only_runs_forward):
                continue
            if name == CALLED and only_runs_forward:
                yield f"_only_runs({layer}, {literal(read['forward'].origin)}, {self.names})"
            elif name == CALLED:
                yield f"_has_no_hooks({layer})"
            elif name == OPAQUE and self._traced.trains:
                yield f"[each.requires_grad for each in {layer}.parameters()] == {expected}"
            elif name == OPAQUE:
                yield f"_needs_no_gradient({layer})"
            elif name == CHILDREN:
                yield f"list({layer}._modules) == {literal(expected)}"
            elif expected is ...:
                yield f"not hasattr({layer}, {literal(name)})"
            elif isinstance(expected, Defined) and expected.is_method:
                yield f"_has_method({layer}, {literal(name)}, {literal(expected.origin)}, {self.names})"
            else:
                yield self._is(_attribute(layer, name), expected)


def _attribute(owner: str, name: str) -> str:
    return f"{owner}.{name}" if name.isidentifier() else f"getattr({owner}, {literal(name)})"
