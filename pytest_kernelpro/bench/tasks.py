"""Finding tasks: operators in Atrex-Bench's format, and files in KernelBench's, which define three names."""

import ast
import hashlib
import logging
import re
import runpy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pytest_kernelpro.bench import atrex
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
    # The file that defines `Model`.
    path: Path
    # Of an operator. The first is the one that is searched.
    shapes: tuple[atrex.Shape, ...] = ()

    @property
    def digest(self) -> str:
        text = self.path.read_bytes()
        if self.shapes:
            text += self.path.with_name(atrex.INPUT).read_bytes() + repr(self.shapes).encode()
        return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:16]

    @property
    def has_reference(self) -> bool:
        """A function in plain PyTorch beside a model that launches kernels of its own."""
        return not self.shapes and not _missing_names(self.path, ["reference"])


@dataclass(frozen=True)
class Outlook:
    """What a task will need, from a run on the meta device."""

    device_bytes: float
    has_products: bool


def in_natural_order(name: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _missing_names(path: Path, names: Sequence[str] = _NAMES) -> list[str]:
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except (OSError, SyntaxError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read as Python: {error}") from None
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return [name for name in names if name not in defined]


def _tasks_in(folder: Path) -> list[Path]:
    """Not the copies in an earlier run's projects, and nothing in a hidden folder such as .venv."""
    return [
        path
        for path in folder.rglob("*.py")
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not (path.name == "task.py" and path.with_name(TEST_FILE).exists() and path.parents[1].name == "tasks")
        and (atrex.is_operator(path.parent) or len(_missing_names(path)) < len(_NAMES))
    ]


def _task_of(path: Path, *, all_shapes: bool) -> Task:
    """Any file of an operator's folder stands for the operator."""
    folder = path.parent
    if not atrex.is_operator(folder):
        if missing := _missing_names(path):
            raise ConfigError(f"{path} is not a task: it does not define {' or '.join(missing)}")
        return Task(f"{folder.name}/{path.stem}", path)
    if missing := [name for name in atrex.FILES if not (folder / name).is_file()]:
        raise ConfigError(f"{folder} is not a whole operator: it has no {' or '.join(missing)}")
    for file, name in ((atrex.REFERENCE, "Model"), (atrex.INPUT, "_make_inputs")):
        if _missing_names(folder / file, [name]):
            raise ConfigError(f"{folder / file} does not define {name}")
    shapes = atrex.read_shapes(folder, every=all_shapes)
    return Task(f"{folder.parent.name}/{folder.name}", folder / atrex.REFERENCE, shapes)


def find_tasks(paths: Sequence[Path], *, all_shapes: bool = False) -> list[Task]:
    """In a folder, a Python file that defines none of the three names is not a task."""
    found: dict[str, Task] = {}
    for given in paths:
        if not given.exists():
            raise ConfigError(f"{given} does not exist")
        files = _tasks_in(given.resolve()) if given.is_dir() else [given]
        if not files:
            raise ConfigError(
                f"{given} holds no task: a Python file that defines {', '.join(_NAMES)}, "
                f"or a folder with {', '.join(atrex.FILES)}"
            )
        for path in map(Path.resolve, files):
            task = _task_of(path, all_shapes=all_shapes)
            if found.setdefault(task.name, task) != task:
                raise ConfigError(f"{path} and {found[task.name].path} would both be called {task.name}")
    return [found[name] for name in sorted(found, key=in_natural_order)]


def set_precision(device: str, *, tf32: bool) -> None:
    """What every version runs under."""
    torch.set_float32_matmul_precision("high" if tf32 and device == "cuda" else "highest")
    torch.backends.cudnn.allow_tf32 = tf32


def build(
    names: dict[str, Any], device: str, *, tf32: bool, train: bool = False
) -> tuple[Callable[..., Any], list[Any]]:
    """The model and its inputs, made on the device. To `train`, floating inputs need gradients, as inside a network."""
    set_precision(device, tf32=tf32)
    with torch.device(device):
        model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        return (
            tensor.to(device).detach().requires_grad_() if train and tensor.is_floating_point() else tensor.to(device)
        )

    return model.to(device), [placed(each) if isinstance(each, torch.Tensor) else each for each in inputs]


def _on_the_meta_device(task: Task) -> tuple[Callable[[], Any], Any]:
    """The call, and all that it is given."""
    names = runpy.run_path(str(task.path))
    model: Any
    if not task.shapes:
        model, inputs = build(names, "meta", tf32=True)
        return partial(names["reference"] if task.has_reference else model, *inputs), (inputs, [*model.parameters()])
    model, keywords = atrex.build(names, runpy.run_path(str(task.path.with_name(atrex.INPUT))), task.shapes[0], "meta")
    return partial(model, **keywords), (keywords, [*model.parameters()])


def _bytes_in(values: Any) -> int:
    """Unlike `size_in_bytes`, this counts tensors on the meta device."""
    return sum(each.nbytes for each in leaves(values, "").values() if isinstance(each, torch.Tensor))


def look_ahead(task: Task, *, train: bool = False) -> Outlook:
    """A task whose inputs cannot be made on the meta device is given the whole GPU."""
    made, given = [0], None

    def weigh(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        made.append(_bytes_in(result) if torch_adapter.moves_data(operator) else 0)
        return result

    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            call, tensors = _on_the_meta_device(task)
            given = _bytes_in(tensors)
            with torch_adapter.operator_mode(weigh):
                result, work = count_work(call)
    except Exception:  # the real run reports what is wrong with it
        _log.debug("sizing a task failed", exc_info=True)
        if given is None:
            return Outlook(float("inf"), has_products=False)
        # It reads values. What it makes is taken to be as large as its inputs.
        return Outlook(_CONTEXT_BYTES + (2 * _COPIES + _COPIES_ON_THE_WAY) * given * (1 + train), has_products=False)
    on_the_way = _COPIES_ON_THE_WAY * max(made) if given <= LARGE_INPUT_BYTES else max(made)
    needed = _COPIES * (given + _bytes_in(result)) + on_the_way
    if train:  # each tensor has a gradient, and what is computed on the way may be kept for it
        needed = 2 * needed + _COPIES_ON_THE_WAY * sum(made)
    return Outlook(_CONTEXT_BYTES + needed, work.matrix_flops > 0)
