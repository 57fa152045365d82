"""Tracing a call into a graph that holds for any sizes.

The function runs on symbols. Each carries an example on the meta device, so a branch can be taken as the real call took
it, and is recorded as an expectation. torch.fx's own tracer stops at such a branch, and neither it nor torch.export
says which attributes it read, which a patch must check before it takes the fast path.
"""

import functools
import inspect
import logging
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from pytest_kernelpro.capture.call import CallOutline, TensorOutline
from pytest_kernelpro.capture.tensors import leaves, memory_order
from pytest_kernelpro.structure import aliases
from pytest_kernelpro.structure.graph import (
    Traced,
    Untraceable,
    example,
    expect,
    has_effect,
    is_literal,
    is_tensor,
    needs_gradient,
    shape_of,
)
from pytest_kernelpro.structure.python_text import INFIX
from pytest_kernelpro.structure.trace.arguments import Arguments
from pytest_kernelpro.structure.trace.assumptions import Assumptions
from pytest_kernelpro.structure.trace.symbols import Symbol as Symbol
from pytest_kernelpro.structure.trace.symbols import decided, math_on_symbols, pinned, place_of_call, symbol_for
from pytest_kernelpro.wording import exception_line

_log = logging.getLogger(__name__)
MAX_NODES = 1500
_RANDOM = ("rand", "dropout", "bernoulli", "multinomial", "normal", "poisson", "rrelu", "gumbel", "fractional")
_IDENTITY_WHEN_OFF = ("dropout", "dropout1d", "dropout2d", "dropout3d")
_CHANNELS_LAST = {
    **dict.fromkeys(("conv2d", "conv_transpose2d"), (4, torch.channels_last)),
    **dict.fromkeys(("conv3d", "conv_transpose3d"), (5, torch.channels_last_3d)),
}
# Numbers that decide which kernel fits. They are guarded, where others are passed to the kernel.
_DECISIVE_KEYWORDS = ("p", "ord", "exponent", "correction", "label_smoothing", "dropout_p")
_DECISIVE_PLACES = {"pow": 1, "norm": 1, "linalg_vector_norm": 1, "tensor": 0}
_CASTS = ("float", "half", "bfloat16", "double", "long", "int", "to")
# They have no twin that returns its result.
_ONLY_IN_PLACE = ("copy_", "fill_", "zero_")


class _RunsWithoutAutograd(Untraceable):
    """It changes a leaf that needs a gradient, so a decorator must have switched autograd off."""


def _laid_out(name: str, args: Any, result: Any) -> Any:
    """A convolution keeps the channels last if its input or its weight has them so, except on the meta device."""
    layout = _CHANNELS_LAST.get(name)
    if (
        layout
        and any(memory_order(x.shape, x.stride()) == (0, *range(2, layout[0]), 1) for x in args[:2])
        and result.dim() == layout[0]
    ):
        return result.contiguous(memory_format=layout[1])
    return result


def _call_method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _selected(target: Any, args: Any) -> Any:
    """The arguments, with a mask replaced by indices that select everything. The meta device cannot count a mask."""
    mask = args[1] if target in (operator.getitem, operator.setitem) else None
    if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool:
        return args
    return (args[0], (torch.zeros(mask.numel(), dtype=torch.int64),) * mask.dim(), *args[2:])


def _is_number_arithmetic(target: Any, args: Any) -> bool:
    """Whether it is Python's own, and gives a float or a truth value."""
    values = [example(each.node) if isinstance(each, Symbol) else each for each in args]
    is_plain = target in INFIX and all(type(value) in (int, float) for value in values)
    return is_plain and type(target(*values)) in (float, bool)


class Tracer(TorchFunctionMode):
    """If it `trains`, examples need gradients wherever the real tensors do."""

    def __init__(self, *, trains: bool = False) -> None:
        super().__init__()
        self.graph, self.trains = Graph(), trains
        self.is_evaluating = False
        self.device_type = "cpu"
        self._attributes: dict[str, Symbol] = {}
        # For each expectation, the instruction that asked for its value as an index.
        self._asked: dict[Node, Any] = {}
        # The caller's tensors that have a new value, which is written once at the end, and whether autograd saw it.
        self._changed: dict[Node, tuple[Symbol, bool]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_evaluating:
            return function(*args, **kwargs or {})
        # PyTorch's parser has asked for the value of each size, only to see that it is a whole number.
        while (last := next(iter(reversed(self.graph.nodes)), None)) and self._asked.pop(last, None) == place_of_call():
            self.graph.erase_node(last)
        return self.record(function, args, kwargs or {})

    def symbol(self, node: Node, value: Any) -> Symbol:
        if len(self.graph.nodes) > MAX_NODES:
            raise Untraceable(f"it runs more than {MAX_NODES} operations")
        node.meta["example"] = value
        return symbol_for(node, self)

    def _on_meta(self, outline: TensorOutline) -> torch.Tensor:
        tensor = torch.empty_strided(outline.shape, outline.strides, dtype=outline.dtype, device="meta")
        return tensor.requires_grad_(self.trains and outline.requires_grad)

    def is_symbol(self, value: Any) -> bool:
        return isinstance(value, Symbol)

    def argument(self, name: str, value: TensorOutline | float) -> Symbol:
        if isinstance(value, TensorOutline) and value.device != "cpu":
            self.device_type = value.device
        return self.symbol(
            self.graph.placeholder(name), self._on_meta(value) if isinstance(value, TensorOutline) else value
        )

    def attribute(self, path: str, tensor: torch.Tensor | float) -> Symbol:
        if path not in self._attributes:
            node = self.graph.create_node("get_attr", path, name=path.rpartition(".")[2])
            value = (
                tensor
                if isinstance(tensor, int | float)
                else self.evaluate(lambda: self._on_meta(TensorOutline.of(tensor)))
            )
            self._attributes[path] = self.symbol(node, value)
        return self._attributes[path]

    def evaluate(self, compute: Callable[[], Any]) -> Any:
        outer, self.is_evaluating = self.is_evaluating, True
        try:
            return compute()
        finally:
            self.is_evaluating = outer

    def expect(self, node: Node, value: Any, asked_at: Any = None) -> None:
        if any(user.target is expect for user in node.users):
            return
        if node.op == "placeholder" and type(value) is int:
            node.meta["is_pinned"] = True
            return
        if any(map(has_effect, self.graph.nodes)):
            raise Untraceable(
                "it branches on a size after it has changed an argument or a module's state, or drawn random numbers"
            )
        self._asked[self.symbol(self.graph.call_function(expect, (node, value)), None).node] = asked_at

    def nodes_in(self, value: Any) -> Any:
        def node_of(leaf: Any) -> Any:
            if isinstance(leaf, Symbol):
                return leaf.node
            if not is_literal(leaf):
                raise Untraceable(f"it uses a {type(leaf).__name__} that is neither an argument nor a module's own")
            return leaf

        return map_aggregate(value, node_of)

    def record(self, target: Any, args: Any, kwargs: dict[str, Any], *, in_place: bool = False) -> Any:
        name = target if isinstance(target, str) else getattr(target, "__name__", "")
        if torch.is_grad_enabled():  # a parameter that was changed under no_grad is a leaf again
            for given in [given for given, (_, is_tracked) in self._changed.items() if not is_tracked]:
                self._write_back(given)
        kwargs = dict(kwargs)
        in_place |= bool(kwargs.pop("inplace", False))
        if name in _IDENTITY_WHEN_OFF and (kwargs.get("training") is False or kwargs.get("p") == 0):
            return args[0]
        args = [decided(value) if at == _DECISIVE_PLACES.get(name) else value for at, value in enumerate(args)]
        kwargs = {key: decided(value) if key in _DECISIVE_KEYWORDS else value for key, value in kwargs.items()}
        if not _is_number_arithmetic(target, args):
            args, kwargs = map_aggregate((args, kwargs), pinned)
        if kwargs.get("out") is not None or torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            raise Untraceable("it uses out= or autocast")
        if name == "type" and len(args) == 1 and not kwargs:  # an example would name the meta device
            raise Untraceable("it asks for the name of a tensor's type")
        if name in _ONLY_IN_PLACE:
            return self._write(name, args, kwargs)
        if name.endswith("_") and not name.startswith("_") and target not in INFIX:
            target, in_place = name[:-1], True
        result = self._add(target, args, kwargs)
        if in_place:
            return self._change(args[0], result)
        is_cast = name in _CASTS and all(isinstance(each, torch.dtype) for each in (*args[1:], *kwargs.values()))
        if is_cast and example(result.node) is example(args[0].node):  # types are guarded, so it never does anything
            self.graph.erase_node(result.node)
            return args[0]
        return result

    def _add(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = target if isinstance(target, str) else getattr(target, "__name__", "")
        args, kwargs = self.nodes_in((tuple(args), kwargs))
        if self.trains and not torch.is_grad_enabled() and target is not getattr:
            args, kwargs = torch.fx.node.map_arg((args, kwargs), self._detached)
        value = self._example(target, args, kwargs)
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(kind, target, args, dict(kwargs))
        if not node.all_input_nodes and not any(map(torch.is_tensor, leaves(value, "").values())):
            self.graph.erase_node(node)
            return value
        node.meta["random"] = any(word in name for word in _RANDOM) or bool(kwargs.get("dropout_p"))
        return self.symbol(node, value)

    def _detached(self, node: Node) -> Node:
        """So that the graph needs no `no_grad` of its own."""
        if not self.evaluate(lambda: needs_gradient(node)):
            return node
        detached = self.graph.call_method("detach", (node,))
        detached.meta |= {"example": self.evaluate(lambda: example(node).detach()), "is_unseen": True}
        return detached

    def _example(self, target: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_aggregate((args, kwargs), example)
        kwargs = {**kwargs, "device": "meta"} if kwargs.get("device") is not None else kwargs
        function = functools.partial(_call_method, target) if isinstance(target, str) else target
        name = getattr(target, "__name__", "")
        with torch.device("meta"):  # for factories, whatever the default device is
            return self.evaluate(lambda: _laid_out(name, args, function(*_selected(target, args), **kwargs)))

    def _change(self, tensor: Symbol, value: Symbol) -> Symbol:
        """Where nothing else shares its memory, the name simply stands for the new value from here on."""
        old, is_tracked = tensor.node, torch.is_grad_enabled()
        if self.evaluate(lambda: shape_of(old) != shape_of(value.node)):
            raise Untraceable("it changes the shape of a tensor in place")
        if is_tracked and self.evaluate(lambda: needs_gradient(old) and example(old).is_leaf):
            raise _RunsWithoutAutograd("it changes a tensor that needs a gradient in place")
        is_given, is_shared = self.evaluate(lambda: (aliases.is_given(old), aliases.is_shared(old)))
        if is_shared or (not is_tracked and not is_given and self.evaluate(lambda: needs_gradient(old))):
            self._write("copy_", (tensor, value), {})
            return tensor
        if is_given:
            self._changed[old] = tensor, is_tracked
        tensor.node = self.record("to", (value, tensor.dtype), {}).node
        return tensor

    def _write(self, target: Any, args: Any, kwargs: Any) -> Any:
        node = self._add(target, args, kwargs).node
        node.meta |= {"writes": True, "effect": self.evaluate(lambda: aliases.is_given(node.args[0]))}
        return args[0]

    def assign(self, tensor: Symbol, index: Any, value: Any) -> None:
        index = map_aggregate(index, pinned)
        if not self.evaluate(lambda: aliases.is_plain_index(self.nodes_in(index))):
            self._write(operator.setitem, (tensor, index, pinned(value)), {})
            return
        view = tensor[index]
        if not isinstance(value, Symbol) or not is_tensor(value.node):
            view.fill_(value)
        elif self.evaluate(lambda: aliases.place_of(view.node) != aliases.place_of(value.node)):  # as after `+=`
            view.copy_(value)

    def _write_back(self, given: Node, results: list[Symbol] | None = None) -> None:
        """A view of the new value is not one of the argument. At the end, that matters only for the `results`."""
        tensor, is_tracked = self._changed.pop(given)
        value, tensor.node = Symbol(tensor.node, self), given

        def has_a_view() -> bool:
            if results is None:
                return aliases.is_shared(value.node)
            return any(aliases.owner_of(each.node) is aliases.owner_of(value.node) for each in results)

        if self.evaluate(has_a_view):
            raise Untraceable("it takes a view of an argument after it has changed it")
        with torch.set_grad_enabled(is_tracked):
            self._write("copy_", (tensor, value), {})

    def finish(self, result: Any) -> None:
        results = [each for each in leaves(result, "").values() if isinstance(each, Symbol)]
        for given in list(self._changed):
            self._write_back(given, results)
        if result is None and not any(map(aliases.is_write, self.graph.nodes)):
            raise Untraceable("it returns nothing")
        self.graph.output(self.nodes_in(result)).meta["example"] = None

    def call_module(self, path: str, module: torch.nn.Module, read: dict[str, Any], args: Any, kwargs: Any) -> Symbol:
        """A layer that is called as it is. A rewrite that looks inside it adds what it assumes to `read`."""
        if self.trains and not torch.is_grad_enabled():
            raise Untraceable(f"it calls {path} under no_grad in a call that needs gradients")
        args, kwargs = self.nodes_in(map_aggregate((tuple(args), dict(kwargs)), pinned))

        def run() -> Any:
            held = (*module.named_parameters(), *module.named_buffers())
            state = {name: self._on_meta(TensorOutline.of(tensor)) for name, tensor in held}
            meta_args, meta_kwargs = map_aggregate((args, kwargs), example)
            return torch.func.functional_call(module, state, meta_args, dict(meta_kwargs))

        node = self.graph.create_node("call_module", path, args, dict(kwargs), path.rpartition(".")[2].split("[")[0])
        node.meta |= {"module": module, "settings": read, "effect": True}
        return self.symbol(node, self.evaluate(run))


@dataclass(frozen=True)
class _Terms:
    trains: bool
    free_sizes: tuple[str, ...]
    pins_floats: bool = False
    free_keys: tuple[str, ...] = ()


def trace(call: CallOutline, free_sizes: Sequence[str] = ()) -> Traced:
    """Raises Untraceable, with the cause. `free_sizes` are some of an earlier trace's `fixed_sizes`."""
    try:
        return _trace_either_way(call, _Terms(call.needs_gradients, tuple(free_sizes)))
    except _RunsWithoutAutograd:
        return _trace_either_way(call, _Terms(False, tuple(free_sizes)))


def _trace_either_way(call: CallOutline, terms: _Terms) -> Traced:
    try:
        return _trace_with_free_keys(call, terms)
    except Untraceable:  # not all that Python can do with a number can be done with a symbol
        return _trace_with_free_keys(call, replace(terms, pins_floats=True))


def _trace_with_free_keys(call: CallOutline, terms: _Terms) -> Traced:
    traced, possible = _trace(call, terms)
    for key in possible:
        freer = replace(terms, free_keys=(*terms.free_keys, key))
        with suppress(Untraceable):
            traced, terms = _trace(call, freer)[0], freer
    return traced


@contextmanager
def _python_on_symbols(names: dict[str, Any], *, trains: bool) -> Iterator[None]:
    def refuse(*_: Any, **__: Any) -> None:
        raise Untraceable("it has a backward pass of its own, or recomputes its activations")

    with ExitStack() as stack:
        if names.get("math") is math:
            names["math"] = math_on_symbols()
            stack.callback(names.update, math=math)
        if trains:
            stack.enter_context(mock.patch.object(torch.autograd.Function, "apply", refuse))
            stack.enter_context(mock.patch.object(torch.autograd.graph.saved_tensors_hooks, "__enter__", refuse))
        yield


def _trace(call: CallOutline, terms: _Terms) -> tuple[Traced, list[str]]:
    """With the modules' numbers that might be no more than keys."""
    trains, pins_floats = terms.trains, terms.pins_floats
    function: Any = call.function
    function = function.forward if isinstance(function, torch.nn.Module) else function
    owner = (function.__self__,) if inspect.ismethod(function) else ()
    function = inspect.unwrap(function.__func__ if owner else function)
    if not inspect.isfunction(function):
        raise Untraceable("it is not a function, a method or a module")
    given = inspect.signature(function).bind(*owner, *call.args, **call.kwargs)
    given.apply_defaults()
    tracer = Tracer(trains=trains)
    assumptions = Assumptions(
        tracer, function, pins_floats=pins_floats, free_keys=terms.free_keys, free_sizes=terms.free_sizes
    )
    traced = Traced(tracer.graph, list(given.arguments), assumptions.conditions, assumptions.settings, trains=trains)
    traced.globals = assumptions.global_names.expected
    arguments = Arguments(traced, tracer.argument, assumptions, pins_whole_numbers=pins_floats)
    given.arguments = {name: arguments.stand_in(name, value) for name, value in given.arguments.items()}
    try:
        with torch.set_grad_enabled(trains):
            with _python_on_symbols(function.__globals__, trains=trains), tracer, assumptions.watching():
                result = function(*given.args, **given.kwargs)
            tracer.finish(result)
    except Untraceable:
        raise
    except Exception as error:
        _log.debug("tracing failed", exc_info=True)
        raise Untraceable(f"on symbols it raised {exception_line(error, 160)}") from None
    arguments.finish()
    traced.arguments |= assumptions.held
    traced.fixed_sizes = list(assumptions.fixed_sizes)
    for node in tracer.graph.nodes:
        node.meta["tf32"] = call.tf32
    return traced, assumptions.possible_keys()
