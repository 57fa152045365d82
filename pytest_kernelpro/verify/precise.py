"""Running PyTorch code in fp64 although it casts to float32 itself."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _Float32AsFloat64(TorchFunctionMode):
    """Casts to narrower types stay: they may be the very thing that the function computes."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        if function is torch.Tensor.float:
            function = torch.Tensor.double
        return function(*map(widen, args), **{name: widen(value) for name, value in (kwargs or {}).items()})


@contextmanager
def in_float64() -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Float32AsFloat64():
            if "torch._dynamo" in sys.modules:  # compiling for fp64 would cost many seconds and gain nothing
                with torch.compiler.set_stance("force_eager"):
                    yield
            else:
                yield
    finally:
        torch.set_default_dtype(default)
