"""PyTorch's reductions, softmaxes and norms, as statistics of a row and an expression on them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch.fx import Node

from pytest_kernelpro.structure.codegen.pointwise import FLOATS, number
from pytest_kernelpro.structure.graph import bound, example, is_constant, is_tensor, operator_of, shape_of

# Emits the code of a value where it is called, which may be inside a loop over the row.
Later = Callable[[], str]


class ReducibleRow(Protocol):
    width: str
    in_row: str

    def reduce(self, kind: str, value: Later, name: str) -> str:
        """The "sum", "max" or "min" of the row."""
        ...

    def softmax_terms(self, value: Later) -> tuple[str, str]:
        """The row's peak, and the sum of exp(value - peak)."""
        ...

    def assign(self, name: str, expression: str) -> str: ...

    def number(self, value: Node | float) -> str: ...


# Takes the row's statistics, and gives the result's expression. That is given the means to emit any other operand.
Recipe = Callable[[ReducibleRow, Later], Callable[[Callable[[Any], str]], str]]


@dataclass(frozen=True)
class Reduction:
    source: Node
    dims: tuple[int, ...]
    recipe: Recipe
    # A weight and a bias, as large as the row, and numbers that are known only at run time.
    others: tuple[Node, ...] = ()
    # Whether it works only on a tile that holds whole rows along its second axis.
    needs_whole_rows: bool = False


def _finished(expression: str) -> Callable[[Any], str]:
    return lambda _: expression


def _plain(kind: str) -> Recipe:
    return lambda row, x: _finished(row.reduce(kind, x, {"sum": "total", "max": "largest", "min": "smallest"}[kind]))


def _mean(row: ReducibleRow, x: Later, name: str = "mean") -> str:
    return row.assign(name, f"{row.reduce('sum', x, 'total')} / {row.width}")


def _squared(x: Later) -> Later:
    return lambda: f"{x()} * {x()}"


def _centred(row: ReducibleRow, x: Later) -> Later:
    mean = _mean(row, x)
    return lambda: row.assign("centred", f"{x()} - {mean}")


def _exponential(form: str) -> Recipe:
    def recipe(row: ReducibleRow, x: Later) -> Callable[[Any], str]:
        peak, total = row.softmax_terms(x)
        total = row.assign("total", f"_nan_if_infinite({total})") if "{x}" in form else total
        return lambda _: form.format(x=x() if "{x}" in form else "", peak=peak, total=total)

    return recipe


def _variance(correction: float, form: str) -> Recipe:
    def recipe(row: ReducibleRow, x: Later) -> Callable[[Any], str]:
        spread = row.reduce("sum", _squared(_centred(row, x)), "spread")
        return _finished(form.format(f"{spread} / ({row.width} - {number(correction)})"))

    return recipe


def _length(row: ReducibleRow, x: Later, order: Any) -> str:
    if order == 1:
        return row.reduce("sum", lambda: f"tl.abs({x()})", "length")
    return row.assign("length", f"tl.sqrt_rn({row.reduce('sum', _squared(x), 'squares')})")


def _norm(input: Node, p: Any = 2, dim: Any = None, keepdim: bool = False, **unset: Any) -> Reduction | None:
    if p not in (1, 2, "fro", None) or any(unset.values()):
        return None
    return _over(input, dim, lambda row, x: _finished(_length(row, x, p)))


def _normalize(input: Node, p: Any = 2, dim: Any = 1, eps: Any = 1e-12, out: None = None) -> Reduction | None:
    def recipe(row: ReducibleRow, x: Later) -> Callable[[Any], str]:
        length = row.assign("length", f"_maximum({_length(row, x, p)}, {row.number(eps)})")
        return lambda _: f"{x()} / {length}"

    return _over(input, dim, recipe, eps) if p in (1, 2) and not is_tensor(eps) else None


def _scaled_norm(input: Node, shape: Any, weight: Any, bias: Any, eps: Any, *, centre: bool) -> Reduction | None:
    def recipe(row: ReducibleRow, x: Later) -> Callable[[Callable[[Any], str]], str]:
        values = _centred(row, x) if centre else x
        scale = row.assign("scale", f"tl.rsqrt({_mean(row, _squared(values), 'variance')} + {row.number(eps)})")
        return lambda of: (
            f"{values()} * {scale}" + (f" * {of(weight)}" if weight else "") + (f" + {of(bias)}" if bias else "")
        )

    count = len(example(shape))
    return _over(input, tuple(range(-count, 0)), recipe, weight, bias, eps) if isinstance(example(eps), float) else None


def _spread(form: str) -> Callable[..., Reduction | None]:
    def match(
        input: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
    ) -> Any:
        return _over(input, dim, _variance(float(unbiased) if correction is None else correction, form))

    return match


def _simple(recipe: Recipe) -> Callable[..., Reduction | None]:
    return lambda input, dim=None, keepdim=False: _over(input, dim, recipe)


def _softmax(form: str) -> Callable[..., Reduction | None]:
    return lambda input, dim=None, *, _stacklevel=3, dtype=None: _over(input, dim, _exponential(form))


def _on_whole_rows(source: Node, dim: Any, form: str) -> Reduction | None:
    found = _over(source, dim, lambda row, x: _finished(row.assign("result", form.format(x=x(), in_row=row.in_row))))
    return found and dataclasses.replace(found, needs_whole_rows=True)


def _scan(name: str, neutral: float) -> Callable[..., Reduction | None]:
    return lambda input, dim: _on_whole_rows(input, dim, f"tl.{name}(tl.where({{in_row}}, {{x}}, {neutral}), 1)")


def _kth_largest(input: Node, k: int) -> Reduction | None:
    return _on_whole_rows(input, -1, f"_value_of(_kth_key(_keys({{x}}, {{in_row}}), {k}, {1 << (k - 1).bit_length()}))")


def _over(source: Node, dim: Any, recipe: Recipe, *others: Any) -> Reduction | None:
    dims = (dim,) if type(dim) is int else dim
    if not isinstance(dims, tuple | list) or not dims or not is_constant(dims) or not shape_of(source):
        return None
    read = tuple(other for other in others if isinstance(other, Node))
    return Reduction(source, tuple(sorted(each % len(shape_of(source)) for each in dims)), recipe, read)


_MATCHERS: dict[str, Callable[..., Reduction | None]] = {
    "sum": _simple(_plain("sum")),
    "amax": _simple(_plain("max")),
    "amin": _simple(_plain("min")),
    "mean": _simple(lambda row, x: _finished(_mean(row, x))),
    "logsumexp": _simple(_exponential("tl.log({total}) + {peak}")),
    "softmax": _softmax("tl.exp({x} - {peak}) * (1 / {total})"),
    "log_softmax": _softmax("{x} - {peak} - tl.log({total})"),
    "cumsum": _scan("cumsum", 0.0),
    "cumprod": _scan("cumprod", 1.0),
    "_kth_largest": _kth_largest,
    "var": _spread("{}"),
    "std": _spread("tl.sqrt_rn({})"),
    "norm": _norm,
    "vector_norm": lambda x, ord=2, dim=None, keepdim=False: _norm(x, ord, dim),
    "normalize": _normalize,
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5: _scaled_norm(
        input, normalized_shape, weight, bias, eps, centre=True
    ),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: _scaled_norm(
        input, normalized_shape, weight, None, eps, centre=False
    ),
}


def reduction_of(node: Node) -> Reduction | None:
    matcher = _MATCHERS.get(operator_of(node))
    if matcher is None or not node.args or not is_tensor(node) or not is_tensor(node.args[0]):
        return None
    is_floating = example(node).dtype in FLOATS and example(node.args[0]).dtype in FLOATS
    found: Reduction | None = bound(node, matcher) if is_floating else None
    return found
