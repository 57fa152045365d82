"""Compiling candidates with no GPU: each one's test runs under the gate's stand-in, in a copy of the project."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_kernelpro.errors import ConfigError, KernelProError
from pytest_kernelpro.keys import GATE_ONLY, TARGET_VARIABLE, WORKER_REPORT_FOLDER, WORKER_VARIABLE
from pytest_kernelpro.model import Kernel
from pytest_kernelpro.optimise.patched_tests import TEST_TIMEOUTS, failure_of
from pytest_kernelpro.report.files import read_results
from pytest_kernelpro.search.tree import Evaluation
from pytest_kernelpro.target import Target
from pytest_kernelpro.worker.client import Job, Worker

# A test that `fails` may do so only for want of a GPU, so that alone refuses no candidate.
Verdict = Literal["compiles", "does-not-compile", "fails", "not-checked", "unusable", "missing"]


@dataclass(frozen=True)
class Compilation:
    verdict: Verdict
    reason: str = ""
    details: str = ""
    # Those that the gate saw, and those in the libraries that were built.
    kernels: tuple[Kernel, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def refusal(self) -> Evaluation | None:
        if self.verdict != "does-not-compile":
            return None
        return Evaluation("crashed", f"it does not compile: {self.reason}", details=self.details)


def compile_all(
    job: Job, arch: str, candidates: Sequence[Mapping[str, str]], seconds: float = math.inf
) -> list[Compilation]:
    """Each candidate is its changed files. For a CPU's `arch` the test really runs."""
    job = dataclasses.replace(job, subject={}, tests=(job.test_id,), reads_builds=True)
    env = {WORKER_VARIABLE: GATE_ONLY, "CUDA_VISIBLE_DEVICES": ""}
    if Target(arch).is_gpu:
        # Triton's builds serve the GPU's screening later, but what Inductor chose for the stand-in must not.
        inductor_cache = job.cache_folder("candidates") / "inductor-with-no-gpu"
        env |= {TARGET_VARIABLE: arch, "TORCHINDUCTOR_CACHE_DIR": str(inductor_cache)}
    compilations, at_once = [], max(1, len(os.sched_getaffinity(0)) // 2)
    for start in range(0, len(candidates), at_once):
        with contextlib.ExitStack() as stack:
            workers = [
                stack.enter_context(contextlib.closing(Worker(job, "candidates", env=env))).load(files)
                for files in candidates[start : start + at_once]
            ]
            compilations += [_outcome(worker, seconds) for worker in workers]
    return compilations


def _outcome(worker: Worker, seconds: float) -> Compilation:
    test_id = worker.job.test_id
    try:
        with worker.time_limit(seconds):
            ending = worker.tests_ending(TEST_TIMEOUTS * worker.job.timeout_s)
    except KernelProError as error:
        return Compilation("not-checked", f"its process {error}")
    if raised := ending.raised:
        return Compilation("does-not-compile" if raised.is_build_error else "fails", raised.line, raised.details)
    try:
        result = next(each for each in read_results(worker.tree / WORKER_REPORT_FOLDER)[0] if each.id == test_id)
    except (ConfigError, StopIteration):
        return Compilation("not-checked", failure_of(test_id, ending.outcomes) or "the gate did not watch the test")
    named = {kernel.name for kernel in result.kernels}
    built = tuple(kernel for kernel in ending.built if kernel.name not in named)
    seen = Compilation("compiles", kernels=(*result.kernels, *built), notes=result.reasons)
    if failure := next((f.message for f in result.findings if f.blocks), ""):
        return dataclasses.replace(seen, verdict="fails", reason=failure)
    if not (seen.kernels or result.calls):
        return Compilation("not-checked", "; ".join(result.reasons) or failure_of(test_id, ending.outcomes))
    return seen
