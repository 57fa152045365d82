"""Where the plugin's parts leave things for each other on pytest's config."""

import re
from collections.abc import Callable
from typing import Any

import pytest

# Stands behind the `kernelpro` fixture while a test is watched, or while a worker serves it.
CALL_HANDLER = pytest.StashKey[Callable[..., Any]]()

# Set in workers, so that `addopts = --kernelpro` cannot start a search inside a search. With the value GATE_ONLY the
# plugin records the patched tree's baseline; with any other it stays out.
WORKER_VARIABLE = "KERNELPRO_WORKER"
GATE_ONLY = "gate"
# Beside GATE_ONLY: the GPU that the gate's stand-in is to compile for.
TARGET_VARIABLE = "KERNELPRO_WORKER_TARGET"
WORKER_REPORT_FOLDER = ".kernelpro-report"
# In the report folder.
JOURNAL_FOLDER = "journal"
# For workers: the project's own command-line options, as JSON.
OPTIONS_VARIABLE = "KERNELPRO_OPTIONS"
# For workers: Triton's caches that they may read beside their own.
TRUSTED_CACHES_VARIABLE = "KERNELPRO_TRUSTED_CACHES"
# For workers: set if an autotuner must not take its choice from a cache.
TUNE_AFRESH_VARIABLE = "KERNELPRO_TUNE_AFRESH"
# For workers: the folder of their `device_lock.Signs`.
SIGNS_VARIABLE = "KERNELPRO_SIGNS"
# For workers: set if they should log to their output, which --kernelpro-debug keeps.
DEBUG_VARIABLE = "KERNELPRO_DEBUG"
# Variables and options that no worker gets.
SECRET_NAME = re.compile(
    r"KEY|TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|AUTH|COOKIE|(^|_)PAT$|^(ANTHROPIC|AWS|AZURE|GOOGLE|GH|GITHUB|ACTIONS|PYTEST_XDIST)_",
    re.IGNORECASE,
)


def without_parameters(test_id: str) -> str:
    """The id of a test's function, which stands for all its cases."""
    file, separator, name = test_id.partition("::")
    return file + separator + name.partition("[")[0]
