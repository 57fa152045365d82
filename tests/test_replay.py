"""One real exchange, from the prompt to the patch that was verified on an H200. The reply is model-written."""

from pytest_kernelpro.model import Profile
from pytest_kernelpro.proposers import prompt, reply
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.search.tree import Evaluation, Tree


def test_the_reply_gives_the_verified_patch_and_ideas_for_the_next_prompts(project):
    project.copy("written")
    sources = {"causal_conv.py": project.read("causal_conv.py")}
    problem = Problem(
        project.root, "causal_conv_silu", sources, None, (), "sm_90", Profile("", "NVIDIA H200", 620.1, ())
    )
    tree = Tree(Evaluation("not-faster", "", 1.0, diagnoses=("a diagnosis",), raw_metrics="some counts"))
    plan = {"rank": 2}

    proposal = reply.to_proposal(problem, "agent", project.read("transcript/reply.md"), sources, plan)

    assert proposal.diff == project.read("transcript/verified.patch")
    tree.add(tree.root, proposal, Evaluation("faster", "", 5.0))
    later = {
        kind: prompt.build(problem, tree.root, tree, prompt.plan_turn(tree.root), kind).turn
        for kind in ("diagnoses", "raw", "none")
    }
    assert f"Implement this idea: {proposal.state['other_ideas'][0]}" in later["none"] and "5.00×" in later["none"]
    assert [("a diagnosis" in turn, "some counts" in turn) for turn in later.values()] == [
        (True, False),
        (False, True),
        (False, False),
    ]

    project.command("git", "apply", "transcript/verified.patch").check_returncode()
    compiled = project.run("--kernelpro-target=sm_90", "-k", "conv")
    assert compiled.status == 0 and compiled.test["kernels"][0]["origin"] == "triton", compiled.output
