"""The trace that serves the most instances of a module with the same kernels."""

import logging
import operator
from collections.abc import Callable

from torch.fx import Graph, Node

from pytest_kernelpro.capture.call import CallOutline
from pytest_kernelpro.structure.graph import Traced, expect, has_effect, is_tensor, operator_of
from pytest_kernelpro.structure.other_ranks import folding
from pytest_kernelpro.structure.patterns.plan import plan
from pytest_kernelpro.structure.patterns.rewrites import simplify
from pytest_kernelpro.structure.python_text import INFIX, PREFIX
from pytest_kernelpro.structure.trace.tracer import trace

_log = logging.getLogger(__name__)
# Each costs a trace and a plan.
_MOST_TRIED, _MOST_NODES = 8, 300
_TAKE_SIZES, _CUTS = ("view", "reshape", "expand", "repeat", "arange"), ("split",)


def _is_only_a_size(node: Node) -> bool:
    """Or a factor. Not a dimension, on which the rest of the graph was planned."""

    def is_a_size_in(user: Node) -> bool:
        if (user.target in INFIX or user.target in PREFIX) and user.target is not operator.pow:
            return is_tensor(user) or _is_only_a_size(user)
        if operator_of(user) in _CUTS:
            return node not in (*user.args[2:], user.kwargs.get("dim"))
        is_a_slice = user.target is operator.getitem and is_tensor(user.args[0])
        return is_a_slice or user.target is expect or operator_of(user) in _TAKE_SIZES

    return all(map(is_a_size_in, node.users))


def _work(traced: Traced) -> object:
    """Equal for two traces that run the same kernels, and take the same numbers as arguments otherwise."""
    planned = plan(traced.graph)
    floats = [path for layers in traced.settings.values() for path, read in layers.items() if float in read.values()]
    regions = [(type(each), each.operators, each.configs()) for each in planned.regions.values()]
    return regions, planned.launches, floats, sum(map(has_effect, traced.graph.nodes))


def freest_trace(call: CallOutline, rewrite: Callable[[Graph], None] = simplify) -> Traced:
    """Rewritten. A module's whole number is read in each call unless a kernel needs it as a constant."""
    traced = trace(call)
    folded = folding(call, traced)
    rewrite(traced.graph)
    names = traced.fixed_sizes[:_MOST_TRIED] if len(traced.graph.nodes) <= _MOST_NODES else []
    work = names and _work(traced)
    free: list[str] = []
    for name in names:
        try:
            freer = trace(call, [*free, name])
            rewrite(freer.graph)
            read = (node for node in freer.graph.nodes if node.op == "get_attr" and node.target == name)
            if all(map(_is_only_a_size, read)) and _work(freer) == work:
                traced, free = freer, [*free, name]
        except Exception:  # a pattern may take it for granted that the number is known
            _log.debug("%s stays a constant", name, exc_info=True)
    traced.folding = folded
    return traced
