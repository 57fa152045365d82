"""Checking a kernel's result against its reference, in the test's own process."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytest_kernelpro.capture.call import Call, Inputs, copied, tensors_in
from pytest_kernelpro.capture.tensors import leaves, same_bits
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.verify.precise import in_float64
from pytest_kernelpro.verify.tolerance import (
    MOST_RELATIVE_ERROR,
    Expected,
    Policy,
    calibrated,
    from_dtype,
    is_inexact,
    widened,
)
from pytest_kernelpro.wording import exception_line

_log = logging.getLogger(__name__)

# A reference is written for clarity and rounds differently from the kernel. A false alarm here fails the user's test.
REFERENCE_SLACK = 3.0


def results_of(returned: Any, before: Inputs, after: Inputs) -> dict[str, torch.Tensor]:
    """The returned tensors and numbers, or for a call that returns none, the inputs that it changed."""
    results = {
        name: torch.as_tensor(value)
        for name, value in leaves(returned, "the result").items()
        if isinstance(value, torch.Tensor | int | float)
    }
    changed = {name: tensor for name, tensor in tensors_in(after).items() if not same_bits(tensor, before[name])}
    return results or {f"{name} after the call": tensor for name, tensor in changed.items()}


def expectation(result: torch.Tensor, own: torch.Tensor, truth: torch.Tensor | None, policy: Policy) -> Expected:
    """`own` is the reference's result in the test's types, and `truth` its result in fp64."""
    own = own.detach().to(result.device)
    if is_inexact(own) == is_inexact(result):
        own = own.to(result.dtype)
    if truth is None or truth.shape != own.shape or truth.dtype not in (torch.float64, torch.complex128):
        return from_dtype(own, policy, REFERENCE_SLACK)
    expected = calibrated(own, truth.detach().to(result.device), policy, REFERENCE_SLACK)
    # Random numbers and a reference that is itself a kernel both come out quite differently in fp64.
    if expected.original_error.rms > MOST_RELATIVE_ERROR * expected.scale.rms:
        return from_dtype(own, policy, REFERENCE_SLACK)
    # A lone value can be exact by luck, and then says nothing about the error to expect.
    return dataclasses.replace(expected, uncalibrated=own.numel() < 16)


class ReferenceCheck:
    def __init__(
        self, call: Call, inputs: Inputs, reference: Callable[..., Any], seed_as_before: Callable[[], None]
    ) -> None:
        self._call, self._inputs, self._reference, self._seed_as_before = call, inputs, reference, seed_as_before
        self.notes: list[str] = []

    def _run(self, inputs: Inputs) -> list[torch.Tensor]:
        working = copied(inputs)
        self._seed_as_before()
        with self._call.using(working) as (args, kwargs):
            return list(results_of(self._reference(*args, **kwargs), inputs, working).values())

    def mismatch(self, results: dict[str, torch.Tensor], policy: Policy) -> str | None:
        try:
            own = self._run(self._inputs)
        except Exception as error:
            _log.debug("the reference raised", exc_info=True)
            return f"could not be checked: the reference raised {exception_line(error)}"
        if not own and not results:
            raise NotChecked("neither the kernel nor its reference returns or changes a tensor")
        if not own or len(own) > len(results):
            return f"gives {len(results)} results, and its reference {len(own)}"
        truths = self._truths(own)
        for (name, result), own_result, truth in zip(results.items(), own, truths, strict=False):
            if problem := expectation(result, own_result, truth, policy).mismatch(result):
                return f"disagrees with its reference: {name} {problem}"
        if len(results) > len(own):
            self.notes.append(f"the reference gives only the first {len(own)} of the kernel's {len(results)} results")
        return None

    def _truths(self, own: list[torch.Tensor]) -> Sequence[torch.Tensor | None]:
        try:
            with in_float64():
                truths = self._run(widened(self._inputs))
        except Exception as error:
            _log.debug("the reference does not run in fp64", exc_info=True)
            self.notes.append(
                f"the reference does not run in fp64 ({exception_line(error, 120)}); the bound is from the dtype"
            )
            return [None] * len(own)
        return truths if len(truths) == len(own) else [None] * len(own)
