"""Growing one kernel's tree with its proposers, within the kernel's limits and its share of the run's."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

from pytest_kernelpro import device_lock
from pytest_kernelpro.errors import NotChecked, ProposerError
from pytest_kernelpro.model import Ending
from pytest_kernelpro.optimise import proposer_choice
from pytest_kernelpro.optimise.compile_first import CompileFirst
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.optimise.node_diagnoses import NodeDiagnoses
from pytest_kernelpro.optimise.remote import cluster_for
from pytest_kernelpro.optimise.run_budget import RunBudget
from pytest_kernelpro.optimise.screening import Screener
from pytest_kernelpro.proposers import graphs
from pytest_kernelpro.proposers.fusion import Fusion, is_plain_compile
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.tuner import Tuner
from pytest_kernelpro.proposers.writer import Writer
from pytest_kernelpro.proposers.written_tuner import WrittenTuner
from pytest_kernelpro.search import loop
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.ledger import Ledger
from pytest_kernelpro.search.tree import Node, Proposal, Tree
from pytest_kernelpro.wording import exception_line

DEFAULT_SECONDS, SECONDS_WITH_A_MODEL = 60.0, 600.0
# A kernel at this share of its roofline has too little left to gain.
NEAR_ROOFLINE = 0.9
_PATIENCE = 8
_REMEDY = (
    "have a model rewrite it (ANTHROPIC_API_KEY, or `kernelpro ask`), or judge your own diff with --kernelpro-candidate"
)


class Grower:
    def __init__(
        self,
        harness: Harness,
        problem: Problem,
        tree: Tree,
        journal: Journal,
        diagnoses: NodeDiagnoses,
        run_budget: RunBudget,
        share: tuple[float, float],
        notes: list[str],
    ) -> None:
        """`share` is its seconds and candidates of the run's."""
        self._harness, self._problem, self._tree, self._journal = harness, problem, tree, journal
        self._diagnoses, self._run_budget, self._share, self._notes = diagnoses, run_budget, share, notes
        self._settings, self._environment = harness.settings, harness.watch.environment
        self._written_tuner = WrittenTuner(problem, tree)
        self._tuners: list[Tuner] = []
        self.ending: Ending = "complete"
        self.troubles: list[str] = []
        self.tokens = 0.0

    def search(self, *, after_a_refusal: bool = False) -> str:
        """With every proposer. Gives why it stopped."""
        settings, journal = self._settings, self._journal
        ledger = Ledger(
            "the kernel's",
            settings.max_tokens,
            math.inf if settings.max_dollars is None else settings.max_dollars,
            settings.price or (0.0, 0.0),
            self._run_budget.ledger,
            journal.tokens_spent,
            journal.dollars_spent,
        )
        quick, obstacles = self._quick_proposers()
        writers = proposer_choice.writers(self._problem, settings, ledger)
        if not quick and not writers and len(self._tree.nodes) == 1:
            raise NotChecked(f"{'; '.join(obstacles) or 'no proposer is switched on'}; {_REMEDY}")
        self._notes += obstacles if quick else []
        names = [proposer.name for proposer in (*writers, *quick)]
        terms = repr((names, settings.budget, settings.max_candidates, settings.max_tokens, settings.max_dollars))
        terms += "" if self._stops_early else " to the end"
        if journal.finished_with == terms and not after_a_refusal:
            return "it had been done before, and the kernel is unchanged"

        def on_node(node: Node) -> None:
            self.on_node(node)
            journal.spend(tokens=ledger.tokens, dollars=ledger.dollars)

        before = len(self._tree.nodes)
        seconds = self._seconds(SECONDS_WITH_A_MODEL if writers else DEFAULT_SECONDS) - journal.seconds_spent
        budget = self._budget(seconds, settings.max_candidates - (before - 1), trusts_the_floor=not after_a_refusal)
        search, stopped = self._run(quick, writers, budget, on_node)
        # Time in which a proposer failed, for want of a good key or a network, is not the kernel's to pay.
        seconds = journal.seconds_spent + (search.elapsed_s if len(self._tree.nodes) > before else 0)
        journal.spend(seconds=seconds, tokens=ledger.tokens, dollars=ledger.dollars)
        if not search.was_hampered and not self._run_budget.is_limited:
            journal.finish(terms)
        self.tokens = ledger.tokens
        return stopped

    def search_between_prompts(self) -> None:
        """With the built-in proposers. The limits hold for each round, and only one works on the original."""
        quick, obstacles = ([], []) if self._journal.finished_with else self._quick_proposers()
        self._notes += obstacles
        budget = self._budget(self._seconds(DEFAULT_SECONDS), self._settings.max_candidates)
        search, _ = self._run(quick, [], budget, self.on_node)
        if quick and not search.was_hampered:
            self._journal.finish("the built-in proposers, between prompts")

    def plain_compile(self) -> Node | None:
        """The patch that only adds torch.compile. If the search has not reached it, it is screened past every limit."""
        tree, problem = self._tree, self._problem
        node = next((node for node in tree.nodes if is_plain_compile(node.proposal)), None)
        if node or not problem.function or not problem.profile.operators:
            return node
        return self._screened(self._harness, tree.root, Fusion(problem).proposal())

    def add_a_graph(self) -> None:
        """After the search, if the call is bound by its launches. It too is screened past every limit."""
        problem = self._problem
        is_wanted = problem.is_plain_pytorch and "structure" in self._settings.proposers
        if not is_wanted or not graphs.is_bound_by_launches(problem.profile):
            return
        try:
            with device_lock.idle():
                parent, proposal = graphs.proposal(problem, self._tree)
        except Exception as error:  # any code at all is traced
            why = error if isinstance(error, ProposerError) else exception_line(error)
            self._notes.append(f"it is bound by its launches, but got no CUDA graph: {why}")
            return
        if not any(node.proposal.diff == proposal.diff for node in self._tree.nodes):
            self._screened(self._harness.on_the_wall_clock(), parent, proposal)

    def _screened(self, harness: Harness, parent: Node, proposal: Proposal) -> Node:
        tree = self._tree
        with contextlib.closing(Screener(harness, self._problem.sources, tree, diagnose=False)) as screener:
            node = tree.add(parent, proposal, screener(proposal, math.inf), tree.nodes[-1].at_s)
        self.on_node(node)
        return node

    def on_node(self, node: Node) -> None:
        self._journal.add(node)
        result = f"{node.speedup:.2f}×" if node.evaluation.works else node.evaluation.outcome
        best = max(other.speedup for other in self._tree.nodes)
        where = f"{self._problem.name} #{node.id} at {node.at_s:.0f} s (best {best:.2f}×)"
        self._environment.say(f"{where}: {result}, {node.proposal.idea}")

    def narrowed(self, proposal: Proposal) -> Proposal | None:
        """A tuner's settings under a narrower guard."""
        tuners: list[Tuner | WrittenTuner] = [*self._tuners, self._written_tuner]
        return next(filter(None, (tuner.narrowed(proposal) for tuner in tuners)), None)

    def _quick_proposers(self) -> tuple[list[loop.Proposer], list[str]]:
        """And why the others do not apply."""
        with device_lock.idle():  # tracing takes seconds, and runs nothing
            quick, obstacles = proposer_choice.built_in(self._problem, self._settings)
        quick += proposer_choice.from_plugins(self._environment.hook, self._problem, self._settings)
        self._tuners = [proposer for proposer in quick if isinstance(proposer, Tuner)]
        return quick, obstacles

    def _run(
        self,
        quick: Sequence[loop.Proposer],
        writers: Sequence[Writer],
        budget: loop.Budget,
        on_node: Callable[[Node], None],
    ) -> tuple[loop.SearchLoop, str]:
        """With why it stopped."""
        harness, settings, problem, journal = self._harness, self._settings, self._problem, self._journal
        has_reader, before = bool(writers or settings.ask or settings.tell), len(self._tree.nodes)
        screener = Screener(harness, problem.sources, self._tree, diagnose=has_reader)
        with (
            device_lock.idle(),  # the screener takes the lock for each candidate
            cluster_for(harness, problem.sources, self._notes, diagnose=has_reader) as pool,
        ):
            if settings.ray_address and not pool:
                self._notes.append("no device of the cluster could be used, so the search ran here")
            search = loop.SearchLoop(
                self._tree,
                [*writers, *quick],
                CompileFirst(harness, problem.sources, problem.arch, journal, screener) if writers else screener,
                budget,
                on_node,
                device_lock.clock,
                pool=pool,
                refiners=[self._written_tuner] if "tuner" in settings.proposers else [],
                prepare=functools.partial(self._diagnoses.complete, screener) if writers else None,
            )
            try:
                while journal.unjudged and search.seconds_left > 0 and len(self._tree.nodes) <= budget.candidates:
                    search.add(*journal.unjudged.popitem()[1])
                stopped = search.run()
            finally:
                for writer in writers:
                    writer.model.stop()
                screener.close()
                self._spend(search.elapsed_s, len(self._tree.nodes) - before)
        for parent, proposal in search.unjudged:
            journal.postpone(parent, proposal)
        self._notes += search.notes
        self.troubles += search.troubles
        self.ending = search.ending
        return search, stopped

    def _spend(self, seconds: float, candidates: int) -> None:
        self._run_budget.seconds -= seconds
        self._run_budget.candidates -= candidates
        self._share = (self._share[0] - seconds, self._share[1] - candidates)

    @property
    def _stops_early(self) -> bool:
        """At the roofline, or with no gain in speed lately, there may still be energy to save."""
        return self._settings.stop_early and not self._problem.saves_energy

    def _seconds(self, default: float) -> float:
        return default if self._settings.budget is None else self._settings.budget

    def _budget(self, seconds: float, more_candidates: int, *, trusts_the_floor: bool = True) -> loop.Budget:
        seconds = min(seconds, self._share[0])
        candidates = int(len(self._tree.nodes) - 1 + min(more_candidates, self._share[1]))
        if not self._stops_early:
            return loop.Budget(seconds, candidates)
        profile = self._problem.profile
        floor_us = profile.roofline.floor_us if profile.roofline and trusts_the_floor else 0
        good_enough = NEAR_ROOFLINE * profile.median_us / floor_us if floor_us else math.inf
        # A floor that the kernel already beats is no floor: the call does less than its inputs suggest.
        return loop.Budget(seconds, candidates, good_enough if good_enough > 1.1 else math.inf, _PATIENCE)
