"""--kernelpro-against: timing this tree and another commit in one run."""

from pathlib import Path

from pytest_kernelpro import device_lock
from pytest_kernelpro.check.gating import Check
from pytest_kernelpro.check.kernel_call import KernelCall
from pytest_kernelpro.diagnose.rulebook import SLOWER
from pytest_kernelpro.errors import NotChecked, PatchError, WorkerError
from pytest_kernelpro.model import Comparison, Finding
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.optimise.screening import in_words
from pytest_kernelpro.verify.race import race
from pytest_kernelpro.wording import duration

_ROUNDS, _SECONDS = 150, 5.0
# One pair of processes can differ by chance, so a slowdown has to show in a second pair too.
_ATTEMPTS = 2


def time_against(check: Check, record: KernelCall, checkout: Path) -> tuple[Comparison, Finding | None]:
    """Raises NotChecked if the other commit cannot make the same call."""
    settings = check.watch.settings
    with device_lock.shared(record.device), Harness(check.test_id, check.watch, record, check.inspection) as harness:
        for _ in range(_ATTEMPTS):
            old, new = harness.worker("old", {}, source=checkout), harness.worker("new", {})
            try:
                for worker in (old, new):  # a first call compiles, which needs no device to itself
                    worker.run(harness.hidden.base, harness.timed())
                arms = {"old": harness.arm(old), "new": harness.arm(new)}
                with device_lock.exclusive(record.device):
                    times = race(arms, harness.hidden.rescaled, _ROUNDS, _SECONDS)
            except (WorkerError, PatchError) as error:
                raise NotChecked(f"{record.name} was not timed against {settings.against}: one side {error}") from None
            harness.release(old, new)
            comparison = times.compare("old", "new")
            if comparison.high >= 1 / (1 + settings.slowdown_threshold):
                return comparison, None
    passes = ", forward and backward" if comparison.times_backward else ""
    return comparison, check.watch.environment.rules.failure(
        SLOWER,
        f"{record.name} takes {1 / comparison.speedup - 1:.0%} longer than at {settings.against}{passes}",
        subject=record.name,
        was=duration(comparison.old_us),
        now=f"{duration(comparison.new_us)}: {in_words(comparison)}",
    )
