"""Calls whose labels are far larger than the test's, as hashed ids are."""

import torch

from pytest_kernelpro.capture.call import is_argument, representatives
from pytest_kernelpro.verify.oracle import Unusable
from pytest_kernelpro.verify.probes.comparison import has_effect
from pytest_kernelpro.verify.probes.probe import Probe
from pytest_kernelpro.verify.probes.prober import Prober

_MOST_TENSORS = 3
# Past the whole numbers that float32 holds exactly.
_BITS = 26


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


def large_labels(prober: Prober) -> None:
    """Not for compiled code, which might use them as addresses all the same."""
    base = prober.tested.base
    names = [name for name, each in base.items() if is_argument(name) and each.dtype in (torch.int32, torch.int64)]
    for name in () if prober.is_opaque else representatives(names)[:_MOST_TENSORS]:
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
