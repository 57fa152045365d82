"""The rules, on real runs of fixtures/diagnosis. `benchmarks/diagnosis.py --record` makes the recordings."""

import dataclasses
import json
import platform
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.check.diagnosis import advice_on, diagnosed, why_not_counted
from pytest_kernelpro.check.watch import Watch
from pytest_kernelpro.diagnose import manual
from pytest_kernelpro.diagnose.expression import Expression
from pytest_kernelpro.diagnose.rulebook import Rulebook, Subject
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.keys import GATE_ONLY, WORKER_VARIABLE
from pytest_kernelpro.measure.gaps import launches_of, timeline_metrics
from pytest_kernelpro.measure.hot_lines import TOPICS
from pytest_kernelpro.metrics import COUNTERS, NAMES, TIMELINE
from pytest_kernelpro.model import Kernel, Launch, Profile, Reading, Span
from pytest_kernelpro.optimise.feedback import feedback_on
from pytest_kernelpro.report import terminal
from pytest_kernelpro.report.files import read_results, write_report
from pytest_kernelpro.settings import Settings

ROOT = Path(__file__).parents[1]
RULES = Rulebook()
ADVISING = [rule.code for rule in RULES if rule.advice]


@pytest.fixture(scope="module")
def runs():
    return runpy.run_path(str(ROOT / "fixtures/diagnosis/replay.py"))["replayed"](RULES)


def codes(result):
    return [finding.code for finding in result.findings]


def changed(result, **fields):
    return dataclasses.replace(result, profiles=(dataclasses.replace(result.profiles[0], **fields),))


def without_counters(result, why):
    launches = tuple(dataclasses.replace(each, counters={}, evidence={}) for each in result.profiles[0].launches)
    return diagnosed(changed(result, launches=launches, why_no_counters=why), RULES, {})


@pytest.mark.parametrize("code", ADVISING)
def test_a_planted_cause_ranks_first_and_its_cure_is_clear_of_it(runs, code):
    (cure,) = (result for name, result in runs.items() if name.startswith("cured") and code in name)
    first = runs[f"faulty[{code}]"].findings[0]

    assert first.code == code and code not in codes(cure)
    assert (first.winnable_energy or first.winnable_time) and "?" not in first.message + first.now


@pytest.mark.parametrize("name", ["cublas-gemm", "fused-attention", "copy", "copy-kernel", "in-place", "softmax"])
def test_a_healthy_kernel_gets_nothing_above_low_severity(runs, name):
    result = runs[f"healthy[{name}]"]
    # Even if it were the project's own: some rules are silent about any library.
    own = tuple(dataclasses.replace(kernel, origin="cuda") for kernel in result.kernels)

    assert {f.severity for f in diagnosed(dataclasses.replace(result, kernels=own), RULES, {}).findings} <= {"low"}
    assert name == "copy" or not result.not_evaluated


def test_only_matrix_products_get_tensor_core_advice(runs):
    advised = {name for name, result in runs.items() if {"KP101", "KP102", "KP103"} & set(codes(result))}
    assert advised == {"faulty[KP101]", "faulty[KP102]", "faulty[KP103]", "fresh[KP101-textbook-matmul]"}

    elementwise = runs["healthy[sum-of-products]"]
    (kernel,), (profile,) = elementwise.kernels, elementwise.profiles
    assert (kernel.reading.traits["scalar_dot"], profile.launches[0].bottleneck) == ("vector", "compute-bound")
    assert profile.roofline.flops == 0  # though its three matrices fit a product
    outer = dataclasses.replace(kernel.reading, traits=kernel.reading.traits | {"scalar_dot": "matrix"})
    worse = dataclasses.replace(elementwise, kernels=(dataclasses.replace(kernel, reading=outer),))
    assert "KP101" not in codes(diagnosed(worse, RULES, {}))


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("KP502", "total += x[row * width"),
        ("KP503", "__syncthreads();"),
        ("KP505", "__sinf(k * a)"),
        ("KP506", "total += row[i + tap]"),
        ("KP508", "= tile[threadIdx.x][threadIdx.y + step]"),
        ("KP514", "atomicAdd(y, v.x"),
        ("KP605", "a / (1 + expf(-a))"),
    ],
)
def test_a_finding_points_at_the_line_that_ran_hot(runs, code, text):
    assert text in runs[f"faulty[{code}]"].findings[0].location.text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("healthy[cublas-gemm]", "compute-bound"),
        ("healthy[softmax]", "memory-bound"),
        ("faulty[KP505]", "compute-bound"),  # by its bytes alone it would be memory-bound
        ("faulty[KP501]", "latency-bound"),
        ("faulty[KP304]", "latency-bound"),
        ("faulty[KP102]", "mixed"),  # a matrix product that L2 limits
    ],
)
def test_a_launch_is_classified(runs, name, expected):
    assert runs[name].profiles[0].launches[0].bottleneck == expected


def test_every_documented_metric_is_collected_and_every_topic_exists(runs):
    (profile,) = runs["faulty[KP507]"].profiles
    assert profile.launches[0].counters.keys() == COUNTERS.keys() and profile.metrics.keys() >= TIMELINE.keys()
    assert {topic for rule in RULES if rule.code >= "KP5" for topic in rule.evidence} <= TOPICS.keys()


def test_the_energy_proxy_does_not_take_wide_loads_for_waste(runs):
    wide, by_words = (runs[name].profiles[0].launches[0].counters for name in ("healthy[in-place]", "faulty[KP603]"))

    assert wide["energy_pj"] == 20 * wide["dram_bytes"] + 3 * wide["instructions"] < by_words["energy_pj"]
    assert wide["published_energy_pj"] - wide["energy_pj"] == 100 * wide["load_sectors"] * (16 / 4 - 1)


def test_findings_rank_by_what_the_whole_call_can_win(runs):
    small, large = runs["faulty[KP507]"], runs["faulty[KP502]"]  # alone, 8 times and 1.3 times too slow
    launches = tuple(
        dataclasses.replace(result.profiles[0].launches[0], share=share)
        for result, share in ((large, 0.9), (small, 0.1))
    )
    both = changed(large, launches=launches, kernels=tuple(launch.name for launch in launches))

    first, second = diagnosed(dataclasses.replace(both, kernels=(*small.kernels, *large.kernels)), RULES, {}).findings

    assert (first.code, first.severity, second.code, second.severity) == ("KP502", "medium", "KP507", "low")
    assert second.winnable_time == pytest.approx(0.1 * 7 / 8)


def test_a_forecast_leaves_out_the_gaps_that_the_timer_did_not_see(runs):
    result = runs["faulty[KP514]"]
    with_gaps = changed(result, median_us=result.profiles[0].metrics["timeline_us"])

    timed, seen = (diagnosed(each, RULES, {}).findings[0].expected_gain for each in (result, with_gaps))

    assert timed > 1.5 * seen


def test_without_counters_the_rest_works_and_the_report_says_what_was_left_out(runs, tmp_path):
    result = without_counters(runs["faulty[KP104]"], "ncu was not found")
    written = write_report(tmp_path, [result, runs["faulty[KP508]"]], [])

    line = "KP106, KP501 to KP514, KP601 to KP605 not evaluated: no counters: ncu was not found"
    page = (tmp_path / "index.html").read_text()
    assert codes(result)[0] == "KP104" and read_results(tmp_path)[0] == written
    assert f"  {line}" in terminal.summary([result], tmp_path, verbose=False) and line in page
    assert "<td>memory-bound</td>" in page and "<td>L1, " in page and "of the call&#39;s time" in page


@pytest.mark.parametrize(
    ("name", "settings", "rules", "asked", "reason"),
    [
        ("faulty[KP507]", {}, {}, True, None),
        ("faulty[KP507]", {"optimize": True}, {}, False, None),
        ("faulty[KP507]", {}, {}, False, "for the fixture"),
        ("faulty[KP507]", {"counters": False}, {}, True, "the setting counters"),
        ("faulty[KP507]", {}, {"select": ["KP3"]}, True, "no rule that is switched on"),
        ("faulty[KP301]", {}, {}, True, "name them with kernels="),
        ("healthy[copy]", {}, {}, True, "shows no kernel"),
    ],
)
def test_ncu_runs_only_where_it_can_add_advice(runs, name, settings, rules, asked, reason):
    why = why_not_counted(runs[name].profiles[0], Settings(**settings), Rulebook(**rules), asked=asked)
    assert reason in why if reason else not why


def test_a_model_is_told_the_counters_diagnosis_only_of_the_version_that_was_counted(runs):
    result = runs["faulty[KP508]"]
    (profile,) = result.profiles
    measured = {name: profile.metrics[name] for name in ("time_us", "floor_us", "bytes_moved")}
    given = RULES, result.kernels, result.calls, measured, profile.roofline

    (verdict, diagnosis), raw = feedback_on(*given, profile)

    assert (
        "memory-bound" in verdict and "passes through shared memory" in diagnosis and "tile[threadIdx.x]" in diagnosis
    )
    assert json.loads(raw)["counters of transpose_unpadded"]["bank_conflicts"] > 16
    assert feedback_on(*given)[0] == (verdict,)


def test_each_idle_microsecond_has_one_cause():
    spans = [
        Span("a", 0, 100, symbol="a"),
        Span("b", 50, 60, symbol="b"),  # on another stream
        Span("a", 120, 10, symbol="a"),
        Span("wait", 125, 10, "sync"),
        Span("up", 170, 30, "transfer", size_bytes=64),
        Span("cudaMalloc", 190, 110, "allocation"),
        Span("a", 400, 100, symbol="a"),
    ]

    assert timeline_metrics(spans) == {
        "timeline_us": 500,
        "busy_us": 250,
        "transfer_us": 30,
        "transfer_bytes": 64,
        "device_operations": 5,
        "launch_gap_us": 35,
        "sync_gap_us": 40,
        "allocation_us": 100,
        "host_gap_us": 75,
        "allocations": 1,
    }
    assert [(each.name, each.count, each.share) for each in launches_of(spans)] == [("a", 3, 0.42), ("b", 1, 0.12)]


def test_rules_are_selected_by_code_name_or_beginning():
    rules = Rulebook(select=["kp6", "Bank_Conflicts", "KP101"], ignore=["needless-barriers", "KP602"])

    assert [rule.code for rule in rules] == ["KP101", "KP508", "KP601", "KP603", "KP605"]
    assert rules.advice(Subject("k", {"kernel": "k", "debug_build": True}), None) == []
    with pytest.raises(ConfigError, match="unknown rule 'KP7'"):
        Rulebook(select=["KP7"])


def test_first_falls_back_on_what_was_collected():
    trigger = Expression("first(launch_us, time_us) > 10", NAMES)

    assert [trigger.holds(given) for given in ({"launch_us": 5, "time_us": 20}, {"time_us": 20}, {})] == [
        False,
        True,
        None,
    ]
    assert trigger.needs == {"time_us"}


def test_the_rule_reference_is_current():
    assert (ROOT / "docs/rules.md").read_text() == manual.reference(RULES) + "\n", "run `kernelpro rules --markdown`"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the loops are built for AVX2")
def test_a_cpu_loop_far_from_its_bytes_is_compute_bound_and_is_not_promised_the_floor(project):
    loop = "for (int pass = 0; pass < 4; pass++) for (long i = 0; i < size; i++)"
    chain = "for (int step = 0; step < 16; step++) y[0] = 1 / (x[i] * x[i] + y[0] * y[0] + 2);"
    project.copy("candidates/native").write(
        "kernel.c", f"void square(float* x, float* y, long size) {{ {loop} {chain} }}"
    )
    project.edit("test_kernel.py", "assert torch.equal(kernelpro(square, x), x * x)", "kernelpro(square, x)")

    test = project.run("--kernelpro", "--kernelpro-budget=0").test

    assert test["profiles"][0]["roofline"]["bottleneck"] == "compute-bound"
    assert max((finding["expected_gain"] or 1 for finding in test["findings"]), default=1) < 33


def test_cpu_faults_are_found_in_a_real_run_that_selects_their_rules(project):
    project.copy("diagnosis").configure('select = ["KP2"]')

    outcome = project.run("--kernelpro", "-v", "-k", "KP201 or KP203 or KP204")

    found = {test["id"].partition("::test_")[2]: [f["code"] for f in test["findings"]] for test in outcome.tests}
    assert (
        outcome.status == 0 and "select switches off KP101 to KP120, KP301 to KP303, KP307 to KP309" in outcome.output
    )
    assert found["faulty[KP201]"] == ["KP201"] and found["faulty[KP204]"] == ["KP204"]
    assert found["cured[KP201+KP204]"] == found["cured[KP203]"] == []
    assert all(test["profiles"][0]["roofline"]["floor_us"] > 0 for test in outcome.tests)


@pytest.mark.parametrize(("worker", "spans"), [("", ["neg"]), (GATE_ONLY, [])])
def test_a_searchs_gate_takes_no_timeline(tmp_path, monkeypatch, worker, spans):
    monkeypatch.setenv(WORKER_VARIABLE, worker)
    environment = SimpleNamespace(project=Project(tmp_path), gpu_arches=(), arch_of=lambda _: "x86_64")
    vars(environment).update(has_gpu=False, tracer=None, stand_in=None, cubin_of=None)
    watch = Watch(environment, Settings(), tmp_path / "test_it.py")

    watch.call(torch.neg, torch.ones(8))

    assert [span.name for span in watch.calls[0].timeline] == spans


@pytest.mark.parametrize(("own_us", "gains"), [(4000, [8]), (1.2, [])])
def test_narrow_loads_are_judged_by_the_kernels_own_time_and_promise_no_more_than_their_width(own_us, gains):
    kernel = Kernel("k", "sm_90", "triton", Reading({"load_bits": 16}))
    launch = Launch("k", "k", 1, own_us, own_us / 4000, "memory-bound", floor_us=own_us / 100)
    metrics = {"arch": "sm_90", "time_us": 4000.0}
    profile = Profile("f", "", 4000, (), kernels=("k",), metrics=metrics, launches=(launch,))

    found = advice_on(RULES, [kernel], [], [profile])

    assert [each.expected_gain for each in found if each.code == "KP105"] == gains
