"""Which proposers take part in a kernel's search."""

from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.metrics import is_gpu
from pytest_kernelpro.proposers import claude
from pytest_kernelpro.proposers.fixes import Fixes
from pytest_kernelpro.proposers.fusion import Fusion
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.structure import Structure
from pytest_kernelpro.proposers.tuner import Tuner
from pytest_kernelpro.proposers.writer import Command, Model, Writer
from pytest_kernelpro.search.ledger import Ledger
from pytest_kernelpro.search.loop import Proposer
from pytest_kernelpro.settings import Settings
from pytest_kernelpro.targets.nvidia.gpus import GPUS
from pytest_kernelpro.wording import exception_line


def built_in(problem: Problem, settings: Settings) -> tuple[list[Proposer], list[str]]:
    """Those that apply, and why the others do not."""
    proposers: list[Proposer] = []
    obstacles = []
    if "fixes" in settings.proposers and (fixes := Fixes(problem)).edits:
        proposers.append(fixes)
    if "structure" in settings.proposers and problem.is_plain_pytorch and is_gpu(problem.arch):
        try:
            proposers.append(Structure(problem))
        except ProposerError as obstacle:
            obstacles.append(f"no fused kernel was written for it, since {obstacle}")
        except Exception as error:  # any code at all is traced, and a fault in that must not stop the other proposers
            obstacles.append(f"no fused kernel was written for it: {exception_line(error)}")
    for site in problem.sites if "tuner" in settings.proposers else ():
        try:
            proposers.append(Tuner(problem, site))
        except ProposerError as obstacle:
            obstacles.append(str(obstacle))
    if "fusion" in settings.proposers and not problem.sites:
        fusion = Fusion(problem)
        if fusion.obstacle:
            obstacles.append(f"it launches no Triton kernel to tune, and {fusion.obstacle}")
        else:
            proposers.append(fusion)
    return proposers, obstacles


def writers(problem: Problem, settings: Settings, ledger: Ledger) -> list[Writer]:
    models: list[Model] = []
    if settings.uses_claude:
        models.append(
            claude.Claude(settings, ledger, GPUS[problem.arch].shared_bytes if problem.arch in GPUS else 48 << 10)
        )
    if settings.uses_command:
        models.append(Command(settings.command, problem.root))
    return [Writer(problem, model, settings.feedback, settings.parallel_requests) for model in models]
