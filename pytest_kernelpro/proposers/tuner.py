"""Tunes the tile sizes, warps and stages of the Triton launches that a kernel makes."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

from pytest_kernelpro.capture.frontends.launch_site import LaunchSite
from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.proposers.launch_guard import Reach
from pytest_kernelpro.proposers.launch_settings import LaunchSettings
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.source_edits import Draft
from pytest_kernelpro.proposers.triton_knobs import Config
from pytest_kernelpro.search.tree import Node, Proposal, Tree

_NAME = "tuner"
# The settings of one patch, by kernel.
_Plan = dict[str, Config]


def _plan_of(proposal: Proposal, base: int) -> _Plan:
    state = proposal.state
    is_own = proposal.proposer == _NAME and state and state.get("base", 0) == base
    return {**state.get("kept", {}), state["kernel"]: state["config"]} if is_own else {}


def _family(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from _family(child)


class Tuner:
    """For one launch site. Raises ProposerError, with the cause, if it cannot rewrite that."""

    concurrency = 0

    def __init__(self, problem: Problem, site: LaunchSite, base: int = 0) -> None:
        """`base` is the node whose sources and launches the problem has."""
        self.name, self._problem, self._kernel, self._base = _NAME, problem, site.kernel, base
        self._launch = LaunchSettings(problem, site)
        self._launches = {site.kernel: self._launch}
        if next(self._worth_trying(self._first_options()), None) is None:
            raise ProposerError(
                f"the autotune list of {site.kernel} already holds every setting that is worth trying"
                if site.configs
                else f"{site.kernel} has no setting that can be changed"
            )

    def _first_options(self) -> Iterator[Config]:
        space = self._launch.space
        return itertools.chain(space.first_guesses(), space.neighbours(space.start))

    def _worth_trying(self, options: Iterable[Config]) -> Iterator[Config]:
        return filter(self._launch.space.allows, map(self._launch.effective, options))

    def _next_plan(self, node: Node) -> _Plan | None:
        root = next((above for above in node.lineage() if above.id == self._base), None)
        if root is None:
            return None
        plan = _plan_of(node.proposal, self._base)
        tried = [(each, _plan_of(each.proposal, self._base)) for each in _family(root)]
        options: Iterable[Config]
        if node is root:
            options = self._first_options()
        elif not plan or not node.evaluation.works:
            return None
        elif self._kernel in plan:
            options = self._launch.space.neighbours(self._launch.space.start | plan[self._kernel])
        elif node.evaluation.outcome == "faster":
            # Another launch's gain is kept. What gained alone comes first, and what did not is not tried again.
            alone = sorted((pair for pair in tried if pair[1].keys() == {self._kernel}), key=lambda p: -p[0].speedup)
            gains = [own[self._kernel] for each, own in alone if each.evaluation.outcome == "faster"]
            judged = [own[self._kernel] for _, own in alone]
            options = [*gains[:1], *(c for c in self._worth_trying(self._first_options()) if c not in judged)]
        else:
            return None
        plans, seen = (plan | {self._kernel: c} for c in self._worth_trying(options)), [each for _, each in tried]
        return next((each for each in plans if each not in seen), None)

    def offers(self, node: Node) -> bool:
        return self._next_plan(node) is not None

    def begin(self, node: Node, tree: Tree) -> Callable[[], Proposal]:
        plan = self._next_plan(node)
        assert plan is not None

        def propose() -> Proposal:
            kept = {kernel: config for kernel, config in plan.items() if kernel != self._kernel}
            idea = "; ".join(
                f"launch {kernel} with {', '.join(f'{knob}={value}' for knob, value in config.items())}"
                for kernel, config in plan.items()
            )
            state: dict[str, object] = {"kernel": self._kernel, "config": plan[self._kernel]} | (
                {"kept": kept} if kept else {}
            )
            if self._base:
                idea, state = f"#{self._base}, and {idea}", state | {"base": self._base}
            return Proposal(self.name, idea, self._diff(plan, Reach.SIMILAR), state)

        return propose

    def narrowed(self, proposal: Proposal) -> Proposal | None:
        """The same settings for fewer calls, or None if it is not this tuner's or lets in the searched call only."""
        plan = _plan_of(proposal, self._base)
        if not plan or proposal.state["kernel"] != self._kernel:
            return None
        for reach in Reach:
            if (
                reach > proposal.state.get("reach", Reach.SIMILAR)
                and (diff := self._diff(plan, reach)) != proposal.diff
            ):
                return dataclasses.replace(proposal, diff=diff, state=proposal.state | {"reach": int(reach)})
        return None

    def _diff(self, plan: _Plan, reach: Reach) -> str:
        draft = Draft(self._problem.sources)
        # In the order of the launches, so that one plan gives one text, whichever tuner came to it.
        order = [site.kernel for site in self._problem.sites]
        for kernel in sorted(plan, key=[*order, self._kernel].index):
            if kernel not in self._launches:
                self._launches[kernel] = LaunchSettings(self._problem, self._problem.sites[order.index(kernel)])
            self._launches[kernel].edit(draft, plan[kernel], reach)
        return make_diff(self._problem.root, (self._problem.sources if self._base else {}) | draft.results())
