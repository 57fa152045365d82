"""Other values for an argument, a default or a module's attribute. The original decides which of them make sense."""

import re
from collections.abc import Iterator, Sequence

import torch

from pytest_kernelpro.capture.call import device_of, is_argument
from pytest_kernelpro.verify.probes.probe import Results, word_for
from pytest_kernelpro.verify.probes.prober import Prober
from pytest_kernelpro.verify.probes.types import FLOATS
from pytest_kernelpro.verify.probes.values import indices_in
from pytest_kernelpro.verify.runner import Choice

# Strings that code hands on to PyTorch without naming them.
_PYTORCHS_WORDS = (("mean", "sum", "none"), ("mean", "sum", "max"), ("none", "tanh"), ("zeros", "reflect", "circular"))
# An index that stands for "nothing here".
MARKER = re.compile(r"ignore|pad|blank", re.IGNORECASE)
_MOST_VALUES, _MOST_SHAPES = 6, 10
# Large for an epsilon, and small for a cap.
_TELLING = 0.3


def other_values(prober: Prober, choice: Choice) -> list[object]:
    """For a choice that is not None."""
    value = choice.value
    named = prober.source.compared_with(choice.word, value)
    found: list[object]
    if isinstance(value, bool):
        found = [not value]
    elif isinstance(value, int):
        found = [*_whole_numbers(prober, choice.word, value), *(each for each in named if isinstance(each, int))]
    elif isinstance(value, float):
        usual = 0.75 * value if 0.05 < abs(value) < 3 else _TELLING
        found = [usual, 0.0, 1.0, *(float(each) for each in named if isinstance(each, int | float))]
    elif isinstance(value, str):
        found = [each for each in named if isinstance(each, str)]
        found += [word for words in _PYTORCHS_WORDS if value in words and not found for word in words]
        found += [] if found else ["another"]  # for an `else`
    else:
        return [each for each in _dtypes() if each != value]
    return [each for each in dict.fromkeys(found) if each != value][:_MOST_VALUES]


def _dtypes() -> list[object]:
    return [{"dtype": word_for(dtype)} for dtype in FLOATS[1:]]


def _an_index(prober: Prober, word: str) -> list[int]:
    names = indices_in(prober.hidden.base) if MARKER.search(word) else []
    return [int(prober.inputs[name].flatten()[1]) for name in names[:1]]


def _whole_numbers(prober: Prober, word: str, value: int) -> Iterator[int]:
    yield from _an_index(prober, word)
    yield from (other for _, other in prober.hidden.other_values({word: value}) if isinstance(other, int))
    if prober.is_opaque:  # it may state a size, beyond which compiled code would read
        return
    if re.fullmatch(r"dims?|axis|axes", word):
        yield from (0, 1, -1)
    elif value >= 0:
        yield from (value + 1, max(value // 2, 1), 1)


def in_place_of_none(prober: Prober, choice: Choice, usual: Results) -> Iterator[Sequence[object]]:
    """In rounds, the likeliest first."""
    named = prober.source.compared_with(choice.word, None)
    may_be = {word for word in ("Tensor", "int", "float", "str", "bool") if re.search(rf"\b{word}\b", choice.hint)}
    if "dtype" in choice.word + choice.hint:
        yield _dtypes()
        return
    plain: list[object] = [*named, *_an_index(prober, choice.word), _TELLING, 2, 5, True]
    plain = [each for each in plain if type(each).__name__ in (may_be or ("int", "float", "str"))]
    if may_be and "Tensor" not in may_be:
        yield plain
        return
    shapes, is_a_mask = _likely_shapes(prober, usual), bool(re.search("mask|keep|valid", choice.word))
    main = next((prober.inputs[name].dtype for name in prober.hidden.data), torch.float32)
    if prober.is_opaque:  # one at a time, the largest first, since it reads as much as it expects
        shapes.sort(key=lambda shape: -shape.numel())
        yield from ([_drawn(prober, shape, torch.bool if is_a_mask else main)] for shape in shapes)
        return
    if is_a_mask:
        masks = [_drawn(prober, shape, torch.bool) for shape in shapes]
        yield [*masks, *(mask.to(main) for mask in masks)]
    else:
        yield [*(_drawn(prober, shape, main) for shape in shapes), *plain]
        yield [_drawn(prober, shape, torch.bool) for shape in shapes]
    yield [_drawn(prober, shape, torch.int64) for shape in shapes]


def _likely_shapes(prober: Prober, usual: Results) -> list[torch.Size]:
    base = prober.hidden.base
    known = [tensor.shape for tensor in (*(base[name] for name in base if is_argument(name)), *usual.values())]
    known = [shape for shape in known if shape]
    shapes: list[tuple[int, ...]] = [*known[:1], *known[-1:], *(shape[-1:] for shape in known), *known]
    for shape in known[:1]:  # one for each token, for each sample, for each key, for each pair, or for each channel
        rows = shape[-2:-1]
        shapes += [shape[:-1], shape[:1], (shape[0], *rows), rows * 2 if len(shape) > 2 else (), shape[1:2], rows]
    shapes += [tensor.shape[:1] for name, tensor in base.items() if not is_argument(name)]
    largest = max((shape.numel() for shape in known), default=0)
    sizes = map(torch.Size, dict.fromkeys(map(tuple, filter(None, shapes))))
    return [size for size in sizes if size.numel() <= 16 * largest][:_MOST_SHAPES]


def _drawn(prober: Prober, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Positive, as a weight or a variance has to be. Whole numbers are small, so that they are valid as indices."""
    noise = prober.hidden.noise(torch.empty(shape, device=device_of(prober.inputs)))
    if dtype == torch.bool:
        return noise > 0
    return (noise.abs().clamp(max=2) + (0.25 if dtype.is_floating_point else 1)).to(dtype)
