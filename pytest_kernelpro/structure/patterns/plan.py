"""Dividing a graph into regions, and the order in which they and the remaining operators run."""

import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import networkx
from torch.fx import Graph, Node

from pytest_kernelpro.structure.codegen.fused import size_in_bytes
from pytest_kernelpro.structure.codegen.reductions import reduction_of
from pytest_kernelpro.structure.codegen.region import Region
from pytest_kernelpro.structure.graph import expect, has_effect
from pytest_kernelpro.structure.patterns.algebra import SummedLinear
from pytest_kernelpro.structure.patterns.attention import Attention
from pytest_kernelpro.structure.patterns.convolution import ChannelWindow, Convolution
from pytest_kernelpro.structure.patterns.rotary import Rotary
from pytest_kernelpro.structure.patterns.rows import Rows

# Those that gain the most from their neighbours choose first.
_FINDERS: tuple[Callable[[Node], Region | None], ...] = (
    SummedLinear.around,
    Attention.around,
    Rotary.around,
    Convolution.around,
    ChannelWindow.around,
    lambda node: Rows.around(node) if reduction_of(node) else None,
    Rows.around,
)
# A kernel that moves less than this share of the largest tensor is not worth its lines in the patch.
_LEAST_SHARE = 0.02


@dataclass(frozen=True)
class Plan:
    # By the name of the node that each was found around.
    regions: dict[str, Region]
    steps: list[Node | Region]

    @property
    def is_one_region(self) -> bool:
        """With no operator left outside it."""
        calls_outside = any(isinstance(step, Node) and step.op.startswith("call_") for step in self.steps)
        return len(self.regions) == 1 and not calls_outside


class _Order:
    """What has to run before what, with each region as one step."""

    def __init__(self, graph: Graph) -> None:
        nodes = list(graph.nodes)
        self._steps = networkx.DiGraph()
        self._steps.add_nodes_from(nodes)
        self._steps.add_edges_from((source, node) for node in nodes for source in node.all_input_nodes)
        self._steps.add_edges_from(itertools.pairwise(filter(has_effect, nodes)))
        self._steps.add_edges_from((node, nodes[-1]) for node in nodes[:-1])
        for at, node in enumerate(nodes):
            if node.target is expect:
                self._steps.add_edges_from((node, later) for later in nodes[at + 1 :])

    def may_join(self, nodes: Iterable[Node]) -> bool:
        members = set(nodes)
        if not all(node in self._steps for node in members):
            return False
        reached, waiting = set(), list(networkx.node_boundary(self._steps, members))
        while waiting:
            if (step := waiting.pop()) not in reached:
                reached.add(step)
                waiting += self._steps.successors(step)
        return not reached & members

    def contract(self, region: Region) -> None:
        self._steps = networkx.relabel_nodes(self._steps, dict.fromkeys(region.members, region))
        self._steps.remove_edges_from([(region, region)])

    def steps(self, graph: Graph) -> list[Node | Region]:
        places = {node: at for at, node in enumerate(graph.nodes)}
        return list(
            networkx.lexicographical_topological_sort(
                self._steps, key=lambda step: places[step.nodes[-1] if isinstance(step, Region) else step]
            )
        )


def _is_worth_a_kernel(region: Region, largest: int) -> bool:
    is_one_elementwise_step = isinstance(region, Rows) and len(region.members) == 1 and not region.reduced
    is_fast_already = is_one_elementwise_step and region.operators != ["normalised"]
    return bool(region.configs()) and region.cost() >= _LEAST_SHARE * largest and not is_fast_already


def plan(graph: Graph, left_to_libraries: Collection[str] = ()) -> Plan:
    """No region is made around the named nodes, so the operators next to them join other regions."""
    order, regions = _Order(graph), {}
    largest = max(map(size_in_bytes, graph.nodes))
    for find, node in itertools.product(_FINDERS, list(graph.nodes)):
        region = find(node) if node.name not in left_to_libraries and order.may_join([node]) else None
        if region and order.may_join(region.members):
            region.grow(order.may_join)
            if _is_worth_a_kernel(region, largest):
                regions[node.name] = region
                order.contract(region)
    return Plan(dict(sorted(regions.items(), key=lambda item: -item[1].cost())), order.steps(graph))
