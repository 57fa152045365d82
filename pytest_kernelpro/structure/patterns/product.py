"""A linear layer in 16 bits with the elementwise steps that follow it, where those cost a pass that matters."""

import math

from torch.fx import Node

from pytest_kernelpro.structure.codegen.body import Body
from pytest_kernelpro.structure.codegen.fused import Axis, Frame, Fused
from pytest_kernelpro.structure.codegen.launcher import launch_parts
from pytest_kernelpro.structure.codegen.pointwise import FLOATS
from pytest_kernelpro.structure.codegen.region import Config, Region, render
from pytest_kernelpro.structure.graph import example, is_tensor, shape_of
from pytest_kernelpro.structure.patterns.algebra import Layer, layer_of
from pytest_kernelpro.structure.patterns.convolution import FLOPS_PER_BYTE
from pytest_kernelpro.structure.python_text import Names

# In a deeper product one more pass over the result costs less than cuBLAS's lead.
_DEEPEST = 512
# With fewer tiles than this, cuBLAS has kernels that split the depth.
_LEAST_TILES, _TILE = 64, 128


class Product(Fused):
    rivals_a_library = True
    reserved = (
        *("row", "rows", "column", "width", "depth", "step", "start", "first", "within", "height", "total"),
        *("left", "right", "offsets", "device", "grid"),
    )

    def __init__(self, anchor: Node, layer: Layer) -> None:
        super().__init__(shape_of(anchor))
        self._anchor, self._layer = anchor, layer
        self.join(anchor, self.whole)

    @classmethod
    def around(cls, node: Node) -> Region | None:
        layer = layer_of(node) if is_tensor(node) and example(node).dtype in FLOATS else None
        if not layer or example(node).element_size() != 2 or shape_of(layer[0])[-1] > _DEEPEST:
            return None
        rows, width = math.prod(shape_of(node)[:-1]), shape_of(node)[-1]
        is_large = min(rows, width) >= _TILE and rows * width >= _LEAST_TILES * _TILE**2
        return cls(node, layer) if is_large else None

    @property
    def whole(self) -> Frame:
        return tuple(range(len(self.sizes)))

    def runs(self) -> list[tuple[int, ...]]:
        return [self.whole[:-1]]

    def may_reduce(self, dims: tuple[int, ...]) -> bool:
        return False

    @property
    def saves_a_pass(self) -> bool:
        return len(self.members) > 1 and self._anchor not in self.outputs

    def cost(self) -> float:
        return super().cost() + math.prod(self.sizes) * shape_of(self._layer[0])[-1] / FLOPS_PER_BYTE

    def configs(self) -> list[Config]:
        tiles = ((128, 128, 64, 4, 3), (128, 256, 64, 8, 3), (128, 128, 64, 8, 3), (128, 128, 32, 4, 4))
        return [dict(zip(("rows", "columns", "step", "warps", "stages"), tile, strict=True)) for tile in tiles]

    def own_source(self, name: str, config: Config, names: Names) -> str:
        common, (x, weight, bias, outputs_dim) = self.common(name, names), self._layer
        axes = [Axis("row", self.whole[:-1], "row", "is_row"), Axis("column", self.whole[-1:], "column", "in_row")]
        body = Body(self, axes, names)
        body.given(self._anchor, "total")
        body.compute_and_store()
        sizes = [
            *(f"{names.of(x)}.shape[{dim}]" for dim in self.whole[:-1]),
            f"{names.of(weight)}.shape[{outputs_dim}]",
        ]
        parts = launch_parts(body, dict(enumerate(sizes)))
        parts["guards"] += [f"{sizes[dim]} == 1" for dim, size in enumerate(self.sizes) if size == 1]
        return render(
            "product",
            **common,
            **parts,
            tile=config,
            body=body.take_lines(),
            x=names.of(x),
            weight=names.of(weight),
            bias=bias and names.of(bias),
            is_transposed=outputs_dim == 0,
            rank=len(self.sizes),
            width=sizes[-1],
        )
