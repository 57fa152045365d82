"""What a function is given in place of its tensors and numbers, while it is traced."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any, Protocol

import torch
from torch.fx import Node

from pytest_kernelpro.capture.tensors import leaves
from pytest_kernelpro.structure.graph import Untraceable, example, is_literal
from pytest_kernelpro.structure.python_text import INFIX, PREFIX


class Recording(Protocol):
    device_type: str

    def evaluate(self, compute: Callable[[], Any]) -> Any: ...

    def record(self, target: Any, args: Any, kwargs: dict[str, Any], *, in_place: bool = False) -> Any: ...

    def assign(self, tensor: "Symbol", index: Any, value: Any) -> None: ...

    def expect(self, node: Node, value: Any, asked_at: Any = None) -> None: ...


def place_of_call() -> tuple[FrameType, int]:
    """The instruction that has led, through native code alone, to the function that calls this one."""
    frame = sys._getframe(2)
    return frame, frame.f_lasti


def _is_a_layers_tuple(node: Any) -> bool:
    """Such as an LSTM's. Its length follows from the layer's class, which is guarded."""
    is_part = node.target is operator.getitem and _is_a_layers_tuple(node.args[0])
    return isinstance(example(node), tuple) and (node.op == "call_module" or is_part)


class Symbol:
    """Stands for a tensor, a size or a tuple of them while the function runs."""

    def __init__(self, node: Node, tracer: "Recording") -> None:
        self.node, self.tracer = node, tracer

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For where the tracer is not switched on as a mode, which would be asked first."""
        first = next(leaf for leaf in leaves((args, kwargs), "").values() if isinstance(leaf, Symbol))
        return first.tracer.record(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = self.tracer.evaluate(lambda: getattr(example(self.node), name))
        if name in ("dtype", "layout"):  # they follow from those of the arguments and the parameters, which are guarded
            return value
        if name in ("ndim", "dim", "ndimension") and self.node.op in ("placeholder", "get_attr"):
            return value if name == "ndim" else lambda: self.tracer.evaluate(value)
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
        self.tracer.assign(self, index, value)

    def __len__(self) -> int:
        return int(self.tracer.record(len, (self,), {}))

    def __iter__(self) -> Iterator[Any]:
        is_fixed = isinstance(example(self.node), torch.Size) or _is_a_layers_tuple(self.node)
        return iter([self[index] for index in range(len(example(self.node)) if is_fixed else len(self))])

    def __bool__(self) -> bool:
        return bool(self._settled())

    def __index__(self) -> int:
        return operator.index(self._settled(place_of_call()))

    def __float__(self) -> float:
        return float(self._settled())

    def __int__(self) -> int:
        return int(self._settled())

    def __floor__(self) -> Any:
        return operator.floordiv(*terms) if (terms := self._ratio_of_sizes()) else math.floor(self._settled())

    def __ceil__(self) -> Any:
        return -(-terms[0] // terms[1]) if (terms := self._ratio_of_sizes()) else math.ceil(self._settled())

    def _ratio_of_sizes(self) -> list[Any]:
        """Its two terms. Rounding it in whole numbers leaves them free, as for a count of chunks."""
        terms = self.node.args if self.node.target is operator.truediv else ()
        if any(type(example(each)) is not int for each in terms):
            return []
        return [symbol_for(each, self.tracer) if isinstance(each, Node) else each for each in terms]

    def _settled(self, asked_at: Any = None) -> Any:
        value = example(self.node)
        if not is_literal(value):
            raise Untraceable("its Python code depends on the values in a tensor")
        self.tracer.expect(self.node, value, asked_at)
        return value

    __hash__ = object.__hash__


class _Float(Symbol):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(eps, float)` goes the way that it went in the real call."""
        return float


class _Whole(Symbol):
    """An argument such as an optimiser's step. It stays free while it only meets floats and comparisons."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __hash__(self) -> int:
        return hash(self._settled())


class _Size(_Whole):
    """A module's number such as its count of heads. It stays free in operators too, as a tensor's size does."""


def symbol_for(node: Node, tracer: Recording) -> Symbol:
    value = example(node)
    whole = {"placeholder": _Whole, "get_attr": _Size}.get(node.op, Symbol)
    return (_Float if isinstance(value, float) else whole if type(value) is int else Symbol)(node, tracer)


def decided(value: Any) -> Any:
    return value._settled() if type(value) is _Float else value


def pinned(value: Any) -> Any:
    return value._settled() if type(value) is _Whole else value


def _square_root(value: Any) -> Any:
    return operator.pow(value, 0.5) if type(value) is _Float and example(value.node) >= 0 else math.sqrt(value)


def math_on_symbols() -> ModuleType:
    """A copy of the module, whose `sqrt` leaves a float free."""
    copy = ModuleType("math")
    vars(copy).update(vars(math), sqrt=_square_root)
    return copy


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
