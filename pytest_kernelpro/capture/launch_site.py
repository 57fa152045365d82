"""Where and how a Triton kernel was launched: what the tuner needs to know to rewrite that launch."""

import inspect
import textwrap
from dataclasses import dataclass
from typing import Any

import torch

from pytest_kernelpro.capture.triton_adapter import Request


@dataclass(frozen=True)
class TensorVariable:
    shape: tuple[int, ...]
    dtype: str
    element_bytes: int
    is_launch_argument: bool


@dataclass(frozen=True)
class LaunchSite:
    kernel: str
    kernel_file: str
    kernel_source: str
    parameters: tuple[str, ...]
    # The launch's whole-number constants, and its warps and stages where it gives them.
    values: dict[str, int]
    configs: tuple[dict[str, Any], ...]
    file: str
    line: int
    positional_count: int
    # The launching function's tensors, by variable name.
    tensors: dict[str, TensorVariable]
    imports_torch: bool


def site_of(request: Request) -> LaunchSite:
    frame = request.frame
    defaults = {name: parameter.default for name, parameter in inspect.signature(request.function).parameters.items()}
    given = defaults | dict(zip(request.parameters, request.args, strict=False)) | request.kwargs
    knobs = (*request.constants, "num_warps", "num_stages")
    passed = {id(value) for value in given.values()}
    return LaunchSite(
        kernel=request.name,
        kernel_file=inspect.getfile(request.function),
        kernel_source=textwrap.dedent(inspect.getsource(request.function)),
        parameters=request.parameters,
        values={name: value for name, value in given.items() if name in knobs and type(value) is int},
        configs=request.configs,
        file=frame.f_code.co_filename,
        line=frame.f_lineno,
        positional_count=len(request.args),
        tensors={
            name: TensorVariable(tuple(value.shape), str(value.dtype), value.element_size(), id(value) in passed)
            for name, value in frame.f_locals.items()
            if isinstance(value, torch.Tensor)
        },
        imports_torch=frame.f_globals.get("torch") is torch,
    )
