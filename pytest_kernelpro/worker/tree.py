"""A worker's private copy of the project, so that no patch or build ever touches the user's files."""

import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from pytest_kernelpro.errors import NotChecked, PatchError

MAX_FILES = 100_000
# Larger files are data, and are linked. Libraries are copied whatever their size, as a build may write them.
_LINK_ABOVE_BYTES = 8 << 20
_LEFT_OUT = {".git", ".hg", ".svn", "__pycache__", "node_modules", ".tox", ".nox", "site-packages", ".benchmarks"}
_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


def _is_secret(name: str) -> bool:
    return name in (".env", ".netrc", ".pypirc", ".git-credentials") or name.startswith(".env.")


def project_folders(root: Path, leave_out: Sequence[Path] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Each with its files, among which a link to a folder counts."""
    for folder, subfolders, files in os.walk(root):
        here = Path(folder)
        links = [name for name in subfolders if (here / name).is_symlink()]
        subfolders[:] = [name for name in subfolders if name not in links and _belongs(here / name, leave_out)]
        yield here, [*files, *links]


def copy_project(root: Path, target: Path, leave_out: Sequence[Path]) -> None:
    count = 0
    for here, files in project_folders(root, leave_out):
        there = target / here.relative_to(root)
        there.mkdir(parents=True, exist_ok=True)
        count += len(files)
        if count > MAX_FILES:
            raise NotChecked(f"{root} holds over {MAX_FILES:,} files; narrow pytest's rootdir to the project")
        for name in files:
            if name not in _LEFT_OUT and not _is_secret(name):
                _copy_file(root, here / name, target, there / name)


def _belongs(folder: Path, leave_out: Sequence[Path]) -> bool:
    is_environment = any(os.path.lexists(folder / sign) for sign in _ENVIRONMENT_SIGNS)
    return folder.name not in _LEFT_OUT and folder not in leave_out and not is_environment


def _copy_file(root: Path, source: Path, tree: Path, target: Path) -> None:
    try:
        real = source.resolve()
        if source.is_symlink():
            target.symlink_to(tree / real.relative_to(root) if real.is_relative_to(root) else real)
        elif source.stat().st_size > _LINK_ABOVE_BYTES and ".so" not in source.suffixes:
            target.symlink_to(real)
        elif source.is_file():
            shutil.copy2(source, target)
            target.chmod(source.stat().st_mode | 0o200)
    except (FileNotFoundError, PermissionError):  # gone meanwhile, or not ours to read; the test will say if it matters
        pass


def write_into(tree: Path, name: str, content: bytes) -> None:
    """Replace a file of a copy, and never what a link there points at."""
    if not (tree / name).parent.resolve().is_relative_to(tree):
        raise PatchError(f"{name} lies behind a link that leaves the project")
    path = tree / name
    # The new text can have the size of the old, and then a .pyc is told from it only by the second.
    written = max(time.time(), int(path.lstat().st_mtime) + 1 if os.path.lexists(path) else 0)
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    os.utime(path, (written, written))


def forget_modules_of(tree: Path) -> None:
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{tree}/"):
            del sys.modules[name]
    linecache.clearcache()


class Redirect(importlib.abc.MetaPathFinder):
    """An editable install points at the real project. This sends such imports to the copy."""

    def __init__(self, root: Path, tree: Path) -> None:
        self._root, self._tree = root, tree

    def moved(self, path: str) -> str:
        real = Path(path).resolve()
        copy = self._tree / real.relative_to(self._root) if real.is_relative_to(self._root) else None
        return str(copy) if copy and not real.is_relative_to(self._tree) and copy.exists() else path

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] == __name__.partition(".")[0]:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or not spec.has_location or not spec.origin or (copy := self.moved(spec.origin)) == spec.origin:
            return spec
        folders = spec.submodule_search_locations
        return importlib.util.spec_from_file_location(
            name, copy, submodule_search_locations=folders and list(map(self.moved, folders))
        )
