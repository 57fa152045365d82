"""Calls on the same values in other layouts and containers. The layout of the result counts too."""

import re
from collections.abc import Callable

import torch

from pytest_kernelpro.capture.call import ITERATORS, is_argument
from pytest_kernelpro.capture.tensors import channels_last_format
from pytest_kernelpro.verify.probes.probe import Probe, Rule, Weight
from pytest_kernelpro.verify.probes.prober import Prober


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=channels_last_format(tensor) or torch.contiguous_format)


def _permuted(tensor: torch.Tensor) -> torch.Tensor:
    """As heads that are split from the features are, or a batch that was stored with time first."""
    dims = (1, 2) if tensor.dim() > 3 else (0, 1)
    return tensor.transpose(*dims).contiguous().transpose(*dims) if tensor.dim() > 1 else tensor


def _expanded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[:1].expand(tensor.shape) if tensor.dim() > 1 else tensor


def _try(
    prober: Prober,
    name: str,
    change: Callable[[torch.Tensor], torch.Tensor],
    names: list[str],
    rule: Rule,
    weight: Weight,
) -> None:
    inputs = prober.inputs
    changed = {each: change(inputs[each].detach()).requires_grad_(inputs[each].requires_grad) for each in names}
    if any(tensor.stride() != inputs[each].stride() for each, tensor in changed.items()):
        prober.each(name, [Probe(name, lambda: inputs | changed, rule=rule, weight=weight)])


def _arguments(prober: Prober) -> list[str]:
    return [name for name in prober.hidden.base if is_argument(name)]


def contiguous_inputs(prober: Prober) -> None:
    _try(prober, "contiguous inputs", torch.Tensor.contiguous, _arguments(prober), "format", "strict")


def other_layouts(prober: Prober) -> None:
    names = _arguments(prober)
    _try(prober, "channels-last inputs", _channels_last, names, "format", "strict")
    # PyTorch's own operators differ in whether their result follows such strides.
    _try(prober, "permuted inputs", _permuted, names, "format", "remote")
    if len(matrices := [name for name in names if prober.inputs[name].dim() > 1]) > 1:
        _try(prober, f"{matrices[-1]} alone permuted", _permuted, matrices[-1:], "values", "strict")
        # Compiled code may read a whole batch all the same.
        if not prober.is_opaque and matrices[-1] not in prober.written:
            _try(prober, f"{matrices[-1]} expanded from one row", _expanded, matrices[-1:], "values", "strict")


def iterators(prober: Prober) -> None:
    """As `model.parameters()` is one. A second loop over it finds nothing, and does not raise."""
    if any(re.match(r"\w+\[[^]]+\]\[\d+\]", name) for name in _arguments(prober)):
        name = "an iterator in place of each list"
        prober.each(name, [Probe(name, lambda: {ITERATORS: True}, weight="remote", twin=lambda _: prober.inputs)])
