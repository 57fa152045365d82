"""Counters from the real ncu, through whole runs."""

import re
import shutil
import sys
import textwrap

import pytest

from pytest_kernelpro import tools

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not tools.find("ncu"), reason="needs ncu")]

STRIDED = """
    import torch, triton, triton.language as tl

    @triton.jit
    def flip_kernel(x_ptr, y_ptr, size):
        index = tl.arange(0, 1024) + 1024 * tl.program_id(0)
        tl.store(y_ptr + index, tl.load(x_ptr + index % size * size + index // size))

    def flip(x):
        y = torch.empty_like(x)
        flip_kernel[(x.numel() // 1024,)](x, y, len(x))
        return y

    class Flip(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: flip(gradient))

    def gradient(x):
        return torch.autograd.grad(Flip.apply(x), x, x.detach())[0]
"""
HEAD = "import pytest, torch, kernel\nX = lambda: torch.rand(4096, 4096, device='cuda')\n"


def test_workers_add_counter_advice_and_leave_the_verdict_alone(project):
    project.write("kernel.py", STRIDED).write(
        "test_kernel.py",
        HEAD
        + "def test_second_call(kernelpro):\n    kernelpro(torch.neg, X())\n    kernelpro(kernel.flip, X())\n"
        + "def test_backward(kernelpro):\n    kernelpro(kernel.gradient, X().requires_grad_())\n"
        + "@pytest.mark.kernelpro(counters=False)\ndef test_without(kernelpro):\n    kernelpro(kernel.flip, X())\n",
    )

    outcome = project.run("--kernelpro-update", "-n", "2")

    backward, second, without = outcome.tests
    assert outcome.status == 0 and "KP507 uncoalesced-access: flip_kernel" in outcome.output, outcome.output
    for test in (backward, second):
        assert test["findings"][0]["code"] == "KP507" and "tl.load" in test["findings"][0]["location"]["text"], test
    assert "library's" in second["profiles"][0]["why_no_counters"]
    assert (
        "KP507" in without["not_evaluated"][0]["codes"] and "not evaluated: no counters: the setting" in outcome.output
    )


def test_a_models_first_prompt_has_the_counters_diagnoses(project):
    project.write("kernel.py", STRIDED).write(
        "test_kernel.py", f"{HEAD}@pytest.mark.kernelpro(optimize=True)\ndef test_flip():\n    kernel.flip(X())\n"
    )

    outcome = project.run("--kernelpro-ask=1")

    assert outcome.test["findings"][0]["code"] == "KP507", outcome.output
    prompts = "".join(path.read_text() for path in project.root.glob("reports/kernelpro/prompts/**/*.md"))
    assert "times the sectors that its bytes need" in prompts


def test_a_patched_tree_is_counted(project, tmp_path):
    from pytest_kernelpro.measure.counters import counter_metrics
    from pytest_kernelpro.worker.recount import WantedCall, count_calls

    project.write("kernel.py", STRIDED)
    project.write("test_kernel.py", f"{HEAD}def test_flip(kernelpro):\n    kernelpro(kernel.flip, X())\n")
    tree = shutil.copytree(project.root, tmp_path / "patched")
    (tree / "kernel.py").write_text(project.read("kernel.py").replace("index % size * size + index // size", "index"))
    wanted = [WantedCall("test_kernel.py::test_flip", {"call": 0}), WantedCall("test_kernel.py::gone", {"call": 0})]

    (launch,), reason = count_calls(wanted, project.root, 120, tree=tree, ini_file=project.root / "pyproject.toml")

    metrics = counter_metrics(launch)
    assert metrics["sector_excess"] == 1 and metrics["energy_pj"] > 20 * metrics["dram_bytes"] > 0
    assert "did not make the same launches" in reason


def test_the_doctor_tries_the_counters(project):
    done = project.command(sys.executable, "-c", "from pytest_kernelpro.cli import main; main(['doctor'])")
    assert "ok counters" in done.stdout, done.stdout + done.stderr


def test_replies_are_refused_timed_tuned_and_counted(project):
    marker = "@pytest.mark.kernelpro(optimize=True, reference=lambda x: x.T.contiguous())"
    project.configure("screen_only = true\nproposers = ['tuner']\nstop_early = false")
    project.write("kernel.py", "def flip(x):\n    return (x.T * 2 / 2).contiguous()\n")
    project.write("test_kernel.py", f"{HEAD}{marker}\ndef test_flip(kernelpro):\n    kernelpro(kernel.flip, X())\n")
    works = textwrap.dedent(STRIDED)

    def prompts():
        return sorted(project.root.glob("reports/kernelpro/prompts/*.prompt.md"))

    project.run("--kernelpro-ask=3")
    codes = works.replace("0, 1024)", "0, 1000)"), works, works.replace("1024", "512")
    for path, code in zip(prompts(), codes, strict=True):
        path.with_name(path.name.replace(".prompt.", ".reply.")).write_text(f"FILE: kernel.py\n```python\n{code}```\n")
    outcome = project.run("--kernelpro-tell", "--kernelpro-builtins", "--kernelpro-ask=8")

    refused, *others = outcome.test["candidates"]
    later = "".join(path.read_text() for path in prompts()[3:])
    assert "- the reference under torch.compile: " in prompts()[0].read_text()
    assert refused["reason"].startswith("it does not compile: CompilationError"), outcome.output
    assert any(each["proposer"] == "tuner" and each["parent"] in (2, 3) for each in others), outcome.output
    assert outcome.output.count("reading the counters of") == 1, outcome.output
    assert "# Times of this version\n- flip_kernel: " in later
    assert re.search(r"times the sectors that its bytes need\. At `tl.store", later), later
