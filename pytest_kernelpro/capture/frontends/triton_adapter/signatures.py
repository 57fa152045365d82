"""A launch's arguments as the baseline keeps them, and compiling a kernel from those."""

import math
import sys
from typing import Any

from pytest_kernelpro.capture.frontends.triton_adapter.shared import OPTIONS, jit_function
from pytest_kernelpro.errors import NotChecked


def signature_of(jit: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(jit.arg_names, args, strict=False)) | kwargs
    arguments = {p.name: _encode(given[p.name], p.is_constexpr) for p in jit.params if p.name in given}
    options = {name: given[name] for name in OPTIONS if given.get(name) is not None and name not in arguments}
    return {"function": f"{jit.fn.__module__}:{jit.fn.__qualname__}", "arguments": arguments | options}


def _encode(value: Any, is_constant: bool) -> Any:
    """Only what Triton specialises on, so that the baseline does not change with sizes and seeds."""
    import torch
    import triton.language as tl

    value = value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, torch.Tensor):
        return f"*{str(value.dtype).removeprefix('torch.')}{'+1' if value.data_ptr() % 16 else ''}"
    if isinstance(value, tl.dtype):
        return f"*tl.{value.name}"
    if isinstance(value, float):
        return value if is_constant and math.isfinite(value) else repr(value).join(("*(", ")")) if is_constant else 0.5
    if isinstance(value, int) and not is_constant and not isinstance(value, bool) and value != 1:
        return (16 if value % 16 == 0 else 17) + (0 if -(2**31) <= value < 2**31 else 2**32)
    if value is None or isinstance(value, int | str):
        return value
    return f"*?{type(value).__name__}"


def _decode(value: Any) -> Any:
    import torch
    import triton.language as tl

    if not (isinstance(value, str) and value.startswith("*")):
        return value
    if value.startswith("*tl."):
        return tl.dtype(value.removeprefix("*tl."))
    if value.startswith("*?"):
        raise TypeError(f"it takes a {value[2:]}, which only the test can make")
    if value.startswith("*("):
        return float(value[2:-1])
    dtype, unaligned, _ = value[1:].partition("+")
    return torch.empty(2, dtype=getattr(torch, dtype))[int(bool(unaligned)) :]


def launch_from_signature(signature: dict[str, Any]) -> None:
    """Under the stand-in driver: compile a kernel as if the test had reached its launch."""
    module, _, name = signature["function"].partition(":")
    kernel = jit_function(getattr(sys.modules.get(module), name, None))
    if not hasattr(kernel, "params"):
        raise NotChecked(f"{signature['function']} is no longer defined")
    try:
        kernel.run(grid=(1,), warmup=False, **{name: _decode(value) for name, value in signature["arguments"].items()})
    except (TypeError, KeyError, AttributeError) as error:
        raise NotChecked(f"its recorded signature no longer fits: {error}") from None
