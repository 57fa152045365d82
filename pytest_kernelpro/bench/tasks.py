"""Task files in KernelBench's format: a class `Model`, `get_inputs()` and `get_init_inputs()`."""

import ast
import hashlib
import logging
import re
import runpy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pytest_kernelpro.capture import torch_adapter
from pytest_kernelpro.capture.tensors import leaves
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.measure.work import count_work
from pytest_kernelpro.verify.judge import LARGE_INPUT_BYTES

_log = logging.getLogger(__name__)
TEST_FILE = "test_task.py"
_NAMES = ("Model", "get_inputs", "get_init_inputs")
# The judge and the workers hold this many copies of a call's tensors between them, and each process has a context.
_COPIES, _CONTEXT_BYTES = 10, 10 << 30
# Unless a call is large, each worker also keeps room for what it computes on the way, the original's in fp64.
_COPIES_ON_THE_WAY = 8


@dataclass(frozen=True)
class Task:
    # Its folder's name and its own, such as level1/23_Softmax.
    name: str
    path: Path

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


@dataclass(frozen=True)
class Outlook:
    """What a task will need, from a run on the meta device."""

    device_bytes: float
    has_products: bool


def in_natural_order(name: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _missing_names(path: Path) -> list[str]:
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except (OSError, SyntaxError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read as Python: {error}") from None
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return [name for name in _NAMES if name not in defined]


def _tasks_in(folder: Path) -> list[Path]:
    """Not the copies in an earlier run's projects, and nothing in a hidden folder such as .venv."""
    return [
        path
        for path in folder.rglob("*.py")
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not (path.name == "task.py" and path.with_name(TEST_FILE).exists() and path.parents[1].name == "tasks")
        and len(_missing_names(path)) < len(_NAMES)
    ]


def find_tasks(paths: Sequence[Path]) -> list[Task]:
    """In a folder, a Python file that defines none of the three names is not a task."""
    found: dict[str, Task] = {}
    for given in paths:
        if not given.exists():
            raise ConfigError(f"{given} does not exist")
        files = _tasks_in(given.resolve()) if given.is_dir() else [given]
        if not files:
            raise ConfigError(f"{given} holds no task: a Python file that defines {', '.join(_NAMES)}")
        for path in map(Path.resolve, files):
            if missing := _missing_names(path):
                raise ConfigError(f"{path} is not a task: it does not define {' or '.join(missing)}")
            task = Task(f"{path.parent.name}/{path.stem}", path)
            if found.setdefault(task.name, task) != task:
                raise ConfigError(f"{path} and {found[task.name].path} would both be called {task.name}")
    return [found[name] for name in sorted(found, key=in_natural_order)]


def build(names: dict[str, Any], device: str, *, tf32: bool) -> tuple[Callable[..., Any], list[Any]]:
    """The model and its inputs, made on the device, with the precision settings that every version runs under."""
    torch.set_float32_matmul_precision("high" if tf32 and device == "cuda" else "highest")
    torch.backends.cudnn.allow_tf32 = tf32
    with torch.device(device):
        model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
    return model.to(device), [each.to(device) if isinstance(each, torch.Tensor) else each for each in inputs]


def _bytes_in(values: Any) -> int:
    """Unlike `size_in_bytes`, this counts tensors on the meta device."""
    return sum(each.nbytes for each in leaves(values, "").values() if isinstance(each, torch.Tensor))


def look_ahead(task: Task) -> Outlook:
    """A task that does not run on the meta device is given the whole GPU."""
    made = [0]

    def weigh(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        made.append(_bytes_in(result) if torch_adapter.moves_data(operator) else 0)
        return result

    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            model, inputs = build(runpy.run_path(str(task.path)), "meta", tf32=True)
            with torch_adapter.operator_mode(weigh):
                result, work = count_work(lambda: model(*inputs))
    except Exception:  # the real run reports what is wrong with it
        _log.debug("sizing a task failed", exc_info=True)
        return Outlook(float("inf"), has_products=False)
    given = _bytes_in((inputs, list(model.parameters())))  # type: ignore[attr-defined]
    on_the_way = _COPIES_ON_THE_WAY * max(made) if given <= LARGE_INPUT_BYTES else max(made)
    return Outlook(_CONTEXT_BYTES + _COPIES * (given + _bytes_in(result)) + on_the_way, work.matrix_flops > 0)
