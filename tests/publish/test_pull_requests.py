import re
import subprocess

import pytest
from loopback_github import git
from published_project import BASELINE, BLOCKED

from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.patch import apply_diff, make_diff
from pytest_kernelpro.publish.origin import Origin

from published_project import project as project  # isort: skip


def state_of(project):
    commands = ("status --porcelain", "diff", "diff --cached", "branch", "rev-parse HEAD", "worktree list")
    return [git(project.checkout, *command.split()) for command in commands]


def test_a_patch_and_its_baseline_become_one_pull_request(project):
    status, output = project.pr(project.win(), BLOCKED)
    [pull] = project.github.pulls
    assert (status, output) == (0, f"softsign: opened {pull['html_url']}\n")
    assert (pull["title"], pull["base"]["ref"]) == ("Speed up softsign by 2.00×", "main")
    assert (project.pushed("kernel.py"), project.pushed(BASELINE)) == ("BLOCK = 64", '{"block": 64}')


@pytest.mark.parametrize("from_a_hook", [False, True])
def test_the_users_checkout_is_untouched_and_stays_out_of_the_commit(project, monkeypatch, from_a_hook):
    (project.root / "staged.py").write_text("x = 1\n")
    git(project.root, "add", "staged.py")
    (project.root / "staged.py").write_text("x = 2\n")
    for hook in ("pre-push", "post-checkout"):
        (project.checkout / ".git/hooks" / hook).write_text("#!/bin/sh\nexit 1\n")
        (project.checkout / ".git/hooks" / hook).chmod(0o755)
    before = state_of(project)
    with monkeypatch.context() as patch:
        if from_a_hook:
            patch.setenv("GIT_INDEX_FILE", str(project.checkout / ".git/index"))
        assert project.pr(project.win())[0] == 0
    assert state_of(project) == before
    changed = git(project.bare, "diff", "--name-only", "main", *project.branches())
    assert changed.split() == [f"python/{BASELINE}", "python/kernel.py"]


def test_the_bodys_commands_recover_the_patch(project):
    project.pr(project.win())
    *fetch, check = re.search(r"```sh\n(.*?)\n```", project.github.pulls[0]["body"], re.DOTALL)[1].split("\n")
    subprocess.run(["sh", "-ec", "\n".join(fetch)], cwd=project.root, check=True, capture_output=True)
    assert apply_diff(project.root, (project.root / "candidate.patch").read_text()) == {"kernel.py": "BLOCK = 64\n"}
    assert check == "pytest --kernelpro --kernelpro-candidate=candidate.patch test_kernel.py::test_a"


def test_a_rerun_pushes_nothing_new_and_a_better_patch_updates(project, monkeypatch):
    project.pr(project.win())
    tip = git(project.bare, "rev-parse", *project.branches())
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2001-01-01T00:00:00Z")
    assert "up to date" in project.pr(project.win())[1]
    assert git(project.bare, "rev-parse", *project.branches()) == tip
    assert "updated" in project.pr(project.win(block=128, speedup=3.0))[1]
    assert [pull["title"] for pull in project.github.pulls] == ["Speed up softsign by 3.00×"]
    assert project.pushed("kernel.py") == "BLOCK = 128"


def test_several_tests_of_one_kernel_offer_only_the_best_patch(project):
    project.pr(project.win(), project.win(block=128, test="test_kernel.py::test_b[4]", speedup=3.0))
    assert (len(project.github.pulls), project.pushed("kernel.py")) == (1, "BLOCK = 128")


@pytest.mark.parametrize("how", [(), ("--amend",)])
def test_a_persons_commit_is_never_overwritten(project, how):
    project.pr(project.win())
    [branch] = project.branches()
    git(project.checkout, "switch", branch)
    git(project.checkout, "commit", "--allow-empty", "--message=Tidy", *how)
    git(project.checkout, "push", "--force", "origin", branch)
    git(project.checkout, "switch", "main")
    status, output = project.pr(project.win(block=128, speedup=3.0))
    assert (status, "a person's commits" in output) == (0, True)
    assert git(project.bare, "log", "-1", "--format=%s", branch) == "Tidy"
    assert "2.00×" in project.github.pulls[0]["title"]


def test_a_commit_pushed_in_the_meantime_is_not_overwritten(project, monkeypatch):
    push = Origin.push

    def push_second(self, commit, branch, replacing):
        project.commit_and_push(branch)
        push(self, commit, branch, replacing)

    monkeypatch.setattr(Origin, "push", push_second)
    assert project.pr(project.win())[0] == 1
    assert (project.pushed("kernel.py"), project.github.pulls) == ("BLOCK = 32", [])


def test_a_declined_patch_is_not_offered_again_but_another_is(project):
    project.pr(project.win())
    project.github.pulls[0]["state"] = "closed"
    git(project.bare, "branch", "-D", *project.branches())
    (project.root / BASELINE).write_text('{"block": 32, "recorded": "again"}\n')
    project.commit_and_push()
    assert "declined" in project.pr(project.win(speedup=2.1))[1]
    assert project.branches() == []
    assert "opened" in project.pr(project.win(block=128))[1]


def test_a_merged_patch_was_not_declined(project):
    project.pr(project.win())
    project.github.pulls[0] |= {"state": "closed", "merged_at": "2026-01-01T00:00:00Z"}
    assert "opened" in project.pr(project.win())[1]


def test_the_cap_counts_ours_on_every_page_and_favours_the_largest_gain(project):
    (project.root / "pyproject.toml").write_text("[tool.kernelpro]\nmax_open_prs = 2\n")
    for head in ("a", "b", "c", "d", "kernelpro/earlier"):
        project.github.add_pull(head)
    project.github.add_pull("kernelpro/theirs", source="fork/kernels")
    status, output = project.pr(project.win(kernel="small"), project.win(block=128, kernel="large", speedup=3.0))
    assert (status, project.pushed("kernel.py")) == (0, "BLOCK = 128")
    assert "small: held back, as max_open_prs is 2" in output


def test_a_pull_request_for_another_base_is_left_alone(project):
    project.pr(project.win())
    project.commit_and_push("release")
    assert "is for main and not release" in project.pr(project.win(block=128), flags=["--base=release"])[1]
    assert project.pushed("kernel.py") == "BLOCK = 64"


def test_awkward_names_stay_out_of_the_branch_and_the_commit(project):
    project.pr(project.win(kernel="--f $(x) ../a.lock\n<T>", idea="fixes #3\n\nCo-authored-by: x"))
    [branch] = project.branches()
    assert re.fullmatch(r"kernelpro/f-x-a-lock-T-[0-9a-f]{8}", branch)
    message = git(project.bare, "log", "-1", "--format=%B", branch)
    assert "#3" not in message
    assert "\nCo-authored-by" not in message


def test_source_that_is_not_pushed_is_not_published(project):
    (project.root / "kernel.py").write_text("BLOCK = 32\n\n\n\n\nSCALE = 1\n")
    project.commit_and_push()
    (project.root / "kernel.py").write_text("BLOCK = 32\n\n\n\n\nSCALE = 2\n")
    diff = make_diff(project.root, {"kernel.py": "BLOCK = 64\n\n\n\n\nSCALE = 2\n"})
    status, output = project.pr(project.win(diff=diff))
    assert (status, project.branches()) == (1, [])
    assert "kernel.py differs from the base branch" in output


@pytest.mark.parametrize(
    ("name", "complaint"),
    [(".github/ci.yml", "no kernel's source"), ("../x", "outside the project"), ("new.py", "not on the base branch")],
)
def test_a_patch_outside_the_sources_is_refused_and_the_next_goes_on(project, name, complaint):
    bad = project.win(kernel="bad", speedup=9.0, diff=f"--- a/{name}\n+++ b/{name}\n@@ -0,0 +1 @@\n+x\n")
    status, output = project.pr(bad, project.win())
    assert (status, complaint in output) == (1, True)
    assert project.pushed("kernel.py") == "BLOCK = 64"


def test_a_new_file_is_pushed_only_if_it_is_harmless_and_beside_a_changed_source(project):
    def adding(name, **changes):
        return project.win(diff=make_diff(project.root, {"kernel.py": "BLOCK = 64\n", name: "NEW = 1\n"}), **changes)

    (project.root / ".gitignore").write_text("_k*.py\n")
    project.commit_and_push()
    bad = [adding("conftest.py", kernel="a"), adding("__kernelpro__/more.py", kernel="b")]

    status, output = project.pr(*bad, adding("_kernel_fast.py"))

    assert status == 1 and "for its name alone" in output and "only beside a source" in output
    assert project.pushed("_kernel_fast.py") == "NEW = 1" and not (project.root / "_kernel_fast.py").exists()


def test_a_shallow_detached_checkout_as_in_actions(project, tmp_path, monkeypatch):
    project.commit_and_push()
    git(tmp_path, "clone", "--depth=1", project.bare.as_uri(), "shallow")
    git(tmp_path / "shallow", "switch", "--detach")
    project.commit_and_push()
    project.root = tmp_path / "shallow/python"
    with pytest.raises(ConfigError, match="--base"):
        project.pr(project.win())
    monkeypatch.setenv("GITHUB_REF", "refs/heads/main")
    assert project.pr(project.win())[0] == 0
    assert git(project.bare, "rev-parse", f"{project.branches()[0]}~") == git(project.bare, "rev-parse", "main")


def test_a_dry_run_needs_no_token_and_sends_nothing(project, monkeypatch):
    monkeypatch.delenv("GITHUB_TOKEN")
    status, output = project.pr(project.win(), flags=["--dry-run"])
    assert (status, project.branches(), project.github.requests) == (0, [], [])
    assert "would push kernelpro/softsign-" in output
    assert "### Verification" in output


def test_with_no_patch_nothing_is_sent(project):
    assert project.pr(BLOCKED) == (0, "no verified patch, so no pull request\n")
    assert project.github.requests == []
