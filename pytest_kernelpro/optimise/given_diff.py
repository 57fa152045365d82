"""The file of --kernelpro-candidate, whose paths may be spelt as the user's tools wrote them."""

import os
from collections.abc import Sequence
from pathlib import Path

from pytest_kernelpro.errors import PatchError
from pytest_kernelpro.patch import Change, apply_changes, changes_in, is_baseline, make_diff, read_diff


def read_given(root: Path, cwd: Path, file: str) -> str:
    """As one diff from the root. Baselines are left out, since the verifier records them afresh."""
    root = root.resolve()
    changes = [change for change in changes_in(read_diff(cwd / file)) if not is_baseline(change.new)]
    # Git writes paths from the top of the repository, and `git diff --no-index` from that of the file system.
    readings = [_names(changes, start, root) for start in (root, cwd, *root.parents)]
    names = max(readings, key=lambda names: sum(map(bool, names)))
    named = [(name or _refuse(change, root), change) for name, change in zip(names, changes, strict=True)]
    if diff := make_diff(root, apply_changes(root, named)):
        return diff
    raise PatchError("the diff changes no source")


def _names(changes: Sequence[Change], start: Path, root: Path) -> list[str]:
    """A later commit of a series may change a file that an earlier one adds."""
    added = {change.new: _name(change, start, root) for change in changes if not change.old}
    return [added.get(change.new) or _name(change, start, root) for change in changes]


def _spellings(change: Change) -> Sequence[str]:
    """Of two files that were compared, the first is the one to change, unless it is a backup such as k.py.orig."""
    if not change.old:
        return [change.new]
    old, new = Path(change.old).name, Path(change.new).name
    names = [change.new, change.old] if old != new and old.startswith(new) else [change.old, change.new]
    inner = {name.partition("/")[2] for name in names}  # `diff -ru before after` puts a folder in front of each
    return [*names, *inner] if len(inner) == 1 and change.old != change.new else names


def _name(change: Change, start: Path, root: Path) -> str:
    """From the root; empty if the project has no such file, or no such folder for a new one."""
    for spelling in _spellings(change):
        written = Path(os.path.normpath(start / spelling))
        for path in (written, Path(os.path.realpath(written.parent), written.name)):
            is_there = os.path.isfile(path) if change.old else os.path.isdir(path.parent)  # noqa: PTH112, PTH113
            if is_there and path.is_relative_to(root):
                return path.relative_to(root).as_posix()
    return ""


def _refuse(change: Change, root: Path) -> str:
    if not change.old:
        raise PatchError(f"the diff adds {change.new}, whose folder is not in {root}")
    if change.old == change.new:
        raise PatchError(f"the diff changes {change.new}, which is not a file in {root}")
    raise PatchError(f"the diff compares {change.old} with {change.new}, and neither is a file in {root}")
