"""The hooks, with the examples of docs/extending.md as they are written there, and the debug log."""

import re
from pathlib import Path

import pytest

RESULT_HOOK, PROPOSER_HOOK = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/extending.md").read_text(), re.DOTALL
)
FAILING_PROPOSER = """
class Broken:
    name, concurrency = "broken", 0
    offers = lambda self, node: True
    begin = lambda self, node, tree: lambda: {}["the-key-" + "0123456789"]

def pytest_kernelpro_proposers():
    return [Broken()]
"""


def test_a_proposer_in_a_conftest_gets_a_patch_verified(project):
    project.copy("candidates/product").configure("proposers = []").write("conftest.py", PROPOSER_HOOK)
    run = project.run("--kernelpro")
    assert run.test["searches"][0]["win"]["proposer"] == "one-product", run.output
    assert "+    return a @ b if" in project.patches[0].read_text()


@pytest.mark.parametrize("flags", [(), ("-n", "1")])
def test_the_result_hook_hears_of_each_test_once(project, flags):
    project.copy("candidates/product").write("conftest.py", RESULT_HOOK)
    run = project.run("--kernelpro", "--kernelpro-budget=0", *flags)
    median_us = run.test["profiles"][0]["median_us"]
    assert project.read("kernel-times.csv") == f"test_kernel.py::test_product,{run.test['outcome']},{median_us}\n"


def test_a_conftest_with_the_hooks_runs_without_the_flag(project):
    project.copy("candidates/product").write("conftest.py", RESULT_HOOK + PROPOSER_HOOK)
    assert project.run().status == 0 and not (project.root / "kernel-times.csv").exists()


def test_the_debug_log_has_steps_processes_and_caught_exceptions_and_no_secret(project):
    project.copy("candidates/product").configure("proposers = []").write("conftest.py", FAILING_PROPOSER)
    project.env["SERVICE_TOKEN"] = "the-key-0123456789"
    assert project.run("--kernelpro", "--kernelpro-debug=logs/run.log").status == 0
    log = project.read("logs/run.log")
    assert "watching test_kernel.py::test_product" in log and re.search("starting .*worker.forking", log)
    assert re.search(r"Traceback .*conftest.py.*KeyError: '\[hidden\]'", log, re.DOTALL)
    assert "the-key-0123456789" not in log


def test_a_debug_log_that_cannot_be_written_is_a_usage_error(project):
    run = project.copy("candidates/product").run("--kernelpro", "--kernelpro-debug=kernel.py/log")
    assert run.status == 4 and "--kernelpro-debug" in run.output and "cannot be written" in run.output


def test_going_on_without_the_lock_is_said(project):
    project.copy("candidates/product").env["KERNELPRO_LOCKS"] = str(project.root / "kernel.py")
    run = project.run("--kernelpro", "--kernelpro-budget=0")
    assert run.status == 0 and "cpu was used without its lock" in run.output
