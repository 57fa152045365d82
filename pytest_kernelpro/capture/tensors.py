"""Tensors' memory layout, and the nested values that hold them."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

ALIGNMENT_BYTES = 256


def extent(tensor: torch.Tensor) -> int:
    """Elements from the tensor's first to its last, gaps included."""
    if not tensor.numel():
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def misalignment(tensor: torch.Tensor) -> int:
    """In elements. Kernels specialise on alignment, so copies keep it."""
    return int(tensor.storage_offset()) % max(1, ALIGNMENT_BYTES // tensor.element_size())


def without_broadcast(tensor: torch.Tensor) -> torch.Tensor:
    """A view that holds each element of an expanded tensor once."""
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if stride == 0 and size > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def write(target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Like `copy_`, but the target may be an expanded tensor."""
    distinct = without_broadcast(target)
    distinct.copy_(values[tuple(slice(size) for size in distinct.shape)] if distinct is not target else values)
    return target


def laid_out_like(tensor: torch.Tensor, values: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """The values in new memory, with the tensor's strides and alignment."""
    offset = misalignment(tensor)
    memory = torch.zeros(offset + extent(tensor), dtype=values.dtype, device=device or tensor.device)
    return write(memory.as_strided(tensor.shape, tensor.stride(), offset), values.detach())


def duplicate(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    return laid_out_like(tensor, tensor, device).requires_grad_(tensor.requires_grad)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The dimensions from the longest stride to the shortest. One of size 1 has the stride of the one before it."""
    return tuple(sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1)))


def channels_last_format(tensor: torch.Tensor) -> torch.memory_format | None:
    return {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Equal, with NaN equal to itself."""
    return first.shape == second.shape and first.dtype == second.dtype and torch.equal(*_as_integers(first, second))


def have_same_bits(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> list[bool]:
    """For pairs of one shape and type each. It waits for a GPU once, since on a shared one each wait takes long."""
    verdicts = [torch.eq(*_as_integers(*pair)).all() if pair[0].is_cuda else same_bits(*pair) for pair in pairs]
    pending = [each for each in verdicts if isinstance(each, torch.Tensor)]
    fetched = iter(torch.stack([each.to(pending[0].device) for each in pending]).tolist() if pending else ())
    return [each if isinstance(each, bool) else next(fetched) for each in verdicts]


def _as_integers(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if first.is_complex():
        first, second = torch.view_as_real(first), torch.view_as_real(second)
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    if _is_whole_words(first) and _is_whole_words(second):  # a CPU compares value by value, so wider ones are quicker
        first, second, integer = first.detach().view(-1), second.detach().view(-1), torch.int64
    return first.detach().view(integer), second.detach().view(integer)


def _is_whole_words(tensor: torch.Tensor) -> bool:
    offset = tensor.storage_offset() * tensor.element_size()
    return tensor.numel() > 1 and tensor.is_contiguous() and not offset % 8 and not tensor.nbytes % 8


def is_plain(value: object) -> bool:
    """A dense tensor, whose memory can be copied as it is."""
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and value.device.type in ("cpu", "cuda")
        and not (value.is_quantized or value.is_nested)
    )


def map_leaves(value: Any, change: Callable[[str, Any], Any], path: str) -> Any:
    """Rebuild nested tuples, lists, dicts and dataclasses with each leaf passed through `change(path, leaf)`."""
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [map_leaves(item, change, f"{path}[{index}]") for index, item in enumerate(value)]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        entries = {key: map_leaves(item, change, f"{path}[{key!r}]") for key, item in value.items()}
        return value if all(entries[key] is value[key] for key in value) else entries
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
        rebuilt = copy.copy(value)
        for field in dataclasses.fields(value):
            changed = map_leaves(getattr(value, field.name, None), change, f"{path}.{field.name}")
            object.__setattr__(rebuilt, field.name, changed)
        return rebuilt
    return change(path, value)


def leaves(value: Any, path: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(value, found.setdefault, path)
    return found
