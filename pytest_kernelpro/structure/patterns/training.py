"""A region whose results need gradients: its kernel, and those of its backward pass, behind an autograd function."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from pytest_kernelpro.capture.call import TensorOutline
from pytest_kernelpro.structure.aliases import is_written
from pytest_kernelpro.structure.codegen.region import EAGER, INDUCTOR, Config, Region, render
from pytest_kernelpro.structure.graph import Untraceable, example, is_tensor, needs_gradient
from pytest_kernelpro.structure.patterns.division import divide
from pytest_kernelpro.structure.patterns.gradients import ChainRule
from pytest_kernelpro.structure.patterns.rewrites import remove_unused
from pytest_kernelpro.structure.patterns.rotary import Rotary
from pytest_kernelpro.structure.patterns.row_totals import RowsWithTotals
from pytest_kernelpro.structure.patterns.rows import Rows
from pytest_kernelpro.structure.python_text import Names
from pytest_kernelpro.structure.trace.tracer import Tracer

_log = logging.getLogger(__name__)
_FINDERS = (Rotary.around, RowsWithTotals.around_a_reduction, RowsWithTotals.around)


def differentiable(region: Region) -> Region | None:
    """None if it needs a backward pass, and there is none for it."""
    if region.is_differentiable or not any(map(needs_gradient, region.outputs)):
        return region
    if not isinstance(region, Rows | Rotary) or any(map(is_written, (*region.inputs, *region.outputs))):
        return None
    try:
        return Trained(region)
    except Untraceable as why:
        _log.debug("%s stays with PyTorch: %s", region.operators, why)
        return None


def _in_backward(region: Region) -> Region:
    region.is_backward = True
    return region


class Trained(Region):
    is_differentiable = True
    reserved = ("ctx", "results", "result", "any")

    def __init__(self, forward: Rows | Rotary) -> None:
        super().__init__(forward.members)
        self._forward, tracer = forward, Tracer(trains=True)

        def symbol(name: str, node: Node) -> Any:
            value = example(node)
            return tracer.argument(name, TensorOutline.of(value) if is_tensor(node) else float(value))

        held = [
            node for node in (*self.inputs, *self.results) if is_tensor(node) or isinstance(example(node), int | float)
        ]
        self._given = {node: symbol(node.name, node) for node in held}
        self._incoming = {node: symbol(f"{node.name}_grad", node) for node in self.results if needs_gradient(node)}
        with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            found = self._gradients(tracer, self._given, self._incoming)
        gradients = (None, *(found[node].node if node in found else None for node in self.inputs))
        tracer.graph.output(gradients).meta["example"] = None
        remove_unused(tracer.graph)
        for node in filter(is_tensor, tracer.graph.nodes):  # autograd is off while the backward pass runs
            node.meta["example"] = example(node).detach()
        self._plan = divide(tracer.graph, _FINDERS, finished=_in_backward)

    def _gradients(self, tracer: Tracer, given: Mapping[Node, Any], incoming: Mapping[Node, Any]) -> dict[Node, Any]:
        if isinstance(self._forward, Rotary):
            return self._forward.gradients(given, incoming)
        return ChainRule(self._forward, tracer, given).gradients(incoming)

    @property
    def operators(self) -> list[str]:
        return self._forward.operators

    def cost(self) -> float:
        return self._forward.cost() + sum(region.cost() for region in self._plan.regions.values())

    def configs(self) -> list[Config]:
        """`backward` is the place in each backward region's own list."""
        first, *others = self._forward.configs()
        choices = max((len(region.configs()) for region in self._plan.regions.values()), default=1)
        return [
            *(first | {"backward": place} for place in range(choices)),
            *(each | {"backward": 0} for each in others),
        ]

    def source(self, name: str, config: Config) -> str:
        return self._forward.source(name, config) if config in (EAGER, INDUCTOR) else super().source(name, config)

    def own_source(self, name: str, config: Config, names: Names) -> str:
        forward = {key: value for key, value in config.items() if key != "backward"}
        parameters, results = list(map(names.of, self.inputs)), list(map(names.give, self.results))
        for node, symbol in self._given.items():
            names.give(symbol.node, names.of(node))
        incoming = [names.fresh(f"{names.of(node)}_grad") for node in self.results]
        for node, variable in zip(self.results, incoming, strict=True):
            if node in self._incoming:
                names.give(self._incoming[node].node, variable)
        choices = {
            anchor: region.configs()[config["backward"] % len(region.configs())]
            for anchor, region in self._plan.regions.items()
        }
        sources, lines = self._plan.written(f"{name}_backward", choices, names)
        kept = [node for node, symbol in self._given.items() if symbol.node.users]
        function = render(
            "trained",
            name=name,
            title="_" + name.title().replace("_", ""),
            parameters=", ".join(parameters),
            results=results,
            constants=[names.of(node) for node in self.results if node not in self._incoming],
            tensors=[names.of(node) for node in kept if is_tensor(node)],
            numbers=[names.of(node) for node in kept if not is_tensor(node)],
            incoming=incoming,
            backward=lines,
        )
        return "\n\n".join((self._forward.source(f"{name}_forward", forward), *sources, function))
