"""Tunes the Triton launches of the fastest kernel that a model has written."""

import contextlib
import dataclasses
from collections.abc import Callable

from pytest_kernelpro.capture.frontends.launch_site import LaunchSite
from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.prompt import texts_at
from pytest_kernelpro.proposers.tuner import Tuner
from pytest_kernelpro.search.tree import Node, Proposal, Tree
from pytest_kernelpro.settings import BUILT_IN_PROPOSERS

# Its candidates come out of the same limit as the model's.
MOST_LAUNCHES, SETTINGS_A_LAUNCH = 2, 6
# Of a kernel's time; and of its best rival's speed, which tuning seldom doubles.
_LEAST_SHARE, _LEAST_SPEED = 0.1, 0.5


class WrittenTuner:
    name, concurrency = "tuner", 0

    def __init__(self, problem: Problem, tree: Tree) -> None:
        self._problem, self._tree = problem, tree
        self._tuners: dict[int, dict[str, Tuner]] = {}

    def _tuners_of(self, base: Node) -> dict[str, Tuner]:
        """By kernel, for its longest launches."""
        if base.id not in self._tuners:
            times = {name: total_us for name, (_, total_us) in base.evaluation.times.items()}
            sites = tuple(from_json(LaunchSite, site) for site in base.evaluation.sites)
            problem = dataclasses.replace(self._problem, sources=texts_at(self._problem, base), sites=sites)
            tuners = self._tuners.setdefault(base.id, {})
            for site in sorted(sites, key=lambda site: -times.get(site.kernel, 0)):
                if len(tuners) < MOST_LAUNCHES and times.get(site.kernel, 0) >= _LEAST_SHARE * sum(times.values()):
                    with contextlib.suppress(ProposerError):
                        tuners[site.kernel] = Tuner(problem, site, base.id)
        return self._tuners[base.id]

    def _tuner_for(self, node: Node) -> Tuner | None:
        base = next((each for each in self._tree.ranking() if each.proposal.proposer not in BUILT_IN_PROPOSERS), None)
        if base is None:
            return None
        if base.speedup < _LEAST_SPEED * max(each.speedup for each in self._tree.nodes if base not in each.lineage()):
            return None
        proposals = (child.proposal for each in self._tree.nodes for child in each.children)
        tried = [p.state["kernel"] for p in proposals if p.proposer == self.name and p.state.get("base") == base.id]
        tuners = self._tuners_of(base)
        due = (kernel for kernel in sorted(tuners, key=tried.count) if tried.count(kernel) < SETTINGS_A_LAUNCH)
        return next((tuners[kernel] for kernel in due if tuners[kernel].offers(node)), None)

    def offers(self, node: Node) -> bool:
        return self._tuner_for(node) is not None

    def begin(self, node: Node, tree: Tree) -> Callable[[], Proposal]:
        tuner = self._tuner_for(node)
        assert tuner is not None
        return tuner.begin(node, tree)

    def narrowed(self, proposal: Proposal) -> Proposal | None:
        base = proposal.state.get("base") if proposal.proposer == self.name else None
        tuner = self._tuners_of(self._tree.nodes[base]).get(proposal.state["kernel"]) if base else None
        return tuner.narrowed(proposal) if tuner else None
