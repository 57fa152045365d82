"""The settings and workflows that fit a project."""

import fnmatch
import importlib.metadata
import json
import os
import sys
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
from packaging.version import Version

from pytest_kernelpro import settings as configuration
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.publish.checkout import is_ignored, open_repository
from pytest_kernelpro.scaffold import own_wheel
from pytest_kernelpro.scaffold.additions import Addition
from pytest_kernelpro.worker.tree import project_folders

_ACTION = ".github/actions/kernelpro"
_DEFAULT_TARGET = "sm_90"
_HIDDEN_REPORT = ".reports/kernelpro"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    # Actions has its own use for double braces.
    variable_start_string="<{",
    variable_end_string="}>",
    block_start_string="<%",
    block_end_string="%>",
    comment_start_string="<#",
    comment_end_string="#>",
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)


def _quoted(text: str) -> str:
    if "${{" in text or not text.isprintable():
        raise ConfigError(f"{text!r} cannot stand in a workflow as plain text")
    return json.dumps(text, ensure_ascii=False)


_TEMPLATES.filters["quoted"] = _quoted


@dataclass(frozen=True)
class Wishes:
    targets: Sequence[str] = ()
    # None leaves it to whether any test is marked.
    all: bool | None = None
    package: str = ""
    gpu_runner: str = ""
    enterprise_server: bool = False


class Plan:
    """All is worked out before anything is written. `root` is pytest's root folder."""

    def __init__(self, root: Path, wishes: Wishes) -> None:
        self._root, self._wishes = root.resolve(), wishes
        with open_repository(root) as repository:
            self._top = Path(repository.working_tree_dir or root).resolve()
        self._settings = configuration.from_project(self._root)
        self._file = self._root / "pyproject.toml"
        self._old = self._file.read_bytes() if self._file.is_file() else b""
        self.notes: list[str] = []
        self.additions = list(self._settings_table())
        targets = configuration.with_flags(self._settings, {"target": list(wishes.targets) or None}).target
        self.gate_flags = [f"--kernelpro-target={target}" for target in targets or [_DEFAULT_TARGET]]
        if not (self.additions or self._settings.all) and self._wants_all:
            self.gate_flags.append("--kernelpro-all")
        self.additions += [*self._ignored_report(), *self._workflows()]
        for addition in self.additions:
            if is_ignored(self._top, addition.path):
                self.notes.append(f"git ignores {os.path.relpath(addition.path)}; add it with `git add --force`")

    @property
    def _wants_all(self) -> bool:
        if self._wishes.all is not None:
            return self._wishes.all
        patterns = ("test_*.py", "*_test.py", "conftest.py")
        for folder, names in project_folders(self._root):
            tests = (folder / name for name in names if any(fnmatch.fnmatch(name, each) for each in patterns))
            if any(os.access(test, os.R_OK) and b"kernelpro" in test.read_bytes() for test in tests):
                return False
        return True

    def _settings_table(self) -> Iterator[Addition]:
        if found := configuration.nearest_file(self._root):
            self.notes.append(f"{os.path.relpath(found)} has [tool.kernelpro] already")
            return
        if not self._file.exists() and (self._root / "setup.py").exists():
            self.notes.append("no settings were written, since a pyproject.toml would change how pip runs setup.py")
            return
        report = _HIDDEN_REPORT if self._takes_any_folder_for_a_package else self._settings.report
        table = self._render("settings.toml", all=self._wants_all, report=report)
        addition = Addition(self._file, table, appends=True)
        try:
            _document(self._old + addition.after(self._old))
        except tomllib.TOMLDecodeError:  # such as after `tool = {...}`
            self.notes.append("no settings were written, since pyproject.toml cannot take [tool.kernelpro] at its end")
        else:
            self._settings = replace(self._settings, report=report)
            yield addition

    @property
    def _takes_any_folder_for_a_package(self) -> bool:
        """With no src/, setuptools may, and `pip install` then stops at reports/."""
        document = _document(self._old)
        backend = str(document.get("build-system", {}).get("build-backend", "setuptools"))
        return "project" in document and backend.startswith("setuptools") and not (self._root / "src").is_dir()

    def _ignored_report(self) -> Iterator[Addition]:
        report = Path(os.path.normpath(self._root / self._settings.report))
        if self._root in report.parents and not is_ignored(self._top, report / "results.json"):
            line = f"/{report.relative_to(self._root).as_posix()}/\n"
            yield Addition(self._root / ".gitignore", os.fsencode(line), appends=True)

    def _workflows(self) -> Iterator[Addition]:
        wishes = self._wishes
        names = ["kernel-gate.yml", *(["kernel-search.yml"] if wishes.gpu_runner else [])]
        paths = {name: self._top / ".github/workflows" / name for name in names}
        values = {
            "package": self._checked(wishes.package) if wishes.package else f"./{_ACTION}/{own_wheel.NAME}",
            "python": "{}.{}".format(*sys.version_info),
            "root": self._root.relative_to(self._top).as_posix(),
            "requirements": " ".join([*self._requirements(), _pinned("torch")]),
            "pins": _pinned("triton"),
            "gate_flags": self.gate_flags,
            "has_submodules": (self._top / ".gitmodules").is_file(),
            "gpu_runner": wishes.gpu_runner,
            "enterprise_server": wishes.enterprise_server,
        }
        for name, path in (paths | {"action.yml": self._top / _ACTION / "action.yml"}).items():
            yield Addition(path, self._render(name, **values))
        if not wishes.package:
            yield Addition(self._top / _ACTION / own_wheel.NAME, own_wheel.pack())

    def _checked(self, package: str) -> str:
        """A path is given from here, and used from the top of the repository."""
        path = Path(package).resolve() if os.path.exists(package) else None  # noqa: PTH110  a URL may be overlong
        if path is None:
            return package
        if not path.is_relative_to(self._top):
            raise ConfigError(f"--package: CI will not have {path}. Leave it out, and a wheel is put into {_ACTION}")
        parts = path.relative_to(self._top).parts
        if path.is_dir() and not any(part.startswith(".") for part in parts):
            raise ConfigError(
                f"--package: pip and pytest would take {package} for a part of your project. "
                f"Leave it out, and a wheel is put into {_ACTION}"
            )
        return "/".join((".", *parts))

    def _requirements(self) -> Iterator[str]:
        document = _document(self._old)
        if {"project", "build-system"} & document.keys() or (self._root / "setup.py").is_file():
            yield "--editable ."
        if (self._root / "requirements.txt").is_file():
            yield "--requirement requirements.txt"

    def _render(self, name: str, **values: object) -> bytes:
        return _TEMPLATES.get_template(f"{name}.j2").render(values).encode()


def _document(content: bytes) -> dict[str, Any]:
    return tomllib.loads(content.decode("utf-8-sig"))


def _pinned(name: str) -> str:
    """To the installed release, unless that is none that an index would have."""
    try:
        version = Version(importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return name
    return name if version.is_prerelease else f"{name}=={version.public}"
