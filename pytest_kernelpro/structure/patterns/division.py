"""Dividing a graph into regions, and the order in which they and the remaining operators run."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import networkx
from torch.fx import Graph, Node

from pytest_kernelpro.structure.aliases import is_write, orders_of_writes, owner_of
from pytest_kernelpro.structure.codegen.fused import size_in_bytes
from pytest_kernelpro.structure.codegen.region import Config, Region
from pytest_kernelpro.structure.graph import expect, has_effect, is_tensor
from pytest_kernelpro.structure.python_text import Names, without_own_names

Finder = Callable[[Node], Region | None]
# A kernel that moves less than this share of the largest tensor is not worth its lines in the patch.
_LEAST_SHARE = 0.02
# Each launch that it saves takes a GPU as long as moving so many bytes.
_BYTES_OF_A_LAUNCH = 4 << 20


def _launches(nodes: Iterable[Node]) -> int:
    """At least so many. Views and sizes take none."""
    calls = (node for node in nodes if node.op.startswith("call_"))
    return sum(is_write(node) or (is_tensor(node) and owner_of(node) is node) for node in calls)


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

    @property
    def launches(self) -> int:
        return len(self.regions) + _launches(step for step in self.steps if isinstance(step, Node))

    def written(self, name: str, choices: Mapping[str, Config], names: Names) -> tuple[list[str], list[str]]:
        """The source of each region, and the lines of a function that runs all the steps."""
        functions, anchors = Names(), {region: anchor for anchor, region in self.regions.items()}
        sources, lines = [], []
        # Regions that differ only in their names share a function, which then compiles once.
        alike: dict[str, str] = {}
        for step in self.steps:
            if isinstance(step, Region):
                function = "_" + functions.fresh("_".join((name, *step.operators[:3])))
                source = step.source(function, choices[anchors[step]])
                if alike.setdefault(form := without_own_names(source), function) == function:
                    sources.append(source)
                call = f"{alike[form]}({', '.join(map(names.of, step.inputs))})"
                lines.append(f"{', '.join(map(names.give, step.results))} = {call}" if step.results else call)
            else:
                lines += names.statements(step)
        return sources, lines


class _Order:
    """What has to run before what, with each region as one step."""

    def __init__(self, graph: Graph) -> None:
        nodes = list(graph.nodes)
        self._steps = networkx.DiGraph()
        self._steps.add_nodes_from(nodes)
        self._steps.add_edges_from((source, node) for node in nodes for source in node.all_input_nodes)
        self._steps.add_edges_from(itertools.pairwise(filter(has_effect, nodes)))
        self._steps.add_edges_from(orders_of_writes(graph))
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


def divide(
    graph: Graph,
    finders: Sequence[Finder],
    passed_over: Collection[str] = (),
    finished: Callable[[Region], Region | None] = lambda region: region,
    kept_out: Collection[Node] = (),
) -> Plan:
    """No region is made around the nodes named in `passed_over`. `finished` may replace or refuse a grown one."""
    order, regions = _Order(graph), {}
    largest = max(map(size_in_bytes, graph.nodes))

    def may_join(nodes: Iterable[Node]) -> bool:
        members = set(nodes)
        return members.isdisjoint(kept_out) and order.may_join(members)

    for find, node in itertools.product(finders, list(graph.nodes)):
        region = find(node) if node.name not in passed_over and may_join([node]) else None
        if region and may_join(region.members):
            region.grow(may_join)
            at_stake = region.cost() + _BYTES_OF_A_LAUNCH * max(_launches(region.members) - 1, 0)
            is_worth_it = region.saves_a_pass and region.configs() and at_stake >= _LEAST_SHARE * largest
            if region := finished(region) if is_worth_it else None:
                regions[node.name] = region
                order.contract(region)
    return Plan(dict(sorted(regions.items(), key=lambda item: -item[1].cost())), order.steps(graph))
