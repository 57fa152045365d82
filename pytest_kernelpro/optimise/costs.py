"""What a patch costs beside its gain: its first call, memory, speed on small inputs, and traits that are gated."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence

from pytest_kernelpro import device_lock
from pytest_kernelpro.capture.call import shapes_in_words
from pytest_kernelpro.errors import WorkerError, Wrong
from pytest_kernelpro.model import Finding, JudgedCall
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.report.claims import interval
from pytest_kernelpro.verify.probes.shapes import batches
from pytest_kernelpro.verify.race import race
from pytest_kernelpro.verify.variants import HiddenInputs
from pytest_kernelpro.wording import duration, exception_line
from pytest_kernelpro.worker.client import Worker

_log = logging.getLogger(__name__)
_ROUNDS, _SECONDS = 48, 0.3
_MOST_HANDICAP = 1.1
_COMPILES = re.compile(r"\btorch\.compile\b")


def added_text(diff: str) -> str:
    return "\n".join(re.findall(r"^\+(?!\+\+ )(.*)", diff, re.MULTILINE))


def compiles(diff: str) -> bool:
    return bool(_COMPILES.search(added_text(diff)))


def first_call_seconds(harness: Harness, candidate: Worker) -> float:
    """Raises the worker's error."""
    candidate.wait_until_ready()
    began = device_lock.clock()
    try:
        candidate.run(harness.hidden.base, harness.timed())
    except WorkerError as error:
        raise type(error)(f"{error}, on the test's own inputs") from None
    return round(device_lock.clock() - began, 1)


def memory(harness: Harness, worker: Worker) -> tuple[int, int | None]:
    """The peak of a warm call, and what a training call keeps between its passes."""
    worker.run(harness.hidden.base, harness.timed())
    run = worker.run(harness.hidden.base, harness.timed(measure_memory=True))
    return run.peak_bytes, run.kept_bytes


def left_to_pytorch(harness: Harness, candidate: Worker, time_us: float, notes: list[str]) -> dict[str, float] | None:
    """Each operator's share of the time, the largest first. On a GPU that is the time in which a kernel ran."""
    request = harness.timed(trace="operators")
    try:
        candidate.run(harness.hidden.base, request)  # being watched may make it compile again
        with device_lock.exclusive(harness.record.device):
            trace = candidate.run(harness.hidden.base, request).trace
        times = {str(name): float(us) for name, us in trace["operators_us"].items()}
        whole_us = max(float(trace["busy_us"]) or time_us, sum(times.values()))
        return {name: round(times[name] / whole_us, 4) for name in sorted(times, key=lambda name: -times[name])}
    except Exception as error:  # it only advises
        _log.debug("timing a patch's operators failed", exc_info=True)
        why = f"it {error}" if isinstance(error, WorkerError) else exception_line(error)
        notes.append(f"the operators that the patch leaves to PyTorch were not timed: {why}")
        return None


def _one_token(hidden: HiddenInputs) -> Iterator[dict[str, tuple[int, ...]]]:
    """As in decoding. Where the rows are pixels or keys, a batch of one has to do."""
    for names in batches(hidden):
        if any(len(hidden.shapes[name]) == 3 for name in names):
            yield hidden.shapes | {n: (1, 1, *s[2:]) if len(s := hidden.shapes[n]) == 3 else (1, *s[1:]) for n in names}
        yield hidden.shapes | {name: (1, *hidden.shapes[name][1:]) for name in names}


def on_small_inputs(harness: Harness, original: Worker, candidate: Worker) -> JudgedCall | None:
    """On the wall clock, since there the host's time is the call's."""
    for shapes in _one_token(harness.hidden) if not harness.record.is_launch else ():
        if shapes == harness.hidden.shapes:
            return None
        inputs = harness.hidden.resized(shapes)
        arms = {"original": harness.arm(original), "candidate": harness.arm(candidate)}
        try:
            for worker in (original, candidate):
                worker.run(inputs, harness.timed())
            with device_lock.exclusive(harness.record.device):
                times = race(arms, lambda: inputs, _ROUNDS, _SECONDS)  # noqa: B023
        except WorkerError:
            continue
        comparison = times.compare("original", "candidate", "wall")
        return JudgedCall(harness.job.test_id, shapes_in_words(inputs), comparison)
    return None


def handicap(tested_us: float | None, original_us: float) -> Iterator[str]:
    """A worker's inputs lie in shared memory and have other values, either of which can slow the original."""
    if tested_us and original_us > _MOST_HANDICAP * tested_us:
        yield (
            f"The original took {duration(original_us)} in the race and {duration(tested_us)} in the test's own "
            "process, so your gain may be smaller"
        )


def given_up(regressions: Mapping[str, Sequence[Finding]], calls: Sequence[JudgedCall]) -> Iterator[str]:
    """What the gate would block if the patch were made by hand. Raises Wrong unless a timing outweighs it."""
    said = set()
    for test, findings in regressions.items():
        timed = [call.comparison for call in calls if call.test == test]
        for finding in findings:
            what = f"{finding.code} {finding.name}: {finding.message}"
            if not timed:
                raise Wrong(f"the gate blocks it in {test}, where it was not timed: {what}")
            if finding.code not in said:
                said.add(finding.code)
                speed = interval(min(timed, key=lambda each: each.speedup))
                yield (
                    f"The gate would block this change, and the patch updates the baseline to accept it. {what}. "
                    f"It is offered all the same because, in {test}, it was measured at {speed} of the original's speed"
                )
