"""For a call that waits for the host: the best fused kernels so far, replayed as one CUDA graph."""

from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.model import Profile
from pytest_kernelpro.proposers.fusion import Fusion
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.structure import Structure
from pytest_kernelpro.search.tree import Node, Proposal, Tree

NAME = "graphs"
_LEAST_LAUNCHES, _MOST_BUSY = 8, 0.5


def is_replayed(proposal: Proposal) -> bool:
    return proposal.proposer == NAME


def in_order(ranked: list[Node]) -> list[Node]:
    """A graph is timed on another clock. It goes ahead of the built-in patches that still launch step by step."""
    first = next((node.speedup for node in ranked if node.proposal.proposer in (Structure.name, Fusion.name)), 0.0)
    return sorted(
        ranked, key=lambda node: (-max(first, node.speedup), 0) if is_replayed(node.proposal) else (-node.speedup, 1)
    )


def is_bound_by_launches(profile: Profile) -> bool:
    launches, busy_us, whole_us = (
        float(profile.metrics.get(name) or 0) for name in ("device_operations", "busy_us", "timeline_us")
    )
    return launches >= _LEAST_LAUNCHES and busy_us < _MOST_BUSY * whole_us and not profile.times_backward


def to_replay(tree: Tree) -> Node:
    """The fastest fused kernels, unless PyTorch's own operators are as fast."""
    fused = (node for node in tree.ranking() if node.proposal.proposer == Structure.name and node.speedup > 1)
    return next(fused, tree.root)


def proposal(problem: Problem, tree: Tree) -> tuple[Node, Proposal]:
    """With the node that it grows from. Raises ProposerError, with the cause."""
    if problem.involves_the_host:
        raise ProposerError("it waits for the GPU, or copies from or to the host")
    parent = to_replay(tree)
    idea, diff = Structure(problem, fuses=parent is not tree.root).replayed(parent.proposal.state)
    return parent, Proposal(NAME, idea, diff)
