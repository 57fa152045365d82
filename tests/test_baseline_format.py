"""Format 2: what it stores, how git merges it, and what an upgrade may block on."""

import dataclasses
import json
import random
import subprocess
from pathlib import Path

import pytest

from pytest_kernelpro import metrics
from pytest_kernelpro.diagnose.rulebook import Rulebook
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.gate import baseline
from pytest_kernelpro.gate.compare import Gate
from pytest_kernelpro.gate.entry import UNSETTLED, Entry, entry_of
from pytest_kernelpro.model import CallLaunches, Kernel, Reading

STORED = Path(__file__).parents[1] / "fixtures/formats"
GATE = Gate(Rulebook(), "sm_90", lambda *_: "", lambda _: iter(()))
STRIDES = {f"stride_{number}": 16 for number in range(40)}


def build(block=1, name="product", **traits):
    signature = {"function": f"my kernels:{name}", "arguments": {"BLOCK": block, "x_ptr": "*float16", **STRIDES}}
    return Kernel(name, "sm_90", "triton", Reading(metrics.SASS_TRAITS | traits), signature)


def call(launches, name="step"):
    return CallLaunches(name, "sm_90", Reading(metrics.CALL_TRAITS | {"launches": launches}))


def entry(*builds):
    return {"sm_90": entry_of(builds, [], {"triton": "3.9.0"})}


def loaded(tmp_path, text):
    (tmp_path / "stored.json").write_text(text)
    return baseline.load(tmp_path / "stored.json")


def codes(recorded, kernels=(), calls=()):
    return [finding.code for finding in GATE.compare(recorded, kernels, calls, {}).findings]


@pytest.mark.parametrize("path", sorted(STORED.glob("baseline-2*.json")), ids=lambda path: path.name)
def test_a_stored_file_opens_whole_even_after_a_formatter(tmp_path, path):
    assert baseline.dumps(baseline.load(path), 2) == path.read_text()
    assert loaded(tmp_path, json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True)) == baseline.load(path)


def test_format_1_loses_nothing_on_its_way_to_format_2(tmp_path):
    old = baseline.load(STORED / "baseline-1.json")

    assert loaded(tmp_path, baseline.dumps(old, 2)) == old


def test_each_thing_is_stored_once_on_short_lines_and_comes_back(tmp_path):
    odd = dataclasses.replace(build(name="odd"), signature=None)
    many = {"function": "f", "arguments": {f"A{n}": n for n in range(60)} | {"B": True, "C": 1.0}, "more": [1]}
    builds = [*(build(n, load_bits=128) for n in range(30)), odd, odd, dataclasses.replace(build(), signature=many)]
    whole = dataclasses.replace(entry_of(builds, [call(0)], {"torch": "2"}), gaps=("unread",), case="abcd")
    tests = {f"test_größe[{number}]": {"sm_90": whole, "x86_64": Entry(gaps=("skipped",))} for number in range(50)}

    text = baseline.dumps(tests, 2)

    assert loaded(tmp_path, text) == tests
    assert text.count('"load_bits"') == text.count("stride_39") == 1 and max(map(len, text.splitlines())) <= 120


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"load_bits":128', '"load_bits":"128"', "load_bits': expected a whole number"),
        ('"load_bits"', '"lode_bits"', "unknown trait 'lode_bits'"),
        ('"sm_90"', '"hopper"', "expected an architecture"),
        ('"origin":"triton"', '"origin":"me"', "expected one of"),
        ('"load_bits":128', '"load_bits":128,"load_bits":32', "'load_bits' occurs twice"),
        ('"torch":"2.13.0"', '"torch":"2.13.0","torch":"2.11.0"', "'torch' occurs twice"),
        ('"kbzcm": {', '"kbzcm 1/2": {"arch":"sm_80"},\n"kbzcm 2/2": {', "'arch' occurs twice"),
        ('"runs"', '"rnus"', "unknown key 'rnus'"),
        (" x_ptr", "", "a value for each of"),
        ('"tests": {', '"tests": {"test_x": [],', "test_x': expected a string"),
    ],
)
def test_a_bad_file(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        loaded(tmp_path, (STORED / "baseline-2.json").read_text().replace(old, new))


def test_the_loss_of_any_line_never_passes_for_another_entry(tmp_path):
    tests = {"test_a": entry(*(build(n, load_bits=128, store_bits=128, spills="light") for n in range(12)))}
    lines = baseline.dumps(tests, 2).splitlines()
    records = [n for n, line in enumerate(lines) if line.endswith(("],", "},")) and line.startswith('"')]

    for number in records:
        assert loaded(tmp_path, "\n".join(lines[:number] + lines[number + 1 :])) == {"test_a": {UNSETTLED: Entry()}}
    assert len(records) > 20


class Repository:
    def __init__(self, root):
        self.root, self.test_file = root, root / "test_x.py"
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        options = ["-c", "user.name=a", "-c", "user.email=a@b.invalid", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", *options, *arguments], cwd=self.root, check=True, capture_output=True)

    def record(self, tests):
        if tests:
            baseline.merge_into(self.test_file, tests, None)
            baseline.let_git_merge(self.root / baseline.FOLDER)
        self.git("add", ".")
        self.git("commit", "--allow-empty", "-m", "Record")

    def merged(self, base, ours, theirs):
        self.record(base)
        self.git("branch", "other")
        self.record(ours)
        self.git("checkout", "other")
        self.record(theirs)
        self.git("merge", "--no-edit", "main")
        return baseline.load(baseline.path_for(self.test_file))


OLD, NEW, OTHER = entry(build()), entry(build(2, "new", fp64=True)), entry(build(3, "other", load_bits=32))
BASE = {"test_m[1]": OLD, "test_m[2]": OLD}
ADDITIONS = {
    "a test each": (BASE, {"test_y": NEW}, {"test_z": OTHER}),
    "at the start": (BASE, {"test_a": NEW}, {"test_b": OTHER}),
    "the same new form": (BASE, {"test_y": NEW}, {"test_z": NEW}),
    "two cases at the end": (BASE, {"test_m[3]": OLD}, {"test_m[4]": NEW}),
    "the same test": (BASE, {"test_y": NEW}, {"test_y": NEW, "test_z": OTHER}),
    "the first test": ({}, {"test_y": NEW}, {"test_z": OTHER}),
}


@pytest.mark.parametrize(("base", "ours", "theirs"), ADDITIONS.values(), ids=ADDITIONS)
def test_git_merges_two_branches_that_add_tests(tmp_path, base, ours, theirs):
    assert Repository(tmp_path).merged(base, ours, theirs) == base | ours | theirs


@pytest.mark.parametrize("seed", range(10))
def test_git_merges_random_additions(tmp_path, seed):
    chance = random.Random(seed)

    def tests(side):
        builds = [build(n, f"k{n % 3}", load_bits=32 * (n % 5)) for n in range(30)]
        names = (f"test_{chance.randrange(9)}[{side}]" for _ in range(chance.randint(side > 0, 4)))
        return {name: entry(*chance.sample(builds, chance.randint(1, 12))) for name in names}

    base, ours, theirs = map(tests, range(3))

    assert Repository(tmp_path).merged(base, ours, theirs) == base | ours | theirs


def test_a_merge_does_not_choose_between_two_changes_to_one_test(tmp_path):
    merged = Repository(tmp_path).merged(BASE, {"test_m[1]": NEW}, {"test_m[1]": OTHER})

    assert merged == {"test_m[1]": {UNSETTLED: Entry()}, "test_m[2]": OLD}


@pytest.mark.parametrize("version", [1, 2])
def test_an_upgrade_never_blocks_on_a_trait_that_the_baseline_lacks(tmp_path, monkeypatch, version):
    """The next release reads a new trait, and has a rule that blocks when it leaves its default."""
    text = baseline.dumps({"test_a": entry(build(load_bits=128))}, version)
    monkeypatch.setitem(metrics.SASS_TRAITS, "unheard_of", False)
    rule = GATE.rules.find("KP110")
    when = type(rule.regression.when)("now.unheard_of and not was.unheard_of", {"now.unheard_of", "was.unheard_of"})
    later = dataclasses.replace(rule, regression=dataclasses.replace(rule.regression, when=when))
    monkeypatch.setattr(GATE.rules, "_on", [*GATE.rules, later])

    old = loaded(tmp_path, text)
    for lacking in (old, loaded(tmp_path, baseline.dumps(old, 2))):
        assert codes(lacking["test_a"]["sm_90"], [build(load_bits=128, unheard_of=True)]) == []
        assert codes(lacking["test_a"]["sm_90"], [build(load_bits=32, unheard_of=True)]) == ["KP105"]
    updated = loaded(tmp_path, baseline.dumps({"test_a": entry(build())}, 2))
    assert codes(updated["test_a"]["sm_90"], [build(unheard_of=True)]) == ["KP110"]


def test_a_configuration_that_falls_to_anothers_form_blocks():
    fast = {"tensor_cores": "HGMMA bf16"}
    recorded = entry(build(16), build(64, **fast), build(128, **fast))["sm_90"]

    assert codes(recorded, [build(128, **fast), build(16), build(64, **fast)]) == []
    assert codes(recorded, [build(16), build(64, **fast), build(128)]) == ["KP101"]


def test_a_call_with_no_launches_is_compared_and_takes_no_other_calls_place(tmp_path):
    recorded = loaded(tmp_path, baseline.dumps({"test_a": {"sm_90": entry_of([], [call(0)], {})}}, 2))["test_a"][
        "sm_90"
    ]

    assert (codes(recorded, calls=[call(0)]), codes(recorded, calls=[call(160)])) == ([], ["KP301"])
    assert codes(entry_of([], [call(1)], {}), calls=[call(0, "view"), call(160, "renamed")]) == ["KP301"]
