"""Taking a call's result apart into tensors and plain descriptions."""

import contextlib
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pytest_kernelpro.capture.call import is_argument
from pytest_kernelpro.capture.tensors import extent, is_plain, leaves, same_bits
from pytest_kernelpro.measure.backward import Form, incoming_gradients
from pytest_kernelpro.verify.runner import GONE, GRADIENT, NEW_TENSOR, Request


@dataclass
class Outputs:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    structure: dict[str, str] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)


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


def _differs(new: Any, old: Any) -> bool:
    return type(new) is not type(old) or repr(new) != repr(old)


def left_behind(before: dict[str, Any], after: dict[str, Any]) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    """From `Call.state` at both ends of a call: each change in words, and the tensors that have taken a place."""
    plain = {name: value for name, value in after.items() if type(value) in (bool, int, float, str)}
    changed = {name: value for name, value in plain.items() if _differs(value, before.get(name))}
    new = {name: value.detach() for name, value in after.items() if is_plain(value) and value is not before.get(name)}
    watched = (name for name, value in before.items() if is_plain(value) or (is_argument(name) and value is not None))
    words = {name: GONE for name in watched if after.get(name) is None} | dict.fromkeys(new, NEW_TENSOR)
    # The caller may fill its own tensor anew before the next call.
    given = [(name, value) for name, value in before.items() if is_plain(value) and is_argument(name)]
    words |= {name: f"a view of {key}" for name, tensor in new.items() for key, old in given if overlap(tensor, old)}
    # A float's last digits depend on the order of operations.
    words |= {name: "changed" if type(value) is float else repr(value) for name, value in changed.items()}
    return words, {f"the new {name}": tensor for name, tensor in new.items()}


def gradients(outputs: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor], seed: int) -> dict[str, torch.Tensor]:
    """Of a random weighting of the outputs, which is the same in every process and data type. Empty if it raises."""
    with contextlib.suppress(RuntimeError):
        return backward(outputs, inputs, Request(seed=seed))[0]
    return {}


def backward(
    outputs: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor], request: Request
) -> tuple[dict[str, torch.Tensor], bool]:
    """The gradients, and whether the pass overwrote one that it was given, which other branches of a model share."""
    attached = [tensor for tensor in outputs.values() if tensor.requires_grad]
    if not attached or not inputs:
        return {}, False

    def weighting() -> list[torch.Tensor]:
        return incoming_gradients(map(Form.of, attached), request.seed, odd=request.odd_backward)

    for keeps_graph in (True, False) if request.second_backward else (False,):
        given = weighting()
        found = torch.autograd.grad(attached, list(inputs.values()), given, keeps_graph, materialize_grads=True)
    is_overwritten = not all(map(same_bits, given, weighting()))
    return {GRADIENT + name: gradient for name, gradient in zip(inputs, found, strict=True)}, is_overwritten


def add_gradients(outputs: Outputs, found: dict[str, torch.Tensor | None], inputs: dict[str, torch.Tensor]) -> None:
    """Those of a timed backward pass, in the form that `backward` gives them."""
    for name, gradient in found.items():
        if gradient is None:
            outputs.gradients[GRADIENT + name] = torch.zeros_like(inputs[name])
        elif type(gradient) is torch.Tensor:
            outputs.gradients[GRADIENT + name] = gradient.to_dense()
        else:  # a subclass could put its work off until it is read
            outputs.unreadable.append(f"{type(gradient).__name__} as {GRADIENT}{name}")


class Memory(NamedTuple):
    """From a tensor's first byte to its last."""

    device: torch.device
    start: int
    end: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Memory":
        return cls(tensor.device, start := tensor.data_ptr(), start + extent(tensor) * tensor.element_size())

    def overlaps(self, other: "Memory") -> bool:
        return max(self.start, other.start) < min(self.end, other.end) and self.device == other.device


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    return Memory.of(first).overlaps(Memory.of(second))
