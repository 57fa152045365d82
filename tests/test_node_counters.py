"""Counters for the nodes that a model will grow, from recordings of ncu."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from test_ncu import RAW, REPLAY, SOURCE, VERSION, printing, stand_in  # noqa: F401

from pytest_kernelpro.diagnose.rulebook import Rulebook
from pytest_kernelpro.model import Profile
from pytest_kernelpro.optimise.node_diagnoses import NodeDiagnoses
from pytest_kernelpro.optimise.observation import Observation
from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.tree import Evaluation, Proposal, Tree
from pytest_kernelpro.settings import Settings
from pytest_kernelpro.worker.client import Job
from pytest_kernelpro.worker.recount import WantedCall, count_calls

TEST, CASES = "test_kernel.py::test_it", ("faulty[KP508]", "faulty[KP507]")
ORIGINAL = Evaluation("not-faster", "", 1.0, was_counted=True)


def as_a_worker_sees(proposal, *_):
    result = REPLAY.measured("faulty")[proposal.idea]
    (profile,) = result.profiles
    measured = {name: profile.metrics[name] for name in ("time_us", "floor_us", "bytes_moved", "input_bits")}
    trace = {
        "kernels": list(map(dataclasses.asdict, result.kernels)),
        "calls": [],
        "timeline": list(map(vars, profile.timeline)),
        "operator_bytes": 0,
        "sites": [],
        "listings": {name: REPLAY.recording("faulty")["listings"][name][0] for name in profile.kernels},
    }
    record = SimpleNamespace(name="f", profile=profile, metrics=lambda: measured)
    return Observation.of_a_candidate(record, "sm_90", trace, profile.median_us)


@pytest.fixture
def grow(project, tmp_path, monkeypatch):
    """Two candidates are about to be grown, twice. Gives them as the journal then has them, and the notes."""
    monkeypatch.setenv("KERNELPRO_WORKER", "1")  # so that no GPU's lock is asked for

    def grow(**settings):
        source, tree, notes = (REPLAY.HERE / "kernels.cu").read_text(), Tree(ORIGINAL), []
        project.write("kernels.cu", "// the original\n")
        sources = {"kernels.cu": project.read("kernels.cu")}
        harness = SimpleNamespace(
            settings=Settings(**settings),
            record=SimpleNamespace(name="f", device=torch.device("cuda")),
            watch=SimpleNamespace(environment=SimpleNamespace(rules=Rulebook(), say=len)),
            job=Job(project.root, TEST, None, project.root, {"call": 0}, {}, (), tmp_path, "process", 90.0),
        )
        problem = Problem(project.root, "f", sources, None, (), "sm_90", Profile("f", "H100", 1, ()))
        with Journal(tmp_path / "journal.jsonl", tree) as journal:
            for case in CASES:
                proposal = Proposal("agent", case, make_diff(project.root, {"kernels.cu": f"{source}// {case}\n"}))
                journal.add(tree.add(tree.root, proposal, Evaluation("faster", "", 2.0, raw_metrics="{}")))
            diagnoses = NodeDiagnoses(harness, problem, None, journal, notes)
            for _ in range(2):
                diagnoses.complete(SimpleNamespace(observe=as_a_worker_sees), [*tree.nodes, tree.nodes[1]])
        with Journal(tmp_path / "journal.jsonl", later := Tree(ORIGINAL)):
            return [node.evaluation for node in later.nodes[1:]], notes

    return grow


@pytest.fixture
def recorded_ncu(stand_in, tmp_path):  # noqa: F811
    raw = RAW
    for number, case in enumerate(CASES):
        label = WantedCall(TEST, {"call": 0}, version=str(number)).label
        raw = raw.replace(REPLAY.label_of(REPLAY.measured("faulty")[case].id), label)
    stand_in(printing(tmp_path, raw, SOURCE))
    return tmp_path / "runs"


def test_one_run_of_ncu_diagnoses_each_node_at_its_own_line(grow, recorded_ncu):
    (conflicts, strided), notes = grow()

    assert len(recorded_ncu.read_text().splitlines()) == 1 and not notes
    assert "passes through shared memory" in conflicts.diagnoses[1] and "tile[threadIdx.x]" in conflicts.diagnoses[1]
    assert "times the sectors" in strided.diagnoses[1] and "counters of scale_down_columns" in strided.raw_metrics
    assert list(strided.times) == ["scale_down_columns"] and strided.was_counted


@pytest.mark.parametrize("settings", [{"feedback": "none"}, {"counters": False}])
def test_nothing_is_counted_that_no_prompt_would_show(grow, recorded_ncu, settings):
    evaluations, notes = grow(**settings)
    assert not recorded_ncu.exists() and not notes and not any(each.diagnoses for each in evaluations)


@pytest.mark.parametrize(
    ("script", "said"),
    [(None, "ncu was not found"), (f"{VERSION}echo '==ERROR== ERR_NVGPUCTRPERM'; exit 1", "--cap-add SYS_ADMIN")],
)
def test_a_missing_or_failing_ncu_costs_one_note(grow, stand_in, script, said):  # noqa: F811
    stand_in(script)
    evaluations, (note,) = grow()
    assert said in note and all(each.works and not each.was_counted for each in evaluations)


def test_one_process_under_ncu_runs_each_version_in_its_own_copy(stand_in, project, new_project):  # noqa: F811
    stand_in(f'{VERSION}while [ "$1" != --export ]; do shift; done; shift 2; exec "$@"')
    test = "import kernel\ndef test_it():\n    raise ValueError(kernel.NAME + open('name').read())"
    trees = {
        name: new_project()
        .write("kernel.py", f"NAME = {name!r}")
        .write("name", name)
        .write("test_kernel.py", test)
        .root
        for name in "ab"
    }
    wanted = [WantedCall(TEST, {"call": 0}, version=name) for name in trees]

    answers = count_calls(wanted, project.root, 120, versions=trees)

    assert [answer.rpartition(": ")[2] for answer in answers] == ["aa", "bb"]
