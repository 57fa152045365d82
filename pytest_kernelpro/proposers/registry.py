"""The proposers that come with the plugin, by their names in the setting `proposers`."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator

from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.metrics import is_gpu
from pytest_kernelpro.proposers.fixes import Fixes
from pytest_kernelpro.proposers.fusion import Fusion
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.structure import Structure
from pytest_kernelpro.proposers.tuner import Tuner
from pytest_kernelpro.search.loop import Proposer
from pytest_kernelpro.wording import exception_line

_log = logging.getLogger(__name__)
# It raises ProposerError to say why it has nothing for a problem of its kind.
Maker = Callable[[], Proposer]


def _fixes(problem: Problem) -> Iterator[Maker]:
    if (fixes := Fixes(problem)).edits:
        yield lambda: fixes


def _structure(problem: Problem) -> Iterator[Maker]:
    def make() -> Proposer:
        try:
            return Structure(problem)
        except ProposerError as obstacle:
            raise ProposerError(f"no fused kernel was written for it, since {obstacle}") from None
        except Exception as error:  # any code at all is traced, and a fault in that must not stop the other proposers
            _log.debug("writing a fused kernel failed", exc_info=True)
            raise ProposerError(f"no fused kernel was written for it: {exception_line(error)}") from None

    if problem.is_plain_pytorch and is_gpu(problem.arch):
        yield make


def _tuners(problem: Problem) -> Iterator[Maker]:
    return (functools.partial(Tuner, problem, site) for site in problem.sites)


def _fusion(problem: Problem) -> Iterator[Maker]:
    def make() -> Proposer:
        if (fusion := Fusion(problem)).obstacle:
            raise ProposerError(f"it launches no Triton kernel to tune, and {fusion.obstacle}")
        return fusion

    if not problem.sites:
        yield make


# In the order in which they are asked.
BUILT_IN: dict[str, Callable[[Problem], Iterable[Maker]]] = {
    "fixes": _fixes,
    "structure": _structure,
    "tuner": _tuners,
    "fusion": _fusion,
}
