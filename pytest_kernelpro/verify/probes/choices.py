"""Calls with other arguments, and on modules that were built or set up otherwise."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch

from pytest_kernelpro.capture.call import TRAINING, Inputs, representatives
from pytest_kernelpro.verify.oracle import Unusable
from pytest_kernelpro.verify.probes import guesses
from pytest_kernelpro.verify.probes.comparison import has_effect
from pytest_kernelpro.verify.probes.gradients import WITH_GRADIENTS, needing
from pytest_kernelpro.verify.probes.probe import Probe, Results, Weight, word_for
from pytest_kernelpro.verify.probes.prober import Prober
from pytest_kernelpro.verify.probes.values import garbage_under, indices_in, with_some
from pytest_kernelpro.verify.runner import AS_NEW, GIVEN_LAYERS, HOOKS, Choice, Request

MOST_CHOICES = 40
# PyTorch's losses leave this class out unless they are told otherwise.
_IGNORED_CLASS = -100


@dataclasses.dataclass(frozen=True)
class _Setting:
    """Inputs on which a choice may matter."""

    words: str
    inputs: Inputs
    results: Results


def _shown(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {'×'.join(map(str, value.shape))} {word_for(value.dtype)} tensor"
    return str(value["dtype"]) if isinstance(value, dict) else f"{value:g}" if type(value) is float else repr(value)


def _in_words(choice: Choice, value: object) -> str:
    return choice.label if choice.name in (HOOKS, GIVEN_LAYERS, AS_NEW) else f"{choice.label} = {_shown(value)}"


class OtherChoices:
    def __init__(self, prober: Prober, choices: list[Choice], training: bool | None, assume: Collection[str]) -> None:
        self._prober, self._choices, self._training = prober, choices, training
        self._gradients, self._non_finite = "no-grad" not in assume, "finite" not in assume
        self._plain = _Setting("", prober.inputs, prober.results_on(prober.inputs))
        # For each choice that matters, one value that the original takes.
        self._telling: Inputs = {}

    def run(self) -> None:
        prober = self._prober
        idle = [choice for choice in self._choices if not self._try(choice, self._plain)]
        # An epsilon shows on small values, a rate of dropout in training, and many a flag only beside another.
        for setting in self._other_settings() if idle else ():
            idle = [choice for choice in idle if not self._try(choice, setting)]
        if self._telling:
            prober.each("several other choices at once", self._together())
        self._with_markers()

    def _with_markers(self) -> None:
        prober = self._prober
        markers = {c.value for c in self._choices if type(c.value) is int and guesses.MARKER.search(c.word)}
        markers |= {_IGNORED_CLASS} if prober.source.mentions("cross_entropy", "nll_loss") else set()
        for name, value in itertools.product(representatives(indices_in(prober.hidden.base)), markers):
            words, marked = f"{value} among {name}", {name: with_some(value, prober.inputs[name])}
            if prober.each(words, [Probe(words, marked.copy)]) and self._non_finite:
                garbage_under(prober, f"where {name} is {value}", marked[name] == value, marked)

    def branches(self) -> Iterator[Prober]:
        """A mode, a flag, a word, an optional tensor or a number that is tested for leads to other code."""
        if self._training is not None and self._mode_matters:
            yield self._prober.under(f"{'eval' if self._training else 'training'} mode", {TRAINING: not self._training})
        for choice in self._choices:
            value = self._telling.get(choice.name)
            if type(choice.value) in (int, float):
                named = self._prober.source.compared_with(choice.word, choice.value)
                value = next((type(choice.value)(each) for each in named if isinstance(each, int | float)), None)
            if value is not None and not choice.is_inner:
                yield self._prober.under(_in_words(choice, value), {choice.name: value})

    @property
    def _mode_matters(self) -> bool:
        """Results alone do not tell: a mode may change only gradients, or change these values little by chance."""
        try:
            other = self._prober.results_on(self._prober.inputs | {TRAINING: not self._training})
        except Unusable:
            return False
        return self._prober.source.mentions("training") or has_effect(other, self._plain.results)

    def _other_settings(self) -> Iterator[_Setting]:
        hidden, inputs = self._prober.hidden, self._prober.inputs
        others: list[tuple[str, Inputs]] = []
        if self._training is not None:
            others.append((f" in {'eval' if self._training else 'training'} mode", {TRAINING: not self._training}))
        for words, factor in ((" on small values", 1e-3), (" on large values", 30.0)):
            others.append((words, hidden.changed(hidden.data, functools.partial(torch.mul, other=factor), inputs)))
        others += [(" beside other choices", dict(self._telling))] if self._telling else []
        for words, changes in others:
            try:
                yield _Setting(words, inputs | changes, self._prober.results_on(inputs | changes))
            except Unusable:
                continue

    def _try(self, choice: Choice, setting: _Setting) -> bool:
        prober, is_first = self._prober, setting is self._plain
        weight: Weight = "inner" if choice.is_inner else "guess" if choice.value is None else "strict"
        rounds: Iterable[Sequence[object]]
        if choice.value is None:
            rounds = guesses.in_place_of_none(prober, choice, setting.results)
        else:
            rounds = [guesses.other_values(prober, choice)[: None if is_first and not choice.is_inner else 1]]

        def probe(value: object) -> Probe:
            inputs, words = setting.inputs | {choice.name: value}, _in_words(choice, value) + setting.words
            return Probe(words, lambda: inputs, Request(gradients=True), weight=weight, control=setting.results)

        shown = prober.until_one_works(f"another {choice.label}", (map(probe, values) for values in rounds))
        if agreed := [each for each in shown if prober.has_agreed(each) and not choice.is_inner]:
            self._telling[choice.name] = agreed[0].make()[choice.name]
        return bool(shown)

    def _together(self) -> Iterator[Probe]:
        prober, inputs = self._prober, self._prober.inputs | self._telling
        words = "other choices at once" if len(self._telling) > 1 else "that other choice"
        if len(self._telling) > 1:
            yield Probe(words, lambda: inputs, weight="remote")
        if self._training is not None:
            yield Probe(f"{words}, in the other mode", lambda: inputs | {TRAINING: not self._training}, weight="remote")
        if self._gradients:
            drawn = [name for name, each in self._telling.items() if torch.is_tensor(each) and each.is_floating_point()]
            make = functools.partial(needing, [*prober.hidden.free, *drawn], inputs)
            yield Probe(f"{words}, with gradients", make, WITH_GRADIENTS, weight="remote")
