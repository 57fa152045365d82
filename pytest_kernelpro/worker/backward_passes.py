"""Inside a worker: the backward passes that are timed with its calls."""

from collections.abc import Callable
from typing import Any

import torch

from pytest_kernelpro.capture.call import Call, Inputs
from pytest_kernelpro.measure.backward import UNTRACKED, Backward, Form


class BackwardPasses:
    """The first call of each kind is preceded by untimed ones, which show what its results look like."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._known: dict[tuple[int, str], Backward] = {}
        self._in_loops: Backward | None = None

    def drawn(self, function: Callable[..., Any], inputs: Inputs, seed: int) -> Backward:
        kind = {
            name: (Form.of(value), value.requires_grad) if isinstance(value, torch.Tensor) else value
            for name, value in inputs.items()
        }
        if (key := (id(function), repr(kind))) not in self._known:
            if (backward := Backward.of(self._call, inputs, function)) is None:
                raise RuntimeError(UNTRACKED)
            self._known[key] = backward
        return self._known[key].drawn(seed)

    def for_a_loop(self, inputs: Inputs) -> Backward:
        """Drawn only once, since that takes energy too."""
        self._in_loops = self._in_loops or self.drawn(self._call.function, inputs, 0)
        return self._in_loops
