"""The host's side of a fused kernel: guards on the shapes, the outputs, and the pointers and strides to pass."""

from typing import Any

from torch.fx import Node

from pytest_kernelpro.structure.codegen.body import Body
from pytest_kernelpro.structure.codegen.fused import Frame
from pytest_kernelpro.structure.graph import example, is_tensor, shape_of


def as_tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def product(items: list[str]) -> str:
    return " * ".join(item for item in items if item != "1") or "1"


def launch_parts(body: Body, sizes: dict[int, str], constant: tuple[str, ...] = ()) -> dict[str, Any]:
    """`sizes` has Python for each dimension's size. Strides along the `constant` axes are compiled in."""
    region = body.region

    def shape(node: Node, frame: Frame) -> list[str]:
        return ["1" if size == 1 else sizes[dim] for dim, size in zip(frame, shape_of(node), strict=True)]

    guards, allocations, views, parameters, arguments, results = [], [], [], [], [], []
    for (node, frame), name in body.tensors.items():
        if not is_tensor(node):
            parameters.append(name)
            arguments.append(f"float({name})")
            continue
        axes = body.axes_of(node, frame)
        passed = source = name if node in region.members else body.names.of(node)
        if node in region.members:
            allocations.append(
                f"{name} = torch.empty({as_tuple(shape(node, frame))}, dtype={example(node).dtype}, device=device)"
            )
            results.append(name)
        else:
            own = [f"{source}.shape[{dim}]" for dim in range(len(frame))]
            guards += [f"{source}.shape == {as_tuple(shape(node, frame))}"] if shape(node, frame) != own else []
        if len(axes) != len(frame):
            passed = body.names.fresh(f"{name}_view")
            walked = [product([sizes[dim] for dim in axis.dims if region.sizes[dim] != 1]) for axis in axes]
            views.append(f"{passed} = {source}.reshape({', '.join(walked) or '()'})")
        parameters += [
            f"{name}_ptr",
            *(f"{name}_{a.name}{': tl.constexpr' if a.name in constant else ''}" for a in axes),
        ]
        arguments += [passed, *([f"*{passed}.stride()"] if axes else [])]
    return {
        "guards": guards,
        "set_up": [*allocations, *views],
        "kernel_parameters": ", ".join(parameters),
        "arguments": ", ".join(arguments),
        "results": ", ".join(results),
    }
