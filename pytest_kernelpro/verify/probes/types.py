"""Calls in other data types."""

import functools
from collections.abc import Iterable

import torch

from pytest_kernelpro.capture.call import Inputs, device_of, is_argument
from pytest_kernelpro.verify.probes.probe import Probe, word_for
from pytest_kernelpro.verify.probes.prober import Prober
from pytest_kernelpro.verify.runner import Request

# The widest first: a kernel that takes them for the test's type then stays inside their memory.
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# In fp16 the sum of 70 of the first overflows, the square of the second, and the exponential of the third.
_SCALES = (1000.0, 300.0, 20.0)
_OTHER_INDEX = {torch.int64: torch.int32, torch.int32: torch.int64}


def _cast(names: Iterable[str], dtype: torch.dtype, inputs: Inputs) -> Inputs:
    return inputs | {name: inputs[name].detach().to(dtype).requires_grad_(inputs[name].requires_grad) for name in names}


def _main(prober: Prober) -> tuple[str, list[str]] | None:
    """The chief floating input, and all that are of its type."""
    base = prober.hidden.base
    main = max(
        (name for name in prober.hidden.data if base[name].dtype in FLOATS),
        key=lambda name: base[name].dim(),
        default=None,
    )
    return None if main is None else (main, [name for name in base if base[name].dtype == base[main].dtype])


def in_one_type(prober: Prober, dtype: torch.dtype, inputs: Inputs) -> Inputs:
    found = _main(prober)
    return _cast(found[1], dtype, inputs) if found else inputs


def other_floats(prober: Prober) -> None:
    if not (found := _main(prober)):
        return
    hidden, (main, names) = prober.hidden, found
    usual = hidden.base[main].dtype

    def in_type(name: str, dtype: torch.dtype, inputs: Inputs) -> Probe:
        twin = functools.partial(_cast, names, usual) if prober.is_opaque else None
        return Probe(name, functools.partial(_cast, names, dtype, inputs), rule="type", twin=twin, dtype=dtype)

    def large(scale: float) -> Probe:
        inputs = hidden.changed(
            [main], lambda tensor: hidden.noise(tensor).mul_(0.5).add_(1).mul_(scale), prober.inputs
        )
        return in_type(f"values of about {scale:g} in float16", torch.float16, inputs)

    for dtype in (dtype for dtype in FLOATS if dtype != usual):
        name = f"inputs in {word_for(dtype)}"
        if prober.each(name, [in_type(name, dtype, prober.inputs)]):
            if dtype == torch.float16:
                prober.first("large values in float16", map(large, _SCALES))
        elif prober.is_opaque and dtype == torch.float32:  # it is written for one type, and may crash on a narrower
            return


def narrow_integers(prober: Prober) -> None:
    """Labels and pixels are often stored so, and arithmetic that is done before widening them wraps around."""
    if prober.is_opaque:
        return
    base, inputs = prober.hidden.base, prober.inputs
    wide = [name for name in base if base[name].dtype in _OTHER_INDEX and is_argument(name) and base[name].numel()]
    for dtype in (torch.uint8, torch.int16):
        limits = torch.iinfo(dtype)
        if names := [name for name in wide if limits.min <= inputs[name].min() and inputs[name].max() <= limits.max]:
            name, make = f"integers in {word_for(dtype)}", functools.partial(_cast, names, dtype, inputs)
            # The original may wrap around itself, or take bytes for a mask.
            prober.each(name, [Probe(name, make, weight="remote", twin=lambda _: inputs)])


def mixed_types(prober: Prober) -> None:
    """Compiled code would misread them."""
    if prober.is_opaque:
        return
    base = prober.hidden.base
    for dtype, other in _OTHER_INDEX.items():
        if names := [name for name, tensor in base.items() if tensor.dtype == dtype and is_argument(name)]:
            name = f"indices in {word_for(other)}"
            prober.each(name, [Probe(name, functools.partial(_cast, names, other, prober.inputs), weight="remote")])
    if not (found := _main(prober)) or base[found[0]].dtype != torch.float32:
        return
    if len(found[1]) > 1:
        name = f"{found[0]} in bfloat16 and the rest in float32"
        make = functools.partial(_cast, found[:1], torch.bfloat16, prober.inputs)
        prober.each(name, [Probe(name, make, rule="type", weight="remote", dtype=torch.bfloat16)])
    name, dtype = "a call under autocast", torch.get_autocast_dtype(device_of(prober.inputs).type)
    prober.each(name, [Probe(name, dict, Request(autocast=True), "type", "common", dtype=dtype)])
