"""Taking a call's result apart into tensors and plain descriptions."""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_kernelpro.capture.tensors import extent, is_plain, leaves


@dataclass
class Outputs:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    structure: dict[str, str] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)


def take_apart(result: Any) -> Outputs:
    outputs = Outputs()
    parts = leaves(result, "the result")
    if "the result" not in parts:
        outputs.structure["the result"] = f"a {type(result).__name__}"
    numpy = sys.modules.get("numpy")
    for name, value in parts.items():
        outputs.structure[name] = f"a {type(value).__name__}"
        if is_plain(value):
            outputs.tensors[name] = value
            outputs.structure[name] = "a Tensor"
        elif numpy and isinstance(value, numpy.ndarray | numpy.floating) and value.dtype.kind in "biufc":
            outputs.tensors[name] = torch.from_numpy(numpy.array(value))
        elif type(value) is float:
            # It comes from `.item()` on a tensor of the type in use, and is judged as precisely as that.
            outputs.tensors[name] = torch.tensor(value, device="cpu")
        elif value is None or type(value) in (bool, int, str, torch.Size, torch.dtype):
            outputs.structure[name] = repr(value)
        else:
            outputs.unreadable.append(f"{type(value).__name__} as {name}")
    return outputs


def gradients(outputs: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor], seed: int) -> dict[str, torch.Tensor]:
    """Of a random weighting of the outputs, which is the same in every process and data type."""
    attached = [tensor for tensor in outputs.values() if tensor.requires_grad]
    if not attached or not inputs:
        return {}
    weights = [
        torch.randn(
            t.shape, dtype=torch.bfloat16, device=t.device, generator=torch.Generator(t.device).manual_seed(seed + at)
        ).to(t.dtype)
        for at, t in enumerate(attached)
    ]
    try:
        found = torch.autograd.grad(attached, list(inputs.values()), weights, materialize_grads=True)
    except (RuntimeError, NotImplementedError):  # it has no backward; the judge sees whether the original has
        return {}
    return {f"the gradient of {name}": gradient for name, gradient in zip(inputs, found, strict=True)}


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    (start, end), (other_start, other_end) = (
        (tensor.data_ptr(), tensor.data_ptr() + extent(tensor) * tensor.element_size()) for tensor in (first, second)
    )
    return first.device == second.device and max(start, other_start) < min(end, other_end)
