"""The one file that touches pytest-benchmark's private API, as it has no public way to submit samples."""

from types import SimpleNamespace
from typing import Any

import pytest

from pytest_kernelpro.model import TestResult

_OUTPUTS = ("benchmark_json", "benchmark_save", "benchmark_autosave", "benchmark_compare", "benchmark_histogram")


def wants_times(config: pytest.Config) -> bool:
    """Whether the user asks pytest-benchmark for a file or a comparison."""
    return any(config.getoption(name, None) for name in _OUTPUTS)


def submit(config: pytest.Config, result: TestResult, params: dict[str, Any] | None) -> None:
    session = getattr(config, "_benchmarksession", None)
    if session is None or not result.profiles:
        return
    from pytest_benchmark.stats import Metadata

    for number, profile in enumerate(result.profiles, 1):
        suffix = f"[{number}-{profile.name}]" if len(result.profiles) > 1 else ""
        fixture = SimpleNamespace(
            name=result.id.rpartition("::")[2] + suffix,
            fullname=result.id + suffix,
            group="kernelpro",
            param=result.id.partition("[")[2].removesuffix("]") or None,
            params=params,
            extra_info={"kernel": profile.name, "device": profile.device},
            cprofile_stats=None,
            has_error=False,
        )
        timer = "perf_counter" if profile.device.endswith("CPU") else "cuda_events"
        options = {"timer": timer, "disable_gc": False, "min_rounds": 5, "max_time": 0.1, "min_time": 0, "warmup": 1}
        benchmark = Metadata(fixture, iterations=1, options=options)
        for sample_us in profile.samples_us:
            benchmark.update(sample_us / 1e6)
        session.benchmarks.append(benchmark)
