"""Optimising one kernel: search within the budget, then verify the best that was found."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

from pytest_kernelpro import device_lock
from pytest_kernelpro.capture.torch_adapter import COMPILER_MODULES
from pytest_kernelpro.check.gating import Check
from pytest_kernelpro.check.kernel_call import KernelCall
from pytest_kernelpro.errors import KernelProError, NotChecked, NotFaster, tells_of_full_memory
from pytest_kernelpro.keys import JOURNAL_FOLDER
from pytest_kernelpro.model import Candidate, CandidateOutcome, Comparison, Ending, Search, Win
from pytest_kernelpro.optimise import floors
from pytest_kernelpro.optimise.callers import Callers
from pytest_kernelpro.optimise.energy_choice import EnergyChoice
from pytest_kernelpro.optimise.exchange import Exchange
from pytest_kernelpro.optimise.finalist import EnergyTerms, Finalist
from pytest_kernelpro.optimise.given_diff import read_given
from pytest_kernelpro.optimise.grower import DEFAULT_SECONDS as DEFAULT_SECONDS
from pytest_kernelpro.optimise.grower import NEAR_ROOFLINE as NEAR_ROOFLINE
from pytest_kernelpro.optimise.grower import SECONDS_WITH_A_MODEL as SECONDS_WITH_A_MODEL
from pytest_kernelpro.optimise.grower import Grower
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.optimise.node_diagnoses import NodeDiagnoses
from pytest_kernelpro.optimise.observation import Observation
from pytest_kernelpro.optimise.problem import describe, journal_stem
from pytest_kernelpro.optimise.rivals import Outdone, Rivals
from pytest_kernelpro.optimise.run_budget import RunBudget
from pytest_kernelpro.optimise.screening import patched_files, rejection
from pytest_kernelpro.optimise.yardsticks import time_yardsticks
from pytest_kernelpro.proposers.fusion import MAX_OPERATORS, is_plain_compile
from pytest_kernelpro.proposers.graphs import in_order, is_replayed
from pytest_kernelpro.report import claims
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.tree import Evaluation, Node, Proposal, Tree
from pytest_kernelpro.wording import counted, exception_line
from pytest_kernelpro.worker.warm_parent import warm_parent

_log = logging.getLogger(__name__)
MAX_FINALISTS = 3


def finalists(tree: Tree, energy_choice: EnergyChoice | None) -> Iterator[tuple[Node, bool]]:
    """In the order of verification, each with whether it may win by energy alone. Those come after every speed-up."""

    def faster() -> list[Node]:
        return in_order([node for node in tree.ranking() if node.evaluation.outcome == "faster"])[:MAX_FINALISTS]

    for fastest in faster()[:1]:
        if energy_choice:
            yield from (
                (node, False)
                for node in energy_choice.using_less_than(fastest)
                if energy_choice.keeps_pace(node, fastest)
            )
    yield from ((node, False) for node in faster())
    if energy_choice:
        yield from ((node, True) for node in energy_choice.using_less_than(tree.root))


class Optimiser:
    def __init__(
        self,
        check: Check,
        record: KernelCall,
        run_budget: RunBudget,
        share: tuple[float, float],
        callers: Callers | None = None,
    ) -> None:
        self._callers = callers
        self._check, self._record, self._run_budget, self._share = check, record, run_budget, share
        self._settings, self._environment = check.watch.settings, check.watch.environment
        assert record.profile
        calls = [call for call in check.calls if call.name == record.name]
        kernels = record.own_kernels(check.inspection.kernels) or check.inspection.kernels
        self._original = Observation(kernels, calls, record.metrics(), record.profile)
        original = Evaluation("not-faster", "the original", 1.0, was_counted=not self._settings.is_a_later_round)
        original = self._original.added_to(original, self._environment.rules, energy=self._settings.energy)
        self._tree = Tree(original, greedy=self._settings.search == "greedy")
        self._notes: list[str] = []
        self._tokens = 0.0
        self._win: Win | None = None
        self._energy_choice: EnergyChoice | None = None
        self._ending: Ending = "complete"
        self._awaited: list[str] = []
        self._troubles: list[str] = []
        self._answered: dict[str, int] = {}
        self._rivals: dict[Harness, Rivals] = {}
        self._rivals_alone: dict[str, Comparison] = {}
        self._outdone: set[Node] = set()

    def run(self) -> tuple[Search, list[Candidate]]:
        began = device_lock.clock()
        try:
            self._problem = describe(self._check, self._record, self._callers)
            if self._may_compile:
                warm_parent().preload(COMPILER_MODULES)
            with (
                device_lock.shared(self._record.device),
                Harness(self._check.test_id, self._check.watch, self._record, self._check.inspection) as harness,
            ):
                if self._settings.energy:
                    self._take_up_energy(harness)
                given = self._settings.candidate
                summary = self._judge_given(harness, given) if given else self._search_with_journal(harness)
                if self._win and harness.test_passes_on_zeros():
                    verification = dataclasses.replace(self._win.verification, test_passes_on_zeros=True)
                    self._win = dataclasses.replace(self._win, verification=verification)
                    loose = f"the test would pass if {self._record.name} returned zeros"
                    self._notes.append(f"{loose}; tighten its assertion, or give the marker a reference=")
        except KernelProError as error:
            summary, self._ending = f"not searched: {error}", "not-searched"
        except Exception as error:  # a full disk, a full GPU or a fault of the plugin's must not fail the user's test
            _log.debug("the search failed", exc_info=True)
            summary, self._ending = f"the search failed: {exception_line(error)}", "failed"
        if obstacle := warm_parent().obstacle:
            self._notes.append(f"workers started slowly, as new processes, since {obstacle}")
        self._notes += [f"{self._tokens:,.0f} tokens used"] if self._tokens else []
        notes = tuple(dict.fromkeys(self._notes))
        search = Search(self._record.name, summary, round(device_lock.clock() - began, 1), self._win, notes)
        search = dataclasses.replace(
            search,
            ending=self._ending,
            awaited=tuple(dict.fromkeys(self._awaited)),
            troubles=tuple(self._troubles),
            answered=self._answered,
            rivals=self._rivals_alone,
        )
        return search, [self._candidate(node) for node in self._tree.nodes[1:]]

    def _take_up_energy(self, harness: Harness) -> None:
        try:
            self._energy_choice = EnergyChoice(harness, self._problem.sources, self._tree, self._notes)
        except NotChecked as why:
            self._notes.append(f"energy was left out: {why}")
        else:
            self._problem = dataclasses.replace(self._problem, saves_energy=self._energy_choice.can_count)

    def _candidate(self, node: Node) -> Candidate:
        proposal, evaluation = node.proposal, node.evaluation
        return Candidate(
            id=node.id,
            parent=node.parent.id if node.parent else 0,
            kernel=self._record.name,
            proposer=proposal.proposer,
            idea=proposal.idea,
            outcome=evaluation.outcome,
            reason=evaluation.reason,
            diff=proposal.diff,
            at_s=round(node.at_s, 1),
            speedup=evaluation.speedup,
            verified=self._win is not None and self._win.candidate == node.id,
            details=evaluation.details,
        )

    def _judge_given(self, harness: Harness, diff_file: str) -> str:
        diff = read_given(harness.root, self._environment.cwd, diff_file)
        proposal = Proposal("given", f"the diff in {Path(diff_file).name}", diff)
        node = self._tree.add(self._tree.root, proposal, Evaluation("invalid", "it was not judged"))
        self._verify(harness, node, may_tie=True, may_gain_elsewhere=True)
        if self._win and self._win.objective == "energy":
            return f"the given candidate is {node.evaluation.reason}"
        return f"the given candidate is {node.evaluation.outcome}: {node.evaluation.reason}"

    def _search_with_journal(self, harness: Harness) -> str:
        settings, folder = self._settings, self._environment.report_folder
        stem = journal_stem(self._check, self._record, self._problem, folder / JOURNAL_FOLDER)
        original = self._tree.root.evaluation
        with Journal(folder / JOURNAL_FOLDER / f"{stem}.jsonl", self._tree) as journal:
            if earlier := len(self._tree.nodes) - 1:
                self._notes.append(f"resumed from its journal, which held {counted(earlier, 'candidate')}")
            if settings.ask and any(launch.counters for launch in self._problem.profile.launches):
                self._tree.root.evaluation = original
                journal.amend(self._tree.root)  # so that later rounds can do without ncu
            if settings.ask or (not settings.tell and (settings.uses_claude or settings.uses_command)):
                self._take_up_yardsticks(harness, journal)
            diagnoses = NodeDiagnoses(harness, self._problem, self._original, journal, self._notes)
            self._grower = Grower(
                harness, self._problem, self._tree, journal, diagnoses, self._run_budget, self._share, self._notes
            )
            ending = ""
            try:
                if settings.ask or settings.tell:
                    self._exchange(
                        harness, journal, Exchange(harness, self._problem, self._tree, journal, stem, diagnoses)
                    )
                else:
                    ending = f"; the search stopped as {self._search_and_verify(harness, journal)}"
            finally:
                self._ending, self._tokens = self._grower.ending, self._grower.tokens
                self._troubles += self._grower.troubles
        found = f"{self._win.idea}: {claims.gain(self._win)}" if self._win else "no verified speed-up"
        found = "screened only, so nothing was verified" if settings.screen_only else found
        return f"{found}, from {counted(len(self._tree.nodes) - 1, 'candidate')}{ending}"

    def _take_up_yardsticks(self, harness: Harness, journal: Journal) -> None:
        if journal.yardsticks_us is None:
            compiles = {"compiles_original": self._times_compiler, "compiles_reference": self._wants_compiler}
            journal.note_yardsticks(time_yardsticks(harness, self._notes, **compiles))
        self._problem = dataclasses.replace(self._problem, yardsticks_us=journal.yardsticks_us or {})

    def _exchange(self, harness: Harness, journal: Journal, exchange: Exchange) -> None:
        """One round of ask and tell."""
        settings, mailbox = self._settings, exchange.mailbox
        if settings.tell:
            exchange.take_replies(self._grower.on_node)
        if settings.builtins:
            self._grower.search_between_prompts()
        if settings.tell:
            self._verify_best(harness, journal)
        self._notes += [*mailbox.verdicts(), *mailbox.notes]
        if settings.ask:
            self._notes += [f"answer {path}" for path in exchange.ask()]
        self._awaited += [*mailbox.unusable, *(journal.asked if settings.ask else ())]
        self._troubles += mailbox.unusable.values()
        self._answered = {name: node.id for name, node in mailbox.answered.items()}

    def _search_and_verify(self, harness: Harness, journal: Journal) -> str:
        stopped = self._grower.search()
        self._grower.add_a_graph()
        self._verify_best(harness, journal)
        is_settled = self._win and not floors.is_beaten(self._problem.profile, self._win)
        if self._grower.ending == "at-the-roofline" and not is_settled and not self._settings.screen_only:
            stopped = self._grower.search(after_a_refusal=True)
            self._verify_best(harness, journal)
        if self._times_compiler and not self._win and not self._settings.screen_only:
            self._race_rivals(harness)
        return stopped

    def _rivals_on(self, harness: Harness) -> Rivals:
        return self._rivals.setdefault(harness, Rivals(harness, self._notes))

    def _race_rivals(self, harness: Harness) -> None:
        """Those that no patch stands for, so that the user still hears of a faster one."""
        rivals = self._rivals_on(harness)
        if rivals.names[1:] or not (self._problem.function and self._settings.offer_compile):
            try:
                self._rivals_alone = rivals.against_the_original()
            except KernelProError as error:
                self._notes.append(f"PyTorch's other versions were not timed: {error}")

    def _verify_best(self, harness: Harness, journal: Journal) -> None:
        if self._settings.screen_only:
            return
        if self._energy_choice:
            self._energy_choice.remember_in(journal)
        earlier, offers_compile = self._win, self._settings.offer_compile
        simple = self._grower.plain_compile() if self._times_compiler and offers_compile else None
        for node, may_tie in self._in_turn(simple):
            if is_plain_compile(node.proposal) and not offers_compile:
                continue
            if earlier and (earlier.candidate == node.id or self._is_level_with(node, earlier)):
                return
            self._verify_or_narrow(harness, journal, node, may_tie=may_tie)
            if self._win is not earlier:
                return

    def _is_level_with(self, node: Node, win: Win) -> bool:
        """A proof is not given up for a gain that screening can hardly tell from noise."""
        return not self._energy_choice and node.speedup < win.comparison.speedup * (1 + self._settings.min_gain)

    def _in_turn(self, simple: Node | None) -> Iterator[tuple[Node, bool]]:
        """The finalists, and `simple` wherever it ranks. Once a rival has outdone one, the slower ones are spared."""
        # Screening does not call it faster if it compiles to the same code as an earlier candidate.
        gains = simple and simple.is_duplicate and simple.speedup > 1 + self._settings.min_gain
        waiting = [(simple, False)] if simple and (gains or simple.evaluation.outcome == "faster") else []
        self._outdone.clear()
        for node, may_tie in finalists(self._tree, self._energy_choice):
            if may_tie or node is simple:
                yield from waiting
                waiting = []
            if may_tie or (node is not simple and not self._outdone):
                yield node, may_tie
        yield from waiting

    def _verify_or_narrow(self, harness: Harness, journal: Journal, node: Node, *, may_tie: bool) -> None:
        """A patch that harms another call may do once its guard leaves that call to the old code."""
        screened = dataclasses.replace(node.evaluation, fingerprint="")
        self._environment.say(f"{self._record.name}: verifying #{node.id}")
        is_vetoed = self._verify(harness, node, may_tie=may_tie)
        # Another program may have filled the device, so the next run verifies it again.
        if self._win or not tells_of_full_memory(node.evaluation.reason):
            journal.amend(node)
        if not self._win:
            self._notes.append(f"the verifier turned down #{node.id}: {node.evaluation.reason}")
        narrower = self._grower.narrowed(node.proposal) if is_vetoed else None
        if narrower and not any(other.proposal.diff == narrower.diff for other in self._tree.nodes):
            journal.add(child := self._tree.add(node, narrower, screened, self._tree.nodes[-1].at_s))
            self._verify_or_narrow(harness, journal, child, may_tie=may_tie)

    def _verify(self, harness: Harness, node: Node, *, may_tie: bool = False, may_gain_elsewhere: bool = False) -> bool:
        """Whether another call or test vetoed it."""
        _log.debug("verifying #%d: %s", node.id, node.proposal.idea)
        finalist = None
        try:
            harness = harness.on_the_wall_clock() if is_replayed(node.proposal) else harness
            files, energy_choice = (
                patched_files(harness, node.proposal.diff, self._problem.sources),
                self._energy_choice,
            )
            energy = (
                EnergyTerms(energy_choice.meter, energy_choice.predicted_saving(node), may_tie)
                if energy_choice
                else None
            )
            finalist = Finalist(harness, files, energy, self._callers, self._rivals_on(harness))
            try:
                self._win = finalist.verify(node, against_compile=self._times_compiler)
            except NotFaster as error:
                is_level = error.speedup > 1 / (1 + self._settings.slowdown_threshold) and not finalist.is_vetoed
                if not (may_gain_elsewhere and is_level and (other := finalist.call_that_gains())):
                    raise
                return self._verify(other, node)
            self._notes += finalist.notes
            outcome: CandidateOutcome = "faster" if self._win.objective == "speed" else "not-faster"
            verdict = Evaluation(outcome, f"verified at {claims.gain(self._win)}", self._win.comparison.speedup)
        except NotFaster as error:
            verdict = Evaluation("not-faster", str(error), error.speedup)
            self._outdone |= {node} if isinstance(error, Outdone) and not is_replayed(node.proposal) else set()
        except KernelProError as error:
            verdict = rejection(error)
        node.evaluation = dataclasses.replace(
            node.evaluation,
            outcome=verdict.outcome,
            reason=verdict.reason,
            speedup=verdict.speedup,
            details=verdict.details,
        )
        return finalist is not None and finalist.is_vetoed

    @property
    def _may_compile(self) -> bool:
        return self._times_compiler or (self._problem.is_plain_pytorch and not self._settings.candidate)

    @property
    def _wants_compiler(self) -> bool:
        """Whether to race torch.compile too. On a CPU that costs half a minute, so only for a review."""
        by_default = self._record.device.type == "cuda" or self._settings.pr
        return by_default if self._settings.against_compile is None else self._settings.against_compile

    @property
    def _times_compiler(self) -> bool:
        is_short = (self._problem.profile.operators or 0) <= MAX_OPERATORS
        return self._wants_compiler and self._problem.is_plain_pytorch and is_short
