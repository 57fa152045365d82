"""`cache[slots] = rows`, also where a mask picks some of both, which in PyTorch waits for the mask to be counted."""

from typing import Any

import torch
from torch.fx import Node

from pytest_kernelpro.structure.aliases import is_masked_selection, is_written, owner_of
from pytest_kernelpro.structure.codegen.fused import size_in_bytes
from pytest_kernelpro.structure.codegen.pointwise import FLOATS
from pytest_kernelpro.structure.codegen.region import Config, Region, render
from pytest_kernelpro.structure.graph import Helper, add_node, example, is_tensor, operator_of, shape_of
from pytest_kernelpro.structure.python_text import Names

_INDICES = (torch.int32, torch.int64)


def _before_a_cast(node: Any, types: Any) -> Any:
    is_cast = operator_of(node) in ("to", "long", "float", "half", "bfloat16") and not node.kwargs
    is_plain = is_cast and all(isinstance(each, torch.dtype) for each in node.args[1:])
    return node.args[0] if is_plain and example(node.args[0]).dtype in types else node


def as_rows_put(node: Node) -> None:
    target, index, rows = node.args
    if not (is_tensor(index) and is_tensor(rows)) or len(shape_of(index)) != 1 or len(shape_of(target)) < 2:
        return
    if example(index).dtype not in _INDICES or example(target).dtype not in FLOATS:
        return
    parts: list[Any] = [_before_a_cast(index, (torch.int32,)), _before_a_cast(rows, FLOATS), None]
    if all(map(is_masked_selection, parts[:2])) and parts[0].args[1] is parts[1].args[1]:
        parts = [parts[0].args[0], parts[1].args[0], parts[0].args[1]]
    is_whole = len(shape_of(parts[0])) == 1 and shape_of(parts[1]) == (*shape_of(parts[0]), *shape_of(target)[1:])
    # They are now read at the assignment, so nothing may change them before it, or be changed by it.
    is_steady = not any(is_written(part) or owner_of(part) is owner_of(target) for part in parts if part)  # type: ignore[arg-type]
    if is_whole and is_steady and example(parts[1]).dtype in FLOATS:
        add_node(node, Helper("_put_rows"), (target, *parts), None).meta |= node.meta
        node.graph.erase_node(node)


class Scatter(Region):
    reserved = ("rows", "width", "columns", "block", "grid")

    @classmethod
    def around(cls, node: Node) -> Region | None:
        return cls([node]) if operator_of(node) == "_put_rows" else None

    @property
    def operators(self) -> list[str]:
        return ["scatter"]

    def cost(self) -> float:
        return 2 * size_in_bytes(self.nodes[0].all_input_nodes[2])

    def configs(self) -> list[Config]:
        return [{"tile": tile} for tile in (2048, 4096, 1024)]

    def own_source(self, name: str, config: Config, names: Names) -> str:
        given = (each and names.of(each) for each in self.nodes[0].args)  # type: ignore[arg-type]
        roles = dict(zip(("target", "index", "given", "mask"), given, strict=True))
        return render("scatter", **self.common(name, names), **config, **roles)
