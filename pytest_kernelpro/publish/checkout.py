"""Other commits in temporary worktrees, so that the user's checkout, index and branch never change."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.storage import scratch_folder

if TYPE_CHECKING:
    import git


def open_repository(root: Path) -> "git.Repo":
    try:
        import git
    except ImportError:
        raise ConfigError("this needs the program git, which was not found") from None
    try:
        return git.Repo(root, search_parent_directories=True)
    except git.GitError:
        raise ConfigError(f"{root} is not in a git repository") from None


def resolve_commit(root: Path, ref: str) -> str:
    with open_repository(root) as repository:
        commit = repository.git.rev_parse(
            "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}", with_exceptions=False
        )
    if not commit:
        raise ConfigError(f"git knows no commit '{ref}'. A shallow CI checkout has to fetch it first")
    return str(commit)


@contextmanager
def _outside_any_hook() -> Iterator[None]:
    """In a git hook these point at the user's index and branch, which a worktree's commands would then write to."""
    hidden = {name: os.environ.pop(name) for name in ("GIT_INDEX_FILE", "GIT_DIR") if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def checked_out(root: Path, ref: str) -> Iterator[Path]:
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
        try:
            yield worktree / root.resolve().relative_to(Path(str(repository.working_tree_dir)).resolve())
        finally:
            repository.git.worktree("remove", "--force", str(worktree))
