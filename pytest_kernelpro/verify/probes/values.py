"""Calls on values that random draws never give: NaN, infinity, whole masked rows, and repeated indices."""

import functools
import math
from collections.abc import Callable, Iterator

import torch

from pytest_kernelpro.capture.call import Inputs, is_argument, representatives
from pytest_kernelpro.verify.probes.gradients import WITH_GRADIENTS, needing
from pytest_kernelpro.verify.probes.probe import Probe, Rule, Weight
from pytest_kernelpro.verify.probes.prober import Prober
from pytest_kernelpro.verify.probes.types import FLOATS
from pytest_kernelpro.verify.runner import Request
from pytest_kernelpro.verify.tolerance import magnitude
from pytest_kernelpro.verify.variants import is_mask, is_sorted_index

_MOST_TENSORS, _MOST_PLACES = 3, 16
_NOISE_SHARES = tuple(0.005 * 2 ** (step / 3) for step in range(12))
Change = Callable[[torch.Tensor], torch.Tensor]


def _probe(prober: Prober, words: str, names: list[str], change: Change, rule: Rule = "values") -> Probe:
    return Probe(words, functools.partial(prober.hidden.changed, names, change, prober.inputs), rule=rule)


def _scattered(value: float, tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.flatten().clone()
    count = min(_MOST_PLACES, flat.numel() // 64 + 1, flat.numel())
    generator = torch.Generator()
    generator.seed()
    flat[torch.randint(max(flat.numel(), 1), (count,), generator=generator, device="cpu")] = value
    return flat.view(tensor.shape)


def _rows_of(value: float, tensor: torch.Tensor) -> torch.Tensor:
    """The first row and one in the middle. Of a vector, all of it."""
    rows = tensor.reshape(math.prod(tensor.shape[:-1]), -1).clone() if tensor.dim() > 1 else tensor.clone()[None]
    rows[:: len(rows) // 2 + 1] = value
    return rows.view(tensor.shape)


def _masks(prober: Prober) -> Iterator[tuple[str, float, float]]:
    """Each with its two values."""
    for name, tensor in prober.hidden.base.items():
        if not is_argument(name) or not tensor.dim() or not tensor.numel():
            continue
        if tensor.is_floating_point() and is_mask(tensor):
            yield name, float(tensor.detach().min()), float(tensor.detach().max())
        elif not tensor.is_floating_point() and not tensor.is_complex() and ((tensor == 0) | (tensor == 1)).all():
            yield name, 0, 1


def other_scales(prober: Prober) -> None:
    """The test's own call has these among its hidden inputs."""
    shifts = {"small values": (1e-3, 0.0), "large values": (30.0, 0.0), "a large offset": (1.0, 1.0)}
    for words, (factor, offset) in shifts.items():
        make = functools.partial(prober.hidden.shifted, factor, offset)
        prober.each(words, [Probe(words, make, is_extreme=factor >= 1)])


def noisy_values(prober: Prober) -> None:
    """For a result that selects. Only a narrow band of noise reaches its thresholds and keeps its groups."""
    tested = prober.tested
    if prober.gives_integers and tested.data:
        blurs = {share: functools.partial(tested.blurred, share) for share in _NOISE_SHARES}
        probes = (
            Probe(f"the test's values with {share:.1%} of noise", functools.partial(tested.changed, tested.data, blur))
            for share, blur in blurs.items()
        )
        prober.each("the test's values with noise", probes)


def tied_values(prober: Prober, *, with_gradients: bool) -> None:
    """Versions may break a tie differently, and still both be right, so a difference is only reported.

    That does not hold where the original asks for a stable order.
    """

    def coarse(tensor: torch.Tensor) -> torch.Tensor:
        step = 2.0 ** round(math.log2(magnitude(tensor).rms or 1.0))
        return (tensor / step).round() * step

    if prober.hidden.data:
        words, inputs = "values with many ties", prober.hidden.changed(prober.hidden.data, coarse, prober.inputs)
        make = functools.partial(needing, prober.hidden.data, inputs) if with_gradients else inputs.copy
        weight: Weight = "remote" if prober.source.turns_on("stable") else "inner"
        prober.each(words, [Probe(words, make, WITH_GRADIENTS if with_gradients else Request(), weight=weight)])


def non_finite_values(prober: Prober) -> None:
    base = prober.hidden.base
    data = [name for name in prober.hidden.data if base[name].dtype in FLOATS]
    for name in representatives(data)[:_MOST_TENSORS]:
        words = f"NaN in {name}"
        prober.each(words, [_probe(prober, words, [name], functools.partial(_scattered, math.nan), "nan")])
    # Not in weights: a sum of their terms may be taken in any order, and inf - inf depends on it.
    rank = max((base[name].dim() for name in data), default=0)
    for name in [name for name in representatives(data) if base[name].dim() == rank][:_MOST_TENSORS]:
        for words, place, sign in (
            (f"minus infinity in {name}", _scattered, -1),
            (f"infinity in {name}", _scattered, 1),
            (f"whole rows of minus infinity in {name}", _rows_of, -1),
        ):
            if prober.hidden.signs.get(name, sign) == sign:
                prober.each(words, [_probe(prober, words, [name], functools.partial(place, sign * math.inf))])
    for words, where in _paddings(prober):
        garbage_under(prober, words, where)


def _paddings(prober: Prober) -> Iterator[tuple[str, torch.Tensor]]:
    """Guesses at the places that the original leaves out."""
    inputs, masks = prober.inputs, {name: values for name, *values in _masks(prober)}
    for name, values in masks.items():
        yield from ((f"where {name} is {value:g}", inputs[name] == value) for value in values)
    for name in representatives(name for name in indices_in(prober.hidden.base) if name not in masks):
        indices = inputs[name]
        if int(indices.min()) < 0:
            yield f"where {name} is negative", indices < 0
        shapes = (inputs[each].shape for each in prober.hidden.data)
        for length in {shape[1] for shape in shapes if len(shape) > 1 and shape[:1] == indices.shape}:
            yield f"beyond the lengths in {name}", torch.arange(length, device=indices.device) >= indices[:, None]


def garbage_under(prober: Prober, words: str, where: torch.Tensor, changes: Inputs | None = None) -> None:
    """`where` lines up with a tensor's last dimensions or with its first."""
    places = {}
    for name in prober.hidden.data if where.any() else ():
        tensor = prober.inputs[name]
        extra = (1,) * (tensor.dim() - where.dim())
        for shape in ((*where.shape, *extra), (*extra, *where.shape)) if tensor.dim() >= where.dim() else ():
            if tensor.dtype in FLOATS and all(size in (1, its) for size, its in zip(shape, tensor.shape, strict=True)):
                places[name] = where.reshape(shape).to(tensor.device)

    def filled(value: float) -> Inputs:
        tensors = {name: (prober.inputs[name], at) for name, at in places.items()}
        garbage = {
            n: t.detach().masked_fill(at, value).requires_grad_(t.requires_grad) for n, (t, at) in tensors.items()
        }
        return garbage | (changes or {})

    probes = (Probe(f"{value} {words}", functools.partial(filled, value)) for value in (math.nan, math.inf))
    prober.each(f"NaN and infinity {words}", probes if places else ())


def masks_and_indices(prober: Prober) -> None:
    masks = list(_masks(prober))
    for name, *values in masks:
        for value in values:
            words = f"whole rows of {value:g} in {name}"
            prober.each(words, [_probe(prober, words, [name], functools.partial(_rows_of, value))])
    # Compiled code may scatter, in which repeats race, or trust its indices to be in order.
    for name in representatives(indices_in(prober.hidden.base)) if not prober.is_opaque else ():
        if name not in (mask for mask, *_ in masks):
            prober.each(f"other indices in {name}", _other_indices(prober, name))


def indices_in(inputs: Inputs) -> list[str]:
    kinds = (torch.int32, torch.int64)
    return [name for name, each in inputs.items() if is_argument(name) and each.dtype in kinds and each.numel() > 1]


def with_some(value: int, tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.flatten().clone()
    flat[::3] = value
    return flat.view(tensor.shape)


def _other_indices(prober: Prober, name: str) -> Iterator[Probe]:
    base = prober.hidden.base
    if is_sorted_index(base[name]):
        # Offsets have to stay in order. One index for each row of the data need not.
        if not any(base[name].shape[-1] in base[each].shape for each in prober.hidden.data):
            return
        yield _probe(prober, f"{name} out of order", [name], prober.hidden.shuffled)
    yield _probe(prober, f"larger values in {name}", [name], lambda tensor: 2 * tensor)
    yield _probe(prober, f"repeated zeros in {name}", [name], functools.partial(with_some, 0))
    yield _probe(
        prober, f"one value throughout {name}", [name], lambda tensor: torch.full_like(tensor, int(tensor.max()))
    )
