"""PyTorch's elementwise operators as Triton expressions on float32 values.

Each entry has the operator's own parameters, so a call with other arguments simply does not match.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from pytest_kernelpro.structure.aliases import is_written, owner_of
from pytest_kernelpro.structure.graph import example, is_tensor, operator_of

FLOATS = {torch.float32: "tl.float32", torch.float16: "tl.float16", torch.bfloat16: "tl.bfloat16"}
_EIGHT_BITS = {torch.float8_e4m3fn: "tl.float8e4nv", torch.float8_e5m2: "tl.float8e5"}
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def number(value: float) -> str:
    return repr(float(value)) if math.isfinite(value) else f'float("{value}")'


def _scaled(value: str, alpha: Any) -> str:
    return value if alpha in (1, "1.0") else f"{alpha} * {value}"


def _clamp(input: str, min: str | None = None, max: str | None = None) -> str:
    low = input if min is None else f"_maximum({input}, {min})"
    return low if max is None else f"_minimum({low}, {max})"


def _power(input: str, exponent: str) -> str:
    products = {"2.0": f"{input} * {input}", "3.0": f"{input} * {input} * {input}", "0.5": f"tl.sqrt_rn({input})"}
    return products.get(exponent, f"libdevice.pow({input}, {exponent})")


def _gelu(input: str, approximate: str = "none") -> str:
    if approximate == "tanh":
        inner = f"0.7978845608028654 * ({input} + 0.044715 * {input} * {input} * {input})"
        return f"0.5 * {input} * (1.0 + libdevice.tanh({inner}))"
    return f"0.5 * {input} * (1.0 + tl.erf({input} * 0.7071067811865476))"


def _softplus(input: str, beta: str = "1.0", threshold: str = "20.0") -> str:
    scaled = _scaled(input, beta)
    return f"tl.where({scaled} > {threshold}, {input}, libdevice.log1p(tl.exp({scaled})) / {beta})"


def _extreme(helper: str) -> Callable[..., str]:
    return lambda input, other: f"{helper}({input}, {other})"


def _infix(sign: str) -> Callable[..., str]:
    return lambda input, other: f"{input} {sign} {other}"


def _applied(function: str) -> Callable[..., str]:
    return lambda input: f"{function}({input})"


_ARITHMETIC: dict[str, Callable[..., str]] = {
    "add": lambda input, other, *, alpha=1: f"{input} + {_scaled(other, alpha)}",
    "sub": lambda input, other, *, alpha=1: f"{input} - {_scaled(other, alpha)}",
    "mul": _infix("*"),
    "addcmul": lambda input, tensor1, tensor2, *, value=1: f"{input} + {_scaled(f'{tensor1} * {tensor2}', value)}",
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: f"{input} + {_scaled(f'({tensor1} / {tensor2})', value)}",
    "lerp": lambda input, end, weight: (
        f"tl.where(tl.abs({weight}) < 0.5, {input} + {weight} * ({end} - {input}), "
        f"{end} - ({end} - {input}) * (1.0 - {weight}))"
    ),
    "sign": lambda input: f"tl.where({input} > 0, 1.0, tl.where({input} < 0, -1.0, 0.0))",
    "div": _infix("/"),
    "neg": lambda input: f"-{input}",
    "square": lambda input: f"{input} * {input}",
    "reciprocal": lambda input: f"1.0 / {input}",
    "pow": _power,
    "sqrt": _applied("tl.sqrt_rn"),
    **{name: _applied(f"tl.{name}") for name in ("abs", "exp", "log", "rsqrt", "erf", "sin", "cos", "sigmoid")},
    **{name: _applied(f"libdevice.{name}") for name in ("tanh", "log1p", "expm1")},
    **dict.fromkeys(("max", "maximum"), _extreme("_maximum")),
    **dict.fromkeys(("min", "minimum"), _extreme("_minimum")),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "hardtanh": lambda input, min_val="-1.0", max_val="1.0": _clamp(input, min_val, max_val),
    "relu": lambda input: _clamp(input, "0.0"),
    "relu6": lambda input: _clamp(input, "0.0", "6.0"),
    "leaky_relu": lambda input, negative_slope="0.01": f"tl.where({input} > 0, {input}, {input} * {negative_slope})",
    "elu": lambda input, alpha="1.0": f"tl.where({input} > 0, {input}, {alpha} * libdevice.expm1({input}))",
    "selu": lambda input: (
        f"1.0507009873554805 * tl.where({input} > 0, {input}, 1.6732632423543772 * libdevice.expm1({input}))"
    ),
    "gelu": _gelu,
    "silu": lambda input: f"{input} * tl.sigmoid({input})",
    "softplus": _softplus,
    "softsign": lambda input: f"{input} / (1.0 + tl.abs({input}))",
    "mish": lambda input: f"{input} * libdevice.tanh({_softplus(input)})",
    "hardsigmoid": lambda input: f"{_clamp(f'{input} + 3.0', '0.0', '6.0')} / 6.0",
    "hardswish": lambda input: f"{input} * {_clamp(f'{input} + 3.0', '0.0', '6.0')} / 6.0",
    "where": lambda condition, input, other: f"tl.where({condition}, {input}, {other})",
    "masked_fill": lambda input, mask, value: f"tl.where({mask}, {value}, {input})",
    "_normalised": lambda input, mean, scale, shift: f"({input} - {mean}) * {scale} + {shift}",
    **dict.fromkeys(("clone", "detach"), lambda input: input),
}
_LOGIC: dict[str, Callable[..., str]] = {
    **{
        name: _infix(sign)
        for name, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
    },
    "and_": _infix("&"),
    "or_": _infix("|"),
    "invert": lambda input: f"~{input}",
}
_CASTS = ("float", "half", "bfloat16", "to", "type_as")


def constant_of(node: Any) -> float | None:
    """The number in `torch.tensor(0.5)`."""
    is_number = operator_of(node) == "tensor" and node.args and isinstance(node.args[0], int | float)
    return float(node.args[0]) if is_number else None


def operands(node: Node) -> list[Node]:
    """The nodes whose values the operator reads."""
    return node.all_input_nodes[:1] if operator_of(node) in _CASTS else node.all_input_nodes


def _is_readable(node: Node) -> bool:
    value = example(node)
    return value.dtype in (*FLOATS, *_EIGHT_BITS, *_INTEGERS) if is_tensor(node) else isinstance(value, int | float)


def expression(node: Node, value_of: Callable[[Node], str]) -> str | None:
    """None if the node is no elementwise operator that is known here."""
    name, result = operator_of(node), example(node)
    if not is_tensor(node) or not node.args or not all(map(_is_readable, operands(node))):
        return None
    if name in (*_CASTS, "detach") and owner_of(node) is not node and is_written(node):
        return None  # it is a second name for memory that changes
    # Out of its range, Triton's cast to eight bits saturates where PyTorch's may give NaN.
    is_clamped = result.dtype in _EIGHT_BITS and operator_of(node.args[0]) == "clamp"
    if name in _CASTS and (result.dtype in FLOATS or is_clamped):
        return _cast(node, value_of)
    form = (_ARITHMETIC if result.dtype in FLOATS else _LOGIC if result.dtype == torch.bool else {}).get(name)
    # With a number as their second argument, these are reductions. And x.where takes its arguments in another order.
    is_another = (name in ("max", "min") and not is_tensor(node.args[-1])) or (name, node.op) == (
        "where",
        "call_method",
    )
    if form is None or is_another:
        return None

    def text(argument: Any) -> Any:
        if isinstance(argument, Node):
            return value_of(argument)
        return number(argument) if isinstance(argument, int | float) else argument

    try:
        return form(*map(text, node.args), **{key: text(argument) for key, argument in node.kwargs.items()})
    except TypeError:
        return None


def _cast(node: Node, value_of: Callable[[Node], str]) -> str | None:
    others = (*node.args[1:], *node.kwargs.values())
    if operator_of(node) == "to" and not all(isinstance(other, torch.dtype) for other in others):
        return None
    dtype, value = example(node).dtype, value_of(node.all_input_nodes[0])
    if dtype == torch.float32:
        return value if example(node.args[0]).is_floating_point() else f"{value}.to(tl.float32)"
    return f"{value}.to({(FLOATS | _EIGHT_BITS)[dtype]}).to(tl.float32)"


def is_pointwise(node: Node) -> bool:
    return expression(node, lambda _: "x") is not None
