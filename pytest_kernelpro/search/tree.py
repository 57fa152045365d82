"""Monte Carlo tree search over whole kernels: which node to grow next."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_kernelpro.model import CandidateOutcome

EXPLORATION = math.sqrt(2)
WIDTH_WORKING, WIDTH_OTHER = 3, 2
REWARD_WRONG, REWARD_BROKEN = -2.0, -3.0
MAX_REPAIRS = 3
# A child that gains less than this over its parent has found nothing new.
IMPROVEMENT = 1.03
# Of each kernel, or on a CPU of each operator: how often it ran, and its microseconds in all. The longest is first.
Times = dict[str, tuple[int, float]]


@dataclass(frozen=True)
class Proposal:
    proposer: str
    idea: str
    # Against the user's files, whichever node it grew from.
    diff: str
    # The proposer's own, as JSON.
    state: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    outcome: CandidateOutcome
    reason: str
    speedup: float | None = None
    diagnoses: tuple[str, ...] = ()
    raw_metrics: str = ""
    # Of the compiled code. Two candidates with the same one are one kernel.
    fingerprint: str = ""
    # The budget ended before there was a verdict, so it gets no node.
    is_cut_short: bool = False
    # Of a failure: the traceback, and a compiler's output.
    details: str = ""
    times: Times = field(default_factory=dict)
    # Whether its diagnoses have had their run of ncu.
    was_counted: bool = False
    # Its Triton launches, as JSON, for the tuner.
    sites: tuple[dict[str, Any], ...] = ()

    @property
    def works(self) -> bool:
        return self.outcome in ("faster", "not-faster")

    @property
    def reward(self) -> float:
        if not self.works:
            return REWARD_WRONG if self.outcome == "wrong" else REWARD_BROKEN
        gain = math.log(self.speedup or 1.0)
        # Squeezed into (-2, -1), so that the slowest correct kernel still ranks above a wrong one.
        return gain if gain >= -1 else REWARD_WRONG - 1 / gain


@dataclass(eq=False)
class Node:
    id: int
    parent: "Node | None"
    proposal: Proposal
    evaluation: Evaluation
    at_s: float = 0.0
    children: list["Node"] = field(default_factory=list)
    visits: int = 1
    total_reward: float = 0.0
    # Children that have been asked for and have not come yet.
    pending: int = 0
    repairs: int = 0
    is_duplicate: bool = False

    @property
    def speedup(self) -> float:
        return (self.evaluation.speedup or 1.0) if self.evaluation.works else 0.0

    @property
    def first_broken(self) -> "Node":
        """Where this run of failed repairs began."""
        return self.parent.first_broken if self.parent and not self.parent.evaluation.works else self

    @property
    def is_dead(self) -> bool:
        if self.is_duplicate or self.evaluation.works:
            return self.is_duplicate
        first = self.first_broken
        return first.repairs + sum(node.pending for node in first.broken_family()) >= MAX_REPAIRS

    def broken_family(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            if not child.evaluation.works:
                yield from child.broken_family()

    def lineage(self) -> Iterator["Node"]:
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent


Offers = Callable[[Node], bool]


class Tree:
    def __init__(self, original: Evaluation, *, greedy: bool = False) -> None:
        self.root = Node(0, None, Proposal("", "the original", ""), original)
        self.nodes = [self.root]
        self._greedy = greedy

    def add(self, parent: Node, proposal: Proposal, evaluation: Evaluation, at_s: float = 0.0) -> Node:
        node = Node(len(self.nodes), parent, proposal, evaluation, at_s, visits=0)
        same_text = any(other.proposal.diff == proposal.diff for other in self.nodes)
        node.is_duplicate = same_text or self.compiled_alike(evaluation.fingerprint) is not None
        self.nodes.append(node)
        parent.children.append(node)
        if not parent.evaluation.works:
            parent.first_broken.repairs += 1
        for above in node.lineage():
            above.visits += 1
            above.total_reward += evaluation.reward
        return node

    def reserve(self, parent: Node, proposal: Proposal) -> Node:
        """A stand-in among the children while a proposal is judged, so that no proposer offers it again."""
        waiting = Evaluation("invalid", "it is still being judged")
        parent.children.append(Node(-1, parent, proposal, waiting, pending=1, is_duplicate=True))
        return parent.children[-1]

    def release(self, stand_in: Node) -> Node:
        """Gives its parent."""
        assert stand_in.parent
        stand_in.parent.children.remove(stand_in)
        return stand_in.parent

    def compiled_alike(self, fingerprint: str) -> Node | None:
        """A working node with that compiled code. A rejected one does not count, as its mended form may share it."""
        alike = (node for node in self.nodes if node.evaluation.works and node.evaluation.fingerprint == fingerprint)
        return next(alike, None) if fingerprint else None

    def ranking(self) -> list[Node]:
        """The working candidates, fastest first."""
        working = [node for node in self.nodes[1:] if node.evaluation.works and not node.is_duplicate]
        return sorted(working, key=lambda node: -node.speedup)

    def select(self, offers: Offers) -> Node | None:
        """The node to grow next, among those for which a proposer `offers` a child."""
        if self._greedy:
            return self._select_greedily(offers)
        # Width only orders the work: when all else is spent, a node may go past it.
        return self._descend(self.root, offers, limited=True) or self._descend(self.root, offers, limited=False)

    def select_for(self, proposer: str, offers: Offers) -> Node | None:
        """As `select`, but the fastest node comes first if it is another's, and this proposer has not built on it."""
        for best in self.ranking()[:1]:
            is_new = not best.pending and all(node.proposal.proposer != proposer for node in (best, *best.children))
            if is_new and best.evaluation.outcome == "faster" and offers(best):
                return best
        return self.select(offers)

    def next_for(self, proposer: str, offers: Offers, count: int) -> list[Node]:
        """The nodes that so many requests in a row would go to."""
        chosen: list[Node] = []
        while len(chosen) < count and (node := self.select_for(proposer, offers)):
            chosen.append(node)
            node.pending += 1
        for node in chosen:
            node.pending -= 1
        return chosen

    def _select_greedily(self, offers: Offers) -> Node | None:
        """Repair the latest failure, or else refine the best kernel so far."""
        best = max((node for node in self.nodes if not node.is_duplicate), key=lambda node: node.speedup)
        latest = self.nodes[-1]
        options = [best] if latest.evaluation.works else [latest, best]
        return next((node for node in options if not node.is_dead and offers(node)), None)

    def _descend(self, node: Node, offers: Offers, *, limited: bool) -> Node | None:
        children = sorted(node.children, key=lambda child: -self._score(node, child))
        # By width alone, a node would take nine children before its first grandchild, and a CI budget would be gone.
        promising = [child for child in children if _deserves_a_child(child)]
        options = [*promising, *([node] if not limited or self._has_room(node) else []), *children]
        for option in dict.fromkeys(options):
            if option is not node:
                if found := self._descend(option, offers, limited=limited):
                    return found
            elif not node.is_dead and offers(node):
                return node
        return None

    def _has_room(self, node: Node) -> bool:
        width = WIDTH_WORKING if node.parent and node.evaluation.works else WIDTH_OTHER
        return len(node.children) + node.pending + 1 <= width * math.sqrt(node.visits + node.pending)

    def _score(self, parent: Node, child: Node) -> float:
        visits = child.visits + child.pending
        return child.total_reward / child.visits + EXPLORATION * math.sqrt(math.log(parent.visits) / visits)


def _deserves_a_child(node: Node) -> bool:
    """It, or a node below it, has just beaten everything above and has not been followed up."""
    if not node.children and not node.pending:
        if not node.evaluation.works:  # its reward is from screening, so a high one marks a fallen finalist
            return node.total_reward > math.log(IMPROVEMENT)
        return node.speedup > IMPROVEMENT * max(above.speedup for above in node.lineage() if above is not node)
    return any(map(_deserves_a_child, node.children))
