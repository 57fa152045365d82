"""Tracing a call into a graph that holds for any sizes.

The function runs on symbols. Each carries an example on the meta device, so a branch can be taken as the real call took
it, and is recorded as an expectation. torch.fx's own tracer stops at such a branch, and neither it nor torch.export
says which attributes it read, which a patch must check before it takes the fast path.
"""

import functools
import inspect
import logging
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from pytest_kernelpro.capture.call import CallOutline, TensorOutline
from pytest_kernelpro.capture.tensors import leaves
from pytest_kernelpro.structure.graph import Traced, Untraceable, example, expect, has_effect, is_literal, memory_order
from pytest_kernelpro.structure.python_text import INFIX, PREFIX
from pytest_kernelpro.structure.trace.assumptions import Assumptions, summary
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


class Symbol:
    """Stands for a tensor, a size or a tuple of them while the function runs."""

    def __init__(self, node: Node, tracer: "Tracer") -> None:
        self.node, self.tracer = node, tracer

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise Untraceable("it switches function modes off")  # otherwise the tracer's mode is asked first

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = self.tracer.evaluate(lambda: getattr(example(self.node), name))
        if name == "dtype":  # it follows from the types of the arguments and the parameters, which are guarded
            return value
        if name in ("ndim", "dim") and self.node.op in ("placeholder", "get_attr"):
            return value
        if callable(value):
            return lambda *args, **kwargs: self.tracer.record(name, (self, *args), kwargs)
        attribute = self.tracer.record(getattr, (self, name), {})
        # An example lies on the meta device, which would send `if x.is_cuda` the other way.
        if name in ("is_cuda", "is_cpu", "is_meta"):
            attribute.node.meta["example"] = name == f"is_{self.tracer.device_type}"
        elif name == "type" and isinstance(example(self.node), torch.device):
            attribute.node.meta["example"] = self.tracer.device_type
        return attribute

    def __getitem__(self, index: Any) -> Any:
        return self.tracer.record(operator.getitem, (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        raise Untraceable("it assigns into a tensor")

    def __len__(self) -> int:
        return int(self.tracer.record(len, (self,), {}))

    def __iter__(self) -> Iterator[Any]:
        is_rank = isinstance(example(self.node), torch.Size)
        return iter([self[index] for index in range(len(example(self.node)) if is_rank else len(self))])

    def __bool__(self) -> bool:
        return bool(self._settled())

    def __index__(self) -> int:
        return operator.index(self._settled())

    def __float__(self) -> float:
        return float(self._settled())

    def __int__(self) -> int:
        return int(self._settled())

    def _settled(self) -> Any:
        value = example(self.node)
        if not is_literal(value):
            raise Untraceable("its Python code depends on the values in a tensor")
        self.tracer.expect(self.node, value)
        return value

    __hash__ = object.__hash__


class _Float(Symbol):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(eps, float)` goes the way that it went in the real call."""
        return float


def _decided(value: Any) -> Any:
    return value._settled() if type(value) is _Float else value


def _define_operators() -> None:
    def method(function: Any, *, swapped: bool = False, in_place: bool = False) -> Callable[..., Any]:
        def apply(self: Symbol, *other: Any) -> Any:
            changes = in_place and isinstance(example(self.node), torch.Tensor)
            return self.tracer.record(function, (*other, self) if swapped else (self, *other), {}, in_place=changes)

        return apply

    for function in (*INFIX, *PREFIX, operator.abs):
        name = function.__name__.rstrip("_")
        setattr(Symbol, f"__{name}__", method(function))
        if hasattr(operator, f"i{name}"):
            setattr(Symbol, f"__r{name}__", method(function, swapped=True))
            setattr(Symbol, f"__i{name}__", method(function, in_place=True))


_define_operators()


def _on_meta(outline: TensorOutline) -> torch.Tensor:
    return torch.empty_strided(outline.shape, outline.strides, dtype=outline.dtype, device="meta")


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


def _memory(value: Any) -> set[int]:
    tensors = (leaf for leaf in leaves(value, "").values() if isinstance(leaf, torch.Tensor))
    return {id(tensor.untyped_storage()) for tensor in tensors}


class Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.is_evaluating = False
        self.device_type = "cpu"
        self._attributes: dict[str, Symbol] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **kwargs or {}) if self.is_evaluating else self.record(function, args, kwargs or {})

    def symbol(self, node: Node, value: Any) -> Symbol:
        if len(self.graph.nodes) > MAX_NODES:
            raise Untraceable(f"it runs more than {MAX_NODES} operations")
        node.meta["example"] = value
        return (_Float if isinstance(value, float) else Symbol)(node, self)

    def is_symbol(self, value: Any) -> bool:
        return isinstance(value, Symbol)

    def argument(self, name: str, value: TensorOutline | float) -> Symbol:
        if isinstance(value, TensorOutline) and value.device != "cpu":
            self.device_type = value.device
        return self.symbol(self.graph.placeholder(name), value if isinstance(value, float) else _on_meta(value))

    def attribute(self, path: str, tensor: torch.Tensor | float) -> Symbol:
        if path not in self._attributes:
            node = self.graph.create_node("get_attr", path, name=path.rpartition(".")[2])
            value = tensor if isinstance(tensor, float) else self.evaluate(lambda: _on_meta(TensorOutline.of(tensor)))
            self._attributes[path] = self.symbol(node, value)
        return self._attributes[path]

    def evaluate(self, compute: Callable[[], Any]) -> Any:
        outer, self.is_evaluating = self.is_evaluating, True
        try:
            return compute()
        finally:
            self.is_evaluating = outer

    def expect(self, node: Node, value: Any) -> None:
        if any(user.target is expect for user in node.users):
            return
        if any(map(has_effect, self.graph.nodes)):
            raise Untraceable("it branches on a size after it has changed a module's state or drawn random numbers")
        self.symbol(self.graph.call_function(expect, (node, value)), None)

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
        kwargs = dict(kwargs)
        in_place |= bool(kwargs.pop("inplace", False))
        if name in _IDENTITY_WHEN_OFF and (kwargs.get("training") is False or kwargs.get("p") == 0):
            return args[0]
        args = [_decided(value) if at == _DECISIVE_PLACES.get(name) else value for at, value in enumerate(args)]
        kwargs = {key: _decided(value) if key in _DECISIVE_KEYWORDS else value for key, value in kwargs.items()}
        if name.endswith("_") and not name.startswith("_") and target not in INFIX:
            target, in_place = name[:-1], True
        if kwargs.get("out") is not None or torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            raise Untraceable("it uses out= or autocast")
        changed = args[0] if in_place else None
        args, kwargs = self.nodes_in((tuple(args), kwargs))
        value = self._example(target, args, kwargs)
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(kind, target, args, dict(kwargs))
        if not node.all_input_nodes and not self.evaluate(lambda: _memory(value)):
            self.graph.erase_node(node)
            return value
        node.meta["effect"] = any(word in name for word in _RANDOM) or bool(kwargs.get("dropout_p"))
        result = self.symbol(node, value)
        if changed is None:
            return result
        self.evaluate(lambda: self._check_is_its_own(changed.node, value))
        changed.node = node
        return changed

    def _example(self, target: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_aggregate((args, kwargs), example)
        kwargs = {**kwargs, "device": "meta"} if kwargs.get("device") is not None else kwargs
        function = functools.partial(_call_method, target) if isinstance(target, str) else target
        with torch.device("meta"):  # for factories, whatever the default device is
            return self.evaluate(lambda: _laid_out(getattr(target, "__name__", ""), args, function(*args, **kwargs)))

    def _check_is_its_own(self, changed: Node, value: torch.Tensor) -> None:
        """An operation in place equals one that is not, if nothing else shares the memory."""
        before = example(changed)
        shared = any(_memory(before) & _memory(example(other)) for other in self.graph.nodes if other is not changed)
        if (
            shared
            or changed.op in ("placeholder", "get_attr")
            or (before.dtype, before.shape) != (value.dtype, value.shape)
        ):
            raise Untraceable("it changes an argument, a buffer or a view in place")

    def call_module(self, path: str, module: torch.nn.Module, read: dict[str, Any], args: Any, kwargs: Any) -> Symbol:
        """A layer that is called as it is. A rewrite that looks inside it adds what it assumes to `read`."""
        args, kwargs = self.nodes_in((tuple(args), dict(kwargs)))

        def run() -> Any:
            state = {name: t.detach().to("meta") for name, t in (*module.named_parameters(), *module.named_buffers())}
            meta_args, meta_kwargs = map_aggregate((args, kwargs), example)
            return torch.func.functional_call(module, state, meta_args, dict(meta_kwargs))

        node = self.graph.create_node("call_module", path, args, dict(kwargs), path.rpartition(".")[2].split("[")[0])
        node.meta |= {"module": module, "settings": read, "effect": True}
        return self.symbol(node, self.evaluate(run))


def trace(call: CallOutline) -> Traced:
    """Raises Untraceable, with the cause."""
    try:
        return _trace(call, pins_floats=False)
    except Untraceable:  # not all that Python can do with a float can be done with a symbol
        return _trace(call, pins_floats=True)


def _trace(call: CallOutline, *, pins_floats: bool) -> Traced:
    function: Any = call.function
    function = function.forward if isinstance(function, torch.nn.Module) else function
    owner = (function.__self__,) if inspect.ismethod(function) else ()
    function = inspect.unwrap(function.__func__ if owner else function)
    if not inspect.isfunction(function):
        raise Untraceable("it is not a function, a method or a module")
    given = inspect.signature(function).bind(*owner, *call.args, **call.kwargs)
    given.apply_defaults()
    tracer = Tracer()
    assumptions = Assumptions(tracer, function, pins_floats=pins_floats)
    traced = Traced(tracer.graph, list(given.arguments), assumptions.conditions, assumptions.settings)
    traced.globals = assumptions.global_names.expected
    for name, value in given.arguments.items():
        given.arguments[name] = _stand_in(name, value, traced, tracer, assumptions)
    try:
        with torch.no_grad(), tracer, assumptions.watching():
            result = function(*given.args, **given.kwargs)
    except Untraceable:
        raise
    except Exception as error:
        _log.debug("tracing failed", exc_info=True)
        raise Untraceable(f"on symbols it raised {exception_line(error, 160)}") from None
    if result is None:
        raise Untraceable("it returns nothing")
    tracer.graph.output(tracer.nodes_in(result)).meta["example"] = None
    for node in tracer.graph.nodes:
        node.meta["tf32"] = call.tf32
    return traced


def _stand_in(name: str, value: Any, traced: Traced, tracer: Tracer, assumptions: Assumptions) -> Any:
    if isinstance(value, TensorOutline | float):
        traced.arguments[name] = summary(value)
        return tracer.argument(name, value)
    if isinstance(value, torch.nn.Module):
        assumptions.add_root(name, value)
    elif is_literal(value):
        assumptions.require(name, value)
    else:
        raise Untraceable(f"its argument {name} is a {type(value).__name__}")
    return value
