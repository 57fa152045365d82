"""The search loop: ask proposers, evaluate what they give, and stop on budget."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pytest_kernelpro.errors import ProposerError, UnusableReply
from pytest_kernelpro.search.tree import IMPROVEMENT, Evaluation, Node, Proposal, Tree

# A slow proposer that gives this many useless replies in a row is dropped.
MAX_UNUSABLE_REPLIES = 3


class Proposer(Protocol):
    name: str
    # How many of its proposals may be in the making at once. With 0 it answers at once, on the search's own thread.
    concurrency: int

    def offers(self, node: Node) -> bool: ...

    def begin(self, node: Node, tree: Tree) -> Callable[[], Proposal]:
        """Read what is needed from the tree now. The function that it returns may run on another thread."""
        ...


# Given a proposal and the seconds that are left.
Evaluator = Callable[[Proposal, float], Evaluation]


@dataclass(frozen=True)
class Budget:
    seconds: float
    candidates: int
    # The speed-up that puts the kernel near its roofline.
    good_enough: float = float("inf")
    # Quick proposers stop once they have a gain and this many candidates in a row have not added to it.
    patience: int = 1 << 30


@dataclass
class Search:
    tree: Tree
    proposers: Sequence[Proposer]
    evaluate: Evaluator
    budget: Budget
    on_node: Callable[[Node], None] = lambda _: None
    now: Callable[[], float] = time.monotonic
    notes: list[str] = field(default_factory=list)
    # Set when a proposer could not work at all, as with a bad key, so that another run may get further.
    was_hampered: bool = False

    def __post_init__(self) -> None:
        self._began, self._earlier_s = self.now(), self.tree.nodes[-1].at_s
        self._active = list(self.proposers)
        self._waiting = dict.fromkeys((proposer.name for proposer in self.proposers), 0)
        self._unusable = dict(self._waiting)
        self._arrivals: queue.Queue[tuple[Proposer, Node, Proposal | Exception]] = queue.Queue()

    @property
    def seconds_left(self) -> float:
        return self.budget.seconds - self.elapsed_s

    @property
    def elapsed_s(self) -> float:
        return self.now() - self._began

    def run(self) -> str:
        """Why it stopped."""
        while not (reason := self._reason_to_stop()):
            self._ask_slow_proposers()
            if not self._arrivals.empty() or not self._ask_a_quick_proposer():
                if not any(self._waiting.values()):
                    return "nothing gained lately" if self._has_stalled() else "the proposers have no more ideas"
                self._take_arrival()
        return reason

    def add(self, parent: Node, proposal: Proposal) -> Node:
        twin = next((node for node in self.tree.nodes if node.proposal.diff == proposal.diff), None)
        evaluation = twin.evaluation if twin else self.evaluate(proposal, self.seconds_left)
        node = self.tree.add(parent, proposal, evaluation, self._earlier_s + self.elapsed_s)
        self.on_node(node)
        return node

    def _reason_to_stop(self) -> str:
        if len(self.tree.nodes) > 1 and max(node.speedup for node in self.tree.nodes[1:]) >= self.budget.good_enough:
            return "it is near the roofline"
        if len(self.tree.nodes) > self.budget.candidates:
            return f"it reached the limit of {self.budget.candidates} candidates"
        return "its time was spent" if self.seconds_left <= 0 else ""

    def _has_stalled(self) -> bool:
        earlier = max((node.speedup for node in self.tree.nodes[: -self.budget.patience]), default=0.0)
        return earlier > IMPROVEMENT and max(node.speedup for node in self.tree.nodes) < IMPROVEMENT * earlier

    def _ask_a_quick_proposer(self) -> bool:
        quick = [proposer for proposer in self._active if not proposer.concurrency and not self._has_stalled()]
        node = self.tree.select(lambda node: any(proposer.offers(node) for proposer in quick))
        if node is None:
            return False
        asked = [child.proposal.proposer for child in node.children]
        proposer = min((p for p in quick if p.offers(node)), key=lambda proposer: asked.count(proposer.name))
        self._receive(proposer, node, _attempt(proposer.begin(node, self.tree)))
        return True

    def _ask_slow_proposers(self) -> None:
        for proposer in self._active:
            while self._waiting[proposer.name] < proposer.concurrency:
                room = self.budget.candidates - (len(self.tree.nodes) - 1) - sum(self._waiting.values())
                if room <= 0 or (node := self.tree.select(proposer.offers)) is None:
                    break
                work = proposer.begin(node, self.tree)
                node.pending += 1
                self._waiting[proposer.name] += 1
                # A daemon, so that a reply that is still coming cannot hold up the end of the run.
                threading.Thread(target=self._deliver, args=(proposer, node, work), daemon=True).start()

    def _deliver(self, proposer: Proposer, node: Node, work: Callable[[], Proposal]) -> None:
        self._arrivals.put((proposer, node, _attempt(work)))

    def _take_arrival(self) -> None:
        try:
            proposer, node, result = self._arrivals.get(timeout=max(self.seconds_left, 0.001))
        except queue.Empty:
            return
        node.pending -= 1
        self._waiting[proposer.name] -= 1
        self._receive(proposer, node, result)

    def _receive(self, proposer: Proposer, node: Node, result: Proposal | Exception) -> None:
        if isinstance(result, Proposal):
            self._unusable[proposer.name] = 0
            self.add(node, result)
            return
        cause = str(result) if isinstance(result, ProposerError) else f"it failed with {result!r}"
        self.notes.append(f"{proposer.name}: {cause}")
        self._unusable[proposer.name] += 1
        self.was_hampered |= not isinstance(result, UnusableReply) or result.may_pass
        may_go_on = isinstance(result, UnusableReply) and self._unusable[proposer.name] < MAX_UNUSABLE_REPLIES
        if not may_go_on and proposer in self._active:
            self._active.remove(proposer)


def _attempt(work: Callable[[], Proposal]) -> Proposal | Exception:
    try:
        return work()
    except Exception as error:  # one proposer's failure is reported, and must not end the others' search
        return error
