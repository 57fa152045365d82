"""Where pytest would find its root, the settings and the report for a command line, without running anything."""

import contextlib
import io
import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_kernelpro import settings as configuration
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.settings import Settings


@dataclass(frozen=True)
class ProjectPlace:
    root: Path
    ini_file: Path | None
    cwd: Path
    # The files, folders and ids that were named.
    tests: tuple[str, ...]
    settings: Settings
    report_folder: Path


class _Found(Exception):
    pass


class _StopEarly:
    """A pytest plugin. A conftest may need the GPU, so none is imported."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, Any, Any]:
        raise _Found(early_config)
        yield


def project_place(arguments: Sequence[str]) -> ProjectPlace:
    try:
        with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
            pytest.main(list(arguments), [_StopEarly()])
    except _Found as found:
        config: pytest.Config = found.args[0]
    else:
        raise ConfigError(f"pytest did not start: {said.getvalue().strip()}")
    options, cwd, root = config.known_args_namespace, Path.cwd().resolve(), config.rootpath.resolve()
    tests = tuple(map(str, options.file_or_dir))
    settings = configuration.from_project(root, [cwd / each.partition("::")[0] for each in tests or ["."]])
    typed = getattr(options, "kernelpro_report", None)
    folder = cwd / os.path.expanduser(typed) if typed else root / settings.report  # noqa: PTH111
    return ProjectPlace(root, config.inipath and config.inipath.resolve(), cwd, tests, settings, folder)
