"""What is known of a tensor. Marks are on the storage, which views and parameters share."""

from collections.abc import Iterable
from typing import Any

import torch

from pytest_kernelpro.capture.torch_adapter import without_function_modes

ON_GPU = "_kernelpro_on_gpu"
# Its values should have come from a launch or a computation that was left out.
UNKNOWN = "_kernelpro_unknown"


def tensors_among(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def storage_of(tensor: torch.Tensor) -> object:
    try:
        with without_function_modes():
            return tensor.untyped_storage()
    except RuntimeError:  # sparse and wrapped tensors have none
        return tensor


def has_mark(tensors: Iterable[torch.Tensor], mark: str) -> bool:
    return any(hasattr(storage_of(tensor), mark) for tensor in tensors)


def set_mark(tensors: Iterable[torch.Tensor], mark: str) -> None:
    for tensor in tensors:
        setattr(storage_of(tensor), mark, True)
