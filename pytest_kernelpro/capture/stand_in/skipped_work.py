"""Leaving out large computations whose values nobody will judge. GPU-sized tests would take a CPU hours."""

import ctypes
import functools
import logging
import math
import mmap
from typing import Any

import torch

from pytest_kernelpro.capture import dispatcher_adapter, torch_adapter
from pytest_kernelpro.capture.tensors import extent, is_plain, leaves, map_leaves

_log = logging.getLogger(__name__)

# Tensors that steer a test, such as lengths and routing scores, are smaller than this.
LARGE_ELEMENTS = 1 << 17
# MAP_NORESERVE, which Python names from 3.13 on. Without it, Linux refuses a tensor larger than its memory.
_NO_RESERVE = 0x4000
_FACTORIES = ("randn", "rand", "zeros", "select_backward", "slice_backward")


def blank_like(tensor: torch.Tensor) -> torch.Tensor:
    """Zeros that take no time and no memory until they are touched."""
    memory = mmap.mmap(-1, max(extent(tensor), 1) * tensor.element_size(), flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, 0, tensor.shape, tensor.stride())


def set_bytes(tensor: torch.Tensor, value: int) -> None:
    """Of a new tensor, with no operator that a mode could leave out."""
    storage = tensor.untyped_storage()
    ctypes.memset(storage.data_ptr(), value, storage.nbytes())


def takes_only_shapes(operator: Any) -> bool:
    name = torch_adapter.operator_name(operator)
    return name.endswith("_like") or name.startswith("new_")


def gives_zeros(operator: Any) -> bool:
    return torch_adapter.operator_name(operator) in ("zeros", "zeros_like", "new_zeros")


def is_large(operator: Any, args: tuple[Any, ...], *, any_type: bool = False) -> bool:
    """Whether it works on large floating tensors only. Large indices and masks may steer what follows."""
    tensors = [item for value in args for item in (value if isinstance(value, list) else (value,)) if is_plain(item)]
    if large := [tensor for tensor in tensors if tensor.numel() >= LARGE_ELEMENTS]:
        return torch_adapter.moves_data(operator) and (any_type or all(tensor.is_floating_point() for tensor in large))
    size = next((value for value in args if isinstance(value, list)), None)
    return (
        size is not None and torch_adapter.operator_name(operator) in _FACTORIES and math.prod(size) >= LARGE_ELEMENTS
    )


def _described(value: Any) -> tuple[type, Any]:
    """All of an argument that a result's shape and type can depend on. The type tells 1 from 1.0."""
    if isinstance(value, torch.Tensor):
        return torch.Tensor, (value.shape, value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return list, tuple(map(_described, value))
    return type(value), torch.device("meta") if isinstance(value, torch.device) else value


def _shape_only(kind: type, value: Any) -> Any:
    if kind is torch.Tensor:
        shape, stride, dtype = value
        return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
    return [_shape_only(*item) for item in value] if kind is list else value


@functools.lru_cache(maxsize=4096)
def _meta_result(operator: Any, args: tuple[type, Any], kwargs: tuple[type, Any], _default_type: torch.dtype) -> Any:
    """PyTorch works most shapes out in Python, and a recurrent reference asks for the same few at every step."""
    return operator(*_shape_only(*args), **dict(_shape_only(*kwargs)))


def _on_meta(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        result = _meta_result(operator, _described(args), _described(list(kwargs.items())), torch.get_default_dtype())
    except Exception:  # the real operator then gives the real error, or the shape that only values decide
        _log.debug("an operator has no result on the meta device", exc_info=True)
        return None
    parts = _parts(result)
    return result if parts and all(isinstance(part, torch.Tensor) for part in parts) else None


def _parts(result: Any) -> list[Any]:
    return [part for part in leaves(result, "").values() if part is not None]


def _blank(result: Any, written: list[Any]) -> Any:
    if not written:
        return map_leaves(result, lambda _, part: part if part is None else blank_like(part), "")
    is_in_place = len(written) == 1 and isinstance(result, torch.Tensor) and result.shape == written[0].shape
    return written[0] if is_in_place else None


def blank_result(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Zeros in the shape of the operator's result, or None if only running it can tell."""
    result = _on_meta(operator, args, kwargs)
    return None if result is None else _blank(result, dispatcher_adapter.written_arguments(operator, args, kwargs))


def left_out(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, any_type: bool = False) -> Any:
    """The same, or None if it has to run. Indices always are worked out, since zeros make no permutation."""
    result = _on_meta(operator, args, kwargs)
    types = [part.dtype for part in _parts(result)]
    if not types or not all(t.is_floating_point or t == torch.bool or (any_type and t != torch.int64) for t in types):
        return None
    return _blank(result, dispatcher_adapter.written_arguments(operator, args, kwargs))
