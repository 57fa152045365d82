"""Replies for a GPU, compiled and refused with none."""

import json
from types import SimpleNamespace

import pytest
from test_agent_rounds import kernelpro

from pytest_kernelpro import tools
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.model import Profile, Roofline
from pytest_kernelpro.optimise.compile_first import CompileFirst
from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.proposers import prompt, stored_task
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.tree import Evaluation, Proposal, Tree
from pytest_kernelpro.settings import Settings
from pytest_kernelpro.worker import sandbox
from pytest_kernelpro.worker.client import Job

pytest.importorskip("triton")

TEST, ORIGINAL = "test_matmul.py::test_matmul", Evaluation("not-faster", "the original", 1.0)
CUDA = """
import ctypes, functools, hashlib, os, subprocess, tempfile, warnings
from pathlib import Path

_SOURCE = '''
extern "C" __global__ void gather(float* c, const int* at) {{
    float held[64];
    for (int i = 0; i < 64; ++i) held[i] = c[i] * 0.1;
    for (int i = 0; i < at[0]; ++i) held[at[i] & 63] += held[at[i + 1] & 63];
    c[threadIdx.x] = {};
}}
extern "C" int launch() {{ gather<<<1, 32>>>(0, 0); return cudaGetLastError(); }}
'''
{}

def matmul(a, b):
    if error := _library().launch():
        raise RuntimeError(f"CUDA error {{error}}")
"""


def as_a_gpu_left_it(project, feedback="diagnoses", roofline=None):
    """The report folder of an `ask` on sm_90, before its prompts."""
    sources = {"matmul.py": project.copy("matmul").read("matmul.py")}
    profile, tools_there = Profile("matmul", "H100", 500, (), roofline), ("triton 3.6.0+there",)
    problem = Problem(project.root, "matmul", sources, None, (), "sm_90", profile, toolchain=tools_there)
    task = stored_task.StoredTask(TEST, "stem", problem, ORIGINAL, feedback, "tree", 90.0)
    stored_task.save(project.root / "reports/kernelpro/prompts/matmul.task.json", task)
    with Journal(project.root / "reports/kernelpro/journal/stem.jsonl", Tree(ORIGINAL)):
        return sources["matmul.py"]


def answer(project, *codes):
    prompts = kernelpro(project, "ask", "--offline", f"--count={len(codes)}", "--json")["kernels"][0]["prompts"]
    for files, code in zip(prompts, codes, strict=True):
        (project.root / files["reply"]).write_text(f"FILE: matmul.py\n```python\n{code}```\n")


def scalar(source):
    return source.replace("tl.dot(a, b, total)", 'tl.dot(a.to(tl.float32), b.to(tl.float32), total, "ieee")')


def test_triton_replies_get_their_errors_and_findings_and_a_recorded_failure_gets_a_repair(project):
    source = as_a_gpu_left_it(project)
    broken = source.replace("tl.arange(0, BN)", "tl.arange(0, BN + 1)")
    answer(project, scalar(source), broken, source.replace("a.shape, b", "a.shap, b"), source)

    slow, refused, failed, same = kernelpro(project, "check", TEST, "--record", "--json", status=1)["replies"]
    kernelpro(project, "ask", "--offline", "--count=7")

    assert slow["verdict"] == "compiles" and slow["findings"][0].startswith("KP101"), slow
    assert slow["kernels"][0]["tensor_cores"] == "none" and "the GPU's has triton 3.6.0+there" in slow["notes"][-1]
    assert refused["verdict"] == "does-not-compile" and refused["reason"].endswith("power of 2, at matmul.py:21")
    assert (failed["verdict"], same["verdict"]) == ("fails", "unusable") and "at matmul.py:32" in failed["reason"]
    prompts = "".join(path.read_text() for path in project.root.glob("reports/kernelpro/prompts/*.prompt.md"))
    assert "# Mode: repair\nThis version was rejected as crashed: it does not compile: CompilationError" in prompts
    assert project.read("matmul.py") == source and not (project.root / "reports/kernelpro/results.json").exists()
    assert "no prompts for these tests" in kernelpro(project, "check", "test_matmul.py::test_other", status=4)


@pytest.mark.skipif(not tools.find("nvcc"), reason="needs nvcc")
def test_cuda_that_is_built_as_the_prompt_shows_is_read_or_refused(project):
    as_a_gpu_left_it(project)
    answer(project, *(CUDA.format(value, prompt.BUILD_EXAMPLE) for value in ("held[at[2] & 63]", "hold[0]")))

    built, refused = kernelpro(project, "check", "--target=sm_90", "--json", status=1)["replies"]

    assert built["verdict"] == "compiles" and built["kernels"][0]["spills"] != "none", built
    assert refused["verdict"] == "does-not-compile" and 'kernel.cu(6): error: identifier "hold"' in refused["reason"]
    assert "c[threadIdx.x] = hold[0];" in refused["details"]


def test_a_memory_bound_kernel_is_not_told_to_use_tensor_cores(project):
    answer(project, scalar(as_a_gpu_left_it(project, roofline=Roofline("memory-bound", 0, 1e9, 1e15, 3e12, 300))))
    said = kernelpro(project, "check")
    assert "thread registers" in said and "KP101" not in said


def test_a_task_with_no_feedback_gets_only_the_verdict(project):
    answer(project, scalar(as_a_gpu_left_it(project, "none")))
    said = kernelpro(project, "check")
    assert "stem-1.reply.md on sm_90: compiles" in said and "KP101" not in said and "registers" not in said


def test_only_what_may_compile_reaches_the_screening(project, tmp_path):
    source, screened = as_a_gpu_left_it(project), []
    job = Job(project.root, TEST, None, project.root, {}, {}, (), tmp_path, sandbox.choose("auto"), 90.0)
    harness = SimpleNamespace(root=project.root, job=job, settings=Settings())
    too_large = source.replace("32, 64, 32", "64, 64, 64").replace("num_stages=2", "num_stages=32")
    texts = too_large, source.replace("a.shape, b", "a.shap, b"), source.replace("tl.dot", "tl.dott")
    refused, doubtful, known = (Proposal("agent", "", make_diff(project.root, {"matmul.py": t})) for t in texts)

    with Journal(tmp_path / "journal.jsonl", Tree(ORIGINAL)) as journal:
        journal.note_compiled(known)
    with Journal(tmp_path / "journal.jsonl", Tree(ORIGINAL)) as journal:
        evaluate = CompileFirst(harness, ["matmul.py"], "sm_90", journal, lambda each, _: screened.append(each))
        verdict, _, _ = (evaluate(each, 300) for each in (refused, doubtful, known))

    assert "does not compile: OutOfResources" in verdict.reason and screened == [doubtful, known]


@pytest.mark.parametrize(("text", "said"), [(json.dumps({"format": 2}), "is newer"), ("[", "cannot be read")])
def test_a_task_file_that_cannot_be_read_says_why(tmp_path, text, said):
    (tmp_path / "f.task.json").write_text(text)
    with pytest.raises(ConfigError, match=said):
        stored_task.load(tmp_path / "f.task.json")
