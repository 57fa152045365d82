"""Which probes a finalist gets."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import torch

from pytest_kernelpro.capture.call import TRAINING, Inputs, representatives
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.measure.work import size_in_bytes
from pytest_kernelpro.verify import tolerance
from pytest_kernelpro.verify.judge import LARGE_INPUT_BYTES, Checked, Judge, is_large
from pytest_kernelpro.verify.oracle import Oracle, Unusable
from pytest_kernelpro.verify.probes import gradients, labels, layouts, shapes, types, values
from pytest_kernelpro.verify.probes.choices import MOST_CHOICES, OtherChoices
from pytest_kernelpro.verify.probes.prober import Prober
from pytest_kernelpro.verify.runner import Choice, Request, Runner

# Each with the value of `assume` that spares a patch from it.
_KINDS: tuple[tuple[Callable[[Prober], None], str], ...] = (
    (gradients.with_gradients, "no-grad"),
    (gradients.without_gradients, ""),
    (types.other_floats, "same-dtype"),
    (types.mixed_types, "same-dtype"),
    (types.narrow_integers, "same-dtype"),
    (shapes.other_ranks, "same-rank"),
    (shapes.empty_tensors, "non-empty"),
    (shapes.untied_sizes, ""),
    (shapes.long_dimensions, ""),
    (layouts.contiguous_inputs, ""),
    (layouts.other_layouts, "contiguous"),
    (layouts.iterators, ""),
    (labels.large_labels, ""),
    (labels.large_quantities, ""),
    (values.noisy_values, ""),
    (values.masks_and_indices, ""),
    (values.non_finite_values, "finite"),
)
# Those that are repeated under each other choice that leads to other code.
_IN_A_BRANCH: tuple[tuple[Callable[[Prober], None], str], ...] = (
    (gradients.with_every_gradient, "no-grad"),
    (values.other_scales, ""),
    (values.masks_and_indices, ""),
    (values.non_finite_values, "finite"),
    (types.other_floats, "same-dtype"),
)
MOST_BRANCHES = 4


def probe(
    judge: Judge, candidate: Runner, checked: Checked, root: Path, assume: Collection[str], numbers: Iterable[int] = ()
) -> None:
    """Adds to `checked`, or raises Wrong. `numbers` are the whole numbers that the patch brings in."""
    oracle = judge.oracle
    prober = Prober(oracle, judge.usual_answer(), candidate, _usual_inputs(oracle), checked, root)
    try:
        survey = prober.run_original(prober.inputs, Request(survey="choices")).survey
        prober.source.take_in(survey["lines"])
        choices = [from_json(Choice, each) for each in survey["choices"]]
        kept = representatives(choice.name for choice in choices)
        choices = [choice for choice in choices if choice.name in kept]
        training = oracle.hidden.choices.get(TRAINING)
        other_choices = OtherChoices(prober, choices[:MOST_CHOICES], training, assume)
    except Unusable as problem:
        raise NotChecked(f"on inputs that it has taken before, {problem}") from None
    for kind, assumption in _KINDS:
        if assumption not in assume:
            kind(prober)
    if "same-dtype" not in assume:
        labels.large_quantities(prober, torch.bfloat16)
    shapes.odd_sizes(prober, numbers)
    values.tied_values(prober, with_gradients="no-grad" not in assume)
    other_choices.run()
    for branch in itertools.islice(other_choices.branches(), MOST_BRANCHES):
        for kind, assumption in _IN_A_BRANCH:
            if assumption not in assume:
                kind(branch)
        values.tied_values(branch, with_gradients="no-grad" not in assume)
    checked.dropped |= {
        f"another {each.label}": f"only {MOST_CHOICES} choices are tried" for each in choices[MOST_CHOICES:]
    }
    checked.unreached = prober.source.unreached()


def _usual_inputs(oracle: Oracle) -> Inputs:
    """The most varied that the original has a finite answer to. Of a large call, a part of its batch."""
    hidden = oracle.hidden
    makers: list[Callable[[], Inputs]] = [hidden.signed, hidden.refreshed, hidden.rescaled]
    if is_large(hidden.base):
        parts = 4 * size_in_bytes(hidden.base.values()) // LARGE_INPUT_BYTES
        smaller = ((names, max(hidden.shapes[names[0]][0] // parts, 2)) for names in shapes.batches(hidden))
        makers = [*(functools.partial(shapes.with_batch, hidden, *each) for each in smaller), hidden.rescaled]
    for make in makers:
        try:
            answer = oracle.answer(make(), Request())
        except Unusable:
            continue
        if not any(tolerance.is_inexact(e.truth) and tolerance.has_specials(e.truth) for e in answer.expected.values()):
            return answer.inputs
    return hidden.base
