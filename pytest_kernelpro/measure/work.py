"""The work that a call does, counted from the PyTorch operators that it runs."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from pytest_kernelpro.capture import torch_adapter
from pytest_kernelpro.capture.tensors import is_plain, leaves, without_broadcast
from pytest_kernelpro.wording import exception_line

_log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class Work:
    operators: list[str] = field(default_factory=list)
    # Read and written by those operators, each on its own.
    operator_bytes: int = 0
    matrix_flops: int = 0
    # Why `matrix_flops` is too low, if it is.
    uncounted: str = ""

    @property
    def needed_flops(self) -> int:
        """For a kernel with this as its reference. It need not compute what a triangular mask throws away."""
        return self.matrix_flops // (2 if {"tril", "triu", "tril_", "triu_"} & set(self.operators) else 1)


def size_in_bytes(values: Iterable[Any]) -> int:
    tensors = {id(value): without_broadcast(value) for value in values if is_plain(value)}
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


def count_work(run: Callable[[], T], on_operator: Callable[[], None] = lambda: None) -> tuple[T, Work]:
    work = Work()

    def count(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if torch_adapter.moves_data(operator):
            work.operators.append(torch_adapter.operator_name(operator))
            work.operator_bytes += size_in_bytes(leaves((args, kwargs, result), "").values())
            try:
                work.matrix_flops += torch_adapter.matrix_flops(operator, args, kwargs, result)
            except Exception as error:
                _log.debug("counting FLOPs failed", exc_info=True)
                work.uncounted = f"counting the FLOPs of {work.operators[-1]} raised {exception_line(error, 120)}"
            on_operator()
        return result

    with torch_adapter.operator_mode(count):
        return run(), work


def looks_elementwise(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether all have one shape, which is not that of a batch of square matrices."""
    shapes = {tensor.shape for tensor in tensors if tensor.dim()}
    return len(shapes) == 1 and all(len(shape) < 3 or shape[-1] != shape[-2] for shape in shapes)


def matmul_flops_from_shapes(tensors: Iterable[torch.Tensor]) -> int:
    """For matrix code with no reference to count: exactly three matrices whose sizes fit a product, else 0."""
    shapes = [tuple(tensor.shape) for tensor in tensors if tensor.dim() >= 2]
    if len(shapes) != 3 or any(len(shape) != 2 for shape in shapes):
        return 0
    for first in (shapes[0], shapes[0][::-1]):
        for second in (shapes[1], shapes[1][::-1]):
            if first[1] == second[0] and sorted((first[0], second[1])) == sorted(shapes[2]):
                return 2 * first[0] * first[1] * second[1]
    return 0
