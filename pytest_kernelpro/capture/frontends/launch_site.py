"""Where and how a Triton kernel was launched: what the tuner needs to know to rewrite that launch."""

import inspect
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_kernelpro.capture.frontends.launch_frame import launch_frame
from pytest_kernelpro.capture.frontends.launch_request import LaunchRequest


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
    # The line and column at which the launch's call ends, where that is known.
    call_end: tuple[int, int] | None = None
    # The launch's tensors, by parameter.
    arguments: dict[str, TensorVariable] = field(default_factory=dict)
    # The parameters and options that it was given, and those of them that were None.
    given: tuple[str, ...] = ()
    given_none: tuple[str, ...] = ()
    # The constants and options that reached the compiler. The launch fills this in when it runs.
    ran: dict[str, Any] = field(default_factory=dict)
    set_by_heuristics: tuple[str, ...] = ()
    read_by_heuristics: tuple[str, ...] = ()
    read_by_grid: tuple[str, ...] = ()
    has_config_hook: bool = False
    through_torch: bool = False
    kernel_line: int = 0
    kernel_imports_torch: bool = False

    @property
    def settings(self) -> dict[str, int]:
        """The whole-number constants and options as they ran. Until then, the first configuration stands in."""
        known = self.values | (self.ran or (self.configs[0] if self.configs else {}))
        return {name: value for name, value in known.items() if type(value) is int}

    def is_imposed(self, name: str) -> bool:
        """Whether something between the call and the compiler sets it."""
        if name in self.set_by_heuristics or any(name in config for config in self.configs):
            return True
        return name in self.ran and (name not in self.given or self.values.get(name, self.ran[name]) != self.ran[name])


def site_of(request: LaunchRequest) -> LaunchSite:
    found = launch_frame(request.frame)
    frame, call = found.frame, found.call
    source = textwrap.dedent(inspect.getsource(request.function))
    given, configs = dict(zip(request.parameters, request.args, strict=False)) | request.kwargs, request.configs
    if found.through_torch and len(configs) == 1 and len(re.findall(r"(?m)^@", source)) == 1:
        given, configs = given | configs[0], ()  # `wrap_triton` turns the call's own options into a configuration
    defaults = {name: parameter.default for name, parameter in inspect.signature(request.function).parameters.items()}
    knobs = (*request.constants, "num_warps", "num_stages")
    passed = {id(value) for value in given.values()}
    return LaunchSite(
        kernel=request.name,
        kernel_file=inspect.getfile(request.function),
        kernel_source=source,
        parameters=request.parameters,
        values={name: value for name, value in (defaults | given).items() if name in knobs and type(value) is int},
        configs=configs,
        file=frame.f_code.co_filename,
        line=frame.f_lineno,
        positional_count=len(call.args if call and found.through_torch else request.args),
        tensors=_tensors(frame.f_locals, passed),
        imports_torch=frame.f_globals.get("torch") is torch,
        call_end=(call.end_lineno or 0, call.end_col_offset or 0) if call else None,
        arguments=_tensors(given, passed),
        given=tuple(given),
        given_none=tuple(name for name, value in given.items() if value is None),
        ran=request.ran,
        set_by_heuristics=tuple(request.heuristics),
        read_by_heuristics=tuple(name for rule in request.heuristics.values() for name in _keys_read_by(rule)),
        read_by_grid=_keys_read_by(request.grid),
        has_config_hook=request.has_config_hook,
        through_torch=found.through_torch,
        kernel_line=request.function.__code__.co_firstlineno,
        kernel_imports_torch=request.function.__globals__.get("torch") is torch,
    )


def _tensors(variables: Mapping[str, Any], passed: set[int]) -> dict[str, TensorVariable]:
    return {
        name: TensorVariable(tuple(value.shape), str(value.dtype), value.element_size(), id(value) in passed)
        for name, value in variables.items()
        if isinstance(value, torch.Tensor) and not value.is_nested
    }


def _keys_read_by(function: object) -> tuple[str, ...]:
    """The strings in its code, among which is any `meta["BLOCK"]`."""
    constants = function.__code__.co_consts if inspect.isfunction(function) else ()
    return tuple(constant for constant in constants if isinstance(constant, str))
