"""Process-wide settings that a kernel has no business changing."""

import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_SETTINGS: dict[str, Callable[[], object]] = {
    "the default dtype": torch.get_default_dtype,
    "the default device": torch.get_default_device,
    "the number of threads": torch.get_num_threads,
    "grad mode": torch.is_grad_enabled,
    "deterministic mode": torch.are_deterministic_algorithms_enabled,
    "CPU autocast": lambda: torch.is_autocast_enabled("cpu"),
    "CUDA autocast": lambda: torch.is_autocast_enabled("cuda"),
    "fp32 matmul precision": lambda: torch.backends.cuda.matmul.fp32_precision,
    "fp32 matmul precision on the CPU": lambda: torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
    "fp32 convolution precision": lambda: torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
    "fp16 reduction": lambda: torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
    "bf16 reduction": lambda: torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
    "fp16 accumulation": lambda: torch.backends.cuda.matmul.allow_fp16_accumulation,
    "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
    "cudnn.enabled": lambda: torch.backends.cudnn.enabled,
    "cudnn.deterministic": lambda: torch.backends.cudnn.deterministic,
    "mkldnn.enabled": lambda: torch.backends.mkldnn.enabled,
    "flushing of denormals": lambda: sys.float_info.min / 4 == 0,
    "garbage collection": gc.isenabled,
    "the current CUDA stream": lambda: (
        "the default"
        if not torch.cuda.is_initialized() or torch.cuda.current_stream() == torch.cuda.default_stream()
        else "another"
    ),
}


class GlobalState:
    """Made before any code of the project is imported."""

    def __init__(self) -> None:
        owners: list[Any] = [
            time,
            torch,
            torch.Tensor,
            torch.nn.functional,
            torch.cuda,
            torch.cuda.Event,
            torch.testing,
        ]
        self._functions = [
            (owner, {name: value for name, value in vars(owner).items() if callable(value)}) for owner in owners
        ]
        self._torch_folder = str(Path(torch.__file__).parent)

    def watch(self, *modules: Any) -> None:
        self._functions += [(module, {n: v for n, v in vars(module).items() if callable(v)}) for module in modules]

    def read(self) -> dict[str, str]:
        state = {name: str(read()) for name, read in _SETTINGS.items()}
        for owner, before in self._functions:
            now = vars(owner)
            if not before.items() <= now.items():
                replaced = [name for name, value in before.items() if now.get(name) is not value]
                state |= {
                    f"{owner.__name__}.{name}": "replaced" for name in replaced if not self._is_torchs(now.get(name))
                }
        return state

    def _is_torchs(self, function: object) -> bool:
        """Importing torch.compile wraps a few of PyTorch's own functions."""
        return str(getattr(getattr(function, "__code__", None), "co_filename", "")).startswith(self._torch_folder)
