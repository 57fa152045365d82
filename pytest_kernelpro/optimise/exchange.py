"""The two halves of a round with an agent, on the machine that runs the kernel."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path

from pytest_kernelpro.keys import OPTIONS_VARIABLE
from pytest_kernelpro.optimise.compile_first import CompileFirst
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.optimise.node_diagnoses import NodeDiagnoses
from pytest_kernelpro.optimise.screening import Screener
from pytest_kernelpro.prompt_files import PROMPT_FOLDER
from pytest_kernelpro.proposers import stored_task
from pytest_kernelpro.proposers.agent import Mailbox
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.report.files import slug
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.loop import Budget, SearchLoop
from pytest_kernelpro.search.tree import Node, Tree


class Exchange:
    def __init__(
        self, harness: Harness, problem: Problem, tree: Tree, journal: Journal, stem: str, diagnoses: NodeDiagnoses
    ) -> None:
        self._harness, self._problem, self._tree, self._journal, self._stem = harness, problem, tree, journal, stem
        self._diagnoses = diagnoses
        self._folder = harness.watch.environment.report_folder / PROMPT_FOLDER
        self.mailbox = Mailbox(self._folder, stem, problem, tree, journal)

    def _screener(self) -> contextlib.closing[Screener]:
        return contextlib.closing(Screener(self._harness, self._problem.sources, self._tree, diagnose=True))

    def take_replies(self, on_node: Callable[[Node], None]) -> None:
        with self._screener() as screener:
            evaluate = CompileFirst(self._harness, self._problem.sources, self._problem.arch, self._journal, screener)
            evaluate.look_ahead(reply.proposal for reply in self.mailbox.read() if reply.proposal)
            search = SearchLoop(self._tree, [], evaluate, Budget(math.inf, 0), on_node)
            for node, proposal in self.mailbox.replies():
                search.add(node, proposal)

    def ask(self) -> list[Path]:
        job, settings = self._harness.job, self._harness.settings
        with self._screener() as screener:
            prepare = functools.partial(self._diagnoses.complete, screener)
            paths = self.mailbox.ask(settings.ask, settings.feedback, prepare)
        task = stored_task.StoredTask(
            job.test_id,
            self._stem,
            self._problem,
            self._tree.root.evaluation,
            settings.feedback,
            settings.search,
            job.timeout_s,
            os.environ.get(OPTIONS_VARIABLE, ""),
        )
        stored_task.save(self._folder / f"{slug(job.test_id, self._problem.name)}{stored_task.SUFFIX}", task)
        return paths
