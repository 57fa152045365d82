"""Reading the settings, and putting the plugin's parts in place."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_kernelpro import settings as configuration
from pytest_kernelpro.diagnose.rulebook import Rulebook
from pytest_kernelpro.errors import ConfigError, PatchError
from pytest_kernelpro.heavy_import import without_collections
from pytest_kernelpro.hooks import debug_log
from pytest_kernelpro.hooks.time_limits import TimeLimits
from pytest_kernelpro.keys import TARGET_VARIABLE, WORKER_REPORT_FOLDER
from pytest_kernelpro.optimise.given_diff import read_given
from pytest_kernelpro.own_work import own_work
from pytest_kernelpro.patch import changed_paths
from pytest_kernelpro.publish.actions import for_this_log
from pytest_kernelpro.report import files
from pytest_kernelpro.settings import Settings

# pytest's options that only list something.
_RUNS_NO_TEST = ("help", "version", "collectonly", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")


def start(config: pytest.Config, options: Any, *, gate_only: bool) -> None:
    with own_work():
        _start(config, options, gate_only=gate_only)


def _start(config: pytest.Config, options: Any, *, gate_only: bool) -> None:
    root, cwd = config.rootpath, config.invocation_params.dir
    try:
        if not gate_only and not any(getattr(options, name, None) for name in _RUNS_NO_TEST):
            _withdraw_report(root, cwd, options)
        settings = configuration.from_project(root, _places(options, cwd))
        if gate_only:
            target, report = tuple(os.environ.get(TARGET_VARIABLE, "").split()), WORKER_REPORT_FOLDER
            settings = dataclasses.replace(settings, update=True, strict=False, target=target, report=report)
        else:
            settings = _with_flags(settings, options, cwd)
        if settings.debug:
            config.add_cleanup(debug_log.start(cwd / settings.debug))
        rules = Rulebook([root / folder for folder in settings.rules], settings.ignore, settings.select)
        _check_references(settings, rules, root)
        given_paths = _given_paths(settings.candidate, root, cwd) if settings.candidate else []
    except ConfigError as error:
        raise pytest.UsageError(for_this_log(f"kernelpro: {error}")) from None
    if settings.target:  # so that a machine with a GPU gives the same verdict as one without
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    # It imports PyTorch while this process does. The controller of xdist runs no test.
    if settings.candidate and not settings.target and not getattr(options, "numprocesses", None):
        from pytest_kernelpro.worker.warm_parent import warm_parent

        warm_parent()

    with without_collections():
        from pytest_kernelpro.check.environment import Environment
        from pytest_kernelpro.hooks.controller import Controller
        from pytest_kernelpro.hooks.runner import ItemHooks

    environment = Environment(root, cwd, config.inipath, settings, rules)
    environment.hook = config.hook
    config.add_cleanup(environment.pause_tracing)
    config.pluginmanager.register(ItemHooks(config, environment, may_search=not gate_only), "kernelpro-runner")
    controller = Controller(config, settings, environment)
    controller.warnings += _mistaken_for_tests(config)
    controller.given_paths = given_paths
    config.pluginmanager.register(controller, "kernelpro-controller")
    config.pluginmanager.register(controller.ending, "kernelpro-ending")
    config.pluginmanager.register(TimeLimits(), "kernelpro-time-limits")


def _withdraw_report(root: Path, cwd: Path, options: Any) -> None:
    """Before anything can fail, a bad setting included."""
    typed = getattr(options, "kernelpro_report", None)
    folder = cwd / os.path.expanduser(typed) if typed else configuration.report_folder(root, _places(options, cwd))  # noqa: PTH111
    try:
        files.withdraw(folder)
    except (OSError, ValueError) as error:
        raise ConfigError(f"the report cannot be written to {folder}: {error}") from None


def _given_paths(file: str, root: Path, cwd: Path) -> list[str]:
    if not (cwd / file).is_file():
        raise ConfigError(f"--kernelpro-candidate: {file} is not a file")
    try:
        return changed_paths(read_given(root, cwd, file))
    except (PatchError, OSError) as error:
        raise ConfigError(f"--kernelpro-candidate: {file}: {error}") from None


def _places(options: Any, cwd: Path) -> list[Path]:
    """Of the tests that were named, or else where the user stands."""
    return [cwd / str(each).partition("::")[0] for each in getattr(options, "file_or_dir", None) or ["."]]


def _mistaken_for_tests(config: pytest.Config) -> Iterator[str]:
    """pytest picks its root before it knows a plugin's flags, and takes a value that exists for a path of tests."""
    cwd = config.invocation_params.dir
    with_values = [f"--kernelpro-{name}" for name, flag in configuration.COMMAND_LINE.items() if flag.metavar]
    for flag, value in itertools.pairwise(map(str, config.invocation_params.args)):
        if flag in with_values and config.inipath is None and config.rootpath != cwd and (cwd / value).exists():
            yield f"warning: pytest took {config.rootpath} for its root, and read no ini file; write {flag}={value}"


def _with_flags(settings: Settings, options: Any, cwd: Path) -> Settings:
    flags = {name: getattr(options, f"kernelpro_{name}", None) for name in configuration.COMMAND_LINE}
    settings = configuration.with_flags(settings, flags)
    # As typed, it is from where the user stands; the setting is from the root.
    return dataclasses.replace(settings, report=str(cwd / settings.report)) if flags["report"] else settings


def _check_references(settings: Settings, rules: Rulebook, root: Path) -> None:
    """Whatever the settings name must exist, before any test has taken time."""
    for name in settings.waive:
        rules.find(name)
    if settings.against:
        from pytest_kernelpro.publish.checkout import resolve_commit

        resolve_commit(root, settings.against)
    report = root / settings.report
    existing = next(folder for folder in (report, *report.parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ConfigError(f"the report cannot be written to {report}: {existing} is not a writable folder")
