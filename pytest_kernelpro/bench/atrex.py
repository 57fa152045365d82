"""Operators in Atrex-Bench's format: a folder with a model, a maker of its inputs, its shapes and their work."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.overrides import TorchFunctionMode

from pytest_kernelpro.errors import ConfigError

REFERENCE, INPUT, SHAPES, ROOFLINE = FILES = ("reference.py", "input.py", "shapes.json", "roofline.json")
# About where arithmetic overtakes memory traffic on a recent card. It only puts the shapes in order.
_FLOPS_A_BYTE = 180


@dataclass(frozen=True)
class Shape:
    id: str
    # "largest", "median", "smallest" or nothing.
    rank: str
    init_kwargs: dict[str, Any] = field(hash=False)
    input_kwargs: dict[str, Any] = field(hash=False)

    def as_json(self) -> str:
        return json.dumps(vars(self))

    @property
    def label(self) -> str:
        return f"{self.id} ({self.rank})" if self.rank else self.id


def is_operator(folder: Path) -> bool:
    return sum((folder / name).is_file() for name in FILES) >= 2


def _table(path: Path) -> dict[str, Any]:
    try:
        table = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read as JSON: {error}") from None
    if not table or not isinstance(table, dict):
        raise ConfigError(f"{path} must hold an object with at least one entry")
    return table


def _floor(roofline: dict[str, Any], shape: str, path: Path) -> float:
    """In bytes that could be moved in the same time."""
    try:
        work = roofline["shapes"][shape]
        moved = float(work["semantic_Q_read_bytes"]) + float(work["semantic_Q_write_bytes"])
        return max(moved, float(sum(work["semantic_W_flops"].values())) / _FLOPS_A_BYTE)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ConfigError(f"{path} does not give the bytes and FLOPs of shape {shape!r}") from None


def _keywords(entry: Any, name: str, shape: str, path: Path) -> dict[str, Any]:
    keywords = (entry.get(name) or {}) if isinstance(entry, dict) else None
    if not isinstance(keywords, dict):
        raise ConfigError(f"{path}: shape {shape!r} must be an object whose {name} is an object or null")
    return keywords


def read_shapes(folder: Path, *, every: bool) -> tuple[Shape, ...]:
    """From the highest floor to the lowest: all of them, or the largest, the median and the smallest."""
    entries, roofline = _table(folder / SHAPES), _table(folder / ROOFLINE)
    ids = sorted(entries, key=lambda shape: -_floor(roofline, shape, folder / ROOFLINE))
    ranks = {ids[len(ids) // 2]: "median", ids[-1]: "smallest", ids[0]: "largest"}

    def read(shape: str) -> Shape:
        init, given = (_keywords(entries[shape], n, shape, folder / SHAPES) for n in ("init_kwargs", "input_kwargs"))
        return Shape(shape, ranks.get(shape, ""), init, given)

    return tuple(read(shape) for shape in ids if every or shape in ranks)


class _InPlaceOfTheGpu(TorchFunctionMode):
    """The format's makers of inputs name the device themselves."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_for_a_gpu = str((kwargs or {}).get("device")).startswith("cuda")
        return function(*args, **(kwargs or {}) | ({"device": self._device} if is_for_a_gpu else {}))


def build(
    reference: dict[str, Any], maker: dict[str, Any], shape: Shape, device: str
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The model and its keyword arguments, from the names that the two Python files define."""
    with nullcontext() if device == "cuda" else _InPlaceOfTheGpu(device):
        return reference["Model"](**shape.init_kwargs).to(device), maker["_make_inputs"](**shape.input_kwargs)
