"""Finding and checking out the commit of --kernelpro-against, in repositories as CI leaves them."""

import subprocess

import pytest

from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.publish.checkout import checked_out, resolve_commit

OPTIONS = ["user.name=a", "user.email=a@b.invalid", "commit.gpgsign=false", "protocol.file.allow=always"]


def git(folder, *arguments):
    options = [word for option in OPTIONS for word in ("-c", option)]
    return subprocess.check_output(["git", *options, *arguments], cwd=folder, text=True).strip()


def commit(folder, text):
    if not folder.exists():
        git(folder.parent, "init", "--initial-branch=main", folder)
    (folder / "file").write_text(text)
    git(folder, "add", ".")
    git(folder, "commit", "-m", text)
    return git(folder, "rev-parse", "HEAD")


def test_a_branch_may_be_only_a_remotes(tmp_path):
    first, second = commit(tmp_path / "origin", "1"), commit(tmp_path / "origin", "2")
    git(tmp_path, "clone", "origin", clone := tmp_path / "clone")
    git(clone, "checkout", "--detach", first)
    git(clone, "branch", "--delete", "--force", "main")
    assert (resolve_commit(clone, "main"), resolve_commit(clone, "main~1")) == (second, first)

    git(clone, "remote", "rename", "origin", "upstream")
    assert resolve_commit(clone, "main") == second
    git(clone, "remote", "add", "fork", "../origin")
    git(clone, "update-ref", "refs/remotes/fork/main", first)
    with pytest.raises(ConfigError, match="fork/main or upstream/main"):
        resolve_commit(clone, "main")
    git(clone, "branch", "main", first)
    assert resolve_commit(clone, "main") == first


def test_each_failure_has_its_own_cause(tmp_path, monkeypatch):
    commit(origin := tmp_path / "origin", "1"), commit(origin, "2")
    git(tmp_path, "clone", "--depth=1", origin.as_uri(), "shallow")
    with pytest.raises(ConfigError, match=r"shallow clone.*fetch-depth: 0"):
        resolve_commit(tmp_path / "shallow", "main~1")
    with pytest.raises(ConfigError, match="'mian', here or on a remote"):
        resolve_commit(origin, "mian")

    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "none"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    with pytest.raises(ConfigError, match=r"dubious ownership.*safe\.directory"):
        resolve_commit(origin, "main")


def test_the_other_tree_has_its_own_submodules_with_no_fetch(tmp_path):
    inner, library, top = (tmp_path / name for name in ("inner", "library", "top"))
    for folder, holder in ((inner, library), (library, top)):
        commit(folder, f"old {folder.name}"), commit(holder, "start")
        git(holder, "submodule", "add", folder, f"third party/{folder.name}")
    git(top, "submodule", "update", "--init", "--recursive")
    commit(top, "old top")
    commit(held := top / "third party/library", "new library"), commit(top, "new top")
    for folder in (inner, library):
        folder.rename(folder.with_suffix(".gone"))

    with checked_out(top, "HEAD~", submodules=True) as tree:
        assert [path.read_text() for path in sorted(tree.rglob("file"))] == ["old top", "old library", "old inner"]
    assert (held / "file").read_text() == "new library" and not git(top, "status", "--porcelain")

    git(top, "rm", "-r", "--force", held)
    with checked_out(top, "HEAD", submodules=True) as tree:
        assert (tree / "third party/library/file").read_text() == "new library"
    git(top, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},third party/library")
    git(top, "commit", "-m", "A commit that was never fetched")
    with pytest.raises(ConfigError, match="library lacks the commit 1111"), checked_out(top, "HEAD", submodules=True):
        pass
    assert len(git(top, "worktree", "list").splitlines()) == 1
