"""Running the user's own tests, and the gate, on the patched tree."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from pytest_kernelpro.errors import ConfigError, Wrong
from pytest_kernelpro.gate import baseline
from pytest_kernelpro.keys import GATE_ONLY, WORKER_REPORT_FOLDER, WORKER_VARIABLE
from pytest_kernelpro.model import Finding, Kernel
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.patch import read_source
from pytest_kernelpro.report.files import read_results
from pytest_kernelpro.worker.client import Worker

# A whole test may take this many times as long as one call.
TEST_TIMEOUTS = 4


class PatchedTests:
    def __init__(
        self, harness: Harness, files: Mapping[str, str], tests: tuple[str, ...], cache: str = "candidates"
    ) -> None:
        self._harness, self._files, self._tests, self._cache = harness, files, tests, cache
        self._worker: Worker | None = None
        # New texts, so that merging the patch does not trip the gate.
        self.baselines: dict[str, str] = {}
        # What the harness's own test launches with the patch.
        self.kernels: tuple[Kernel, ...] = ()
        # By test, what the gate would block if the baseline stayed.
        self.regressions: dict[str, list[Finding]] = {}
        self.left_out: list[str] = []

    @property
    def ids(self) -> tuple[str, ...]:
        return self._tests

    def _launch(self, cache: str, files: Mapping[str, str], tests: tuple[str, ...]) -> Worker:
        job = dataclasses.replace(self._harness.job, subject={}, tests=tests)
        return self._harness.worker(cache, files, job, env={WORKER_VARIABLE: GATE_ONLY})

    def start(self) -> Worker:
        self._worker = self._worker or self._launch(self._cache, self._files, self._tests)
        return self._worker

    def stop(self) -> None:
        self._harness.release(self._worker)
        self._worker = None

    def pass_own(self) -> None:
        """Raises Wrong unless the harness's own test passes."""
        _ = self._outcomes

    def pass_others(self) -> tuple[str, ...]:
        """Those that pass. Raises Wrong if one does not, unless it does not without the patch either."""
        _ = self._compared
        return tuple(test for test, failure in self._outcomes.items() if not failure)

    @cached_property
    def _outcomes(self) -> dict[str, str]:
        harness, worker = self._harness, self.start()
        outcomes = worker.test_outcomes(TEST_TIMEOUTS * harness.job.timeout_s)
        if failure := failure_of(harness.job.test_id, outcomes):
            raise Wrong(f"the test itself fails on the patched tree: {failure}")
        self._read_gate(worker.tree)
        self.stop()
        return outcomes

    def _read_gate(self, tree: Path) -> None:
        harness = self._harness
        try:
            results = {result.id: result for result in read_results(tree / WORKER_REPORT_FOLDER)[0]}
            self.kernels = results[harness.job.test_id].kernels
        except (ConfigError, KeyError) as error:
            raise Wrong(f"the gate left no readable result on the patched tree: {error}") from None
        for test, result in results.items():
            unwaived = (
                each for each in result.findings if harness.settings.waive.keys().isdisjoint((each.code, each.name))
            )
            self.regressions[test] = [finding for finding in unwaived if finding.kind == "regression"]
        for name in {baseline.path_for(Path(test.partition("::")[0])).as_posix() for test in self._tests}:
            is_about_to_be = harness.settings.update and not harness.settings.pr and (tree / name).is_file()
            if (harness.root / name).is_file() or is_about_to_be:
                baseline.load(tree / name)
                self.baselines[name] = read_source(tree / name)

    @cached_property
    def _compared(self) -> None:
        harness = self._harness
        failed = {test: failure for test, failure in self._outcomes.items() if failure}
        if not failed:
            return
        # A file that could not be collected stands for its tests.
        suspects = {
            test for test in (*failed, *self._tests) if "::" in test and {test, *_collectors(test)} & set(failed)
        }
        worker = self._launch("original", {}, tuple(sorted(suspects)))
        before = worker.test_outcomes(TEST_TIMEOUTS * harness.job.timeout_s)
        harness.release(worker)
        if broken := next((test for test, failure in before.items() if not failure), None):
            raise Wrong(f"{broken} fails on the patched tree: {failure_of(broken, self._outcomes)}")
        first, more = min(failed), f", nor on {len(failed) - 1} more" if len(failed) > 1 else ""
        self.left_out.append(f"It was not judged on {first}, which is skipped or fails without it too{more}.")


def _collectors(test_id: str) -> list[str]:
    file = Path(test_id.partition("::")[0])
    return [file.as_posix(), *(folder.as_posix() for folder in file.parents)]


def failure_of(test_id: str, outcomes: Mapping[str, str]) -> str:
    own = (outcomes[name] for name in (test_id, *_collectors(test_id)) if name in outcomes)
    return next(own, "pytest did not run the test")
