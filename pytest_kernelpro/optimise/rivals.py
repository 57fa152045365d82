"""What a user can have for one line of PyTorch, which a patch with new kernels has to beat."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from pytest_kernelpro import device_lock
from pytest_kernelpro.errors import NotFaster, WorkerError
from pytest_kernelpro.model import COMPILE, COMPILE_AND_CUDNN, CUDNN, Comparison, JudgedCall
from pytest_kernelpro.optimise import races
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.proposers.fusion import Fusion, is_plain_compile
from pytest_kernelpro.report.claims import interval
from pytest_kernelpro.search.tree import Proposal
from pytest_kernelpro.verify.race import Arm
from pytest_kernelpro.verify.times import Times
from pytest_kernelpro.worker.client import Worker

_CONVOLUTION = re.compile(r"conv(olution|\dd|_transpose)")
_SET_IT_YOURSELF = "a patch may not change a global setting, so set torch.backends.cudnn.benchmark = True yourself"


class Outdone(NotFaster):
    """It beats the original, and a rival is about as fast or faster."""


def convolves(operators: Collection[str]) -> bool:
    return any(map(_CONVOLUTION.search, operators))


def names_for(harness: Harness) -> tuple[str, ...]:
    uses_cudnn = harness.record.device.type == "cuda" and convolves(harness.record.work.operators)
    return (COMPILE, CUDNN, COMPILE_AND_CUDNN) if uses_cudnn else (COMPILE,)


class Rivals:
    """In processes of their own. A compiler may change settings, and cuDNN keeps the first algorithm that it picks."""

    def __init__(self, harness: Harness, notes: list[str]) -> None:
        self._harness, self._notes = harness, notes
        self.names = names_for(harness)
        # By whether cudnn.benchmark is on.
        self._workers: dict[bool, Worker] = {}
        self._failed: set[str] = set()

    def beside(self, proposal: Proposal) -> tuple[str, ...]:
        return tuple(name for name in self.names if name != COMPILE or not is_plain_compile(proposal))

    def to_beat(self, proposal: Proposal) -> tuple[str, ...]:
        """A user's own diff is only told how it compares. torch.compile with options brings no new kernel."""
        if proposal.proposer == "given" or is_plain_compile(proposal):
            return ()
        return (COMPILE,) if proposal.proposer == Fusion.name else self.names

    def arms(self, names: Collection[str]) -> dict[str, Arm]:
        """Those that work. Each has made a call, so that nothing compiles while it is timed."""
        for name in names:
            try:
                if name not in self._failed:
                    self._call(name)
            except WorkerError as error:
                self._failed.add(name)
                self._notes.append(f"{name} was not timed: it {error}")
        return {name: self._arm(name) for name in names if name not in self._failed}

    def _arm(self, name: str) -> Arm:
        return self._harness.arm(self._worker(name), "kernel" if name == CUDNN else "compiled", is_checked=False)

    def _worker(self, name: str) -> Worker:
        harness, tunes = self._harness, name != COMPILE
        if tunes not in self._workers:
            self._workers[tunes] = harness.worker("original", {}, dataclasses.replace(harness.job, tunes_cudnn=tunes))
        return self._workers[tunes]

    def _call(self, name: str) -> None:
        harness, worker = self._harness, self._worker(name)
        worker.wait_until_ready()
        # cuDNN times its algorithms on a first call.
        with device_lock.exclusive(harness.record.device) if worker.job.tunes_cudnn else contextlib.nullcontext():
            worker.run(harness.hidden.base, self._arm(name).request)

    def against_the_original(self) -> dict[str, Comparison]:
        """For a search with no patch. The new side is the rival."""
        harness = self._harness
        harness.set_up()
        arms = self.arms(self.names)
        times = races.unchecked(harness, {"original": harness.arm(harness.original, is_checked=False), **arms})
        found = {name: times.compare("original", name) for name in arms}
        for name, comparison in found.items():
            if comparison.low > 1 + harness.settings.min_gain:
                advice = "" if name == COMPILE else f"; {_SET_IT_YOURSELF}"
                self._notes.append(f"{name} runs at {interval(comparison)} of the original's speed{advice}")
        return found

    def close(self) -> None:
        self._harness.release(*self._workers.values())
        self._workers = {}


def compared(times: Times, names: Collection[str]) -> dict[str, Comparison]:
    """The candidate with each of these rivals that has raced."""
    return {name: times.compare(name, "candidate") for name in names if name in times.samples}


def is_decided(times: Times, names: Collection[str], min_gain: float) -> bool:
    return not any(each.low < 1 + min_gain <= each.high for each in compared(times, names).values())


def check_lead(times: Times, names: Collection[str], min_gain: float, *, proven: bool) -> None:
    """Raises Outdone. With `proven`, the interval's low end has to clear the gain, and not only its middle."""
    leads = compared(times, names)
    if lacking := [name for name, each in leads.items() if (each.low if proven else each.speedup) < 1 + min_gain]:
        best, gain = min(lacking, key=lambda name: leads[name].speedup), times.compare("original", "candidate").speedup
        raise Outdone(
            f"it runs at {gain:.2f}× of the original's speed, but at {interval(leads[best])} of that of "
            f"{best}, which it has to beat by {min_gain:.0%}",
            gain,
        )


def warnings_about(leads: Mapping[str, Comparison]) -> Iterator[str]:
    ahead = [name for name, each in leads.items() if name != COMPILE and each.verdict == "slower"]
    if best := min(ahead, key=lambda name: leads[name].speedup, default=None):
        yield f"The patch runs at {interval(leads[best])} of the speed of {best}; {_SET_IT_YOURSELF}"


def losses_in(calls: Iterable[JudgedCall]) -> Iterator[str]:
    """The worst of them, if a rival beats the patch on another call than the one that it was found on."""
    losses = [(lead, name, call) for call in calls for name, lead in call.rivals.items() if lead.verdict == "slower"]
    if losses:
        lead, name, call = min(losses, key=lambda loss: loss[0].speedup)
        yield f"In {call.test} the patch runs at {interval(lead)} of the speed of {name}"
