"""A project in a subfolder of a git repository, with an origin and a server to publish to."""

import argparse
import dataclasses
import os
import threading
from pathlib import Path

import pytest
from loopback_github import REPOSITORY, TOKEN, LoopbackGitHub, git

from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.publish import command
from pytest_kernelpro.report.files import read_results, write_report

WON, BLOCKED = read_results(Path(__file__).parents[1] / "report/recorded_results.json")[0]
BASELINE = "__kernelpro__/test_kernel.json"


class Project:
    def __init__(self, folder, capsys):
        self.checkout, self.bare, self._capsys = folder / "checkout", folder / "origin.git", capsys
        self.root, self.report = self.checkout / "python", folder / "report"
        (self.root / "__kernelpro__").mkdir(parents=True)
        (self.root / "kernel.py").write_text("BLOCK = 32\n")
        (self.root / BASELINE).write_text('{"block": 32}\n')
        git(folder, "init", "--bare", "--initial-branch=main", self.bare)
        git(self.checkout, "init", "--initial-branch=main")
        git(self.checkout, "remote", "add", "origin", self.bare)
        self.commit_and_push()

    def commit_and_push(self, ref="main"):
        git(self.checkout, "add", "--all")
        git(self.checkout, "commit", "--allow-empty", "--message=A person's work")
        git(self.checkout, "push", "origin", f"HEAD:refs/heads/{ref}")

    def win(self, block=64, kernel="softsign", test="test_kernel.py::test_a", speedup=2.0, **changes):
        diff = make_diff(self.root, {"kernel.py": f"BLOCK = {block}\n", BASELINE: f'{{"block": {block}}}\n'})
        search = WON.searches[0]
        comparison = dataclasses.replace(search.win.comparison, speedup=speedup)
        win = dataclasses.replace(search.win, **{"diff": diff, "comparison": comparison, **changes})
        return dataclasses.replace(WON, id=test, searches=(dataclasses.replace(search, kernel=kernel, win=win),))

    def pr(self, *results, flags=()):
        """The exit status and the output of `kernelpro pr` on these results."""
        write_report(self.report, results, [])
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        status = command.run(parser.parse_args([str(self.report), f"--root={self.root}", *flags]))
        return status, "".join(self._capsys.readouterr())

    def branches(self):
        return git(self.bare, "branch", "--list", "--format=%(refname:short)", "kernelpro/*").split()

    def pushed(self, name):
        [branch] = self.branches()
        return git(self.bare, "show", f"{branch}:python/{name}")


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "GIT_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "gitconfig").write_text("[user]\nname = Tester\nemail = tester@example.invalid\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    project = Project(tmp_path, capsys)
    with LoopbackGitHub(project.bare) as project.github:
        monkeypatch.setenv("GITHUB_API_URL", project.github.url)
        monkeypatch.setenv("GITHUB_REPOSITORY", REPOSITORY)
        monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=project.github.serve_forever, args=(0.01,), daemon=True).start()
        yield project
        project.github.shutdown()
