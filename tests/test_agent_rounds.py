"""`kernelpro ask`, `check` and `tell` as a coding agent uses them, and what its prompts tell it."""

import json
import re
import shlex
import sys

import pytest

from pytest_kernelpro.cli import main

KERNELPRO = [sys.executable, "-P", "-c", "import sys, pytest_kernelpro.cli as c; sys.exit(c.main())"]
BUILDS = """
import subprocess
def product(a, b):
    subprocess.run(["c++", "-fsyntax-only", "-xc++", "-"], input=b"int f() {{ return {}; }}", check=True, {})
"""
OTHER_SHAPE = """
def test_narrow(kernelpro):
    kernelpro(product, torch.rand(8, 3).T, b=torch.rand(8, 2))
"""


def kernelpro(project, *arguments, status=0):
    done = project.command(*KERNELPRO, *arguments)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr


def reply(code):
    return f"CHOSEN: an idea\nFILE: kernel.py\n```python\n{code}```\n"


def test_the_skills_own_examples_give_a_verified_patch(project):
    project.copy("candidates/product")
    assert main(["skill", str(project.root / ".claude/skills")]) == 0
    skill = project.read(".claude/skills/kernelpro/SKILL.md")
    test, commands = (re.search(f"```{language}\n(.*?)```", skill, re.DOTALL)[1] for language in ("python", "sh"))
    ask, check, tell = (shlex.split(line)[1:] for line in commands.splitlines())
    project.write("test_product.py", test)

    first, _ = kernelpro(project, *ask)["kernels"][0]["prompts"]
    project.write(first["reply"], re.search("````markdown\n(.*?)````", skill, re.DOTALL)[1])
    checked = kernelpro(project, *check)
    (told,) = kernelpro(project, *tell)["kernels"]

    assert checked["format"] == 1 and [each["verdict"] for each in checked["replies"]] == ["compiles", "missing"]
    assert [(each["reply"], each["outcome"]) for each in told["replies"]] == [(first["reply"], "faster")]
    patch = told["patch"]
    assert 1 < patch["low"] <= patch["speedup"] <= patch["high"] and patch["new_us"] < patch["old_us"]
    assert patch["objective"] == "speed" and project.command("git", "apply", patch["path"]).returncode == 0
    assert re.search(r"# Times of this version\n.*\n- mm: ", project.read(told["prompts"][1]["prompt"]))
    assert "kernel.py has changed since" in kernelpro(project, "check", status=4)


def test_a_prompt_has_the_times_and_each_failure_comes_back_with_its_place(project):
    project.copy("candidates/product").write(
        "test_other.py", f"import torch\nfrom kernel import product\n{OTHER_SHAPE}"
    )
    project.edit("test_kernel.py", "torch.matmul", "lambda a, b: a.mm(b)").configure('assume = ["finite", "same-sign"]')
    failures = {
        BUILDS.format("captured", "capture_output=True"): "captured. was not declared.*, at kernel.py:4",
        BUILDS.format("printed", ""): "the compiler said: .*printed. was not declared",
        "SIZE = 1\nSIZE.bits\n": "did not get as far as the kernel: AttributeError: .*, at kernel.py:2",
        "def product(a, b):\n    c = a @ b\n    c[252:] = 0\n    return c\n": (
            r"result has .*\(64 of its 256×16 values are wrong and zero: rows 252 to 255"
        ),
    }
    project.run("--kernelpro-ask=4")
    prompts = sorted(project.root.glob("reports/kernelpro/prompts/*.prompt.md"))
    for path, code in zip(prompts, failures, strict=True):
        path.with_name(path.name.replace(".prompt.", ".reply.")).write_text(reply(code))

    outcome = project.run("--kernelpro-tell", "--kernelpro-ask=8")

    first = prompts[0].read_text()
    assert re.search(r"- mm: .* in 256 calls", first) and re.search(r"best first\n- the reference: \d", first)
    assert "- float32[3, 8] with strides (1, 3), b=float32[8, 2]: " in first and "\nlambda a, b: a.mm(b)\n" in first
    assert re.search(r"for granted.*: inputs hold no NaN or infinity; \S.* is never negative", first)
    assert "fuse the chain" in first and "optimize=True" not in first and "backward pass is timed" not in first
    for number, said in enumerate(failures.values(), 1):
        assert re.search(rf"-{number}.reply.md is #{number}, \w+: .*{said}", outcome.output), outcome.output
    repairs = "".join(path.read_text() for path in project.root.glob("reports/kernelpro/prompts/*.prompt.md"))
    assert re.search(r"# Mode: repair\n.*\n\n```text\nkernel.py:\d: \S", repairs)


def test_with_no_report_json_still_says_what_went_wrong(project):
    told = kernelpro(project.configure("no_such_setting = 1"), "tell", "--json", status=4)
    assert (told["exit_status"], told["kernels"]) == (4, []) and "no_such_setting" in told["problems"][0]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["check", "-k", "one"], "-k is not taken here"),
        (["check", "--target", "sm_9"], "sm_9"),
        (["check", "--target", "sm_80,sm_90"], "one GPU"),
        (["ask", "--offline", "--builtins"], "runs kernels"),
    ],
)
def test_what_cannot_be_done_offline_is_refused(capsys, arguments, said):
    assert main(arguments) == 4 and said in capsys.readouterr().err


def test_a_skill_that_was_edited_is_kept(tmp_path, capsys):
    (tmp_path / "kernelpro").mkdir()
    (tmp_path / "kernelpro/SKILL.md").write_text("mine")
    assert main(["skill", str(tmp_path)]) == 0 and "kept yours" in capsys.readouterr().out
    assert (tmp_path / "kernelpro/SKILL.md").read_text() == "mine"
