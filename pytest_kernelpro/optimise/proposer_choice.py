"""Which proposers take part in a kernel's search."""

import pluggy

from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.proposers import claude, registry
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.writer import Command, Model, Writer
from pytest_kernelpro.search.ledger import Ledger
from pytest_kernelpro.search.loop import Proposer
from pytest_kernelpro.settings import Settings
from pytest_kernelpro.target import Target


def built_in(problem: Problem, settings: Settings) -> tuple[list[Proposer], list[str]]:
    """Those that apply, and why the others do not."""
    proposers: list[Proposer] = []
    obstacles = []
    wanted = (makers for name, makers in registry.BUILT_IN.items() if name in settings.proposers)
    for make in (make for makers in wanted for make in makers(problem)):
        try:
            proposers.append(make())
        except ProposerError as obstacle:
            obstacles.append(str(obstacle))
    return proposers, obstacles


def from_plugins(hook: pluggy.HookRelay | None, problem: Problem, settings: Settings) -> list[Proposer]:
    answers = hook.pytest_kernelpro_proposers(problem=problem, settings=settings) if hook else []
    return [proposer for answer in answers for proposer in answer]


def writers(problem: Problem, settings: Settings, ledger: Ledger) -> list[Writer]:
    models: list[Model] = []
    if settings.uses_claude:
        models.append(claude.Claude(settings, ledger, Target(problem.arch).shared_bytes(otherwise=48 << 10)))
    if settings.uses_command:
        models.append(Command(settings.command, problem.root))
    return [Writer(problem, model, settings.feedback, settings.parallel_requests) for model in models]
