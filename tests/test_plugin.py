"""The plugin as a user meets it: the flag, the marker, the fixture, the baseline and the summary."""

import json
import shutil
import sys

import pytest

from pytest_kernelpro import cli
from pytest_kernelpro.gate import baseline
from pytest_kernelpro.keys import GATE_ONLY, WORKER_REPORT_FOLDER, WORKER_VARIABLE
from pytest_kernelpro.report.files import read_results

DOUBLE = "def double(x):\n    return x + x\n"


def write_test(project, options="", body="kernelpro(double, torch.ones(64))"):
    project.write("kernel.py", DOUBLE)
    source = f"import pytest, torch\nfrom kernel import double\n\n@pytest.mark.kernelpro({options})\n"
    return project.write("test_kernel.py", f"{source}def test_double(kernelpro):\n    {body}\n")


def test_without_the_flag_nothing_heavy_is_imported_and_nothing_is_written(project):
    project.write(
        "test_light.py",
        """
        import sys, pytest
        from pytest_kernelpro import region

        @pytest.mark.kernelpro(no_such_option=1)
        def test_light(kernelpro):
            with region():
                assert kernelpro(dict, function=1) == {"function": 1}
            assert not {"torch", "triton", "anthropic", "git", "jinja2", "yaml", "networkx"} & set(sys.modules)
        """,
    )

    outcome = project.run("--strict-markers")

    assert outcome.status == 0, outcome.output
    assert not (project.root / "reports").exists()


@pytest.mark.parametrize(
    ("options", "settings", "flags", "message"),
    [
        ("optimise=True", "", [], "unknown marker option 'optimise'; did you mean 'optimize'?"),
        ("optimise=True", "", ["-n", "1"], "unknown marker option 'optimise'; did you mean 'optimize'?"),
        ("expect='tensor_core'", "", [], "unknown expectation 'tensor-core'; did you mean 'tensor-cores'?"),
        ("", "budjet = 3", [], "unknown setting 'budjet'; did you mean 'budget'?"),
        ("", "waive = { KP1001 = 'why' }", [], "unknown rule 'KP1001'"),
        ("", "", ["--kernelpro-target=sm_9"], "unknown target 'sm_9'"),
        ("", "", ["--kernelpro-candidate=none.diff"], "none.diff is not a file"),
        ("", "", ["--kernelpro-candidate=kernel.py"], "kernel.py: no changes found; expected a unified diff"),
        ("", "", ["--kernelpro-against=main"], "is not in a git repository"),
    ],
)
def test_mistakes_are_usage_errors(project, options, settings, flags, message):
    outcome = write_test(project, options).configure(settings).run("--kernelpro", *flags)

    assert outcome.status == 4 and message in outcome.output, outcome.output


def test_a_damaged_baseline_is_a_usage_error_and_is_left_alone(project):
    write_test(project).write("__kernelpro__/test_kernel.json", "{\n<<<<<<< HEAD\n")

    outcome = project.run("--kernelpro-update")

    assert outcome.status == 4 and "test_kernel.json:2: unresolved merge conflict" in outcome.output
    assert project.read("__kernelpro__/test_kernel.json") == "{\n<<<<<<< HEAD\n"


def test_from_new_to_checked_to_blocked_to_accepted(project):
    write_test(project)
    strict = project.run("--kernelpro-strict")
    assert (strict.status, strict.test["outcome"], strict.test["blocked_by"]) == (1, "new", ["KP003"])

    project.run("--kernelpro-update")
    checked = project.run("--kernelpro-strict", "--benchmark-json=times.json", "--benchmark-save=first")
    assert checked.status == 0 and "1 checked, 0 new, 0 not checked" in checked.output
    (benchmark,) = json.loads(project.read("times.json"))["benchmarks"]
    assert benchmark["stats"]["median"] * 1e6 == pytest.approx(checked.test["profiles"][0]["median_us"], rel=1e-3)

    project.edit("kernel.py", "x + x", "(x + 1) * 2 - 2")
    blocked = project.run("--kernelpro", "--benchmark-compare")
    assert blocked.status == 1 and "KP301 unfused-launches: double now takes 3 launches, not 1" in blocked.output
    assert "--> kernel.py:2" in blocked.output and "intended? rerun with --kernelpro-update" in blocked.output
    assert 'launches 3 <strong class="bad">(was 1)' in project.read("reports/kernelpro/index.html")
    assert "test_double (0001_first)" in blocked.output and "test_double (NOW)" in blocked.output

    assert project.run("--kernelpro-update").status == 0
    improved = project.edit("kernel.py", "(x + 1) * 2 - 2", "x + x").run("--kernelpro")
    assert improved.status == 0 and "lock that in with --kernelpro-update" in improved.test["improvements"][0]


def test_on_a_patched_tree_a_regression_is_recorded_and_shown_but_does_not_block(project):
    write_test(project).run("--kernelpro-update")
    recorded = project.read("__kernelpro__/test_kernel.json")
    project.edit("kernel.py", "x + x", "(x + 1) * 2 - 2").env[WORKER_VARIABLE] = GATE_ONLY

    assert project.run().status == 0

    (result,) = read_results(project.root / WORKER_REPORT_FOLDER)[0]
    (given_up,) = [finding for finding in result.findings if finding.kind == "regression"]
    assert (given_up.code, given_up.waived, result.blocked_by) == ("KP301", "the patch updates the baseline", ())
    assert project.read("__kernelpro__/test_kernel.json") != recorded


@pytest.fixture(scope="module")
def mixed(new_project):
    """One run of many kinds of test, by name."""
    project = new_project().write("kernel.py", DOUBLE)
    project.write(
        "test_mixed.py",
        """
        import random, pytest, torch
        from kernel import double

        mark = pytest.mark.kernelpro

        @mark(reference=lambda x: 2 * x + 1e-3)
        def test_wrong(kernelpro):
            kernelpro(double, torch.randn(64))

        @mark(reference=lambda x: 2 * x + 1e-3, atol=1e-2)
        def test_within_explicit_tolerance(kernelpro):
            kernelpro(double, torch.randn(64))

        @mark(reference=lambda x: 2 * x + 1e-3, waive={"wrong-result": "known"})
        def test_waived(kernelpro):
            kernelpro(double, torch.randn(64))

        @mark(reference=lambda x: x.cumsum(0))
        def test_in_place_against_a_reference(kernelpro):
            kernelpro(lambda x: x.cumsum_(0) is None or None, torch.randn(4096))

        @mark(expect="one-launch")
        def test_expectation(kernelpro):
            kernelpro(lambda x: double(double(x)), torch.ones(8))

        @mark(expect={"tensor_cores": True})
        def test_expectation_of_nothing(kernelpro):
            kernelpro(double, torch.ones(8))

        @mark(optimize=True)
        def test_sees_nothing():
            double(torch.ones(8))

        @mark(binaries="missing.so")
        def test_missing_binary():
            pass

        @mark
        @pytest.mark.skip(reason="not today")
        def test_skipped():
            pass

        @mark
        def test_fails_by_itself(kernelpro):
            assert kernelpro(double, 1) == 3

        def test_leaves_no_trace(kernelpro):
            def step(call):
                torch.manual_seed(0), random.seed(0)
                x, total, norm = torch.ones(8, 4), torch.zeros(4), torch.nn.BatchNorm1d(4)
                call(lambda y: total.add_(y.mul_(2).sum(0) + torch.rand(4) + random.random()), x)
                call(norm, torch.randn(8, 4)).sum().backward()
                return x, total, norm.state_dict(), norm.weight.grad, torch.rand(3), random.random()

            torch.testing.assert_close(step(kernelpro), step(lambda f, x: f(x)), rtol=0, atol=0)

        def test_inputs_that_cannot_be_copied(kernelpro):
            class Odd:
                __dict__ = property(lambda self: {"size": int("none")})
                __call__ = staticmethod(double)

            assert kernelpro(Odd(), torch.ones(1)) == 2

        def test_unmarked():
            pass
        """,
    )
    outcome = project.run("--kernelpro")
    return {test["id"].partition("::test_")[2]: test for test in outcome.tests}, outcome


@pytest.mark.parametrize(
    ("name", "blocked_by"),
    [
        ("wrong", ["KP001"]),
        ("within_explicit_tolerance", []),
        ("waived", []),
        ("in_place_against_a_reference", []),
        ("expectation", ["KP301"]),
        ("expectation_of_nothing", ["KP101"]),
        ("leaves_no_trace", []),
    ],
)
def test_what_fails_a_test(mixed, name, blocked_by):
    tests, outcome = mixed
    assert (tests[name]["blocked_by"], tests[name]["passed"]) == (blocked_by, not blocked_by), outcome.output
    assert tests[name]["outcome"] == "new" and tests[name]["profiles"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("sees_nothing", "no kernel of the project was seen"),
        ("missing_binary", "missing.so: No such file"),
        ("inputs_that_cannot_be_copied", "copying its inputs raised ValueError"),
        ("skipped", "skipped (not today)"),
        ("fails_by_itself", "the test itself failed"),
    ],
)
def test_what_was_not_checked_is_counted_with_its_reason(mixed, name, reason):
    tests, outcome = mixed
    assert tests[name]["outcome"] == "not-checked" and reason in tests[name]["reasons"][0]
    assert reason in outcome.output and "5 not checked" in outcome.output and "unmarked" not in tests


def test_a_search_without_the_fixture_gives_the_remedy(mixed):
    assert "call it as kernelpro(fn, *args)" in mixed[0]["sees_nothing"]["searches"][0]["summary"]


def test_a_run_that_checks_nothing_says_so(project):
    outcome = project.write("test_plain.py", "def test_plain(): pass").run("--kernelpro-strict")

    assert outcome.status == 1 and "NOTHING WAS CHECKED" in outcome.output


def test_a_serial_run_xdist_and_merged_shards_agree(project, monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    project.write(
        "test_kernel.py",
        """
        import pytest, torch

        @pytest.mark.kernelpro(expect="one-launch")
        @pytest.mark.parametrize("steps", [1, 2])
        def test_steps(kernelpro, steps):
            kernelpro(lambda x: x + x if steps == 1 else x + x + x, torch.ones(8))

        def test_other(kernelpro):
            kernelpro(torch.neg, torch.ones(8))
        """,
    )

    def verdicts(report="reports/kernelpro"):
        """All but the times."""
        tests = json.loads(project.read(f"{report}/results.json"))["tests"]
        return [test | {"profiles": [profile["name"] for profile in test["profiles"]]} for test in tests]

    def record(*runs):
        shutil.rmtree(project.root / "__kernelpro__", ignore_errors=True)
        status = max(project.run("--kernelpro-update", *flags).status for flags in runs)
        return status, project.read("__kernelpro__/test_kernel.json")

    serial, expected = record([]), verdicts()

    assert [test["blocked_by"] for test in expected] == [[], [], ["KP301"]]
    assert (serial[0], list(baseline.load(project.root / "__kernelpro__/test_kernel.json"))) == (
        1,
        ["test_other", "test_steps[1]"],
    )
    assert record(["-n", "2"]) == serial and verdicts() == expected
    assert record(["-k", "steps", "--kernelpro-report=1"], ["-k", "other", "--kernelpro-report=2"]) == serial
    shards = [str(project.root / name) for name in "12"]
    assert cli.main(["merge", *shards, f"--report={project.root / 'merged'}"]) == 1 and verdicts("merged") == expected


def test_against_blocks_a_proven_slowdown_and_leaves_the_checkout_alone(project):
    write_test(project)
    project.write("kernel.py", "import time\n\ndef double(x):\n    time.sleep(0.002)\n    return x + x\n")
    for command in ("init -q", "add .", "-c user.name=t -c user.email=t@example.com commit -qm first"):
        assert project.command("git", *command.split()).returncode == 0
    assert project.edit("kernel.py", "0.002", "0.001").run("--kernelpro-against=HEAD").status == 0

    outcome = project.edit("kernel.py", "0.001", "0.006").run("--kernelpro-against=HEAD")

    assert outcome.test["blocked_by"] == ["KP004"] and "longer than at HEAD" in outcome.output
    assert len(project.command("git", "worktree", "list").stdout.splitlines()) == 1
    assert "0.006" in project.read("kernel.py")


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["rules"], 0, "KP101  scalar-fallback"),
        (["explain", "kp101"], 0, "keep the operands in bf16"),
        (["explain", "scalar-falback"], 4, "did you mean 'scalar-fallback'?"),
        (["doctor"], 0, "ok nvdisasm"),
    ],
)
def test_command(project, arguments, status, text):
    done = project.command(
        sys.executable, "-c", "import sys, pytest_kernelpro.cli as c; sys.exit(c.main())", *arguments
    )

    assert done.returncode == status and text in done.stdout + done.stderr
