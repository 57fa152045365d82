"""What the clock asks of a GPU around a timed call, and in which order."""

import resource
from unittest import mock

import pytest
import torch

from pytest_kernelpro.measure import clock


@pytest.mark.parametrize(
    ("kind", "until_the_call"),
    # The worker hands inputs over late, behind a held stream, so the device clock must not wait before the call.
    [("device", ["fill", "hold", "record"]), ("wall", ["fill", "wait"])],
)
def test_pinned_lines_are_let_go_once_the_call_has_ended(monkeypatch, kind, until_the_call):
    gpu = mock.Mock()
    monkeypatch.setattr(torch.cuda, "Event", mock.Mock())
    monkeypatch.setattr(clock, "_cache_filler", lambda _: mock.Mock(zero_=gpu.fill))
    monkeypatch.setattr(clock, "driver", lambda: mock.Mock(cuCtxResetPersistingL2Cache=gpu.unpin))
    monkeypatch.setattr(clock, "_elapsed_ms", lambda *_: 1.0)
    for name, step in {"_synchronize": gpu.wait, "_record": gpu.record, "hold_stream": gpu.hold}.items():
        monkeypatch.setattr(clock, name, step)

    clock.start_call(gpu.run, torch.device("cuda"), kind)[1]()

    steps = [name for name, *_ in gpu.mock_calls]
    assert steps[: steps.index("run")] == until_the_call and steps[-2:] == ["wait", "unpin"]


def test_the_head_start_outlasts_a_slow_host_only_for_a_long_call():
    head_start, host_ns = clock._HeadStart(), 6_000_000

    head_start.learn(host_ns, device_ns=100_000)
    short = head_start.cycles
    head_start.learn(host_ns, device_ns=2_000_000)

    assert short < 2 * host_ns < head_start.cycles


def test_a_call_that_waits_for_the_gpu_is_known_to_count_the_host(monkeypatch):
    monkeypatch.setattr(clock, "_head_start", head_start := clock._HeadStart())

    def counts_after(host_ns):
        for _ in range(8):
            head_start.learn(host_ns(), device_ns=200_000)
        return clock.counts_the_host("device")

    assert not counts_after(lambda: 400_000)
    assert counts_after(lambda: head_start.cycles // 2 + 200_000)


def test_timed_code_maps_no_memory_for_its_frames_at_any_depth():
    def faults_of_calls():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(100):
            (lambda: None)()
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    def below(depth):
        return below(depth - 1) if depth else faults_of_calls()

    depths = iter(range(400))
    assert max(clock.sample_times(lambda: below(next(depths)), 0, least=400)) < 50
