"""The search loop: ask proposers, evaluate what they give, and stop on budget."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from pytest_kernelpro.errors import EvaluatorLost, ProposerError, UnusableReply
from pytest_kernelpro.model import Ending
from pytest_kernelpro.search.tree import IMPROVEMENT, Evaluation, Node, Proposal, Tree

_log = logging.getLogger(__name__)
T = TypeVar("T")
# A slow proposer that gives this many useless replies in a row is dropped.
MAX_UNUSABLE_REPLIES = 3
AT_THE_ROOFLINE = "it is near the roofline"
# A pool grows as its machines start.
_LOOK_AGAIN_S = 1.0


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


class Pool(Protocol):
    """An evaluator that takes several proposals at once, each on a thread. It may raise EvaluatorLost."""

    def __call__(self, proposal: Proposal, seconds_left: float) -> Evaluation: ...

    def width(self) -> int: ...


@dataclass(frozen=True)
class Budget:
    seconds: float
    candidates: int
    # The speed-up that puts the kernel near its roofline.
    good_enough: float = float("inf")
    # Quick proposers stop once they have a gain and this many candidates in a row have not added to it.
    patience: int = 1 << 30


@dataclass
class SearchLoop:
    tree: Tree
    proposers: Sequence[Proposer]
    evaluate: Evaluator
    budget: Budget
    on_node: Callable[[Node], None] = lambda _: None
    now: Callable[[], float] = time.monotonic
    notes: list[str] = field(default_factory=list)
    # Set when a proposer could not work at all, as with a bad key, so that another run may get further.
    was_hampered: bool = False
    # While there is one it judges in place of `evaluate`.
    pool: Pool | None = None
    # Quick proposers that work on the others' kernels and know when to stop. They go first, and need no patience.
    refiners: Sequence[Proposer] = ()
    # Given the nodes that a slow proposer is about to be asked for, and the seconds that are left.
    prepare: Callable[[Sequence[Node], float], None] | None = None

    def __post_init__(self) -> None:
        self._began, self._earlier_s = self.now(), self.tree.nodes[-1].at_s
        self._active = [*self.proposers, *self.refiners]
        self._waiting = dict.fromkeys((proposer.name for proposer in self._active), 0)
        self._unusable = dict(self._waiting)
        # What other threads have finished, as the step that takes it in on this one.
        self._arrivals: queue.Queue[Callable[[], None]] = queue.Queue()
        self._being_judged: list[Node] = []
        # Those that the end of the budget cut short, each with its parent.
        self.unjudged: list[tuple[Node, Proposal]] = []
        self.ending: Ending = "complete"
        # Those of the notes that say why a proposer gave no candidate.
        self.troubles: list[str] = []

    @property
    def seconds_left(self) -> float:
        return self.budget.seconds - self.elapsed_s

    @property
    def elapsed_s(self) -> float:
        return self.now() - self._began

    def run(self) -> str:
        """Why it stopped."""
        try:
            while not (reason := self._reason_to_stop()):
                self._ask_slow_proposers()
                if not self._arrivals.empty() or not self._ask_a_quick_proposer():
                    if not any(self._waiting.values()) and not self._being_judged:
                        if self._has_stalled():
                            return self._end("stalled", "nothing gained lately")
                        return self._end("complete", "the proposers have no more ideas")
                    self._take_arrival()
            return reason
        finally:
            while self._being_judged:
                self.tree.release(self._being_judged.pop())

    def add(self, parent: Node, proposal: Proposal) -> Node | None:
        twin = self._twin_of(proposal)
        return self._record(parent, proposal, twin.evaluation if twin else self.evaluate(proposal, self.seconds_left))

    def _twin_of(self, proposal: Proposal) -> Node | None:
        return next((node for node in self.tree.nodes if node.proposal.diff == proposal.diff), None)

    def _record(self, parent: Node, proposal: Proposal, evaluation: Evaluation) -> Node | None:
        if evaluation.is_cut_short:
            self.unjudged.append((parent, proposal))
            self.notes.append(f"the time ran out before this was judged: {proposal.idea}")
            return None
        node = self.tree.add(parent, proposal, evaluation, self._earlier_s + self.elapsed_s)
        self.on_node(node)
        return node

    def _reason_to_stop(self) -> str:
        if len(self.tree.nodes) > 1 and max(node.speedup for node in self.tree.nodes[1:]) >= self.budget.good_enough:
            return self._end("at-the-roofline", AT_THE_ROOFLINE)
        if len(self.tree.nodes) > self.budget.candidates:
            return self._end("complete", f"it reached the limit of {self.budget.candidates} candidates")
        return self._end("out-of-time", "its time was spent") if self.seconds_left <= 0 else ""

    def _end(self, ending: Ending, words: str) -> str:
        self.ending = ending
        return words

    def _has_stalled(self) -> bool:
        earlier = max((node.speedup for node in self.tree.nodes[: -self.budget.patience]), default=0.0)
        return earlier > IMPROVEMENT and max(node.speedup for node in self.tree.nodes) < IMPROVEMENT * earlier

    @property
    def _room(self) -> int:
        """For candidates that have not been asked for yet."""
        return (
            self.budget.candidates - (len(self.tree.nodes) - 1) - len(self._being_judged) - sum(self._waiting.values())
        )

    @property
    def _pool_is_full(self) -> bool:
        return bool(self._being_judged) and (not self.pool or len(self._being_judged) >= self.pool.width())

    def _ask_a_quick_proposer(self) -> bool:
        if self._pool_is_full or (self._being_judged and self._room <= 0):
            return False
        refiners = [proposer for proposer in self._active if proposer in self.refiners]
        others = [proposer for proposer in self._active if not proposer.concurrency and proposer not in refiners]
        has_refined = bool(refiners) and self._room > 0 and self._ask_one_of(refiners)
        return has_refined or (not self._has_stalled() and self._ask_one_of(others))

    def _ask_one_of(self, quick: Sequence[Proposer]) -> bool:
        node = self.tree.select(lambda node: any(proposer.offers(node) for proposer in quick))
        if node is None:
            return False
        asked = [child.proposal.proposer for child in node.children]
        proposer = min((p for p in quick if p.offers(node)), key=lambda proposer: asked.count(proposer.name))
        self._receive(proposer, node, _attempt(proposer.begin(node, self.tree)))
        return True

    def _ask_slow_proposers(self) -> None:
        for proposer in self._active:
            wanted = 0 if self._pool_is_full else min(proposer.concurrency - self._waiting[proposer.name], self._room)
            if self.prepare and (nodes := self.tree.next_for(proposer.name, proposer.offers, wanted)):
                self.prepare(nodes, self.seconds_left)
            for _ in range(wanted):
                if (node := self.tree.select_for(proposer.name, proposer.offers)) is None:
                    break
                work = proposer.begin(node, self.tree)
                node.pending += 1
                self._waiting[proposer.name] += 1
                self._meanwhile(work, functools.partial(self._take_reply, proposer, node))

    def _meanwhile(self, work: Callable[[], T], take: Callable[[T | Exception], None]) -> None:
        # A daemon, so that a reply that is still coming cannot hold up the end of the run.
        threading.Thread(
            target=lambda: self._arrivals.put(functools.partial(take, _attempt(work))), daemon=True
        ).start()

    def _take_arrival(self) -> None:
        try:
            take = self._arrivals.get(timeout=min(max(self.seconds_left, 0.001), _LOOK_AGAIN_S))
        except queue.Empty:
            return
        take()

    def _take_reply(self, proposer: Proposer, node: Node, result: Proposal | Exception) -> None:
        node.pending -= 1
        self._waiting[proposer.name] -= 1
        self._receive(proposer, node, result)

    def _judge(self, parent: Node, proposal: Proposal) -> None:
        if self.pool is None or self._twin_of(proposal):
            self.add(parent, proposal)
            return
        self._being_judged.append(stand_in := self.tree.reserve(parent, proposal))
        work = functools.partial(self.pool, proposal, self.seconds_left)
        self._meanwhile(work, functools.partial(self._take_evaluation, stand_in))

    def _take_evaluation(self, stand_in: Node, result: Evaluation | Exception) -> None:
        self._being_judged.remove(stand_in)
        parent = self.tree.release(stand_in)
        if isinstance(result, Evaluation):
            self._record(parent, stand_in.proposal, result)
        elif self.seconds_left > 0:
            cause = "is lost" if isinstance(result, EvaluatorLost) else f"failed with {result!r}"
            self.notes.append(f"the cluster {cause}, so the search went on here")
            self.pool = None
            self.add(parent, stand_in.proposal)

    def _receive(self, proposer: Proposer, node: Node, result: Proposal | Exception) -> None:
        if isinstance(result, Proposal):
            self._unusable[proposer.name] = 0
            self._judge(node, result)
            return
        cause = str(result) if isinstance(result, ProposerError) else f"it failed with {result!r}"
        self.notes.append(f"{proposer.name}: {cause}")
        self.troubles.append(self.notes[-1])
        self._unusable[proposer.name] += 1
        self.was_hampered |= not isinstance(result, UnusableReply) or result.may_pass
        may_go_on = isinstance(result, UnusableReply) and self._unusable[proposer.name] < MAX_UNUSABLE_REPLIES
        if not may_go_on and proposer in self._active:
            self._active.remove(proposer)


def _attempt(work: Callable[[], T]) -> T | Exception:
    try:
        return work()
    except Exception as error:  # one proposer's failure is reported, and must not end the others' search
        _log.debug("a proposer or the cluster failed", exc_info=True)
        return error
