"""Generated patches as a library takes them: applied with git, and then used in every way that worked before."""

import dataclasses
import hashlib
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from pytest_kernelpro.capture.call import Call
from pytest_kernelpro.capture.project import Project, code_of
from pytest_kernelpro.model import Profile
from pytest_kernelpro.optimise.problem import identity, journal_stem
from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.proposers.fusion import Fusion
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.structure import Structure
from pytest_kernelpro.search.tree import Evaluation, Tree

LIBRARY = (Path(__file__).parents[1] / "fixtures/structure/library.py").read_text()


def patch_all(project, name, proposer, arch):
    """Each patch is made for the unpatched file, as those of one run are."""
    project.write(name, LIBRARY).write("unpatched.py", LIBRARY)
    names = runpy.run_path(str(project.root / name))
    for number, function in enumerate((names["Mlp"](), names["norm"], names["Norm"]())):
        with torch.no_grad():
            outline = Call(function, (torch.randn(2, 4, 8),), {}, Project(project.root)).outline
        definition, profile = (name, code_of(function).co_firstlineno), Profile("f", "", 1, (), operators=3)
        problem = Problem(
            project.root, "f", {name: LIBRARY}, definition, (), arch, profile, is_plain_pytorch=True, outline=outline
        )
        tree = Tree(Evaluation("not-faster", "", 1.0))
        (project.root / f"{number}.patch").write_text(proposer(problem).begin(tree.root, tree)().diff)
    for number in range(3):
        assert project.command("git", "apply", f"{number}.patch").stderr == ""
    assert project.command(sys.executable, "-m", "ruff", "check", "-q", "--isolated", "--select=F,E4,E9").stdout == ""


def use(project, mode, module):
    project.env |= {"TRITON_INTERPRET": "1", "PYTHONPATH": str(project.root)}
    done = project.command(sys.executable, Path(__file__).with_name("patched_layers.py"), mode, module)
    assert done.returncode == 0, done.stderr


def test_fused_kernels_in_a_package(project):
    patch_all(project.write("shipped/__init__.py", ""), "shipped/library.py", Structure, "sm_90")

    assert len(project.read("shipped/library.py").splitlines()) - len(LIBRARY.splitlines()) == 3 * 10
    assert "triton" not in project.read("shipped/library.py")
    use(project, "fused", "shipped.library")
    use(project, "no-triton", "shipped.library")


def test_torch_compile_in_a_script(project):
    patch_all(project, "library.py", Fusion, "x86_64")

    use(project, "compiled", "library")
    project.env["CXX"] = "no-such-compiler"
    use(project, "no-compiler", "library")


def test_a_journal_from_before_the_guards_checked_identity_is_not_resumed():
    settings = SimpleNamespace(rtol=None, atol=None, precision=None, feedback="diagnoses", search="tree")
    check = SimpleNamespace(watch=SimpleNamespace(settings=settings), inspection=SimpleNamespace(kernels=[]))
    problem = Problem(Path(), "f", {}, None, (), "sm_90", Profile("f", "", 1, ()))
    released = hashlib.sha256(repr(({}, (), "sm_90", [], tuple(vars(settings).values()))).encode()).hexdigest()[:8]

    assert identity(check, problem) == released != identity(check, dataclasses.replace(problem, is_plain_pytorch=True))

    def named(**traits):
        check.inspection.kernels = [SimpleNamespace(name="k", reading=SimpleNamespace(traits=traits))]
        return identity(check, problem)

    assert named(load_bits=128, atomics="none") == named(load_bits=128) != named(load_bits=16)


def test_an_autotuners_other_pick_does_not_cost_the_journal(tmp_path):
    settings = SimpleNamespace(rtol=None, atol=None, precision=None, feedback="diagnoses", search="tree")
    problem = Problem(Path(), "f", {}, None, (), "sm_90", Profile("f", "", 1, ()))

    def stem(load_bits, autotuned):
        kernel = SimpleNamespace(name="k", reading=SimpleNamespace(traits={"load_bits": load_bits}))
        watch, inspection = SimpleNamespace(settings=settings), SimpleNamespace(kernels=[kernel])
        check = SimpleNamespace(test_id="test_f", watch=watch, inspection=inspection)
        return journal_stem(check, SimpleNamespace(name="f", autotuned=autotuned), problem, tmp_path)

    released = stem(16, set())
    assert stem(16, {"k"}) == stem(128, {"k"}) != released != stem(128, set())
    (tmp_path / f"{released}.jsonl").touch()
    assert stem(16, {"k"}) == released
    (tmp_path / f"{stem(128, {'k'})}.jsonl").touch()
    assert stem(16, {"k"}) == stem(128, {"k"})


SLOW = "import torch\n\n\ndef double(x):\n    return sum(x / 64 for _ in range(128))\n"
USES = "from {0} import twice\n\n\ndef double(x):\n    return twice(x)\n"
TWICE = "def twice(x):\n    return 2 * x\n"
REPLIES = """
    import pathlib, sys

    turn = len(list(pathlib.Path().glob("asked-*")))
    pathlib.Path(f"asked-{turn}").write_text(sys.stdin.read())
    print(pathlib.Path(f"reply-{turn}.md").read_text())
"""


def test_a_model_adds_files_and_the_patch_is_verified_and_applies(project):
    def reply(files):
        return "".join(f"FILE: {name}\n```python\n{text}```\n" for name, text in files.items())

    project.write("kernel.py", SLOW).write("replies.py", REPLIES)
    project.write(
        "test_kernel.py",
        """
        import pytest, torch
        from kernel import double

        @pytest.mark.kernelpro(optimize=True)
        def test_double(kernelpro):
            x = torch.randn(1 << 14)
            assert torch.allclose(kernelpro(double, x), 2 * x, rtol=1e-4)
        """,
    )
    project.configure(
        f"proposers = ['command']\ncommand = '{sys.executable} replies.py'\nmax_candidates = 3\nparallel_requests = 1\n"
        "stop_early = false"
    )
    first = {"kernel.py": USES.format("first"), "first.py": TWICE}
    project.write("reply-0.md", reply(first | {"idle.py": TWICE}))
    project.write("reply-1.md", reply({"kernel.py": USES.format("second"), "second.py": TWICE.replace("2", "3")}))
    project.write("reply-2.md", reply({"kernel.py": USES.format("third"), "third.py": TWICE}))

    outcome = project.run("--kernelpro")

    unused, wrong, good = outcome.test["candidates"]
    assert "never imports, reads or builds idle.py" in unused["reason"], outcome.output
    assert wrong["outcome"] == "wrong" and good["verified"], outcome.output
    assert project.patches[0].read_text() == make_diff(
        project.root, {"kernel.py": USES.format("third"), "third.py": TWICE}
    )
    assert project.command("git", "apply", project.patches[0]).returncode == 0 and project.read("third.py") == TWICE
