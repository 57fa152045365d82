"""The judge's handle on a worker that runs several tests, and stops at one call of a function after another."""

import dataclasses
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pytest_kernelpro.capture.call import Inputs
from pytest_kernelpro.capture.tensors import duplicate
from pytest_kernelpro.worker.arena import Slot
from pytest_kernelpro.worker.channel import Message
from pytest_kernelpro.worker.client import Job, Worker

Place = tuple[str, int]


@dataclass(frozen=True)
class FoundCall:
    test_id: str
    number: int
    inputs: Inputs
    choices: Inputs
    # The marker's options on it.
    tolerance: dict[str, Any]
    has_reference: bool
    times_backward: bool = False


class Walker(Worker):
    def __init__(self, job: Job, cache: str, files: Mapping[str, str], timeout_s: float) -> None:
        """`timeout_s` is for each test."""
        super().__init__(job, cache)
        self._files, self._test_timeout_s = files, timeout_s
        self._stop: Message = {}

    def go_on(self, to: Place | None = None) -> Place | None:
        """To that place, or else to the next call of a new kind. None once the tests have ended."""
        if self._stop:
            self.wait_until_ready()
            self._process.signal(signal.SIGCONT)
            self._process.send({"do": "advance", "to": to})
        else:
            self._aim_at(to)
            self.load()
        self._state, self._stop = "idle", self._next_stop(self._test_timeout_s)
        if "place" not in self._stop:
            return None
        test_id, number = self._stop["place"]
        self._state = "ready"
        self._aim_at((test_id, number))  # so that it comes back here if its process has to start again
        return test_id, number

    def _aim_at(self, place: Place | None) -> None:
        self.job = dataclasses.replace(self.job, subject=self.job.subject | {"walk": place})

    def failure_of(self, test_id: str) -> str:
        """Once the tests have ended, in brackets. Empty if it passed."""
        outcomes = self._stop.get("outcomes")
        failure = outcomes.get(test_id, self._stop.get("failure")) if isinstance(outcomes, dict) else ""
        return f" ({str(failure)[:300]})" if failure else ""

    @property
    def shapes(self) -> object:
        return self._stop.get("shapes")

    def found_call(self) -> FoundCall:
        """With a copy of the inputs that the test has passed."""
        stop = self._stop
        self._inputs.reserve(stop["ends"])
        self._process.send({"do": "export", "arena": self._inputs.describe(), "slots": stop["slots"]})
        self._receive(self.job.timeout_s)
        tensors = {name: duplicate(self._inputs.tensor(Slot.from_json(slot))) for name, slot in stop["slots"].items()}
        if "cuda" in stop["ends"]:
            torch.cuda.synchronize()
        test_id, number = stop["place"]
        inputs = tensors | stop["scalars"]
        return FoundCall(test_id, number, inputs, stop["choices"], stop["tolerance"], stop["has_reference"])
