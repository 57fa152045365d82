"""Checks poison allocations through a dispatch mode, and a guard may step aside for one, as for any other tracer."""

import dataclasses
from dataclasses import dataclass

from pytest_kernelpro.capture.call import Inputs
from pytest_kernelpro.errors import KernelRaised, tells_of_full_memory
from pytest_kernelpro.verify.oracle import same_results
from pytest_kernelpro.verify.runner import POISONS, Request, Run, Runner


@dataclass(frozen=True)
class Unwatched:
    """The same runner with no dispatch mode. Only the memory around the inputs is poisoned."""

    runner: Runner

    def run(self, inputs: Inputs, request: Request) -> Run:
        return self.runner.run(inputs, dataclasses.replace(request, plain_allocations=True))

    def discard_process(self) -> None:
        self.runner.discard_process()


@dataclass
class BothWays:
    """Makes each checked call again with no dispatch mode. Once two differ, checks have to be repeated `Unwatched`.

    While they agree bit for bit, what is shown of one holds for the other, however the patch tells them apart.
    """

    runner: Runner
    # That of a check's last call. A write past the end has to show first, since with no padding it corrupts the heap.
    last_poison: int = POISONS[-1]
    differs: bool = False

    def run(self, inputs: Inputs, request: Request) -> Run:
        if self.differs or request.poison != self.last_poison:
            return self.runner.run(inputs, request)
        watched = _outcome(self.runner, inputs, request)
        if isinstance(watched, Run) and "out-of-bounds" in watched.faults:
            return watched
        plain = _outcome(Unwatched(self.runner), inputs, request)
        if isinstance(watched, KernelRaised):
            self.differs = isinstance(plain, Run)
            raise watched
        self.differs = not (isinstance(plain, Run) and _are_alike(watched, plain))
        return watched

    def discard_process(self) -> None:
        self.runner.discard_process()


def _outcome(runner: Runner, inputs: Inputs, request: Request) -> Run | KernelRaised:
    try:
        return runner.run(inputs, request)
    except KernelRaised as error:
        if tells_of_full_memory(str(error)):
            raise
        return error


def _are_alike(watched: Run, plain: Run) -> bool:
    def conduct(run: Run) -> object:
        # A first call may start a compiler's threads.
        return run.structure, run.orders, run.tracked, run.state, run.settings, run.faults.keys() - {"thread"}

    return conduct(watched) == conduct(plain) and same_results(watched, plain)


def line_out_of_sight(candidate: Runner, inputs: Inputs, timed: Request) -> str | None:
    """A line of the timed call that runs only outside a dispatch mode. Then checks have to be repeated `Unwatched`."""
    request = dataclasses.replace(timed, poison=POISONS[0], survey="lines")
    watched, plain = (each.run(inputs, request).survey["lines"] for each in (candidate, Unwatched(candidate)))
    hidden = (f"{file}:{line}" for file, lines in plain.items() for line in lines if line not in watched.get(file, ()))
    return next(hidden, None)
