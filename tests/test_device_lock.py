"""The lock for each device, between real processes. They are forked, which spares each an import of PyTorch."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import types
from pathlib import Path

import execnet
import pytest
import torch

from pytest_kernelpro import device_lock
from pytest_kernelpro.hooks.devices import Devices
from pytest_kernelpro.worker import process_group
from pytest_kernelpro.worker.process import Process

CPU, OTHER = torch.device("cpu"), torch.device("meta")
FORK = multiprocessing.get_context("fork")
PATIENCE_S = 30
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPRO_LOCKS", str(tmp_path))
    children = []

    def start(work):
        children.append(FORK.Process(target=work))
        children[-1].start()
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.join()


def succeeds(child):
    child.join(PATIENCE_S)
    return child.exitcode == 0


def holder(claim, device=CPU):
    """Work that holds a claim, with events for when it has it and when it may let go."""
    has, may_leave = FORK.Event(), FORK.Event()

    def work():
        with claim(device):
            has.set()
            may_leave.wait(PATIENCE_S)

    return types.SimpleNamespace(work=work, has=has, may_leave=may_leave)


def test_sharers_that_all_want_to_time_take_turns_and_never_overlap(start):
    busy = FORK.RawArray("b", 4)

    def work(me):
        for _ in range(30):
            with device_lock.shared(CPU):
                busy[me] = 1
                time.sleep(0.001)
                busy[me] = 0
                with device_lock.exclusive(CPU), device_lock.exclusive(CPU), device_lock.shared(CPU):
                    busy[me] = 1
                    time.sleep(0.001)
                    assert sum(busy) == 1
                    busy[me] = 0
                with device_lock.steady(CPU):
                    busy[me] = 1
                    time.sleep(0.001)
                    busy[me] = 0
                with device_lock.exclusive(OTHER), device_lock.shared(CPU):
                    pass

    assert all(map(succeeds, [start(lambda me=me: work(me)) for me in range(4)]))


def test_sharers_run_together_and_a_waiting_timer_goes_before_a_later_one(start):
    first, second, late = (holder(device_lock.shared) for _ in range(3))
    timer, elsewhere = holder(device_lock.exclusive), holder(device_lock.exclusive, OTHER)
    for party in (first, second, elsewhere):
        start(party.work)
        assert party.has.wait(PATIENCE_S)
    start(timer.work)
    while not device_lock._Lock("cpu").is_awaited():
        time.sleep(0.02)
    start(late.work)
    assert not late.has.wait(0.3) and not timer.has.is_set()
    first.may_leave.set()
    second.may_leave.set()
    assert timer.has.wait(PATIENCE_S) and not late.has.is_set()
    timer.may_leave.set()
    assert late.has.wait(PATIENCE_S)


def test_sharers_go_on_while_a_timer_waits_for_one_that_cannot_give_way(start):
    steady, timer, late = holder(device_lock.steady), holder(device_lock.exclusive), holder(device_lock.shared)
    start(steady.work)
    assert steady.has.wait(PATIENCE_S)
    start(timer.work)
    assert not timer.has.wait(0.5)
    start(late.work)
    assert late.has.wait(PATIENCE_S / 2)
    late.may_leave.set()
    assert not timer.has.wait(0.3)
    steady.may_leave.set()
    assert timer.has.wait(PATIENCE_S)


def test_a_killed_holder_frees_the_device_even_if_its_child_lives_and_the_wait_is_off_the_clock(start):
    child_id, asking = FORK.SimpleQueue(), FORK.Event()

    def hold():
        with device_lock.exclusive(CPU):
            if child := os.fork():
                child_id.put(child)
            time.sleep(2 * PATIENCE_S)

    def wait():
        began, on_clock = time.monotonic(), device_lock.clock()
        asking.set()
        with device_lock.exclusive(CPU):
            assert time.monotonic() - began - (device_lock.clock() - on_clock) > 0.3

    victim, orphan = start(hold), child_id.get()
    try:
        waiter = start(wait)
        asking.wait(PATIENCE_S)
        time.sleep(0.6)
        victim.kill()
        assert succeeds(waiter)
    finally:
        os.kill(orphan, signal.SIGKILL)


def test_a_slow_worker_is_paused_for_a_timer_and_the_pause_is_not_held_against_it(start, tmp_path):
    ticks, done = tmp_path / "ticks", tmp_path / "done"
    compiling = (
        "import os, sys, time\n"
        "while not os.path.exists('done'):\n"
        "    print(end='.', file=open('ticks', 'a'), flush=True)\n"
        "    time.sleep(0.01)\n"
        "os.write(int(sys.argv[-1]), b'{}\\n')\n"
    )

    def judge():
        with device_lock.shared(CPU):
            process = Process([sys.executable, "-c", compiling], os.environ, tmp_path, [])
            try:
                assert process.receive(2.5) == {}
            finally:
                process.end()

    def time_something():
        with device_lock.exclusive(CPU):
            time.sleep(0.1)
            before = ticks.read_text()
            time.sleep(2.5)
            assert ticks.read_text() == before
            done.touch()

    searching = start(judge)
    while not ticks.exists() and searching.is_alive():
        time.sleep(0.01)
    assert succeeds(start(time_something)) and succeeds(searching)


def test_a_worker_that_may_not_be_paused_answers_before_a_timer_gets_in(start, tmp_path):
    slow = (
        "import os, sys, time\n"
        "open('begun', 'w')\n"
        "time.sleep(1.5)\n"
        "open('answered', 'w')\n"
        "os.write(int(sys.argv[-1]), b'{}\\n')\n"
    )

    def judge():
        with device_lock.shared(CPU):
            process = Process([sys.executable, "-c", slow], os.environ, tmp_path, [])
            process.may_pause = False
            assert process.receive(PATIENCE_S) == {}

    def time_something():
        with device_lock.exclusive(CPU):
            assert (tmp_path / "answered").exists()

    searching = start(judge)
    while not (tmp_path / "begun").exists() and searching.is_alive():
        time.sleep(0.01)
    assert succeeds(start(time_something)) and succeeds(searching)


@pytest.mark.parametrize("cause", ["driver", "quiet"])
def test_with_many_cores_a_worker_is_paused_only_for_the_gpu_or_for_quiet(start, tmp_path, monkeypatch, cause):
    monkeypatch.setattr(device_lock, "name_of", lambda _: "gpu-0")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(process_group, "_GPU_FILES", str(tmp_path / "driver"))
    worker = (
        "import os, sys, time\n"
        "open('id', 'w').write(str(os.getpid()))\n"
        "while not os.path.exists('driver'): time.sleep(0.01)\n"
        "driver = open('driver')\n"
        "while not os.path.exists('done'): time.sleep(0.01)\n"
        "os.write(int(sys.argv[-1]), b'{}\\n')\n"
    )

    def judge():
        with device_lock.shared(CPU):
            assert Process([sys.executable, "-c", worker], os.environ, tmp_path, []).receive(PATIENCE_S) == {}

    def is_paused():
        return "(stopped)" in Path("/proc", (tmp_path / "id").read_text(), "status").read_text()

    def time_something():
        with device_lock.exclusive(CPU):
            time.sleep(0.3)
            assert not is_paused()
            (tmp_path / cause).touch()
            with device_lock.quiet() if cause == "quiet" else contextlib.nullcontext():
                while not is_paused():
                    time.sleep(0.01)
            (tmp_path / "driver").touch()
            (tmp_path / "done").touch()

    searching = start(judge)
    while not (tmp_path / "id").exists() and searching.is_alive():
        time.sleep(0.01)
    assert succeeds(start(time_something)) and succeeds(searching)


def test_an_idle_sharer_lets_a_timer_in(start):
    waiting, timer = holder(lambda _: device_lock.idle()), holder(device_lock.exclusive)

    def search():
        with device_lock.shared(CPU):
            waiting.work()

    start(search)
    assert waiting.has.wait(PATIENCE_S)
    start(timer.work)
    assert timer.has.wait(PATIENCE_S / 2)


@pytest.mark.parametrize(
    ("visible", "models", "orders"),
    [
        (None, ["H100"] * 2, ["0,1", "1,0", "0,1"]),
        ("5,GPU-ab,7", ["H100", "H100", "T4"], ["5,GPU-ab,7", "GPU-ab,5,7", "5,GPU-ab,7"]),
        (None, ["H100"], [None] * 3),
        ("", ["H100"] * 2, [None] * 3),
    ],
)
def test_the_workers_of_xdist_spread_over_the_gpus_of_one_model(monkeypatch, visible, models, orders):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(models))
    monkeypatch.setattr(torch.cuda, "get_device_name", models.__getitem__)
    specs = list(map(execnet.XSpec, ["popen", "popen//env:CUDA_VISIBLE_DEVICES=9", "popen", "popen"]))
    Devices().pytest_xdist_setupnodes(specs)
    assert [spec.env.get("CUDA_VISIBLE_DEVICES") for spec in specs] == [orders[0], "9", *orders[1:]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_xdist_no_call_is_timed_while_another_test_runs(project, gpu_present, device):
    if device == "cpu" and gpu_present:
        pytest.skip("with a GPU, tests hold its lock and not the CPU's")
    source = f"""
        import pathlib, time, pytest, torch

        def wait_for(name):
            while not pathlib.Path(name).exists():
                time.sleep(0.01)

        def test_busy():
            pathlib.Path("busy").touch()
            wait_for("called")
            time.sleep(3)
            pathlib.Path("busy").unlink()

        def test_timed(kernelpro):
            def kernel(x):
                with open("called", "a") as calls:
                    calls.write("busy " if pathlib.Path("busy").exists() else "quiet ")
                return x + x

            wait_for("busy")
            kernelpro(kernel, torch.ones(8, device="{device}"))
        """

    outcome = project.write("test_both.py", source).run("--kernelpro", "-n", "2")

    calls, timed = project.read("called").split(), len(outcome.test["profiles"][0]["samples_us"])
    assert calls[0] == "busy" and calls.count("quiet") >= timed, outcome.output


def test_a_worker_shows_that_it_compiles_and_then_waits_for_a_timing_to_end(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPRO_SIGNS", str(tmp_path))
    signs, compiling, steps = device_lock.Signs(tmp_path), threading.Barrier(2), []

    def compile_and_launch():
        with device_lock.off_the_gpu():
            compiling.wait()
            compiling.wait()
        steps.append("launched")

    worker = threading.Thread(target=compile_and_launch)
    with signs.showing(signs.wait):
        worker.start()
        compiling.wait()
        assert signs.off_the_gpu.exists()
        compiling.wait()
        worker.join(0.3)
        steps.append("timed")
    worker.join()

    assert steps == ["timed", "launched"] and not list(tmp_path.iterdir())
