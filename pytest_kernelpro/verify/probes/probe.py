"""One call that the test does not make, and how closely the patch must follow the original on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from pytest_kernelpro.capture.call import Inputs
from pytest_kernelpro.verify.runner import Request

Results = dict[str, torch.Tensor]
# values: those of the original, up to rounding. format: its memory format too. type: values, as another type allows.
# nan: the inputs hold NaN, which the patch may not hide.
Rule = Literal["values", "format", "type", "nan"]
# What a difference costs.
# strict: the patch.
# remote: wrong values cost the patch. Raising, another result type or another layout is a warning.
# common: as remote, but raising costs the patch too.
# guess: as remote, but the patch has to agree on one of the group's guesses.
# inner: the call reaches inside a module, has ties, or works only by broadcasting, so any difference is a warning.
Weight = Literal["strict", "remote", "common", "guess", "inner"]


@dataclass(frozen=True)
class Probe:
    name: str
    make: Callable[[], Inputs]
    request: Request = Request()  # noqa: RUF009  it is frozen
    rule: Rule = "values"
    weight: Weight = "strict"
    # The same call, in a form that the test has shown to work. An original that answers them differently has
    # misread the probe, although it did not raise.
    twin: Callable[[Inputs], Inputs] | None = None
    # The original's results without this probe's change. Unless they differ, the probe has shown nothing.
    control: Results | None = None
    # For the rule "type".
    dtype: torch.dtype | None = None
    # Values so large that a smooth function turns into a step.
    is_extreme: bool = False
    # As for a variant: the dimension along which only some tensors were cut, and its old and new size.
    shortened: tuple[int, int, int] | None = None


def word_for(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
