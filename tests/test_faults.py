"""Kills, full disks, rival runs and broken tools: what was stored stays whole, and nothing passes unchecked."""

import errno
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from pytest_kernelpro import storage, tools
from pytest_kernelpro.errors import KernelRaised, NotChecked, WorkerDied
from pytest_kernelpro.gate import baseline
from pytest_kernelpro.optimise.screening import rejection
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.tree import Evaluation, Proposal, Tree
from pytest_kernelpro.targets import reader
from pytest_kernelpro.worker import sandbox
from pytest_kernelpro.worker.process import Process

FORK = multiprocessing.get_context("fork")
ENTRY = {"x86_64": baseline.Entry(calls={"f": {"launches": 1, "host_syncs": 0, "transfers": 0}})}
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def started(work, *arguments):
    child = FORK.Process(target=work, args=arguments)
    child.start()
    return child


def status_of(child):
    child.join(60)
    return child.exitcode


def journal_at(folder):
    tree = Tree(Evaluation("not-faster", "the original", 1.0))
    return Journal(folder / "journal.jsonl", tree), tree


def record(folder, name):
    """What a run stores: a candidate in its journal, and a test in its baseline."""
    journal, tree = journal_at(folder)
    with journal:
        journal.add(tree.add(tree.root, Proposal("p", name, name), Evaluation("wrong", "")))
    baseline.merge_into(folder / "test_x.py", {f"test_x[{name}]": ENTRY})


def stored(folder):
    journal, tree = journal_at(folder)
    with journal:
        return [node.proposal.idea for node in tree.nodes[1:]], list(
            baseline.load(folder / "__kernelpro__/test_x.json")
        )


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "test_x.py").write_text("def test_x(): ...")
    return tmp_path


@pytest.mark.parametrize("ending", ["full disk", "kill"])
def test_a_write_that_stops_at_any_byte_loses_nothing(folder, ending):
    def write_within(room):
        # Past this limit a write fails, as on a full disk; or, if the signal is not ignored, the process dies in it.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if ending == "kill" else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        try:
            record(folder, "new")
        except OSError as error:
            os._exit(28 if "journal" in str(error) or "test_x.json" in str(error) or error.errno == errno.EFBIG else 1)

    baseline.merge_into(folder / "test_x.py", {f"test_x[{number}]": ENTRY for number in range(24)})
    record(folder, "old")
    before = {path: path.read_bytes() for path in (folder / "journal.jsonl", folder / "__kernelpro__/test_x.json")}
    _, tests = stored(folder)
    seen = set()
    for room in range(0, max(map(len, before.values())) + 250, 37):
        for path, content in before.items():
            path.write_bytes(content)
        status = status_of(started(write_within, room))
        ideas, now = stored(folder)
        assert status in (0, 28, -signal.SIGXFSZ) and ideas in (["old"], ["old", "new"])
        assert set(now) == set(tests) | ({"test_x[new]"} if status == 0 else set())
        seen.add((len(ideas), status == 0))
    assert seen == {(1, False), (2, False), (2, True)}
    assert [path.name for path in (folder / "__kernelpro__").iterdir()] == ["test_x.json"]


def test_runs_that_update_one_baseline_at_once_lose_no_entry(folder):
    def update(run):
        for number in range(15):
            baseline.merge_into(folder / "test_x.py", {f"test_x[{run}-{number}]": ENTRY})

    assert [status_of(child) for child in [started(update, run) for run in range(4)]] == [0] * 4
    assert len(stored(folder)[1]) == 60


def test_a_second_run_keeps_out_of_a_journal_that_is_in_use(folder):
    def rival():
        with pytest.raises(NotChecked, match="another run is searching this kernel"):
            record(folder, "rival")

    record(folder, "first")
    with journal_at(folder)[0]:
        assert status_of(started(rival)) == 0
    assert stored(folder)[0] == ["first"]


def test_a_killed_runs_scratch_is_removed_by_the_next_and_a_living_runs_is_not(tmp_path, monkeypatch):
    def die():
        with storage.scratch_folder():
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with storage.scratch_folder() as living:
        status_of(started(die))
        assert len(list(tmp_path.iterdir())) == 2
        with storage.scratch_folder() as latest:
            assert set(tmp_path.iterdir()) == {living, latest}
    assert not list(tmp_path.iterdir())


def is_running(process):
    try:
        with open(f"/proc/{process}/stat") as status:  # noqa: PTH123
            return status.read().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_what_a_stopped_worker_forked_dies_with_a_killed_pytest(tmp_path):
    forks = "import os, sys, time\nif child := os.fork(): os.write(int(sys.argv[-1]), b'{\"id\": %d}\\n' % child)\n"

    def judge():
        process = Process([sys.executable, "-c", forks + "time.sleep(60)"], os.environ, tmp_path, [])
        (tmp_path / "fork").write_text(str(process.receive(30)["id"]))
        process.signal(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGKILL)

    assert status_of(started(judge)) == -signal.SIGKILL
    deadline = time.monotonic() + 30
    while is_running((tmp_path / "fork").read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_worker_is_ended_when_its_child_takes_too_much_memory(tmp_path):
    hog = "import os, time\nheld = b'x' * (300 << 20) if os.fork() == 0 else b''\ntime.sleep(60)"
    process = Process([sys.executable, "-c", hog], os.environ, tmp_path, [], 200 << 20)

    with pytest.raises(WorkerDied, match=r"more than 0\.2 GiB"):
        process.receive(30)
    assert not process.alive


def test_a_full_disk_is_not_held_against_a_candidate(monkeypatch):
    error = KernelRaised("raised OSError: [Errno 28] No space left on device")
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1 << 40))
    assert rejection(error).outcome == "crashed"

    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    with pytest.raises(OSError, match="No space left"):
        rejection(error)


def test_a_crashed_xdist_worker_removes_no_entry_even_of_a_generated_test(project):
    source = """
        import os, pytest, torch

        def test_named(kernelpro):
            kernelpro(torch.neg, torch.ones(4))

        def test_crashes(kernelpro):
            os._exit(1)

        globals()["test_" + "generated"] = lambda kernelpro: os._exit(1)
        """
    old = {f"test_{name}": ENTRY for name in ("crashes", "generated", "deleted")}
    project.write("test_x.py", source).write("__kernelpro__/test_x.json", baseline.dumps(old))

    outcome = project.run("--kernelpro-update", "-n", "1", "--max-worker-restart=0")

    assert outcome.status != 0 and "crashed while running" in outcome.output
    kept = baseline.load(project.root / "__kernelpro__/test_x.json")
    assert list(kept) == ["test_crashes", "test_generated", "test_named"], outcome.output
    lost = next(test for test in outcome.tests if test["id"].endswith("test_crashes"))
    assert (lost["outcome"], lost["passed"], lost["reasons"]) == ("not-checked", False, ["its xdist worker crashed"])


@pytest.fixture
def replace_tool(tmp_path, monkeypatch):
    def replace(name, script):
        if script is not None:
            (tmp_path / name).write_text(script)
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv(f"KERNELPRO_{name.upper().replace('-', '_')}", str(tmp_path / name))

    def forget():
        tools.find.cache_clear()
        sandbox._bubblewrap_problem.cache_clear()
        reader._cpu_functions.cache_clear()

    monkeypatch.setenv("KERNELPRO_CACHE", str(tmp_path / "cache"))
    forget()
    yield replace
    forget()


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "objdump was not found; install binutils"),
        ("not a program", "objdump could not be run"),
        ("#!/bin/sh\necho \"unrecognized option '--inlines'\" >&2; exit 1", "exited with 1: unrecognized option"),
        ("#!/bin/sh\nkill -SEGV $$", "exited with -11"),
        ("#!/bin/sh\n", "printed no instructions"),
        ("#!/bin/sh\nprintf '\\377\\376 hello'", "printed no instructions"),
    ],
)
def test_a_broken_objdump_gives_a_reason_that_is_not_cached(replace_tool, tmp_path, script, reason):
    replace_tool("objdump", script)
    replace_tool("llvm-objdump", None)
    (tmp_path / "kernel.so").write_bytes(Path("/bin/sh").read_bytes())

    with pytest.raises(NotChecked, match=reason):
        reader.read_cpu_function(tmp_path / "kernel.so", "kernel", os.uname().machine)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "not installed"),
        ("not a program", "could not be run"),
        ("#!/bin/sh\necho too old >&2; exit 1", "too old"),
    ],
)
def test_a_broken_bubblewrap_is_never_claimed(replace_tool, script, reason):
    replace_tool("bwrap", script)

    assert sandbox.choose("auto") == "process"
    with pytest.raises(NotChecked, match=reason):
        sandbox.choose("bubblewrap")
