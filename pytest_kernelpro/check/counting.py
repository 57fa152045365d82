"""Reading counters for a run's profiled calls, all at once, and diagnosing them again with what was read."""

import contextlib
import dataclasses
import logging
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from pytest_kernelpro.check.diagnosis import MOST_LAUNCHES, diagnosed, launches_to_count
from pytest_kernelpro.check.environment import Environment
from pytest_kernelpro.check.gating import Check
from pytest_kernelpro.check.kernel_call import KernelCall
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.measure import ncu
from pytest_kernelpro.measure.counters import columns_for
from pytest_kernelpro.measure.launch_class import with_counters
from pytest_kernelpro.measure.ncu_output import CountedLaunch
from pytest_kernelpro.model import Profile, TestResult
from pytest_kernelpro.targets.listing import Instruction
from pytest_kernelpro.targets.nvidia import sass
from pytest_kernelpro.targets.reader import disassemble_cubin
from pytest_kernelpro.wording import exception_line
from pytest_kernelpro.worker.recount import WantedCall, count_calls

_log = logging.getLogger(__name__)

# The kernels' names go on one command line, and a hang loses a whole batch.
_BATCH = 64
_START_S, _SECONDS_A_LAUNCH, _REPLAY_SLOWDOWN = 90.0, 3.0, 500


@dataclass
class _Call:
    profile: Profile
    # Weak, since a record may hold its inputs. It lives on only while its search waits.
    record: weakref.ref[KernelCall]
    device: torch.device
    wanted: WantedCall
    # By symbol, the project's builds of each wanted kernel: the cubin, and for Triton the file that defines it.
    builds: dict[str, list[tuple[bytes, str]]]
    test_seconds: float

    def complete(self, profile: Profile) -> None:
        self.profile = profile
        if record := self.record():
            record.profile = profile


class Counting:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._waiting: list[_Call] = []
        # By test: its calls that are counted, by their place among its profiles; and its waivers.
        self._tests: dict[str, tuple[dict[int, _Call], Mapping[str, str]]] = {}

    def add(self, check: Check, test_seconds: float) -> None:
        calls = {}
        for place, record in enumerate(check.watch.calls):
            if record.profile and record.awaits_counters:
                symbols = tuple(launch.symbol for launch in launches_to_count(record.profile))
                wanted = WantedCall(check.test_id, record.subject, symbols)
                builds = {symbol: self._builds(check, record, symbol) for symbol in symbols}
                calls[place] = _Call(record.profile, weakref.ref(record), record.device, wanted, builds, test_seconds)
        self._tests[check.test_id] = calls, check.watch.settings.waive
        self._waiting += calls.values()

    def _builds(self, check: Check, record: KernelCall, symbol: str) -> list[tuple[bytes, str]]:
        sightings = (*check.watch.recorder.sightings, *record.backward_sightings)
        own = [s for s in sightings if s.symbol == symbol and s.origin in ("triton", "cuda")]
        found = ((seen.code or self._environment.cubin_of(symbol), seen.file) for seen in own)
        return [(code, file) for code, file in found if isinstance(code, bytes)]

    def run(self) -> None:
        """Puts into each waiting call's profile its counters, or why there are none."""
        waiting, self._waiting = self._waiting, []
        while waiting:
            batch, waiting = _next_batch(waiting)
            try:
                self._count(batch)
            except Exception as error:  # advice must never end a run
                _log.debug("reading counters failed", exc_info=True)
                reason = str(error) if isinstance(error, NotChecked) else f"reading them raised {exception_line(error)}"
                for call in (*batch, *waiting):  # what failed or hung once would do so again
                    call.complete(dataclasses.replace(call.profile, why_no_counters=reason))
                return

    def completed(self, result: TestResult) -> TestResult:
        """With the advice that the counters add. The verdict stays as it is."""
        calls, waivers = self._tests[result.id]
        profiles = tuple(calls[place].profile if place in calls else old for place, old in enumerate(result.profiles))
        return diagnosed(dataclasses.replace(result, profiles=profiles), self._environment.rules, waivers)

    def _count(self, batch: Sequence[_Call]) -> None:
        environment = self._environment
        ncu.check_installed()
        builds = {(symbol, *build) for call in batch for symbol, found in call.builds.items() for build in found}
        environment.say(
            f"reading the counters of {', '.join(dict.fromkeys(call.profile.name for call in batch))}"[:200]
        )
        torch.cuda.empty_cache()
        with ThreadPoolExecutor(4) as pool:
            listings = {build: pool.submit(_listing, *build[:2]) for build in builds}
            answers = count_calls(
                [call.wanted for call in batch],
                environment.project.root,
                _START_S + sum(map(_seconds_allowed, batch)),
                ini_file=environment.ini_file,
                cwd=environment.cwd,
                columns=columns_for(environment.rules.metrics_used),
                device=batch[0].device,
            )
        for call, answer in zip(batch, answers, strict=True):
            own = {
                symbol: [listings[symbol, *build].result() for build in found] for symbol, found in call.builds.items()
            }
            call.complete(self._joined(call, answer, own))

    def _joined(
        self, call: _Call, answer: list[CountedLaunch] | str, listings: Mapping[str, list[list[Instruction]]]
    ) -> Profile:
        if isinstance(answer, str):
            return dataclasses.replace(call.profile, why_no_counters=answer)
        files = {symbol: found[0][1] for symbol, found in call.builds.items() if found}
        localise = self._environment.project.localise
        return with_counters(call.profile, answer, listings, lambda symbol, at: localise(at, files.get(symbol, "")))


def _next_batch(waiting: Sequence[_Call]) -> tuple[list[_Call], list[_Call]]:
    """ncu takes one list of names. Calls go together unless one's kernel is a small, frequent one of another's."""
    batch: list[_Call] = []
    later: list[_Call] = []
    for call in waiting:
        together = [*batch, call]
        symbols = {symbol for each in together for symbol in each.wanted.symbols}
        fits = len(batch) < _BATCH and all(
            sum(launch.count for launch in each.profile.launches if launch.symbol in symbols) <= MOST_LAUNCHES
            for each in together
        )
        (batch if fits or not batch else later).append(call)
    return batch, later


def _seconds_allowed(call: _Call) -> float:
    launches = sum(launch.count for launch in call.profile.launches if launch.symbol in call.wanted.symbols)
    return 2 * call.test_seconds + _SECONDS_A_LAUNCH * launches + _REPLAY_SLOWDOWN * call.profile.median_us / 1e6


def _listing(symbol: str, cubin: bytes) -> list[Instruction]:
    """Empty if it cannot be read, which costs only the source lines."""
    with contextlib.suppress(NotChecked):
        return sass.from_entry(disassemble_cubin(cubin, symbol), symbol)
    return []
