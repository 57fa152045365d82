"""Calls of other ranks, on empty tensors, and at sizes that the patch itself names."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

import torch

from pytest_kernelpro.capture.call import Inputs, shapes_in_words
from pytest_kernelpro.verify.oracle import Unusable
from pytest_kernelpro.verify.probes.probe import Probe, Weight
from pytest_kernelpro.verify.probes.prober import Prober
from pytest_kernelpro.verify.variants import HiddenInputs

Shapes = dict[str, tuple[int, ...]]
_MOST_GROUPS, _MOST_GROWTH, _MOST_BROADCAST = 3, 16, 4
_LONG = 4096
# What other sizes shrink to meanwhile. A roomy one still holds a convolution's window.
_TINY, _ROOMY = 4, 16
# A square, or a roomy tensor, grows to at most this many values, or twice the test's largest.
_ELEMENTS = 1 << 24


def batches(hidden: HiddenInputs) -> list[list[str]]:
    """Guesses at which tensors share a batch dimension, the likeliest first."""
    shapes = {name: shape for name, shape in hidden.shapes.items() if shape}
    guesses = []
    rank = max(map(len, shapes.values()), default=0)
    # One of a lower rank is a weight, unless it holds indices.
    for shape in (each for name, each in shapes.items() if len(each) == rank or name not in hidden.data):
        alike = [name for name in shapes if shapes[name][0] == shape[0]]
        guesses += [alike, [name for name in alike if len(shapes[name]) == len(shape)], alike[:1]]
    return [list(names) for names in dict.fromkeys(map(tuple, guesses))][:_MOST_GROUPS]


def with_batch(hidden: HiddenInputs, names: list[str], size: int) -> Inputs:
    return hidden.resized(hidden.shapes | {name: (size, *hidden.shapes[name][1:]) for name in names})


def _with_sizes(hidden: HiddenInputs, moves: dict[int, int]) -> Inputs:
    shapes = hidden.shapes.items()
    return hidden.resized({name: tuple(moves.get(size, size) for size in shape) for name, shape in shapes})


def _too_large() -> Inputs:
    raise Unusable("they would be far larger than the test's")


def _grown(words: str, hidden: HiddenInputs, old: int, new: int, others: int) -> Iterator[Probe]:
    """With that size grown wherever it stands, and then only in each tensor's last place, as an image's width."""

    def resized(shape: tuple[int, ...], places: list[int], most: int) -> tuple[int, ...]:
        shrunk = (min(size, most) if size in hidden.free_sizes else size for size in shape)
        return tuple(new if dim in places else size for dim, size in enumerate(shrunk))

    places = {name: [dim for dim, size in enumerate(shape) if size == old] for name, shape in hidden.shapes.items()}
    everywhere = {name: resized(shape, places[name], others) for name, shape in hidden.shapes.items()}
    last = {name: resized(shape, places[name][-1:], _ROOMY) for name, shape in hidden.shapes.items()}
    allowed = max(_ELEMENTS, *(2 * math.prod(shape) for shape in hidden.shapes.values()))
    is_square = any(len(each) > 1 for each in places.values())
    for shapes in [everywhere] if last == everywhere else [everywhere, last]:
        fits = (shapes is everywhere and not is_square) or max(map(math.prod, shapes.values())) <= allowed
        yield _sized(words, hidden.resized(shapes)) if fits else Probe(words, _too_large)


def _sized(words: str, inputs: Inputs, weight: Weight = "strict") -> Probe:
    return Probe(f"{words} ({shapes_in_words(inputs)})", lambda: inputs, weight=weight)


def _reshaped(names: list[str], change: Callable[[torch.Tensor], torch.Tensor], inputs: Inputs) -> Inputs:
    return inputs | {name: change(inputs[name].detach()).requires_grad_(inputs[name].requires_grad) for name in names}


def other_ranks(prober: Prober) -> None:
    inputs, results = prober.inputs, prober.result_shapes

    def ranked(names: list[str], change: Callable[[torch.Tensor], torch.Tensor], twin: Inputs = inputs) -> Probe:
        changed = _reshaped(names, change, twin)
        # Rows that become the result's columns, as the second operand's of a table of distances do, are no batch.
        size = len(prober.hidden.base[names[0]])
        is_across = all(shape[-1:] == (size,) != shape[:1] for shape in results)
        words = f"another rank ({shapes_in_words(changed)})"
        return Probe(words, lambda: changed, twin=lambda _: twin, weight="inner" if is_across else "strict")

    def higher(names: list[str]) -> Iterator[Probe]:
        # A leading 1 before a batch of one fits any code that broadcasts, and so shows nothing.
        twin = inputs if len(inputs[names[0]]) > 1 else with_batch(prober.hidden, names, 4)
        size = len(twin[names[0]])
        if factor := next((each for each in (2, 3, 5, 7) if size > each and not size % each), None):
            yield ranked(names, lambda tensor: tensor.unflatten(0, (factor, -1)), twin)
        yield ranked(names, lambda tensor: tensor[None], twin)

    def lower(names: list[str]) -> Iterator[Probe]:
        if inputs[names[0]].dim() > 2 and all(inputs[name].dim() > 1 for name in names):
            yield ranked(names, lambda tensor: tensor.flatten(0, 1))
        if inputs[names[0]].dim() > 1 and len(inputs[names[0]]):
            yield ranked(names, lambda tensor: tensor[0], _reshaped(names, lambda tensor: tensor[:1], inputs))

    prober.until_one_works("a higher rank", map(higher, batches(prober.hidden)))
    prober.until_one_works("a lower rank", map(lower, batches(prober.hidden)))


def _lengths(prober: Prober, length: int, words: str) -> None:
    """Of a sequence: a size that is neither the batch nor the features."""
    shape = max(prober.hidden.shapes.values(), key=len, default=())
    for old in dict.fromkeys(size for size in shape[1:-1] if size > 1 and size in prober.hidden.free_sizes):
        inputs = _with_sizes(prober.hidden, {old: length})
        prober.each(f"{words} in place of {old}", [_sized(words, inputs, "remote" if len(shape) > 3 else "strict")])


def empty_tensors(prober: Prober) -> None:
    hidden = prober.hidden
    empty = (_sized("an empty batch", with_batch(hidden, names, 0)) for names in batches(hidden))
    prober.first("an empty batch", empty)
    _lengths(prober, 0, "a length of 0")


def odd_sizes(prober: Prober, named: Iterable[int]) -> None:
    """`named` are the whole numbers in the patch, of which any may be a tile or a limit."""
    hidden, named = prober.hidden, list(named)
    _lengths(prober, 1, "a length of 1")
    for old in sorted(hidden.free_sizes)[-_MOST_GROUPS:]:
        if limit := max((number for number in named if old <= number <= _MOST_GROWTH * old), default=0):
            words = f"a size above the patch's {limit}"
            prober.first(f"a size above {limit}", _grown(words, hidden, old, limit + 3, _ROOMY))
    later = [name for name, shape in hidden.shapes.items() if len(shape) > 1][1:] if not prober.is_opaque else []
    places = [(name, dim) for name in later for dim in (0, 1) if hidden.shapes[name][dim] > 1]
    prober.each("broadcast arguments", (_broadcast(prober, *place) for place in places[:_MOST_BROADCAST]))


def long_dimensions(prober: Prober) -> None:
    """A running product underflows, and a running sum drifts, only after many more steps than a test takes.

    Not where the result holds integers: among so many values some are tied, and versions may order those differently.
    """
    hidden = prober.hidden
    for old in () if prober.is_opaque or prober.gives_integers else sorted(hidden.free_sizes)[-_MOST_GROUPS:]:
        if (new := min(32 * old, _LONG)) >= 4 * old:
            words = f"a length of {new} in place of {old}"
            prober.first(words, _grown(words, hidden, old, new, _TINY))


def untied_sizes(prober: Prober) -> None:
    """Queries and keys are as long, and have as many heads, only because the test made them so."""
    hidden = prober.hidden
    shape = max(hidden.shapes.values(), key=len, default=())
    for dim, old in list(enumerate(shape))[1:-1] if not prober.is_opaque else ():
        tied = [name for name, each in hidden.shapes.items() if len(each) == len(shape) and each[dim] == old]
        if len(tied) > 1 and old > 1:
            halved = (_halved(prober, names, dim) for names in (tied[:1], tied[1:]))
            prober.each(f"different sizes along dimension {dim}", halved)


def _halved(prober: Prober, names: list[str], dim: int) -> Probe:
    old = prober.inputs[names[0]].shape[dim]
    inputs = _reshaped(names, lambda tensor: tensor.narrow(dim, 0, old // 2).contiguous(), prober.inputs)
    words = f"{' and '.join(names[:2])} halved along dimension {dim}"
    return Probe(words, lambda: inputs, shortened=(dim, old, old // 2))


def _broadcast(prober: Prober, name: str, dim: int) -> Probe:
    shape = prober.hidden.shapes[name]
    make = functools.partial(_reshaped, [name], lambda tensor: tensor.narrow(dim, 0, 1).contiguous(), prober.inputs)
    twin = functools.partial(_reshaped, [name], lambda tensor: tensor.expand(shape).contiguous())
    return Probe(f"{name} broadcast along dimension {dim}", make, weight="remote", twin=twin)
