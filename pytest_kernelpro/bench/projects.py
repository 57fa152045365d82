"""The test file and the sources that a task becomes."""

import shutil
from pathlib import Path

from pytest_kernelpro.bench import atrex
from pytest_kernelpro.bench.tasks import TEST_FILE, Task
from pytest_kernelpro.model import TestResult
from pytest_kernelpro.report.files import read_results
from pytest_kernelpro.storage import write_atomically

_KERNELBENCH = """\
import pytest
import task
import torch

from pytest_kernelpro.bench.tasks import build

TRAINS = {train}


def call(number=0):
    return *build(vars(task), {device!r}, tf32={tf32}, train=TRAINS), {{}}
"""
_ATREX = """\
import json

import pytest
import task
import task_inputs
import torch

from pytest_kernelpro.bench import atrex
from pytest_kernelpro.bench.tasks import set_precision

TRAINS = False
SHAPES = [
{shapes}]


def call(number=0):
    set_precision({device!r}, tf32={tf32})
    shape = atrex.Shape(**json.loads(SHAPES[number]))
    model, keywords = atrex.build(vars(task), vars(task_inputs), shape, {device!r})
    return model, (), keywords
"""
_TEST = """

{decorators}
def {name}(kernelpro{parameter}):
    model, args, kwargs = call({argument})
    with torch.set_grad_enabled(TRAINS):
        kernelpro(model, *args, **kwargs)
"""


def id_of_test(number: int) -> str:
    """For a shape's place among its task's. The first is the one that is searched."""
    return f"{TEST_FILE}::test_other_shape[{number}]" if number else f"{TEST_FILE}::test_task"


def read_report(folder: Path) -> tuple[TestResult, list[TestResult]]:
    """The searched test's result, and all of them. Raises ConfigError or ValueError if it is not there."""
    results = read_results(folder)[0]
    (searched,) = (result for result in results if result.id == id_of_test(0))
    return searched, list(results)


def write_sources(project: Path, task: Task, device: str, precision: str | None, *, tf32: bool, train: bool) -> None:
    shapes = "".join(f"    {shape.as_json()!r},\n" for shape in task.shapes)
    text = (_ATREX if task.shapes else _KERNELBENCH).format(device=device, tf32=tf32, train=train, shapes=shapes)
    reference = ", reference=task.reference" if task.has_reference else ""
    marker = f"@pytest.mark.kernelpro(optimize=True, precision={precision!r}{reference})"
    text += _TEST.format(decorators=marker, name="test_task", parameter="", argument="")
    if task.shapes[1:]:
        marker = f"@pytest.mark.kernelpro(precision={precision!r})\n"
        marker += '@pytest.mark.parametrize("number", range(1, len(SHAPES)))'
        text += _TEST.format(decorators=marker, name="test_other_shape", parameter=", number", argument="number")
    write_atomically(project / TEST_FILE, text)
    shutil.copyfile(task.path, project / "task.py")
    if task.shapes:
        shutil.copyfile(task.path.with_name(atrex.INPUT), project / "task_inputs.py")
