"""Hidden inputs, derived from the test's own."""

import functools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from pytest_kernelpro.capture.call import DEFAULT, TRAINING, Inputs, is_argument, representatives, tensors_in
from pytest_kernelpro.capture.tensors import laid_out_like, without_broadcast
from pytest_kernelpro.verify.tolerance import is_inexact, magnitude

# Above this many elements, the larger size is left out.
_LARGE = 1 << 26
_MOST_SCALARS, _MOST_ALONE = 8, 4
Change = Callable[[torch.Tensor], torch.Tensor]
_PARAMETERS_OF_A_LAYER = 2
# extreme: values far larger than the test's, where a smooth function such as a sigmoid turns into a step.
# degenerate: full of ties, which versions may break differently, so only NaN and infinity are looked for.
# default, mode: a keyword that the reference may not take; a module's mode, of which the reference knows nothing.
Kind = Literal["plain", "extreme", "degenerate", "default", "mode"]


@dataclass(frozen=True)
class Variant:
    name: str
    make: Callable[[], Inputs]
    # Set where one tensor is shorter along this dimension than others that were as long: (dimension, old, new size).
    shortened: tuple[int, int, int] | None = None
    kind: Kind = "plain"
    # It takes more memory than the test's own inputs, and so may not fit where they do.
    is_larger: bool = False


class HiddenInputs:
    """With `fixed_layout`, as for a bare launch whose sizes and strides are arguments, only values change.

    The tensors in `signs` keep that sign through every change.
    """

    def __init__(
        self,
        inputs: Inputs,
        *,
        fixed_layout: bool = False,
        choices: Inputs | None = None,
        any_layout: bool = True,
        signs: dict[str, int] | None = None,
    ) -> None:
        self.base, self.choices, self.signs = tensors_in(inputs), choices or {}, signs or {}
        self._scalars = {} if fixed_layout else {name: v for name, v in inputs.items() if name not in self.base}
        self._fixed_layout, self._any_layout = fixed_layout, any_layout
        # Seeded by the system, so that no proposer can know the values.
        self._random = random.Random()
        self._floating = [name for name, tensor in self.base.items() if is_inexact(tensor) and not is_mask(tensor)]
        # A buffer may be a variance or a table, so it keeps its signs and its size.
        self.free = [name for name in self._floating if not name.startswith("buffer ")]
        self.data = [name for name in self.free if not name.startswith("parameter ")] or self.free
        # Of the tensors whose sizes a caller chooses.
        self.shapes = {
            name: tuple(self.base[name].shape) for name in self.base if not name.startswith(("parameter ", "buffer "))
        }
        bound = {size for name, tensor in self.base.items() if name not in self.shapes for size in tensor.shape}
        self.free_sizes = {size for shape in self.shapes.values() for size in shape if size > 1} - bound

    def screening(self) -> list[Variant]:
        return [Variant("the test's own inputs", lambda: self.base), Variant("new values of both signs", self.signed)]

    def all(self, *, scalars: bool = True) -> Iterator[Variant]:
        yield from self.screening()
        yield Variant("the test's values, moved and rescaled", self.refreshed)
        yield Variant("new positive values", lambda: self.changed(self.free, self._positive))
        # Random values seldom have what the test's were built to have, such as boxes that overlap. These keep some.
        for words, share in (("a little", 0.03), ("much", 0.08)):
            blur = functools.partial(self.blurred, share)
            yield Variant(f"the test's values with {words} noise", functools.partial(self.changed, self.data, blur))
        for name, factor in (("small values", 1e-3), ("large values", 30.0), ("very large values", 3e3)):
            yield Variant(name, functools.partial(self.shifted, factor, 0.0), kind="extreme" if factor > 1 else "plain")
        for name, offset in (("a large positive offset", 1.0), ("a large negative offset", -1.0)):
            yield Variant(name, functools.partial(self.shifted, 1.0, offset), kind="extreme")
        # Or a term that cancels badly could hide behind another's large values.
        for name in representatives(self.data)[:_MOST_ALONE] if len(self.data) > 1 else ():
            make = functools.partial(self.shifted, 1.0, 1.0, [name])
            yield Variant(f"a large offset in {name} alone", make, kind="extreme")
        # Distances to centres or codes cancel only where those lie as far out. In a stack of layers it would overflow.
        if 0 < len(self.free) - len(self.data) <= _PARAMETERS_OF_A_LAYER:
            make = functools.partial(self.shifted, 1.0, 1.0, self.free)
            yield Variant("one large offset in inputs and parameters", make, kind="extreme")
        yield Variant(
            "rows of very different sizes", lambda: self.changed(self.data[:1], _uneven, self.signed()), kind="extreme"
        )
        yield Variant(
            "a few outliers", lambda: self.changed(self.data, self._with_outliers, self.signed()), kind="extreme"
        )
        yield Variant("rows of zeros", lambda: self.changed(self.data, _padded, self.refreshed()), kind="degenerate")
        if self._fixed_layout:
            return
        if shuffled := [
            name for name, tensor in self.base.items() if name not in self._floating and _may_shuffle(name, tensor)
        ]:
            yield Variant("shuffled indices and masks", lambda: self.changed(shuffled, self.shuffled, self.refreshed()))
        if offsets := [name for name, tensor in self.base.items() if is_argument(name) and _are_offsets(tensor)]:
            for name in ("other splits into groups", "yet other splits into groups"):
                yield Variant(name, lambda: self.changed(offsets, self._split_anew, self.refreshed()))
        yield from self._other_scalars() if scalars else ()
        yield from self._other_mode()
        yield from self._other_sizes()
        if not self._any_layout:
            return
        arguments = [name for name in self.base if is_argument(name)]
        for name, change in (
            ("transposed strides", _transposed),
            ("gaps between elements", _strided),
            ("unaligned addresses", _unaligned),
        ):
            if change is not _transposed or any(self.base[argument].dim() > 1 for argument in arguments):
                yield Variant(name, functools.partial(self._relaid, arguments, change), is_larger=True)

    def refreshed(self, inputs: Inputs | None = None) -> Inputs:
        """New values from the same distribution."""
        return self.changed(self._floating, self._rolled, inputs)

    def rescaled(self, inputs: Inputs | None = None) -> Inputs:
        """New values with the same structure, for kernels that need sorted, triangular or such inputs."""
        return self.changed(self._floating, lambda tensor: tensor * self._random.uniform(0.75, 1), inputs)

    def nudged(self, inputs: Inputs, eps: float | None = None) -> Inputs:
        """Each value moved by about one rounding, to see how much the function magnifies that."""

        def nudge(tensor: torch.Tensor) -> torch.Tensor:
            step = eps / 2 if eps else torch.finfo(tensor.dtype).eps if tensor.element_size() >= 4 else 0
            return tensor * (1 + step * self.noise(tensor).clamp(-1, 1))

        return self.changed(self._floating, nudge, inputs)

    def changed(self, names: list[str], change: Change, inputs: Inputs | None = None) -> Inputs:
        inputs = dict(inputs or self.base)
        for name in names:
            tensor = inputs[name]
            values = without_broadcast(tensor.detach())
            is_8_bit = values.is_floating_point() and values.element_size() == 1
            values = _saturated(change(values.float()), values.dtype) if is_8_bit else change(values)
            values = (values.abs() * self.signs[name] if name in self.signs else values).to(tensor.dtype)
            same_layout = (
                values.stride() == tensor.stride() and values.shape == tensor.shape and not tensor.storage_offset()
            )
            inputs[name] = (values if same_layout else laid_out_like(tensor, values)).requires_grad_(
                tensor.requires_grad
            )
        return inputs

    def _generator(self, tensor: torch.Tensor) -> torch.Generator:
        return torch.Generator(tensor.device).manual_seed(self._random.getrandbits(63))

    def noise(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.randn(tensor.shape, dtype=tensor.dtype, device=tensor.device, generator=self._generator(tensor))

    def _rolled(self, tensor: torch.Tensor) -> torch.Tensor:
        shift = self._random.randrange(max(tensor.numel(), 1))
        return tensor.flatten().roll(shift).view(tensor.shape).mul_(self._random.uniform(0.75, 1))

    def _normal(self, tensor: torch.Tensor) -> torch.Tensor:
        size = magnitude(tensor).rms
        return self.noise(tensor).mul_(size if 1e-6 < size < 1e4 else 1.0)

    def blurred(self, share: float, tensor: torch.Tensor) -> torch.Tensor:
        return tensor + share * self._normal(tensor)

    def _positive(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._normal(tensor).abs().mul_(0.3).add_(1e-3)

    def signed(self) -> Inputs:
        return self.changed(self.free, self._normal, self.rescaled())

    def shifted(self, factor: float, offset: float, names: list[str] | None = None) -> Inputs:
        def shift(tensor: torch.Tensor) -> torch.Tensor:
            # Far enough for exp to overflow, and near enough for the type to still tell values apart.
            far, spread = (1000.0, 1.0) if tensor.element_size() >= 4 else (120.0, 4.0)
            return self.noise(tensor).mul_(spread if offset else factor).add_(offset * far)

        return self.changed(names or self.data, shift, self.signed() if names else None)

    def _with_outliers(self, tensor: torch.Tensor) -> torch.Tensor:
        flat = tensor.flatten().clone()
        for _ in range(min(5, flat.numel() // 4)):
            flat[self._random.randrange(flat.numel())] = self._random.choice((-1, 1)) * self._random.uniform(150, 250)
        return flat.view(tensor.shape)

    def shuffled(self, tensor: torch.Tensor) -> torch.Tensor:
        order = torch.randperm(tensor.numel(), device=tensor.device, generator=self._generator(tensor))
        return tensor.flatten()[order].view(tensor.shape)

    def _split_anew(self, offsets: torch.Tensor) -> torch.Tensor:
        """A leading 0 and the total stay, and no group outgrows the largest, which another argument may state."""
        lead = [0] if offsets[0] == 0 else []
        sizes = offsets.diff(prepend=offsets.new_zeros(1)).tolist()[len(lead) :]
        self._random.shuffle(sizes)
        largest = max(sizes)
        for giver, taker in zip(range(0, len(sizes), 2), range(1, len(sizes), 2), strict=False):
            most = min(sizes[giver], largest - sizes[taker])
            moved = self._random.choice((most, self._random.randint(0, most)))  # the first often empties a group
            sizes[giver], sizes[taker] = sizes[giver] - moved, sizes[taker] + moved
        return offsets.new_tensor([*lead, *sizes]).cumsum(0)

    def _relaid(self, names: list[str], change: Change) -> Inputs:
        inputs = self.refreshed()
        return inputs | {
            name: change(inputs[name].detach()).requires_grad_(inputs[name].requires_grad) for name in names
        }

    def _other_scalars(self) -> Iterator[Variant]:
        for name, other in self.other_values(self._scalars):
            yield Variant(f"{name} = {other!r}", functools.partial(self._with_scalar, name, other))
        for name, other in self.other_values({n: value for n, value in self.choices.items() if n != TRAINING}):
            make = functools.partial(self._with_scalar, name, other)
            yield Variant(f"{name.removeprefix(DEFAULT)}={other!r}, not its default", make, kind="default")

    def _other_mode(self) -> Iterator[Variant]:
        if TRAINING in self.choices:
            make = functools.partial(self._with_scalar, TRAINING, not self.choices[TRAINING])
            yield Variant("eval mode" if self.choices[TRAINING] else "training mode", make, kind="mode")

    def other_values(self, scalars: Inputs) -> Iterator[tuple[str, float]]:
        """Indices stay valid: a count of classes does not fall below them, and a marker among them is left alone."""
        indices = [t for t in self.base.values() if t.dtype in (torch.int32, torch.int64) and t.numel()]
        for name, value in list(scalars.items())[:_MOST_SCALARS]:
            if type(value) is not int:
                yield name, not value if type(value) is bool else value * 0.75 or 0.25
            elif not value or any(int(tensor.max()) == value - 1 for tensor in indices):
                yield name, value + 1
            elif value > 0 or not any(int(tensor.min()) == value for tensor in indices):
                yield name, value - 1

    def _with_scalar(self, name: str, value: float) -> Inputs:
        return self.refreshed() | {name: value}

    def _other_sizes(self) -> Iterator[Variant]:
        shapes, free = self.shapes, self.free_sizes

        def by_size(which: set[int], resize: Callable[[int], int]) -> dict[str, tuple[int, ...]]:
            return {
                name: tuple(resize(size) if size in which else size for size in shape) for name, shape in shapes.items()
            }

        def by_place(names: list[str], dim: int, resize: Callable[[int], int]) -> dict[str, tuple[int, ...]]:
            resized = {name: list(shape) for name, shape in shapes.items()}
            for name in names:
                resized[name][dim] = resize(resized[name][dim])
            return {name: tuple(shape) for name, shape in resized.items()}

        plans = [by_size(free, _ragged), by_size(free, _odd_multiple), by_size(free, lambda size: min(size, 3))]
        if sum(tensor.numel() for tensor in self.base.values()) < _LARGE and free:
            plans.append(by_size({max(free)}, lambda size: size + _odd_multiple(size)))
        plans += [by_size({size}, _ragged) for size in sorted(free, reverse=True)[:3]]
        # A fused gate and up projection is twice as wide as the down projection is deep, and has to stay so.
        plans.append(by_size(free, lambda size: _ragged_in_proportion(size, free)))
        # Sizes that are equal in the test need not be, as with a square matrix.
        shaped = [name for name, shape in shapes.items() if shape]
        for names, dim in ((shaped[:1], 0), (shaped[-1:], -1), (shaped, 0), (shaped, -1)):
            plans.append(by_place(names, dim, _odd_multiple if len(shaped) > 1 else _ragged))
        # A kernel that is guarded for round sizes only runs on other round sizes.
        plans += [by_place(shaped[:1], 0, _half), by_size(free, _half)]
        # A batch of one shows a `squeeze()` that takes too much, and a size that Triton turns into a constant.
        if shaped and len(first := shapes[shaped[0]]) > 1 and first[0] in free:
            plans.append(by_place([name for name in shaped if shapes[name][0] == first[0]], 0, lambda _: 1))
        seen = [shapes]
        for plan in plans:
            if plan not in seen:
                seen.append(plan)
                listed = ", ".join(dict.fromkeys("×".join(map(str, shape)) for shape in plan.values() if shape))
                is_larger = sum(map(math.prod, plan.values())) > sum(map(math.prod, shapes.values()))
                make = functools.partial(self.resized, plan)
                yield Variant(f"sizes {listed}", make, _shortened(shapes, plan), is_larger=is_larger)

    def resized(self, shapes: dict[str, tuple[int, ...]]) -> Inputs:
        inputs = self.refreshed()
        moves = {
            old: new
            for name, shape in shapes.items()
            for old, new in zip(inputs[name].shape, shape, strict=True)
            if old != new
        }
        for name, shape in shapes.items():
            tensor = inputs[name].detach()
            if tensor.dim() == 1 and is_sorted_index(tensor):  # offsets keep their order and both their ends
                shape = (max(shape[0], 2),)
                tensor = tensor[torch.linspace(0, len(tensor) - 1, shape[0], device=tensor.device).round().long()]
            for dim, size in enumerate(shape):
                if size > tensor.shape[dim] > 0:
                    tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
                tensor = tensor.narrow(dim, 0, min(size, tensor.shape[dim]))
            tensor = _kept_distinct(_with_valid_indices(tensor.contiguous(), moves), inputs[name], moves)
            inputs[name] = tensor.requires_grad_(inputs[name].requires_grad)
        sizes = {name: moves[value] for name, value in self._scalars.items() if type(value) is int and value in moves}
        # Or a larger input would only repeat the smaller one.
        return self.changed([name for name in self._floating if name in shapes], self._rescaled_apart, inputs) | sizes

    def _rescaled_apart(self, tensor: torch.Tensor) -> torch.Tensor:
        """No two factors are alike, as they would be at a clamp: ties leave an order open."""
        return tensor * self.noise(tensor).abs().mul_(0.5).tanh_().mul_(-0.2).add_(1)


def signs_in(inputs: Inputs) -> dict[str, int]:
    """1 for each floating-point argument that is never negative, and -1 for one that is never positive."""
    found = {}
    for name, tensor in tensors_in(inputs).items():
        if is_argument(name) and tensor.is_floating_point():
            values = without_broadcast(tensor.detach())
            values = values.float() if values.element_size() == 1 else values
            if sign := int((values > 0).any()) - int((values < 0).any()):
                found[name] = sign
    return found


def _saturated(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Quantised values fill their type's range, and a cast from beyond it gives NaN."""
    kind = torch.finfo(dtype)
    return torch.where(values.isinf(), values, values.clamp(kind.min, kind.max))


def _uneven(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.dim():
        return tensor
    rows = torch.arange(len(tensor), device=tensor.device).view(-1, *(1,) * (tensor.dim() - 1))
    return tensor * torch.where(rows % 2 == 0, 100.0, 0.01).to(tensor.dtype)


def _padded(tensor: torch.Tensor) -> torch.Tensor:
    """Its last quarter is zeros, as padding is."""
    if not tensor.dim():
        return tensor
    padded = tensor.clone()
    padded[len(tensor) * 3 // 4 :] = 0
    return padded


def _shortened(shapes: dict[str, tuple[int, ...]], plan: dict[str, tuple[int, ...]]) -> tuple[int, int, int] | None:
    for name, dim in ((name, dim) for name in shapes if plan[name] != shapes[name] for dim in (0, -1)):
        old, new = shapes[name][dim], plan[name][dim]
        if new < old and any(shape and shape[dim] == old for shape in plan.values()):
            return dim, old, new
    return None


def is_mask(tensor: torch.Tensor) -> bool:
    """Zeros and ones, or zeros and minus infinity, in a floating type."""
    if tensor.is_complex() or tensor.element_size() == 1 or not tensor.numel():
        return False
    sample = tensor.detach().flatten()[:: max(1, tensor.numel() >> 20) | 1]
    zero = sample == 0
    return bool(zero.any() and not zero.all() and ((zero | (sample == 1)).all() or (zero | (sample <= -1e4)).all()))


def is_sorted_index(tensor: torch.Tensor) -> bool:
    """Sorted integers are likely offsets, which have to stay sorted."""
    flat = without_broadcast(tensor).flatten()
    return tensor.dtype in (torch.int32, torch.int64) and len(flat) > 1 and bool((flat[1:] >= flat[:-1]).all())


def _are_offsets(tensor: torch.Tensor) -> bool:
    """Equal steps, as in positions, leave nothing to move."""
    if tensor.dim() != 1 or not is_sorted_index(tensor) or tensor[0] < 0:
        return False
    return len(tensor.diff().unique()) > 1


def _may_shuffle(name: str, tensor: torch.Tensor) -> bool:
    return is_argument(name) and tensor.numel() > 1 and not is_sorted_index(tensor)


def _with_valid_indices(tensor: torch.Tensor, moves: dict[int, int]) -> torch.Tensor:
    if tensor.dtype not in (torch.int32, torch.int64) or not tensor.numel():
        return tensor
    largest = int(tensor.max())
    indexed = min((old for old in moves if old >= largest), default=None)
    return tensor if indexed is None else tensor.clamp(max=moves[indexed] - (largest < indexed))


def _kept_distinct(indices: torch.Tensor, before: torch.Tensor, moves: dict[int, int]) -> torch.Tensor:
    """Slots that were all different stay so where there is room. Which of two writes to one slot wins is undefined."""
    if indices.dtype not in (torch.int32, torch.int64) or indices.dim() != 1 or not indices.numel():
        return indices
    are_offsets, room = int(before.max()) in moves, int(indices.max()) + 1
    if are_offsets or len(before.unique()) < len(before) or not len(indices.unique()) < len(indices) <= room:
        return indices
    ranks = indices.argsort(stable=True).argsort()
    return (ranks * (room - 1) // (len(indices) - 1)).to(indices.dtype)


def _ragged_in_proportion(size: int, sizes: set[int]) -> int:
    factor = next((each for each in (2, 3) if not size % each and size // each in sizes), None)
    return factor * _ragged_in_proportion(size // factor, sizes) if factor else _ragged(size)


def _ragged(size: int) -> int:
    return size * 5 // 8 | 1 if size > 4 else size + 1


def _half(size: int) -> int:
    return size // 2 if size >= 64 else size


def _odd_multiple(size: int) -> int:
    """Still a whole number of small tiles, but not of large ones."""
    unit = next((unit for unit in (64, 32, 16, 8) if size >= 4 * unit), 1)
    return (size // unit // 2 | 1) * unit


def _transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def _strided(tensor: torch.Tensor) -> torch.Tensor:
    """Padded rows; for a vector, every other element."""
    if tensor.dim() > 1:
        return tensor.new_zeros((*tensor.shape[:-1], tensor.shape[-1] + 3))[..., : tensor.shape[-1]].copy_(tensor)
    return tensor.new_zeros(2 * len(tensor))[::2].copy_(tensor) if tensor.dim() else tensor


def _unaligned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
