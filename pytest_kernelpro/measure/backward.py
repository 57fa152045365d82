"""The backward pass that is timed with a training call."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pytest_kernelpro.capture.call import Call, Inputs, copied, tensors_in
from pytest_kernelpro.capture.tensors import is_plain, leaves, memory_order, same_bits

UNTRACKED = "autograd follows none of its results, so it has no backward pass to time"
# Autocast shares these nodes between calls, and they hold nothing that a backward pass would free.
_CAST = "ToCopyBackward0"
_MARK = "kernelpro"


class Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        return cls(tensor.shape, tensor.dtype, tensor.device, tensor.stride())


class Passes(NamedTuple):
    """What the two passes give. An input that the result does not depend on has no gradient."""

    result: Any
    gradients: dict[str, torch.Tensor | None]


def incoming_gradients(forms: Iterable[Form], seed: int, *, odd: bool = False) -> list[torch.Tensor]:
    """The same in every process and data type. With `odd`, each is expanded from one row."""

    def draw(form: Form, seed: int) -> torch.Tensor:
        generator = torch.Generator(form.device).manual_seed(seed)
        drawn = torch.randn(form.shape[odd:], dtype=torch.bfloat16, device=form.device, generator=generator)
        return drawn.to(form.dtype).expand(form.shape) if odd else drawn.to(form.dtype)

    return [draw(form, seed + at) for at, form in enumerate(forms)]


def _as_a_next_layer_gives(forms: Sequence[Form], seed: int) -> list[torch.Tensor]:
    """Each with its dimensions in its result's order in memory, as attention and convolutions hand them back."""

    def laid_out(form: Form, values: torch.Tensor) -> torch.Tensor:
        if 0 in form.strides or form.strides == values.stride():
            return values
        order = memory_order(form.shape, form.strides)
        return torch.empty_permuted(form.shape, order, dtype=form.dtype, device=form.device).copy_(values)

    return list(map(laid_out, forms, incoming_gradients(forms, seed)))


@dataclass(frozen=True)
class Backward:
    """For calls of one kind. It knows their results' forms, so it can draw their gradients before a call starts."""

    forms: tuple[Form, ...]
    # The pass runs into a graph that is older than the call, and that the test may yet need.
    keeps_graph: bool = False
    seed: int = 0
    incoming: tuple[torch.Tensor, ...] = ()

    @classmethod
    def of(cls, call: Call, inputs: Inputs, function: Callable[..., Any] | None = None) -> "Backward | None":
        """Tried on copies. None for a call that gives no gradient. Raises what either pass raises."""
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors_in(inputs).values()):
            return None
        mark = object()
        _survey(call, copied(inputs), function, mark)
        backward = cls(*_survey(call, copied(inputs), function, mark))
        if not backward.forms:
            return None
        with timed_call(call, copied(inputs), backward.drawn(0), function) as run:
            return backward if any(each is not None for each in run().gradients.values()) else None

    def drawn(self, seed: int) -> "Backward":
        return dataclasses.replace(self, seed=seed, incoming=tuple(_as_a_next_layer_gives(self.forms, seed)))

    def is_overwritten(self) -> bool:
        return not all(map(same_bits, self.incoming, incoming_gradients(self.forms, self.seed)))

    def after(self, forward: Callable[[], Any], call: Call, inputs: Inputs) -> Callable[[], Passes]:
        """Inside `call.using(inputs)`, once it is drawn: both passes as one call."""
        wanted = call.differentiable(inputs)
        sources, others = list(wanted.values()), _others(inputs, wanted)

        def both_passes() -> Passes:
            result = forward()
            if not (tracked := _tracked(result, others)):
                raise RuntimeError(UNTRACKED)
            forms = tuple(map(Form.of, tracked))
            # Where a result's size follows the values, its gradient can only be drawn now.
            incoming = self.incoming if forms == self.forms else _as_a_next_layer_gives(forms, self.seed)
            # A training step hands over to autograd's thread once, and not once for each layer.
            with torch.autograd.set_multithreading_enabled(False):
                found = torch.autograd.grad(tracked, sources, incoming, self.keeps_graph, allow_unused=True)
            return Passes(result, dict(zip(wanted, found, strict=True)))

        return both_passes


@contextmanager
def timed_call(
    call: Call, inputs: Inputs, backward: Backward | None, function: Callable[..., Any] | None = None
) -> Iterator[Callable[[], Any]]:
    """All that is timed of a call on these inputs: its forward pass, and then `backward` if there is one."""
    if backward:  # an input that an earlier call wrote would lead into that call's graph
        inputs = inputs | {name: tensor.detach() for name, tensor in tensors_in(inputs).items() if tensor.grad_fn}
    with call.using(inputs) as (args, kwargs):
        forward = functools.partial(call.function if function is None else function, *args, **kwargs)
        yield backward.after(forward, call, inputs) if backward else forward


def _others(inputs: Inputs, wanted: Iterable[str]) -> list[torch.Tensor]:
    names = set(wanted)
    return [tensor for name, tensor in tensors_in(inputs).items() if name not in names]


def _tracked(result: Any, others: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What autograd follows of the results, and of the inputs that the call has written."""
    returned = [value for value in leaves(result, "").values() if is_plain(value) and value.requires_grad]
    return returned + [tensor for tensor in others if tensor.grad_fn]


def _survey(
    call: Call, inputs: Inputs, function: Callable[..., Any] | None, mark: object
) -> tuple[tuple[Form, ...], bool]:
    """The forms of one call's results, and whether its graph has a node with this mark. All of its nodes get it."""
    with timed_call(call, inputs, None, function) as forward:
        others = _others(inputs, call.differentiable(inputs))
        tracked = _tracked(forward(), others)
        waiting = [tensor.grad_fn for tensor in tracked]
        seen, was_marked = set(), False
        while waiting:
            if (node := waiting.pop()) and node.next_functions and node not in seen:
                seen.add(node)
                notes: Any = node.metadata
                was_marked |= notes.get(_MARK) is mark and node.name() != _CAST
                notes[_MARK] = mark
                waiting += [earlier for earlier, _ in node.next_functions]
    return tuple(map(Form.of, tracked)), was_marked
