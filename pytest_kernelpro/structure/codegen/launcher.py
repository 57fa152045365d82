"""The host's side of a fused kernel: guards on the shapes, the outputs, and the pointers and strides to pass."""

from typing import Any

from torch.fx import Graph, Node

from pytest_kernelpro.structure.aliases import is_write
from pytest_kernelpro.structure.codegen.body import Body
from pytest_kernelpro.structure.codegen.fused import Axis, Frame
from pytest_kernelpro.structure.graph import example, is_tensor, order_of, shape_of, stride_pattern


def as_tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def product(items: list[str]) -> str:
    return " * ".join(item for item in items if item != "1") or "1"


def allocation(node: Node, shape: str, device: str) -> str:
    """Python for a tensor that lies in memory as PyTorch's own result does."""
    order, options = order_of(node), f"dtype={example(node).dtype}, device={device}"
    if list(order) == sorted(order):
        return f"torch.empty({shape}, {options})"
    return f"torch.empty_permuted({shape}, {order}, {options})"


def _can_walk(node: Node, frame: Frame, axes: list[Axis]) -> bool:
    """Whether each axis has one stride in that layout. If not, `reshape` would hand the kernel a copy to write to."""
    lying = [frame[dim] for dim in order_of(node) if shape_of(node)[dim] != 1]
    runs = ([dim for dim in axis.dims if dim in lying] for axis in axes)
    return all(lying[lying.index(run[0]) :][: len(run)] == run for run in runs)


def _has_permuted_inputs(graph: Graph) -> bool:
    """Whether a library operator then keeps their layout depends on the device, so the trace may have guessed wrong."""
    orders = (order_of(node) for node in graph.nodes if node.op in ("placeholder", "get_attr") and is_tensor(node))
    return any(list(order) != sorted(order) for order in orders)


def launch_parts(body: Body, sizes: dict[int, str], constant: tuple[str, ...] = ()) -> dict[str, Any]:
    """`sizes` has Python for each dimension's size. Strides along the `constant` axes are compiled in."""
    region = body.region

    def shape(node: Node, frame: Frame) -> list[str]:
        return ["1" if size == 1 else sizes[dim] for dim, size in zip(frame, shape_of(node), strict=True)]

    guards, allocations, views, parameters, arguments, afterwards = (
        region.backward_guards(body.names),
        [],
        [],
        [],
        [],
        [],
    )
    results = {}
    for (node, frame), name in body.tensors.items():
        if not is_tensor(node):
            parameters.append(name)
            arguments.append(f"float({name})")
            continue
        axes = body.axes_of(node, frame)
        is_new = node in region.members and not is_write(node)
        passed = source = name if is_new else body.names.of(node.all_input_nodes[0] if is_write(node) else node)
        if is_new:
            as_pytorchs = allocation(node, as_tuple(shape(node, frame)), "device")
            if _can_walk(node, frame, axes):
                allocations.append(f"{name} = {as_pytorchs}")
                results[node] = name
            else:
                options = f"dtype={example(node).dtype}, device=device"
                allocations.append(f"{name} = torch.empty({as_tuple(shape(node, frame))}, {options})")
                results[node] = f"{as_pytorchs}.copy_({name})"
        else:
            own = [f"{source}.shape[{dim}]" for dim in range(len(frame))]
            guards += [f"{source}.shape == {as_tuple(shape(node, frame))}"] if shape(node, frame) != own else []
            if node.op.startswith("call_") and _has_permuted_inputs(node.graph):
                guards.append(f"_lies_in({stride_pattern(shape_of(node), example(node).stride())}, {source}.stride())")
        if len(axes) != len(frame):
            passed = body.names.fresh(f"{name}_view")
            walked = [product([sizes[dim] for dim in axis.dims if region.sizes[dim] != 1]) for axis in axes]
            views.append(f"{passed} = {source}.reshape({', '.join(walked) or '()'})")
        afterwards += [f"_was_written({source}, {passed})"] if is_write(node) else []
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
        "afterwards": afterwards,
        "result_of": results,
        "results": ", ".join(results.values()),
    }
