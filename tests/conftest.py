"""Most tests here drive a whole miniature project in a pytest of its own, as a user would."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import forked_pytest
import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures"
TIMEOUT_S = 900


@cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def own_device_locks(tmp_path_factory):
    """With no GPU, the projects of one test process need not wait for those of another."""
    with pytest.MonkeyPatch.context() as patch:
        if not Path("/dev/nvidiactl").exists():
            patch.setenv("KERNELPRO_LOCKS", str(tmp_path_factory.mktemp("locks")))
        yield


@dataclass
class Outcome:
    status: int
    output: str
    tests: list

    @property
    def test(self):
        assert len(self.tests) == 1, self.output
        return self.tests[0]


class Project:
    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True, exist_ok=True)
        # No test may reach a real service, or write to the job that runs it.
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("ANTHROPIC_", "GITHUB_", "PYTEST_"))
        }
        self.env |= {"OMP_NUM_THREADS": "1", "COLUMNS": "200"}
        self._usual_env = dict(self.env)
        self.configure()

    def configure(self, settings=""):
        return self.write("pyproject.toml", f"[tool.pytest.ini_options]\n[tool.kernelpro]\n{textwrap.dedent(settings)}")

    def copy(self, folder):
        shutil.copytree(
            FIXTURES / folder, self.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.so", "__pycache__")
        )
        return self

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text))
        return self

    def read(self, name):
        return (self.root / name).read_text()

    def edit(self, name, old, new):
        assert old in self.read(name)
        (self.root / name).write_text(self.read(name).replace(old, new))
        return self

    def command(self, *arguments):
        return subprocess.run(arguments, cwd=self.root, env=self.env, capture_output=True, text=True, timeout=TIMEOUT_S)

    def pytest_command(self, *flags):
        # A patched file can keep its size and its second, which is all that a .pyc checks.
        for stale in list(self.root.rglob("__pycache__")):
            shutil.rmtree(stale)
        return [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *flags]

    def run(self, *flags):
        results = self.root / "reports/kernelpro/results.json"
        results.unlink(missing_ok=True)
        command = self.pytest_command(*flags)
        # Python and CUDA read their variables only once, and without the plugin's flags PyTorch should not be there.
        if self.env == self._usual_env and not has_gpu() and any(flag.startswith("--kernelpro") for flag in flags):
            status, output = forked_pytest.run(command[3:], self.root, self.env, TIMEOUT_S)
        else:
            done = self.command(*command)
            status, output = done.returncode, done.stdout + done.stderr
        tests = json.loads(results.read_text())["tests"] if results.exists() else []
        return Outcome(status, output, tests)

    def judge(self, name, text, *flags):
        """Offer `text` as the file's new content."""
        from pytest_kernelpro.patch import make_diff

        (self.root / "candidate.diff").write_text(make_diff(self.root, {name: text}))
        return self.run("--kernelpro-candidate=candidate.diff", *flags)

    @property
    def patches(self):
        return sorted(self.root.glob("reports/kernelpro/patches/*.patch"))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def new_project(tmp_path_factory):
    return lambda: Project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session")
def gpu_present():
    return has_gpu()


@pytest.fixture(scope="session")
def target_flags():
    """What makes a GPU test run here."""
    return [] if has_gpu() else ["--kernelpro-target=sm_90"]
