"""Other commits in temporary worktrees, so that the user's checkout, index and branch never change."""

import configparser
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.storage import scratch_folder
from pytest_kernelpro.wording import exception_line

if TYPE_CHECKING:
    import git


def open_repository(root: Path) -> "git.Repo":
    try:
        import git
    except ImportError:
        raise ConfigError("this needs the program git, which was not found") from None
    try:
        return git.Repo(root, search_parent_directories=True)
    except (git.InvalidGitRepositoryError, git.NoSuchPathError):
        raise ConfigError(f"{root} is not in a git repository") from None
    except (git.GitError, OSError, configparser.Error) as error:
        raise ConfigError(f"the git repository of {root} cannot be opened: {exception_line(error)}") from None


def _git(folder: Path, *arguments: str, **environment: str) -> str:
    """Its output. A failure with no complaint, which is how git says "no such thing", gives none."""
    import git

    status, output, complaint = git.Git(folder).execute(
        ["git", "-c", "core.hooksPath=/dev/null", *arguments],
        with_extended_output=True,
        with_exceptions=False,
        as_process=False,
        stdout_as_string=True,
        env=environment,
    )
    if status and complaint:
        raise ConfigError(f"git {arguments[0]} failed in {folder}: {' '.join(complaint.split())}")
    return "" if status else str(output)


def is_ignored(top: Path, path: Path) -> bool:
    real = path.parent.resolve() / path.name
    return real.is_relative_to(top) and bool(_git(top, "check-ignore", "--", str(real)))


def _commit_named(folder: Path, ref: str) -> str:
    return _git(folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")


def resolve_commit(root: Path, ref: str) -> str:
    """A branch may exist only as a remote's, as in a CI checkout."""
    open_repository(root).close()
    if commit := _commit_named(root, ref) or _commit_named(root, f"refs/remotes/origin/{ref}"):
        return commit
    found = {name: _commit_named(root, f"refs/remotes/{name}/{ref}") for name in _git(root, "remote").split()}
    commits = {f"{name}/{ref}": commit for name, commit in found.items() if commit}
    if len(set(commits.values())) > 1:
        raise ConfigError(f"'{ref}' may be {' or '.join(commits)}; name one of them")
    if commits:
        return commits.popitem()[1]
    if _git(root, "rev-parse", "--is-shallow-repository") == "true":
        raise ConfigError(
            f"git knows no commit '{ref}' in this shallow clone. "
            "Fetch it; in GitHub Actions, check out with fetch-depth: 0"
        )
    raise ConfigError(f"git knows no commit '{ref}', here or on a remote. Correct the name, or fetch it")


def _fill_submodules(top: Path, commit: str, tree: Path) -> None:
    """From the submodules of the checkout at `top`, so that nothing is fetched. One that is empty there stays so."""
    listed = (entry.partition("\t") for entry in _git(top, "ls-tree", "-r", "-z", commit).split("\0"))
    for own_commit, name in ((words.split()[2], name) for words, _, name in listed if words.startswith("160000")):
        # Git keeps the repository of a submodule that has been moved or removed since.
        kept = top / _git(top, "rev-parse", "--git-path", f"modules/{name}")
        source = top / name if (top / name / ".git").exists() else kept
        if not source.is_dir():
            continue
        place = {"GIT_DIR": str(kept if source == kept else source / ".git"), "GIT_WORK_TREE": str(tree / name)}
        if not _git(tree, "rev-parse", "--verify", "--quiet", f"{own_commit}^{{commit}}", **place):
            raise ConfigError(f"the submodule {name} lacks the commit {own_commit}; fetch it there")
        with scratch_folder() as scratch:
            for command in (["read-tree", own_commit], ["checkout-index", "--all"]):
                _git(tree / name, *command, GIT_INDEX_FILE=str(scratch / "index"), **place)
        if source != kept:
            _fill_submodules(source, own_commit, tree / name)


@contextmanager
def _outside_any_hook() -> Iterator[None]:
    """In a git hook these point at the user's index and branch, which a worktree's commands would then write to."""
    hidden = {name: os.environ.pop(name) for name in ("GIT_INDEX_FILE", "GIT_DIR") if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def checked_out(root: Path, ref: str, *, submodules: bool = False) -> Iterator[Path]:
    """The folder that stands for `root` at that commit."""
    commit = resolve_commit(root, ref)
    with (
        _outside_any_hook(),
        open_repository(root) as repository,
        scratch_folder() as scratch,
    ):
        worktree = scratch / "worktree"
        status, _, complaint = repository.git(c="core.hooksPath=/dev/null").worktree(
            "add", "--detach", str(worktree), commit, with_extended_output=True, with_exceptions=False
        )
        if status:
            raise ConfigError(f"git could not check out '{ref}' in a temporary worktree: {complaint}")
        top = Path(str(repository.working_tree_dir)).resolve()
        try:
            if submodules:
                _fill_submodules(top, commit, worktree)
            yield worktree / root.resolve().relative_to(top)
        finally:
            repository.git.worktree("remove", "--force", str(worktree))
