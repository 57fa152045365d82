"""Commits and branches on `origin`, made in a temporary worktree. No hook and no patched code runs."""

import os
from pathlib import Path, PurePosixPath

from pytest_kernelpro.errors import ConfigError, PatchError
from pytest_kernelpro.patch import added_paths, apply_diff, changed_paths, check_paths, is_baseline, read_source
from pytest_kernelpro.publish.checkout import checked_out, open_repository
from pytest_kernelpro.publish.failures import PublishError
from pytest_kernelpro.report.redaction import redact

# A commit by anybody else, or amended or rebased by them, is a person's work.
_NAME, _EMAIL = "kernelpro", "kernelpro@noreply.invalid"
_ENVIRONMENT = {
    "GIT_AUTHOR_NAME": _NAME,
    "GIT_AUTHOR_EMAIL": _EMAIL,
    "GIT_COMMITTER_NAME": _NAME,
    "GIT_COMMITTER_EMAIL": _EMAIL,
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_LITERAL_PATHSPECS": "1",
}
# The helper reads the token from its own environment, so it is in no command line, URL or file.
_CREDENTIAL_HELPER = '!f() { echo username=x-access-token; echo "password=$GITHUB_TOKEN"; }; f'
_TIMEOUT_S = 300


class Origin:
    def __init__(self, root: Path, server: str | None = None) -> None:
        """Git may show GITHUB_TOKEN to `server`."""
        self._root = root
        with open_repository(root) as repository:
            self._git = repository.git
            if server and "origin" not in repository.remotes:
                raise ConfigError("this repository has no remote named origin. Add it with `git remote add origin URL`")
        self._options = ["core.hooksPath=/dev/null", "gc.auto=0", "maintenance.auto=false"]
        if server:  # the empty value drops the user's helpers, which would store the token
            self._options += [f"credential.{server}.helper=", f"credential.{server}.helper={_CREDENTIAL_HELPER}"]

    def _run(self, *arguments: str, folder: Path | None = None, remedy: str = "") -> str:
        options = [word for option in self._options for word in ("-c", option)]
        status, output, complaint = self._git.execute(
            ["git", "-C", str(folder or self._root), *options, *arguments],
            with_extended_output=True,
            with_exceptions=False,
            as_process=False,
            stdout_as_string=True,
            kill_after_timeout=_TIMEOUT_S,
            env=_ENVIRONMENT,
        )
        if status:
            raise PublishError(f"git {arguments[0]} failed: {' '.join(redact(complaint).split())} {remedy}".strip())
        return str(output)

    def current_branch(self) -> str:
        """Actions checks a pull request out with no branch, and names it in the environment."""
        if branch := self._run("branch", "--show-current") or os.environ.get("GITHUB_HEAD_REF"):
            return branch
        if (ref := os.environ.get("GITHUB_REF", "")).startswith("refs/heads/"):
            return ref.removeprefix("refs/heads/")
        raise ConfigError("no branch is checked out. Name the one to merge into with `kernelpro pr --base BRANCH`")

    def fetch(self, branch: str) -> str | None:
        """The commit at the tip of origin's branch. It is fetched by its hash, so none of the user's refs moves."""
        ref, remedy = f"refs/heads/{branch}", "Check origin's address and credentials"
        listed = [line.split("\t") for line in self._run("ls-remote", "origin", ref, remedy=remedy).splitlines()]
        commit = next((commit for commit, name in listed if name == ref), None)
        if commit:
            quietly = ("--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
            self._run("fetch", *quietly, "origin", commit, remedy=remedy)
        return commit

    def is_ours(self, commit: str) -> bool:
        return self._describe(commit, "%ae %ce") == f"{_EMAIL} {_EMAIL}"

    def are_alike(self, commit: str, other: str) -> bool:
        return self._describe(commit, "%T %P") == self._describe(other, "%T %P")

    def _describe(self, commit: str, layout: str) -> str:
        return self._run("log", "-1", "--no-show-signature", f"--format={layout}", commit, "--")

    def commit(self, parent: str, diff: str, message: str) -> str:
        """A commit that no branch points to yet."""
        try:
            with checked_out(self._root, parent) as folder:
                for name, text in self._patched_files(folder, diff).items():
                    (folder / name).write_bytes(text.encode(errors="surrogateescape"))
                    self._run("add", "--force", "--", name, folder=folder)
                tree = self._run("write-tree", folder=folder)
        except PatchError as error:
            raise PublishError(f"the patch does not apply: {error}. Run the search again") from None
        return self._run("commit-tree", "--no-gpg-sign", "-p", parent, "-m", message, tree)

    def _patched_files(self, folder: Path, diff: str) -> dict[str, str]:
        """results.json comes from a job that ran candidates, so its diff is not trusted to stay among the sources."""
        names, added = changed_paths(diff), added_paths(diff)
        for name in names:
            path = folder / name
            if {".git", ".github", ".gitea"} & set(PurePosixPath(name.lower()).parts):
                raise PublishError(f"the patch changes {name}, which is no kernel's source")
            if path.resolve() != folder.resolve() / name:
                raise PublishError(f"the patch changes {name} through a symbolic link. Name the real file in sources=")
            if name not in added and not path.is_file():
                raise PublishError(
                    f"{name} is not on the base branch. Commit and push it, or give pytest's root folder with --root"
                )
        files = apply_diff(folder, diff)
        sources = [name for name in names if name not in added and not is_baseline(name)]
        check_paths(folder, [*sources, *added], sources)
        for name in sources:
            measured = read_source(self._root / name) if (self._root / name).is_file() else None
            if measured not in (read_source(folder / name), files[name]):
                raise PublishError(
                    f"{name} differs from the base branch, so the pull request would not be the code that was "
                    "verified. Push your changes, or pull and run the search again"
                )
        return files

    def push(self, commit: str, branch: str, replacing: str | None) -> None:
        """Fails if anybody has pushed since `replacing` was fetched."""
        ref = f"refs/heads/{branch}"
        self._run(
            "push",
            f"--force-with-lease={ref}:{replacing or ''}",
            "--no-follow-tags",
            "--recurse-submodules=no",
            "origin",
            f"{commit}:{ref}",
            remedy="Pushing needs `contents: write`, which a fork's token never has. If the branch moved, run again",
        )
