"""Calls that need gradients, whether or not the test does."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator

from pytest_kernelpro.capture.call import Inputs, representatives, tensors_in
from pytest_kernelpro.verify.probes.probe import Probe
from pytest_kernelpro.verify.probes.prober import Prober
from pytest_kernelpro.verify.runner import Request

WITH_GRADIENTS = Request(gradients=True, tracked=True)
_MOST_ALONE = 6


def needing(names: Collection[str], inputs: Inputs) -> Inputs:
    return inputs | {name: t.detach().requires_grad_(name in names) for name, t in tensors_in(inputs).items()}


def _probes(prober: Prober) -> Iterator[Probe]:
    names, inputs = prober.hidden.free, prober.inputs
    everything = functools.partial(needing, names, inputs)
    yield Probe("inputs that need a gradient", everything, WITH_GRADIENTS)
    # As `result.sum().backward(retain_graph=True)` makes them.
    yield Probe("a broadcast gradient", everything, dataclasses.replace(WITH_GRADIENTS, odd_backward=True))
    yield Probe("a second backward pass", everything, dataclasses.replace(WITH_GRADIENTS, second_backward=True))
    # A guard may look at some of them only. Arguments come last among the names.
    alone = representatives(names)[-_MOST_ALONE:]
    for name in alone if len(names) > 1 else ():
        yield Probe(f"a gradient for {name} alone", functools.partial(needing, [name], inputs), WITH_GRADIENTS)
    if weights := [name for name in names if name not in prober.hidden.data and name not in alone]:
        yield Probe("gradients for parameters alone", functools.partial(needing, weights, inputs), WITH_GRADIENTS)


def with_gradients(prober: Prober) -> None:
    if prober.hidden.free:
        prober.each("inputs that need a gradient", _probes(prober))


def with_every_gradient(prober: Prober) -> None:
    if prober.hidden.free:
        prober.first("inputs that need a gradient", itertools.islice(_probes(prober), 1))


def without_gradients(prober: Prober) -> None:
    if any(tensor.requires_grad for tensor in prober.hidden.base.values()):
        name = "inputs that need no gradient"
        prober.each(name, [Probe(name, functools.partial(needing, (), prober.inputs))])
