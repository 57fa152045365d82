"""Kernels that span a transformer's layers: a norm with its rotation, and projections of one input."""

import runpy
import sys

import pytest
import torch
from structure_patches import first_patch, structure_for

TURNED = """
    def f(q, weight, cos, sin):
        x = {x}
        cut = {cut}
        turned = x * cos + torch.cat((-x[..., cut:], x[..., :cut]), -1) * sin
        return {result}
"""
NORM = "nn.functional.rms_norm(q, q.shape[-1:], weight, 1e-6)"
USUAL = {"x": f"{NORM}.transpose(1, 2)", "cut": "x.shape[-1] // 2", "result": "turned"}
PROJECTIONS = """
    def f(x, first, second, bias):
        return nn.functional.linear(x, first, bias), nn.functional.linear(x, second)
"""


def heads(width):
    return torch.randn(2, 5, 5, width, requires_grad=True), torch.randn(width), *torch.randn(2, 5, width)


def before_and_after(project, monkeypatch, source, inputs):
    structure = structure_for(project, source, lambda names: names["f"], *inputs, trains=True)
    original = runpy.run_path(str(project.root / "kernel.py"))["f"]
    first_patch(project, structure)
    monkeypatch.syspath_prepend(project.root)
    patched = runpy.run_path(str(project.root / "kernel.py"))["f"]
    return original, patched, sys.modules.pop("_kernel_f_fast")


@pytest.mark.parametrize(
    ("change", "width", "is_joined"),
    [
        ({}, 16, True),
        ({"x": NORM, "cut": "x.size(-1) // 2"}, 16, True),
        ({"x": f"{NORM}.transpose(-2, -3)"}, 16, True),
        ({}, 12, False),
        ({"cut": "8"}, 16, False),
        ({"x": "(q * weight).transpose(1, 2)"}, 16, False),
        ({"x": f"{NORM}.squeeze().transpose(1, 2)"}, 16, False),
        ({"result": "turned, x"}, 16, False),
    ],
)
def test_a_rotation_joins_only_a_norm_whose_rows_it_halves_at_any_size(project, change, width, is_joined):
    source = TURNED.format(**USUAL | change)

    patched = first_patch(project, structure_for(project, source, lambda n: n["f"], *heads(width), trains=True))

    assert ("_half_turned_rows" in patched, "_f_rotation" in patched) == (is_joined, not is_joined)


@pytest.mark.parametrize("width", [1, 7, 12])
def test_heads_that_do_not_fill_a_tile_are_turned_by_pytorch(project, monkeypatch, width):
    original, patched, fast = before_and_after(project, monkeypatch, TURNED.format(**USUAL), heads(16))
    inputs, widths, turned = heads(width), [], fast._half_turned
    fast._half_turned = lambda x: widths.append(x.shape[-1]) or turned(x)

    got, wanted = patched(*inputs), original(*inputs)

    assert widths == [width] and torch.equal(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), inputs[0]) for each in (got, wanted)))


def under_autocast(results, given):
    loss = results[0].sum() + results[1].sum()
    with torch.autocast("cpu"):
        return torch.autograd.grad(loss, given)


@pytest.mark.parametrize(
    "gradients",
    [
        lambda results, given: torch.autograd.grad(results[1].sin().sum(), given, allow_unused=True),
        lambda results, given: torch.autograd.grad(results[0].relu_().sum() + results[1].sum(), given),
        lambda results, given: torch.autograd.grad(
            results, given, [torch.stack([each.cos(), each.sin()]) for each in results], is_grads_batched=True
        ),
        under_autocast,
    ],
    ids=["one result is unused", "one is changed in place", "batched", "under autocast"],
)
def test_projections_of_one_input_have_pytorchs_gradients(project, monkeypatch, gradients):
    given = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 8), (4, 8), (6, 8), (4,))]
    original, patched, _ = before_and_after(project, monkeypatch, PROJECTIONS, given)
    results = patched(*given)
    assert "_Linears" in results[0].grad_fn.next_functions[0][0].name()

    got, wanted = gradients(results, given), gradients(original(*given), given)

    torch.testing.assert_close(got, wanted, **{"rtol": 0.02, "atol": 0.05} if gradients is under_autocast else {})


def test_frozen_projections_do_not_keep_their_input(project, monkeypatch):
    given = [torch.randn(6, 8, requires_grad=True), torch.randn(4, 8), torch.randn(5, 8), torch.randn(4)]
    _, patched, _ = before_and_after(project, monkeypatch, PROJECTIONS, given)
    kept = []

    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        patched(*given)

    assert kept == [(4, 8), (5, 8)]


def test_a_norm_with_a_residual_keeps_its_own_input_alone(project):
    source = "def f(x, weight, residual):\n    return residual + nn.functional.rms_norm(x, (8,), weight, 1e-6)\n"
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((6, 8), (8,), (6, 8))]

    patched = first_patch(project, structure_for(project, source, lambda names: names["f"], *inputs, trains=True))

    assert "ctx.save_for_backward(x, weight)" in patched
