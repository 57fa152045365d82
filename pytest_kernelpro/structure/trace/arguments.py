"""Standing in for a call's arguments, and noting what the guard has to ask of each."""

from collections.abc import Callable
from typing import Any

from torch import nn

from pytest_kernelpro.capture.call import TensorOutline
from pytest_kernelpro.structure.graph import Traced, Untraceable, example, is_literal
from pytest_kernelpro.structure.python_text import literal
from pytest_kernelpro.structure.trace.assumptions import Assumptions, summary


class Arguments:
    def __init__(
        self, traced: Traced, symbol: Callable[[str, Any], Any], assumptions: Assumptions, *, pins_whole_numbers: bool
    ) -> None:
        self._traced, self._symbol, self._assumptions = traced, symbol, assumptions
        self._free = (TensorOutline, float) if pins_whole_numbers else (TensorOutline, float, int)
        # By expression, each list or dict that the function was given, and what it held.
        self._containers: dict[str, tuple[Any, list[Any]]] = {}

    def stand_in(self, name: str, value: Any) -> Any:
        """`name` is Python for the value, such as `embeddings[0]`."""
        if isinstance(value, self._free) and not isinstance(value, bool):
            self._traced.arguments[name] = int if isinstance(value, int) else summary(value)
            return self._symbol(name, value)
        if isinstance(value, nn.Module):
            self._assumptions.add_root(name, value)
        elif is_literal(value):
            self._assumptions.require(name, value)
        elif type(value) in (tuple, list, dict) and (type(value) is not dict or is_literal(list(value))):
            return self._container(name, value)
        else:
            return self._assumptions.watched(name, value)
        return value

    def _container(self, name: str, value: Any) -> Any:
        keys = list(value) if isinstance(value, dict) else list(range(len(value)))
        holds = f"list({name}) == {literal(keys)}" if isinstance(value, dict) else f"len({name}) == {len(value)}"
        self._traced.conditions += [f"type({name}) is {type(value).__name__}", holds]
        items = {key: self.stand_in(f"{name}[{literal(key)}]", value[key]) for key in keys}
        container = items if isinstance(value, dict) else type(value)(items.values())
        self._containers[name] = container, _contents(container)
        return container

    def finish(self) -> None:
        for name, (container, before) in self._containers.items():
            if list(map(id, _contents(container))) != list(map(id, before)):
                raise Untraceable(f"it changes the {type(container).__name__} {name}")
        for node in list(self._traced.graph.nodes):
            if node.meta.get("is_pinned"):
                self._traced.arguments[node.target] = example(node)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
