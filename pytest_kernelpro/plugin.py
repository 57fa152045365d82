"""The pytest entry point. Without --kernelpro it declares options and a fixture, and imports nothing heavy."""

import os
from collections.abc import Callable, Generator
from typing import Any

import pytest

from pytest_kernelpro import hookspec
from pytest_kernelpro.keys import CALL_HANDLER, GATE_ONLY, OPTIONS_VARIABLE, WORKER_VARIABLE
from pytest_kernelpro.settings import COMMAND_LINE

_SWITCHES = ("kernelpro", *(f"kernelpro_{name}" for name, flag in COMMAND_LINE.items() if flag.implies_kernelpro))


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspec)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kernelpro", "kernel profiling, gating and optimisation").addoption
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add("--kernelpro", **switch, help="profile, diagnose, check and gate marked kernels; search where optimize=True")
    for name, flag in COMMAND_LINE.items():
        how = {"metavar": flag.metavar, **flag.argparse} if flag.metavar else switch
        add(f"--kernelpro-{name}", help=flag.help, **how)


def _start(config: pytest.Config, options: Any) -> None:
    worker = os.environ.get(WORKER_VARIABLE)
    wanted = worker == GATE_ONLY if worker else any(getattr(options, name, None) for name in _SWITCHES)
    if wanted and not config.pluginmanager.has_plugin("kernelpro-controller"):
        from pytest_kernelpro.hooks.start import start

        start(config, options, gate_only=bool(worker))

        from pytest_kernelpro.hooks.devices import Devices

        config.pluginmanager.register(Devices(), "kernelpro-devices")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, Any, Any]:
    """A conftest may already ask for the GPU, so the hooks go in before the first is imported."""
    _start(early_config, early_config.known_args_namespace)
    is_on_a_node = early_config.pluginmanager.has_plugin("kernelpro-screener")
    is_handed_options = OPTIONS_VARIABLE in os.environ and (WORKER_VARIABLE in os.environ or is_on_a_node)
    if not is_handed_options and not early_config.pluginmanager.has_plugin("kernelpro-controller"):
        return (yield)
    from pytest_kernelpro.worker.options import ProjectOptions, handed_on

    if not is_handed_options:
        early_config.pluginmanager.register(ProjectOptions(early_config, parser, args), "kernelpro-options")
        return (yield)
    outcome = yield
    args += handed_on(parser, args)
    return outcome


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "kernelpro(**options): gate this test's kernels under --kernelpro")
    _start(config, config.option)  # for xdist's workers, and a plugin that is loaded from a conftest


@pytest.fixture
def kernelpro(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`kernelpro(fn, *args, **kwargs)` returns fn's result. Under --kernelpro it also profiles and checks the call."""
    stash = request.config.stash

    def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if CALL_HANDLER in stash:
            return stash[CALL_HANDLER](function, *args, **kwargs)
        return function(*args, **kwargs)

    return call
