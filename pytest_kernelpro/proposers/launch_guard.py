"""The condition under which a launch takes tuned settings. It never raises, whatever the call's inputs are."""

import enum
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_kernelpro.capture.frontends.launch_site import LaunchSite, TensorVariable
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.triton_knobs import DEFAULTS, Anatomy, Config
from pytest_kernelpro.target import Target

_LINE_LENGTH = 100
_NONES_A_LINE = 4
# AMD's warps have 64 threads, and a block has at most 1,024.
_MOST_WARPS_ON_AMD = 16


class Reach(enum.IntEnum):
    """Which calls a guard lets in, from the most to the fewest."""

    SIMILAR = 0
    SAME_ROWS = 1
    EXACT = 2


@dataclass(frozen=True)
class Visible:
    """What a guard can read where it stands."""

    # By the expression that gives each.
    tensors: dict[str, TensorVariable]
    # Those that another call may give as None or as a number.
    unsure: frozenset[str]
    # The expression for each of the kernel's parameters, or None for one that is the same on every call.
    constants: Mapping[str, str | None]
    has_torch: bool


@dataclass(frozen=True)
class Guard:
    problem: Problem
    site: LaunchSite
    anatomy: Anatomy
    visible: Visible
    # The kernel's constants, as they are where the guard stands.
    values: Mapping[str, object]
    # Whether a size that is no multiple of a tile may lose its remainder.
    rounds_down: bool = False

    def lines(self, lead: str, changed: Config, reach: Reach, indent: str) -> list[str]:
        """A comment, and the statement that begins with `lead`."""
        comment = f"# Tuned on {self.problem.profile.device} for inputs like these; others keep the earlier settings."
        conditions = self._conditions(changed, reach)
        line = f"{lead} {' and '.join(conditions)}"
        if len(indent + line) <= _LINE_LENGTH:
            return [comment, line]
        step = "\t" if "\t" in indent else "    "
        return [comment, f"{lead} (", step + conditions[0], *(f"{step}and {each}" for each in conditions[1:]), ")"]

    def _conditions(self, changed: Config, reach: Reach) -> list[str]:
        # Warps and stages cannot change which elements are computed, unless the kernel reads them.
        tiles = [size for knob, size in changed.items() if knob not in DEFAULTS or knob in self.site.parameters]
        if tiles and not self.problem.sizes_vary:
            reach = Reach.EXACT
        tensors, name = self.visible.tensors, self._main_tensor()
        if reach is Reach.EXACT:
            conditions = [condition for each in tensors for condition in self._is_exactly(each)]
        else:
            conditions = [*self._is_tensor(name), self._has_type(name), *self._is_large(name, reach)]
            sizes = [size for knob, size in changed.items() if knob in self.anatomy.tiles]
            if sizes and (self.rounds_down or not self.anatomy.fully_masked):
                conditions += [condition for each in tensors for condition in self._is_tensor(each)]
                conditions += _whole_tiles(tensors, max(sizes))
        conditions += self._same_constants(reach, same_branches=bool(tiles))
        return list(dict.fromkeys([*conditions, *self._fits_the_gpu(name, changed)]))

    def _main_tensor(self) -> str:
        """Of the large ones the narrowest, since partial results are fp32 whatever the inputs are."""
        tensors = self.visible.tensors
        sizes = {name: math.prod(tensor.shape) for name, tensor in tensors.items()}
        large = [name for name in tensors if 4 * sizes[name] >= max(sizes.values())]
        floating = [name for name in large if "float" in tensors[name].dtype] or large
        return min(floating, key=lambda name: (tensors[name].element_bytes, -sizes[name], name in self.visible.unsure))

    def _is_tensor(self, name: str) -> list[str]:
        check = f"isinstance({name}, torch.Tensor)" if self.visible.has_torch else f'hasattr({name}, "numel")'
        return [check] if name in self.visible.unsure else []

    def _has_type(self, name: str) -> str:
        dtype = self.visible.tensors[name].dtype
        return f"{name}.dtype == {dtype}" if self.visible.has_torch else f'str({name}.dtype) == "{dtype}"'

    def _is_exactly(self, name: str) -> list[str]:
        return [
            *self._is_tensor(name),
            f"{self._has_type(name)} and {name}.shape == {self.visible.tensors[name].shape}",
        ]

    def _is_large(self, name: str, reach: Reach) -> list[str]:
        shape = self.visible.tensors[name].shape
        least = math.prod(shape) // (4 if reach is Reach.SIMILAR else 1)
        # A block that the guard cannot read most often follows the length of a row.
        hidden = [block for block in self.anatomy.blocks if block not in self.visible.constants]
        has_hidden_block = any(block in (*self.site.given, *self.site.set_by_heuristics) for block in hidden)
        same_rows = len(shape) > 1 and (has_hidden_block or reach is Reach.SAME_ROWS)
        return [f"{name}.numel() >= {least:_}", *([f"{name}.shape[-1:] == {shape[-1:]}"] if same_rows else [])]

    def _same_constants(self, reach: Reach, *, same_branches: bool) -> list[str]:
        """A new tile is proven only for the branches of the kernel that ran, which flags and None choose."""
        values = {**dict.fromkeys(self.site.given_none), **self.values}
        flags = [name for name, value in values.items() if same_branches and (value is None or isinstance(value, bool))]
        names = (*self.anatomy.blocks, *flags) if reach is Reach.SIMILAR else self.site.parameters
        conditions = dict.fromkeys(
            _equals(expression, values[name])
            for name in names
            if (expression := self.visible.constants.get(name)) and name in values
            if not isinstance(values[name], float)
        )
        absent = [each for each in conditions if re.fullmatch(r"\S+ is None", each)]
        chains = [absent[at : at + _NONES_A_LINE] for at in range(0, len(absent), _NONES_A_LINE)]
        return [
            *(each for each in conditions if each not in absent),
            *("".join(each.removesuffix("None") for each in chain) + "None" for chain in chains),
        ]

    def _fits_the_gpu(self, name: str, changed: Config) -> list[str]:
        if not self.visible.has_torch:
            return []
        conditions = ["not torch.version.hip"] if changed.get("num_warps", 0) > _MOST_WARPS_ON_AMD else []
        if self.anatomy.has_dot:  # another GPU may not have the shared memory
            capability = Target(self.problem.arch).capability
            conditions += [f"{name}.is_cuda", f"torch.cuda.get_device_capability({name}.device) == {capability}"]
        return conditions


def literal(value: object) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _equals(expression: str, value: object) -> str:
    if isinstance(value, bool) and (test := re.fullmatch(r"\((\S+) is (not )?None\)", expression)):
        return f"{test[1]} is not None" if value == bool(test[2]) else f"{test[1]} is None"
    if isinstance(value, bool):
        return expression if value else f"not {expression}"
    return f"{expression} is None" if value is None else f"{expression} == {literal(value)}"


def _whole_tiles(tensors: dict[str, TensorVariable], tile: int) -> list[str]:
    """Each size must be as round as the test's, up to the largest tile."""
    if all(size % tile == 0 for tensor in tensors.values() for size in tensor.shape):
        shapes = f"({', '.join(f'*{name}.shape' for name in tensors)})" if len(tensors) > 1 else f"{min(tensors)}.shape"
        return [f"all(size % {tile} == 0 for size in {shapes})"]
    conditions = []
    first_with: dict[tuple[int, ...], str] = {}
    for name, tensor in tensors.items():
        units = {dim: math.gcd(size, tile) for dim, size in enumerate(tensor.shape) if math.gcd(size, tile) > 1}
        if units and (first := first_with.setdefault(tensor.shape, name)) != name:
            conditions.append(f"{name}.shape == {first}.shape")
        elif units:
            remainders = " == ".join(f"{name}.shape[{dim}] % {unit}" for dim, unit in units.items())
            conditions.append(f"{name}.ndim == {len(tensor.shape)} and {remainders} == 0")
    return conditions
