"""Checks poison allocations through a dispatch mode, and a guard may step aside for one, as for any other tracer."""

import dataclasses
from dataclasses import dataclass

from pytest_kernelpro.capture.call import Inputs
from pytest_kernelpro.verify.runner import POISONS, Request, Run, Runner


@dataclass(frozen=True)
class Unwatched:
    """The same runner with no dispatch mode. Only the memory around the inputs is poisoned."""

    runner: Runner

    def run(self, inputs: Inputs, request: Request) -> Run:
        return self.runner.run(inputs, dataclasses.replace(request, plain_allocations=True))

    def discard_process(self) -> None:
        self.runner.discard_process()


def line_out_of_sight(candidate: Runner, inputs: Inputs, timed: Request) -> str | None:
    """A line of the timed call that runs only outside a dispatch mode. Then checks have to be repeated `Unwatched`."""
    request = dataclasses.replace(timed, poison=POISONS[0], survey="lines")
    watched, plain = (each.run(inputs, request).survey["lines"] for each in (candidate, Unwatched(candidate)))
    hidden = (f"{file}:{line}" for file, lines in plain.items() for line in lines if line not in watched.get(file, ()))
    return next(hidden, None)
