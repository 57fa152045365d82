"""An evaluator that keeps a model's kernel from the GPU until it is known to compile."""

import contextlib
import math
from collections.abc import Collection, Iterable

from pytest_kernelpro import device_lock
from pytest_kernelpro.errors import KernelProError
from pytest_kernelpro.optimise.compile_check import compile_all
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.optimise.screening import patched_files
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.loop import Evaluator
from pytest_kernelpro.search.tree import Evaluation, Proposal
from pytest_kernelpro.settings import BUILT_IN_PROPOSERS
from pytest_kernelpro.target import Target


class CompileFirst:
    def __init__(
        self, harness: Harness, sources: Collection[str], arch: str, journal: Journal, screen: Evaluator
    ) -> None:
        self._harness, self._sources, self._arch, self._journal, self._screen = harness, sources, arch, journal, screen
        self._is_on = harness.settings.compile_first and Target(arch).is_gpu
        # By diff. None lets it through.
        self._refusals: dict[str, Evaluation | None] = {}

    def look_ahead(self, proposals: Iterable[Proposal], seconds: float = math.inf) -> None:
        """Side by side, and without the device's lock."""
        due = {}
        for proposal in filter(self._is_due, proposals):
            with contextlib.suppress(KernelProError):  # screening says what is wrong with it, and runs nothing
                due[proposal.diff] = patched_files(self._harness, proposal.diff, self._sources)
        if due:
            with device_lock.idle(), contextlib.suppress(KernelProError):
                compiled = compile_all(self._harness.job, self._arch, list(due.values()), seconds)
                self._refusals |= {diff: each.refusal for diff, each in zip(due, compiled, strict=True)}

    def _is_due(self, proposal: Proposal) -> bool:
        is_known = proposal.diff in self._refusals or self._journal.has_compiled(proposal)
        return self._is_on and proposal.proposer not in BUILT_IN_PROPOSERS and not is_known

    def __call__(self, proposal: Proposal, seconds_left: float) -> Evaluation:
        deadline = device_lock.clock() + seconds_left
        self.look_ahead([proposal], seconds_left)
        return self._refusals.get(proposal.diff) or self._screen(proposal, deadline - device_lock.clock())
