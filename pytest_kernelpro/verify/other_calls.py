"""A quick look at two kinds of call that the test does not make, for programs with runners of their own."""

from collections.abc import Iterator
from pathlib import Path

from pytest_kernelpro.capture.call import Inputs
from pytest_kernelpro.errors import WorkerError, Wrong
from pytest_kernelpro.verify.judge import Checked
from pytest_kernelpro.verify.oracle import Oracle, Unusable
from pytest_kernelpro.verify.probes import gradients, types
from pytest_kernelpro.verify.probes.prober import Prober
from pytest_kernelpro.verify.runner import Runner
from pytest_kernelpro.verify.tolerance import Policy
from pytest_kernelpro.verify.variants import HiddenInputs


def warnings(original: Runner, candidate: Runner, inputs: Inputs) -> Iterator[str]:
    """How the candidate differs with gradients and in other types. Its process may not survive them."""
    oracle, checked = Oracle(original, HiddenInputs(inputs), Policy(), has_reference=False, opaque=True), Checked()
    try:
        prober = Prober(oracle, oracle.answer(inputs), candidate, inputs, checked, Path())
    except Unusable:
        return
    for kind in (gradients.with_gradients, types.other_floats):
        try:
            kind(prober)
        except (Wrong, WorkerError) as problem:
            yield f"The original works, and with the patch {problem}"
    yield from checked.warnings
