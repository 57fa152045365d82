"""Calls of kinds that the test does not make. A finalist that differs on them gets a warning, and is not rejected."""

from collections.abc import Iterator
from contextlib import suppress

import torch

from pytest_kernelpro.capture.call import Inputs, is_argument, tensors_in
from pytest_kernelpro.errors import WorkerError, tells_of_full_memory
from pytest_kernelpro.verify import tolerance
from pytest_kernelpro.verify.runner import POISONS, Request, Run, Runner

# Wider, so that a kernel that takes them for the test's type stays inside their memory.
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}
# After a poisoned call a worker hands its memory back, which the timing that comes next needs.
_PLAIN, _TRACKED = Request(poison=POISONS[0]), Request(poison=POISONS[0], tracked=True)


def warnings(original: Runner, candidate: Runner, inputs: Inputs) -> Iterator[str]:
    """The candidate's process may not survive them."""
    for probe in (_with_gradients, _with_a_wider_type):
        # Where the original fails, no caller can lose anything.
        with suppress(WorkerError, torch.OutOfMemoryError):
            if (warning := probe(original, candidate, inputs)) and not tells_of_full_memory(warning):
                yield warning


def _with_gradients(original: Runner, candidate: Runner, inputs: Inputs) -> str:
    tracked = {
        name: tensor.detach().requires_grad_() if is_argument(name) and tolerance.is_inexact(tensor) else tensor
        for name, tensor in tensors_in(inputs).items()
    }
    try:
        if candidate.run(tracked, _TRACKED).is_tracked:
            return ""
        problem = "returns a result with no gradient"
    except WorkerError as error:
        problem = str(error)
    if not original.run(tracked, _TRACKED).is_tracked:
        return ""
    return f"On inputs that need a gradient the original gives one, and the patch {problem}"


def _with_a_wider_type(original: Runner, candidate: Runner, inputs: Inputs) -> str:
    narrowest = next((dtype for dtype in _WIDER if any(t.dtype == dtype for t in tensors_in(inputs).values())), None)
    if narrowest is None:
        return ""
    wider = {
        name: tensor.detach().to(_WIDER[narrowest]) if tensor.dtype == narrowest else tensor
        for name, tensor in tensors_in(inputs).items()
    }
    wanted = original.run(wider, _PLAIN)
    if _differs(original.run(inputs, _PLAIN), wanted):  # it is written for one type itself
        return ""
    try:
        problem = "gives another result" if _differs(candidate.run(wider, _PLAIN), wanted) else ""
    except WorkerError as error:
        problem = str(error)
    return problem and f"On inputs in {_WIDER[narrowest]} the original works, and the patch {problem}"


def _differs(run: Run, wanted: Run) -> bool:
    """Grossly, as when memory is read as the wrong type."""
    got = run.outputs | run.changed
    return any(
        name not in got or tolerance.differs_grossly(got[name].to(result.dtype), result)
        for name, result in (wanted.outputs | wanted.changed).items()
    )
