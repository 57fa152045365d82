"""A model starts from the fastest built-in candidate, and the tuner works on a model's kernel."""

import dataclasses
import json
from types import SimpleNamespace

import pytest

from pytest_kernelpro.model import Profile
from pytest_kernelpro.patch import apply_diff, make_diff
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.writer import Writer
from pytest_kernelpro.proposers.written_tuner import SETTINGS_A_LAUNCH, WrittenTuner
from pytest_kernelpro.search.loop import Budget, SearchLoop
from pytest_kernelpro.search.tree import Evaluation, Proposal, Tree

ORIGINAL, USES_IT = "def product(a, b):\n    return a @ b\n", "from matmul import matmul as product\n"
TRACE = """
import json, pathlib, pytest, torch
from kernel import product
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.worker.trace import Tracing

@pytest.mark.kernelpro
def test_trace():
    a, trace = torch.ones(256, 256, device="cuda", dtype=torch.bfloat16), {}
    project = Project(pathlib.Path())
    Tracing().trace(lambda: product(a, a), project, torch.device("cpu"), trace, read=True, disassemble=True)
    pathlib.Path("trace.json").write_text(json.dumps(trace))
"""
ADDS_A_PROPOSER = """
from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.search.tree import Proposal

def pytest_kernelpro_proposers(problem):
    class Once:
        name, concurrency = "once", 0
        offers = staticmethod(lambda node: node.parent is None and not node.children)
        diff = make_diff(problem.root, {"kernel.py": "def product(a, b):\\n    return a @ b\\n"})
        begin = lambda self, node, tree: lambda: Proposal("once", "one product", self.diff)
    return [Once()]
"""


def problem_in(project):
    project.write("kernel.py", ORIGINAL)
    return Problem(project.root, "product", {"kernel.py": ORIGINAL}, None, (), "sm_90", Profile("f", "H100", 1, ()))


def test_the_tuner_tunes_the_launch_that_a_worker_saw_in_a_file_that_a_model_added(project, new_project):
    pytest.importorskip("triton")
    written = new_project().copy("matmul").write("kernel.py", USES_IT).write("test_matmul.py", TRACE)
    outcome = written.run("--kernelpro-target=sm_90")
    assert outcome.status == 0, outcome.output
    trace, problem = json.loads(written.read("trace.json")), problem_in(project)
    tree = Tree(Evaluation("not-faster", "", 1.0))
    tree.add(tree.root, Proposal("fusion", "", "another diff"), Evaluation("faster", "", 1.5))
    diff = make_diff(project.root, {name: written.read(name) for name in ("kernel.py", "matmul.py")})
    seen = Evaluation("not-faster", "", 0.9, times={"matmul_kernel": (1, 9.0)}, sites=tuple(trace["sites"]))
    base, tuner = tree.add(tree.root, Proposal("agent", "", diff), seen), WrittenTuner(problem, tree)

    def evaluate(proposal, _):
        return Evaluation("faster", "", 2.0 if proposal.state["config"]["num_warps"] == 8 else 1.1)

    SearchLoop(tree, [], evaluate, Budget(60, 40, patience=1), refiners=[tuner]).run()

    best = tree.ranking()[0]
    files = apply_diff(project.root, best.proposal.diff)
    assert len(tree.nodes) == 3 + SETTINGS_A_LAUNCH and base in best.lineage() and best.speedup == 2
    assert files["kernel.py"] == USES_IT and "num_warps=8 if tuned else 4" in files["matmul.py"]
    assert "a.shape[-1:] == (256,)" in WrittenTuner(problem, tree).narrowed(best.proposal).diff
    assert "HMMA" in trace["listings"]["matmul_kernel"] and "matmul.py" in trace["listings"]["matmul_kernel"]


@pytest.mark.parametrize("feedback", ["diagnoses", "raw", "none"])
def test_a_model_first_gets_the_fastest_built_in_node_with_what_was_prepared_for_it(project, feedback):
    problem, tree = dataclasses.replace(problem_in(project), times_backward=True), Tree(Evaluation("not-faster", "", 1))
    for speedup in (1.2, 3.0, 1.1):
        diff = make_diff(project.root, {"kernel.py": f"{ORIGINAL}# {speedup}\n"})
        tree.add(tree.nodes[-1], Proposal("tuner", "", diff), Evaluation("faster", "", speedup, times={"k": (2, 5.0)}))
    prepared, prompts = [], []

    def prepare(nodes, _):
        prepared.append([node.id for node in nodes])
        for node in nodes:
            node.evaluation = dataclasses.replace(node.evaluation, diagnoses=("DIAGNOSIS",), raw_metrics="COUNTS")

    def answer(question):
        prompts.append(str(question))
        return f"```python\n{ORIGINAL}# reply {len(prompts)}\n```", []

    writer = Writer(problem, SimpleNamespace(name="model", answer=answer), feedback, 2)
    SearchLoop(tree, [writer], lambda *_: Evaluation("wrong", ""), Budget(60, 5), prepare=prepare).run()

    (nodes,), about_the_best = prepared, next(each for each in prompts if "runs at 3.00 times" in each)
    assert nodes[0] == 2 and sorted(nodes) == sorted(node.parent.id for node in tree.nodes[4:])
    assert "- k: 5.0 µs in 2 calls" in about_the_best and "backward pass is timed" in about_the_best
    assert ("DIAGNOSIS" in about_the_best, "COUNTS" in about_the_best) == (feedback == "diagnoses", feedback == "raw")


def test_ask_can_run_the_quick_proposers_first(project):
    project.copy("candidates/product").write("conftest.py", ADDS_A_PROPOSER).configure("proposers = ['tuner']")

    outcome = project.run("--kernelpro-ask=1", "--kernelpro-builtins")

    (text,) = (path.read_text() for path in project.root.glob("reports/kernelpro/prompts/*.prompt.md"))
    assert "# Mode: optimise" in text and "Its idea: one product" in text and "# Times of this" in text, outcome.output
