"""ncu's real pages, whole and damaged; and stand-in programs for each way in which ncu can fail."""

import contextlib
import csv
import dataclasses
import io
import itertools
import runpy
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_kernelpro import tools
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.check import counting, doctor
from pytest_kernelpro.check.kernel_call import NOT_YET_READ
from pytest_kernelpro.diagnose.rulebook import Rulebook
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.measure import ncu
from pytest_kernelpro.measure.counters import columns_for, counter_metrics
from pytest_kernelpro.measure.hot_lines import hot_lines
from pytest_kernelpro.measure.ncu_output import INSTRUCTION_COLUMNS, LAUNCH_METRICS, parse
from pytest_kernelpro.model import Finding
from pytest_kernelpro.worker import recount
from pytest_kernelpro.worker.recount import WantedCall, count_calls

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)
REPLAY = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "fixtures/diagnosis/replay.py")))
SYMBOLS = ("transpose_unpadded", "scale_down_columns")
VERSION = 'case "$*" in --version) echo "Version 2025.3.1.0"; exit;; esac\n'


def table(rows):
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(rows)
    return text.getvalue()


def two_launches():
    batch = REPLAY.recording("faulty")["batches"][0]
    header, units, *rows = csv.reader(io.StringIO(batch["raw"]))
    asked = {*LAUNCH_METRICS.values(), *(name for _, name in INSTRUCTION_COLUMNS.values())}
    kept = [at for at, name in enumerate(header) if name in asked or "__" not in name]
    rows = [header, units, *(row for row in rows if row[header.index("Kernel Name")] in SYMBOLS)]
    listings = [text for text in batch["source"].split('"Kernel Name",') if text[1:].startswith(SYMBOLS)]
    return table([row[at] for at in kept] for row in rows), "".join(f'"Kernel Name",{text}' for text in listings)


RAW, SOURCE = two_launches()
WHOLE = {launch.symbol: launch for launch in parse(RAW, SOURCE)}


def rewritten(change):
    header, units, *rows = csv.reader(io.StringIO(RAW))
    return table([header, units, *([change(*cell) for cell in zip(header, row, strict=True)] for row in rows)])


def test_pages_are_joined_by_their_totals_whatever_the_order_or_repeats():
    listings = [f'"Kernel Name",{text}' for text in SOURCE.split('"Kernel Name",')[1:]]

    assert parse(f"==WARNING== a remark\n{RAW}", "".join(listings[::-1] * 2)) == list(WHOLE.values())
    assert counter_metrics(WHOLE["scale_down_columns"])["sector_excess"] == 8


def test_thousands_separators_are_read():
    grouped = rewritten(lambda name, text: f"{int(text):,}" if text.isdigit() else text)
    assert grouped != RAW and parse(grouped, SOURCE) == list(WHOLE.values())


@SEEDED
@given(st.sets(st.sampled_from(sorted(LAUNCH_METRICS.values())), min_size=1), st.sampled_from(["n/a", "", "nan", "-1"]))
def test_a_counter_that_is_missing_never_becomes_a_number(lost, mark):
    for launch in parse(rewritten(lambda name, text: mark if name in lost else text), SOURCE):
        assert counter_metrics(launch).items() < counter_metrics(WHOLE[launch.symbol]).items()


@SEEDED
@given(st.integers(0, len(SOURCE)))
def test_a_source_page_that_is_cut_short_gives_no_wrong_metric(length):
    try:
        launches = parse(RAW, SOURCE[:length])
    except NotChecked as reason:
        assert "cannot be read" in str(reason)
        return
    for launch in launches:
        assert counter_metrics(launch).items() <= counter_metrics(WHOLE[launch.symbol]).items()


def damaged(text):
    def apply(edits):
        result = text
        for at, length, new in edits:
            result = result[:at] + new + result[at + length :]
        return result

    new = st.text(max_size=4) | st.sampled_from(['"', ",", "\n", "0", "9" * 400, "\0"])
    return st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 12), new), max_size=3).map(apply)


@SEEDED
@given(damaged(RAW), damaged(SOURCE))
def test_damaged_pages_give_metrics_or_a_reason(raw, source):
    try:
        launches = parse(raw, source)
    except NotChecked as reason:
        assert "cannot be read" in str(reason)
        return
    for launch in launches:
        assert all(isinstance(value, str) or abs(value) < float("inf") for value in counter_metrics(launch).values())
        assert all(seen.location is None for seen in hot_lines(launch, []).values())


def test_lines_come_only_from_the_build_that_ran():
    launch = WHOLE["transpose_unpadded"]
    right, twin = (
        REPLAY.sass.from_entry(REPLAY.recording("faulty")["listings"][name][0], name)
        for name in ("transpose_unpadded", "scale_down_columns")
    )
    assert hot_lines(launch, [twin, right])["bank_conflicts"].location
    assert not hot_lines(launch, [twin])["bank_conflicts"].location


def test_only_the_metrics_of_the_rules_that_are_on_are_asked_for():
    def asked(*select):
        return ncu.section_text(columns_for(Rulebook(select=select).metrics_used))

    assert "wavefronts_shared" in asked("KP508") and "sectors_global" in asked("KP507")
    assert "wavefronts_shared" not in asked("KP507") and "sectors_global" not in asked("KP501")
    assert "wavefronts_shared" in asked("KP6") and "sectors_global" in asked("KP6")


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Makes a shell script the ncu."""

    def install(script):
        if script is not None:
            (tmp_path / "ncu").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "ncu").chmod(0o755)
        monkeypatch.setenv("KERNELPRO_NCU", str(tmp_path / "ncu"))
        tools.find.cache_clear()

    yield install
    tools.find.cache_clear()


def printing(folder, raw, source):
    (folder / "raw").write_text(raw)
    (folder / "source").write_text(source)
    return f"""{VERSION}
    case "$*" in *"--page raw"*) exec cat {folder}/raw;; *"--page source"*) exec cat {folder}/source;; esac
    echo "$@" >> {folder}/runs
    while [ "$1" != --export ]; do shift; done; touch "$2"
    """


class Record(SimpleNamespace):
    awaits_counters, subject, device = True, {"call": 0}, torch.device("cpu")
    backward_sightings = ()


def counted(folder, *names):
    """These recorded tests as they stand when they end, then their results after the run's one pass of ncu."""
    environment = SimpleNamespace(rules=Rulebook(), project=Project(folder), ini_file=None, cwd=folder, say=len)
    queue, results = counting.Counting(environment), []
    block = Finding("KP110", "debug-build", "critical", "it is now a debug build", (), "regression")
    for name in names:
        result = REPLAY.measured("faulty")[name]
        launches = tuple(dataclasses.replace(each, counters={}, evidence={}) for each in result.profiles[0].launches)
        record = Record(
            profile=dataclasses.replace(result.profiles[0], launches=launches, why_no_counters=NOT_YET_READ)
        )
        watch = SimpleNamespace(
            calls=[record], settings=SimpleNamespace(waive={"KP507": "known"}), recorder=SimpleNamespace(sightings=[])
        )
        queue.add(SimpleNamespace(test_id=result.id, watch=watch), 0.0)
        results.append(
            dataclasses.replace(result, profiles=(record.profile,), findings=(block,), blocked_by=("KP110",))
        )
        alive = weakref.ref(record)
        del record, watch
        assert alive() is None  # or each test's inputs would stay on the GPU until the run ends
    queue.run()
    completed = list(map(queue.completed, results))
    for before, after in zip(results, completed, strict=True):
        assert (after.outcome, after.blocked_by, after.findings[0]) == (before.outcome, before.blocked_by, block)
    return completed


def test_one_run_of_ncu_serves_all_tests_and_adds_only_advice(stand_in, tmp_path):
    stand_in(printing(tmp_path, RAW, SOURCE))

    conflicts, strided, absent = counted(tmp_path, "faulty[KP508]", "faulty[KP507]", "faulty[KP501]")

    (command,) = (tmp_path / "runs").read_text().splitlines()
    assert (
        "--clock-control none" in command and "regex:^(scale_down_columns|scale_staged|transpose_unpadded)$" in command
    )
    assert (conflicts.findings[1].code, conflicts.not_evaluated) == ("KP508", ())
    assert (strided.findings[1].code, strided.findings[1].waived) == ("KP507", "known")
    assert "did not make the same launches" in absent.not_evaluated[0].reason


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "ncu was not found; install Nsight Compute"),
        ("echo 'Version 2023.1.1.0 (build 32678585)'", "ncu 2023.1 is too old; install 2024.1 or later"),
        ("echo 17.1.0", "is not Nsight Compute"),  # npm-check-updates has the same name
        (f"{VERSION}echo '==ERROR== ERR_NVGPUCTRPERM - no permission'; exit 1", "--cap-add SYS_ADMIN"),
        (f"{VERSION}echo '==ERROR== Profiling failed because a driver resource was unavailable.'", "dcgmi"),
        (f"{VERSION}echo '==ERROR== Something new'; exit 9", "ncu exited with 9: Something new"),
        (f"{VERSION}kill -SEGV $$", "ncu exited with -11"),
        (VERSION, "did not make the same launches"),
        (("\udcff garbage", SOURCE), "ncu's output cannot be read"),
        ((RAW[: len(RAW) // 2], SOURCE), "ncu's output cannot be read"),
        ((RAW, ""), "did not give all the counters"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_a_failing_ncu_costs_only_its_rules_and_says_why(stand_in, tmp_path, script, reason):
    if isinstance(script, tuple):
        script = printing(tmp_path, *(page.encode(errors="replace").decode() for page in script))
    stand_in(script)

    (result,) = counted(tmp_path, "faulty[KP508]")

    (gap,) = result.not_evaluated
    assert reason in gap.reason and "KP604" in gap.codes and "KP101" not in gap.codes


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def test_a_hung_ncu_is_stopped_with_all_that_it_started(stand_in, tmp_path, monkeypatch):
    stand_in(f"{VERSION}sleep 600 & echo $! > {tmp_path}/child; wait")
    monkeypatch.setattr(counting, "_START_S", -2.0)

    (result,) = counted(tmp_path, "faulty[KP508]")

    assert "ncu did not finish in 1 s" in result.not_evaluated[0].reason
    child, deadline = (tmp_path / "child").read_text().strip(), time.monotonic() + 5
    while is_running(child) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(child)


def test_the_child_runs_only_the_wanted_tests_in_the_given_tree(stand_in, project, tmp_path):
    stand_in(f'{VERSION}while [ "$1" != --export ]; do shift; done; shift 2; exec "$@"')
    project.write("kernel.py", "NAME = 'original'").write(
        "patched/test_kernel.py",
        """
        import kernel
        def test_wanted(kernelpro):
            raise ValueError(f"{kernelpro(str.upper, kernel.NAME)} tree")
        def test_other():
            open("ran", "w")
        """,
    ).write("patched/kernel.py", "NAME = 'patched'").write("patched/pytest.ini", "[pytest]\naddopts = --kernelpro -n 2")
    tree = (project.root / "patched").rename(tmp_path / "tree")

    answers = count_calls([WantedCall("test_kernel.py::test_wanted", {"call": 1})], project.root, 120, tree=tree)

    assert answers == ["run again under ncu, the test failed: ValueError: PATCHED tree"]
    assert not {path.name for path in tree.iterdir()} & {"ran", "reports", ".pytest_cache", "__pycache__"}


def test_the_device_is_held_alone_only_while_a_call_is_counted(stand_in, project, monkeypatch, tmp_path):
    stand_in(f'{VERSION}while [ "$1" != --export ]; do shift; done; shift 2; exec "$@"')
    project.write(
        "test_kernel.py",
        """
        import __main__ as counted
        def note(what):
            with open("events", "a") as file:
                print(what, file=file)
        note("import")
        counted._with_profiler = lambda *_: note("count")
        def test_wanted(kernelpro):
            kernelpro(note, "call")
        """,
    )

    def noting(name):
        def claim(_):
            with (project.root / "events").open("a") as file:
                print(name, file=file)
            return contextlib.nullcontext()

        return claim

    monkeypatch.setattr(recount, "_CLAIMS", {name: noting(name) for name in recount._CLAIMS})
    wanted = [WantedCall("test_kernel.py::test_wanted", {"call": 0})]
    count_calls(wanted, project.root, 120, scratch=tmp_path, device=torch.device("cpu"))

    events = [name for name, _ in itertools.groupby((project.root / "events").read_text().split())]
    assert events == ["import", "steady", "call", "exclusive", "count", "steady", "idle"]


def test_the_doctor_says_how_to_get_counters(stand_in):
    stand_in(None)
    ((works, detail),) = (line[1:] for line in doctor.examine() if line[0] == "counters")
    assert not works and "install Nsight Compute" in detail
