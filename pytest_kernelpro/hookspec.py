"""The hooks that a conftest.py or another plugin can implement. docs/extending.md has an example of each."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_kernelpro.model import TestResult
    from pytest_kernelpro.proposers.problem import Problem
    from pytest_kernelpro.search.loop import Proposer
    from pytest_kernelpro.settings import Settings


@pytest.hookspec
def pytest_kernelpro_result(result: "TestResult") -> None:
    """Called once with each test's final result, when the run ends. Under xdist, on the controller."""


@pytest.hookspec
def pytest_kernelpro_proposers(problem: "Problem", settings: "Settings") -> "Sequence[Proposer] | None":
    """More proposers for this function's search. Their candidates are judged as all others are."""
