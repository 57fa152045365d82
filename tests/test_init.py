"""`kernelpro init`, and the steps of the workflows that it writes, run as a runner would run them."""

import importlib.metadata
import os
import re
import resource
import shutil
import signal
import subprocess
import tomllib
import venv
from pathlib import Path

import pytest
import yaml
from lent_packages import lend

from pytest_kernelpro.cli import main
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.scaffold import own_wheel
from pytest_kernelpro.scaffold.additions import Addition

ROOT = Path(__file__).parents[1]
GATE, SEARCH = ".github/workflows/kernel-gate.yml", ".github/workflows/kernel-search.yml"
ACTION = ".github/actions/kernelpro/action.yml"
GIT = ["git", "-c", "user.name=a", "-c", "user.email=a@b.invalid", "-c", "commit.gpgsign=false"]
KERNEL = """
    import torch, triton
    import triton.language as tl

    @triton.jit
    def copy_kernel(x, y, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(y + at, tl.load(x + at))

    def copy(x):
        copy_kernel[(1,)](x, y := torch.empty_like(x), 1024)
        return y
"""
TEST = """
    import torch
    from copying import copy

    def test_copy():
        copy(torch.ones(2048, device="cuda"))
"""


@pytest.fixture
def repository(project, monkeypatch):
    (project.root / "pyproject.toml").unlink()
    project.command("git", "init")
    monkeypatch.chdir(project.root)
    return project


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def steps_of(project, workflow, job):
    return yaml.safe_load(project.read(workflow))["jobs"][job]["steps"]


class Runner:
    """A Python with the dependencies, which pip would download, and without the plugin."""

    def __init__(self, folder, environment):
        self.folder = folder
        venv.create(folder / "python", symlinks=True)
        (packages,) = folder.glob("python/lib/*/site-packages")
        needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        lend(packages, [*needed, "pip", "setuptools", "triton", "nvidia-cuda-cuobjdump", "nvidia-cuda-nvdisasm"])
        self.env = {name: value for name, value in environment.items() if not name.startswith(("PYTHON", "PIP_"))}
        self.env |= {"PATH": f"{folder}/python/bin:{os.environ['PATH']}", "RUNNER_TEMP": str(folder)}
        self.env |= {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(folder / "summary.md")}
        # pip reads the second as "no isolation".
        self.env |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_COMPILE": "0"}

    def job(self, checkout, *, only=""):
        """The exit status and the log of the gate's `run` steps, with those of the action that it uses."""
        workflow, log = yaml.safe_load((checkout / GATE).read_text()), ""
        values = {f"env.{name}": value for name, value in workflow["env"].items()}

        def filled(text):
            return re.sub(r"\$\{\{ (.*?) }}", lambda found: values[found[1]], text)

        steps = []
        for step in workflow["jobs"]["gate"]["steps"]:
            if step.get("uses", "").startswith("./"):
                action = yaml.safe_load((checkout / step["uses"] / "action.yml").read_text())
                assert step["with"].keys() <= action["inputs"].keys()
                given = {name: each.get("default") for name, each in action["inputs"].items()} | step["with"]
                values |= {f"inputs.{name}": filled(value) for name, value in given.items()}
                steps += action["runs"]["steps"]
            steps.append(step)
        is_wanted = {None: True, "inputs.mode == 'test'": True, "inputs.mode != 'test'": False}
        for step in (each for each in steps if "run" in each and is_wanted[each.get("if")] and only in each["name"]):
            env = self.env | {name: filled(value) for name, value in step.get("env", {}).items()}
            status, output = self.shell(step["run"], checkout / filled(step.get("working-directory", ".")), env)
            log += output
            if status:
                break
        return status, log

    def shell(self, script, folder, env=None):
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
        done = subprocess.run(command, cwd=folder, env=env or self.env, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr


def test_the_gates_own_steps_record_pass_and_block(repository, tmp_path, capsys):
    for name in ("triton", "nvidia-cuda-cuobjdump", "nvidia-cuda-nvdisasm"):
        if not list(importlib.metadata.distributions(name=name)):
            pytest.skip(f"{name} is not installed, and the workflow would download it")
    repository.write("copying/__init__.py", KERNEL).write("tests/test_copy.py", TEST)
    repository.write("pyproject.toml", '[project]\nname = "copying"\nversion = "1"\n')
    assert main(["init"]) == 0
    record = capsys.readouterr().out.splitlines()[-1]
    for command in (["add", "."], ["commit", "-m", "First"], ["clone", ".", checkout := tmp_path / "checkout"]):
        assert repository.command(*GIT, *command).returncode == 0
    runner = Runner(tmp_path / "runner", repository.env)

    status, log = runner.job(checkout, only="Install")
    assert status == 0, log
    status, log = runner.shell(record, checkout)
    assert status == 0 and "baseline written: tests/__kernelpro__/test_copy.json" in log, log
    assert runner.job(checkout, only="Install the project")[0] == 0, "the report's folder was taken for a package"
    status, log = runner.job(checkout, only="Run the tests")
    assert status == 0 and "1 passed" in log and "No regression in 1 test" in (runner.folder / "summary.md").read_text()
    (checkout / "copying/__init__.py").write_text(
        repository.read("copying/__init__.py").replace("x + at", "x + 2 * at")
    )
    status, log = runner.job(checkout, only="Run the tests")
    assert status == 1 and "::error file=copying/__init__.py,line=8,title=KP105" in log, log

    assert "1 of 1 test blocked" in (runner.folder / "kernelpro-report/index.html").read_text(encoding="utf-8")
    assert runner.shell("kernelpro init --dry-run", checkout)[1].count("up to date") == 3, "the wheel lacks something"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
@pytest.mark.parametrize("flags", [[], ["--enterprise-server", "--package=git+https://example.invalid/a@v1#b: 'c'"]])
def test_the_workflows_pass_actionlint(repository, flags):
    assert main(["init", "--gpu-runner=self-hosted", *flags]) == 0

    done = repository.command("actionlint", GATE, SEARCH, *ROOT.glob(".github/workflows/*.yml"))

    assert (done.returncode, done.stdout) == (0, "")


def test_the_journal_is_saved_whatever_becomes_of_the_tests(repository):
    main(["init", "--gpu-runner=h100"])

    restore, search, save = steps_of(repository, SEARCH, "search")[-3:]

    assert "cache/restore@" in restore["uses"] and "kernelpro" in search["uses"] and "cache/save@" in save["uses"]
    assert save["if"] == "${{ always() }}" and save["with"].items() < restore["with"].items()


@pytest.mark.parametrize(("flags", "versions"), [([], ["v7", "v8"]), (["--enterprise-server"], ["v3-node20"] * 2)])
def test_artifacts_suit_the_server(repository, flags, versions):
    main(["init", *flags])

    assert re.findall(r"-artifact@(\S+)", repository.read(ACTION)) == versions
    assert ("overwrite" in repository.read(ACTION)) == (not flags)


def test_a_project_in_a_subfolder_with_markers_and_requirements(repository, monkeypatch):
    repository.write("my python/test_k.py", "def test_k(kernelpro): ...").write("my python/requirements.txt", "numpy")
    repository.write("wheels/k.whl", "").write(".gitmodules", "")
    monkeypatch.chdir("my python")

    assert main(["init", "--target=SM80", "--target=sm_90", "--package=../wheels/k.whl"]) == 0

    checkout, _, install, action = steps_of(repository, GATE, "gate")
    assert install["working-directory"] == action["with"]["root"] == "my python" and checkout["with"]["submodules"]
    assert "--requirement requirements.txt torch" in install["run"] and "--editable" not in install["run"]
    assert action["with"]["args"] == "--kernelpro-target=sm_80 --kernelpro-target=sm_90 --kernelpro-strict"
    assert '"./wheels/k.whl"' in repository.read(GATE) and not list(repository.root.rglob(own_wheel.NAME))
    assert tomllib.loads(repository.read("my python/pyproject.toml"))["tool"]["kernelpro"]["all"] is False


def test_a_users_files_keep_every_byte(repository, capsys):
    settings = b"\xef\xbb\xbf[tool.ruff]\r\nline-length = 99 # \xc3\xa9"
    (repository.root / "pyproject.toml").write_bytes(settings)
    (repository.root / "pyproject.toml").chmod(0o600)
    repository.write(".gitignore", "*.whl").write(GATE, "mine")
    (repository.root / ACTION).parent.mkdir(parents=True)
    (repository.root / ACTION).symlink_to(repository.root / "absent")
    before = files_in(repository.root)

    assert main(["init", "--dry-run"]) == 0 and files_in(repository.root) == before
    assert main(["init"]) == 0

    after = files_in(repository.root)
    assert after[GATE] == b"mine" and after[".gitignore"] == b"*.whl\n\n/reports/kernelpro/\n" and "absent" not in after
    assert after["pyproject.toml"].startswith(settings) and b"\n" not in after["pyproject.toml"].replace(b"\r\n", b"")
    assert tomllib.loads(after["pyproject.toml"].decode("utf-8-sig"))["tool"]["kernelpro"]["all"] is True
    assert (repository.root / "pyproject.toml").stat().st_mode & 0o777 == 0o600
    assert re.search(rf"kept yours +{GATE}.*git ignores \S+whl", capsys.readouterr().out, re.DOTALL)
    assert main(["init"]) == 0 and files_in(repository.root) == after


@pytest.mark.parametrize(
    ("name", "text"),
    [("pyproject.toml", "tool = { ruff = {} }\n"), ("pyproject.toml", "[tool.kernelpro]\n"), ("setup.py", "")],
)
def test_where_no_settings_can_be_added_the_workflow_has_the_flag(repository, name, text):
    repository.write(name, text)

    assert main(["init"]) == 0

    assert [(path.name, path.read_text()) for path in repository.root.glob("[ps]*")] == [(name, text)]
    assert "--kernelpro-all" in steps_of(repository, GATE, "gate")[-1]["with"]["args"]


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (["--target=H100"], "", "give its architecture"),
        (["--package=vendor/kernelpro"], "", "would take vendor/kernelpro for a part of your project"),
        ([f"--package={ROOT}"], "", "CI will not have"),
        (["--gpu-runner=${{ secrets.KEY }}"], "", "cannot stand in a workflow"),
        ([], "[tool", "pyproject.toml: Expected"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(repository, capsys, flags, settings, message):
    before = files_in(repository.write("vendor/kernelpro/a.py", "").write("pyproject.toml", settings).root)

    assert main(["init", *flags]) == 4

    assert message in capsys.readouterr().err and files_in(repository.root) == before


def test_a_write_that_runs_out_of_room_is_taken_back(tmp_path):
    (tmp_path / "old").write_bytes(b"mine\n")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        for name in ("old", "new"):
            with pytest.raises(ConfigError, match=f"{name} cannot be written"):
                Addition(tmp_path / name, b"x" * 99, appends=True).make(dry_run=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert files_in(tmp_path) == {"old": b"mine\n"}
