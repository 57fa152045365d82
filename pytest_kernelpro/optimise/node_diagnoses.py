"""Completing the diagnoses of the nodes that a model is about to be asked to grow."""

import dataclasses
import logging
import math
from collections.abc import Sequence

from pytest_kernelpro import device_lock
from pytest_kernelpro.check.diagnosis import why_not_counted
from pytest_kernelpro.errors import KernelProError, NotChecked
from pytest_kernelpro.measure import ncu
from pytest_kernelpro.optimise.counted_versions import Version, count_versions
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.optimise.observation import Observation
from pytest_kernelpro.optimise.screening import Screener
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.prompt import texts_at
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.tree import Node
from pytest_kernelpro.wording import exception_line

_log = logging.getLogger(__name__)
_START_S = 90.0


class NodeDiagnoses:
    """ncu takes far longer than screening does, so only these nodes are counted, and each only once."""

    def __init__(
        self, harness: Harness, problem: Problem, original: Observation, journal: Journal, notes: list[str]
    ) -> None:
        self._harness, self._problem, self._original = harness, problem, original
        self._journal, self._notes = journal, notes
        self._settings, self._rules = harness.settings, harness.watch.environment.rules
        is_wanted = self._settings.counters and self._settings.feedback != "none"
        self._counts = is_wanted and harness.record.device.type == "cuda"

    def complete(self, screener: Screener, nodes: Sequence[Node], seconds_left: float = math.inf) -> None:
        """Whatever goes wrong costs only advice, and is noted."""
        deadline = device_lock.clock() + seconds_left
        working = [node for node in dict.fromkeys(nodes) if node.evaluation.works]
        try:
            due = [node for node in working if self._counts and not node.evaluation.was_counted]
            if due and not self._has_ncu():
                due = []
            # A search with no model has read no machine code.
            unread = [node for node in working if node.parent and not node.evaluation.raw_metrics]
            seen = {node: self._observe(screener, node, deadline) for node in dict.fromkeys((*due, *unread))}
            self._count({node: each for node in due if (each := seen[node])}, deadline)
        except Exception as error:
            _log.debug("counting candidates failed", exc_info=True)
            self._stop_counting(str(error) if isinstance(error, NotChecked) else exception_line(error))

    def _has_ncu(self) -> bool:
        try:
            ncu.check_installed()
        except NotChecked as why:
            self._stop_counting(str(why))
        return self._counts

    def _stop_counting(self, why: str) -> None:
        """What failed or hung once would do so again."""
        self._counts = False
        self._notes.append(f"candidates were diagnosed without counters: {why}")

    def _observe(self, screener: Screener, node: Node, deadline: float) -> Observation | None:
        if node.parent is None and why_not_counted(self._original.profile, self._settings, self._rules, asked=True):
            return self._original
        try:
            seen = screener.observe(node.proposal, self._problem.profile.median_us / node.speedup, deadline)
        except KernelProError as error:
            self._notes.append(f"#{node.id} was not diagnosed further: {error}")
            return None
        if node.parent is None:
            return dataclasses.replace(self._original, listings=seen.listings)
        self._amend(node, seen, was_counted=False)
        return seen

    def _count(self, seen: dict[Node, Observation], deadline: float) -> None:
        versions: dict[Node, Version] = {}
        for node, each in seen.items():
            if why := why_not_counted(each.profile, self._settings, self._rules, asked=True):
                self._take(node, why)
            else:
                versions[node] = texts_at(self._problem, node), each
        for place, (node, answer) in enumerate(zip(versions, self._run_ncu(versions, deadline), strict=True)):
            if place and isinstance(answer, str):  # some modules cannot be imported twice in one process
                (answer,) = self._run_ncu({node: versions[node]}, deadline)
            self._take(node, answer)

    def _run_ncu(self, versions: dict[Node, Version], deadline: float) -> list[Observation | str]:
        if not versions:
            return []
        harness, names = self._harness, ", ".join(f"#{node.id}" for node in versions)
        harness.watch.environment.say(f"{harness.record.name}: reading the counters of {names}")
        seconds = min(_START_S + len(versions) * harness.job.timeout_s, max(deadline - device_lock.clock(), 0))
        return count_versions(harness.job, self._rules, list(versions.values()), seconds, harness.record.device)

    def _take(self, node: Node, answer: Observation | str) -> None:
        if isinstance(answer, str):
            self._notes.append(f"#{node.id} has no counters: {answer}")
        self._amend(node, None if isinstance(answer, str) else answer, was_counted=True)

    def _amend(self, node: Node, seen: Observation | None, *, was_counted: bool) -> None:
        evaluation = dataclasses.replace(node.evaluation, was_counted=was_counted)
        node.evaluation = seen.added_to(evaluation, self._rules, energy=self._settings.energy) if seen else evaluation
        self._journal.amend(node)
