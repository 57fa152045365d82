"""Calls whose integers are far larger than the test's, as hashed ids and late positions are."""

import functools

import torch

from pytest_kernelpro.capture.call import Inputs, is_argument, representatives, tensors_in
from pytest_kernelpro.verify.oracle import Unusable
from pytest_kernelpro.verify.probes.comparison import has_effect
from pytest_kernelpro.verify.probes.probe import Probe, word_for
from pytest_kernelpro.verify.probes.prober import Prober
from pytest_kernelpro.verify.probes.types import in_one_type

_MOST_TENSORS = 3
# Past the whole numbers that float32 holds exactly.
_BITS = 26
# So far past those that bfloat16 holds exactly that the loss shows above its own rounding of the result.
_LATE = 30_000
_INTEGERS = (torch.int32, torch.int64)


def _are_labels(prober: Prober, name: str) -> bool:
    """Whether only their equality counts. They trade names to show it, which keeps an index within its range."""
    base = prober.tested.base
    values, places = base[name].unique(return_inverse=True)
    if not 1 < len(values) <= base[name].numel() // 2:
        return False
    try:
        return not has_effect(prober.results_on(base | {name: values.roll(1)[places]}), prober.results_on(base))
    except Unusable:
        return False


def _integers(prober: Prober, inputs: Inputs) -> list[str]:
    """None of compiled code's, which might use them as addresses all the same."""
    names = [name for name, each in tensors_in(inputs).items() if is_argument(name) and each.dtype in _INTEGERS]
    return [] if prober.is_opaque else representatives(names)[:_MOST_TENSORS]


def _are_quantities(prober: Prober, name: str) -> bool:
    """Whether the original computes with them. It then takes floats too, and would refuse those as an index."""
    inputs = prober.inputs
    try:
        usual = prober.results_on(inputs)
        as_floats, shifted = (prober.results_on(inputs | {name: inputs[name].float() + step}) for step in (0, 0.5))
    except Unusable:
        return False
    return not has_effect(as_floats, usual) and has_effect(shifted, usual)


def large_quantities(prober: Prober, dtype: torch.dtype | None = None) -> None:
    """With a `dtype`, beside floating inputs of that type, which cannot hold such numbers."""
    for name in _integers(prober, prober.inputs):
        if _are_quantities(prober, name):
            words, inputs = f"large numbers in {name}", prober.inputs | {name: prober.inputs[name] + _LATE}
            probe = Probe(words, inputs.copy, weight="remote")
            if dtype:
                make = functools.partial(in_one_type, prober, dtype, inputs)
                probe = Probe(f"{words}, in {word_for(dtype)}", make, rule="type", weight="remote", dtype=dtype)
            prober.each(probe.name, [probe])


def large_labels(prober: Prober) -> None:
    base = prober.tested.base
    for name in _integers(prober, base):
        if _are_labels(prober, name) and (bits := int(base[name].abs().max()).bit_length()) < _BITS:
            # The first are alike in a narrow integer, and the second in a float.
            others = {"far apart": base[name] << (_BITS - bits), "close together": base[name] + (1 << _BITS)}
            probes = (
                Probe(
                    f"large labels in {name}, {how}", (base | {name: other}).copy, weight="remote", twin=lambda _: base
                )
                for how, other in others.items()
            )
            prober.each(f"large labels in {name}", probes)
