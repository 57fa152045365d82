"""A launch's grid, and what a new value of each of its sizes would cause."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from pytest_kernelpro.capture import torch_adapter
from pytest_kernelpro.capture.frontends.triton_adapter.shared import thread
from pytest_kernelpro.capture.habits import Effect, Sizes
from pytest_kernelpro.target import LaunchShape


def shape_of(kernel: Any, grid: Sequence[Any], arguments: Sequence[Any]) -> LaunchShape:
    tensors = (each if isinstance(each, torch.Tensor) else getattr(each, "base", None) for each in arguments)
    with torch_adapter.without_function_modes():
        data_bytes = sum(each.numel() * each.element_size() for each in tensors if isinstance(each, torch.Tensor))
        blocks = math.prod(map(int, grid))
    metadata = kernel.metadata
    return LaunchShape(
        blocks * metadata.num_ctas, metadata.target.warp_size * metadata.num_warps, metadata.shared, data_bytes
    )


def sizes_now() -> Sizes:
    """Empty for a compiled kernel that is launched directly."""
    if thread.jit_call is None:
        return {}
    jit, args, kwargs = thread.jit_call
    given = dict(zip(jit.arg_names, args, strict=False)) | kwargs
    tuner_call = thread.tuner_call
    keys = getattr(tuner_call.tuner, "keys", ()) if tuner_call and len(tuner_call.configs) > 1 else ()

    def effect(parameter: Any) -> Effect:
        return "compiled" if parameter.is_constexpr else "tuned" if parameter.name in keys else "shared"

    return {each.name: (given[each.name], effect(each)) for each in jit.params if type(given.get(each.name)) is int}
