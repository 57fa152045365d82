"""A proposer that has a model write whole kernels, whichever way the model is reached."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.proposers import prompt, reply
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.search.tree import Node, Proposal, Tree
from pytest_kernelpro.settings import BUILT_IN_PROPOSERS


class Model(Protocol):
    name: str

    def answer(self, question: prompt.Prompt) -> tuple[str, list[str]]:
        """The reply, and the headers that it read on the way."""
        ...

    def stop(self) -> None:
        """The search is over, so whatever is under way would be paid for in vain."""
        ...


def is_worth_a_prompt(node: Node) -> bool:
    """A built-in proposer's failures are settings that did not fit, which a model could only set back."""
    return node.evaluation.works or node.proposal.proposer not in BUILT_IN_PROPOSERS


class Writer:
    def __init__(self, problem: Problem, model: Model, feedback: str, concurrency: int) -> None:
        self.name, self.concurrency, self.model = model.name, concurrency, model
        self._problem, self._feedback = problem, feedback

    def offers(self, node: Node) -> bool:
        return is_worth_a_prompt(node)

    def begin(self, node: Node, tree: Tree) -> Callable[[], Proposal]:
        plan = prompt.plan_turn(node)
        question, shown = (
            prompt.build(self._problem, node, tree, plan, self._feedback),
            prompt.texts_at(self._problem, node),
        )

        def write() -> Proposal:
            text, read = self.model.answer(question)
            proposal = reply.to_proposal(self._problem, self.name, text, shown, plan)
            return dataclasses.replace(proposal, state=proposal.state | {"read": read})

        return write


class Command:
    """Any program that reads a prompt on its standard input and prints a reply."""

    name = "command"

    def __init__(self, arguments: Sequence[str], cwd: os.PathLike[str]) -> None:
        self._arguments, self._cwd = arguments, cwd
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock, self._stopped = threading.Lock(), False

    def answer(self, question: prompt.Prompt) -> tuple[str, list[str]]:
        pipe = subprocess.PIPE
        with self._lock:
            if self._stopped:
                raise ProposerError("the search is over")
            try:
                process = subprocess.Popen(
                    self._arguments, cwd=self._cwd, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
                )
            except OSError as error:
                raise ProposerError(f"cannot run {self._arguments[0]}: {error.strerror}") from None
            self._running.add(process)
        output, errors = process.communicate(str(question).encode())
        with self._lock:
            self._running.discard(process)
        if process.returncode:
            said = errors.decode(errors="replace").strip().rpartition("\n")[2][-200:]
            raise ProposerError(f"{self._arguments[0]} exited with {process.returncode}: {said}")
        return output.decode(errors="replace"), []

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for process in self._running:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
