"""Runs the generated kernels of each case beside PyTorch in fp64, and prints what it saw as JSON.

With no GPU they run in Triton's interpreter, which has to be chosen before Triton is imported: hence a program.
"""

import copy
import importlib.util
import inspect
import json
import math
import os
import sys
import tempfile
import traceback
import types
import warnings
from pathlib import Path

import torch
from torch import nn

from pytest_kernelpro.capture.call import Call
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.capture.tensors import leaves
from pytest_kernelpro.structure import fast_path, other_ranks
from pytest_kernelpro.structure.patterns import plan, product, rewrites
from pytest_kernelpro.structure.trace import tracer

sys.path.insert(0, str(Path(__file__).parents[1] / "fixtures/structure"))
import layers
from layers import Chain

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def normal(*shapes):
    """Inputs for a given number of rows or samples, which stands in for each 0."""
    return lambda n: [torch.randn([size or n for size in shape]) for shape in shapes]


def labelled(n):
    return [torch.randn(n, 300), torch.randint(300, (n,)).index_fill(0, torch.tensor(1), -100)]


def heads_first(n):
    q, k, cos, sin = normal((2, 0, 32, 32), (2, 0, 2, 32), (1, 0, 32), (1, 0, 32))(n)
    return [q.transpose(1, 2), k.transpose(1, 2), cos, sin]


def heads_last(n):
    return normal((2, 0, 3, 32), (32,), (0, 32), (0, 32))(n)


def with_specials(n):
    x = torch.randn(n, 3, 40)
    x[0, 0, 5], x[1, 1, :], x[1, 2, :20], x[2, 0, 7] = float("nan"), float("-inf"), float("-inf"), float("inf")
    return [x]


def causal(n):
    """Long enough for a block of queries to skip the last keys."""
    return [*torch.randn(3, 1, 130 + n, 8), torch.ones(130 + n, 130 + n, dtype=torch.bool).triu(1)]


def tied(x):
    """A CPU's top-k breaks ties in an order of its own."""
    return (3 * x).round() if DEVICE == "cuda" else x[:4]


def cached(n):
    return [*normal((0, 2, 6), (12, 2, 6))(n), torch.randperm(12)[:n].index_fill(0, torch.tensor(1), -1).int()]


def optimiser_state(n):
    *others, square = normal(*[(0, 30)] * 4)(n)
    return [*others, square.abs()]


def tokens(n):
    return [*normal((70, 0, 8), (40, 8), (40,))(n), torch.randint(40, (70, n)).index_fill(0, torch.tensor(1), -100)]


def halved(inputs):
    return lambda n: [x.half() for x in inputs(n)]


def needing(count, inputs):
    """The first few need gradients."""
    return lambda n: [x.requires_grad_(at < count) for at, x in enumerate(inputs(n))]


def relaid(x):
    """With its channels last, or for a matrix transposed."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x.t().contiguous().t()


def at_rank(rank, x, like):
    if x.shape[:-1] != like.shape[:-1]:
        return x
    leading = {2: (-1,), 3: (3, -1), 4: (3, 1, -1)}[rank]
    return x.detach().view(*leading, x.shape[-1]).requires_grad_(x.requires_grad)


CASES = {
    "rms-norm": (lambda: layers.rms_norm, normal((2, 0, 100), (100,))),
    "swiglu": (lambda: layers.swiglu, normal((0, 70), (0, 70))),
    "softmax-with-nan-and-infinity": (lambda: layers.softmax, with_specials),
    "softmax-of-rows-that-fill-a-tile": (lambda: layers.softmax, normal((0, 64))),
    "softmax-of-long-rows": (lambda: layers.softmax, normal((0, 40_000))),
    "cross-entropy": (lambda: layers.cross_entropy, labelled),
    "rotary": (lambda: layers.rotary, heads_first),
    "rotary-of-one-tensor": (lambda: layers.rotary_by_chunks, normal((2, 0, 3, 20), (2, 0, 1, 20), (2, 0, 1, 20))),
    "rotary-and-a-scale": (lambda: layers.scaled_rotary, normal((2, 3, 0, 32), (0, 32), (0, 32))),
    "norm-and-rotary": (lambda: layers.normed_rotary, heads_last),
    "layer-norm-with-two-results": (lambda: layers.add_then_norm, normal((0, 50), (0, 50), (50,), (50,))),
    "across-channels": (lambda: layers.across_channels, normal((0, 6, 5, 7))),
    "across-many-channels": (lambda: layers.across_channels, lambda n: [torch.randn(1, 520, 29 + n)]),
    "activations": (lambda: layers.activations, normal((0, 4, 9), (4, 1))),
    "attention": (lambda: layers.Attention(48, 2), lambda n: [torch.randn(2, 25 * n, 48)]),
    "causal-attention": (lambda: layers.causal_attention, causal),
    "norm-with-its-own-numbers": (lambda: layers.Scaled(20), normal((0, 20))),
    "mean-of-a-linear-layer": (lambda: layers.MeanOfOutputs(24, 40), normal((0, 24))),
    "residual-block": (lambda: layers.Residual(8).eval(), normal((0, 8, 7, 6))),
    "residual-block-in-training": (lambda: layers.Residual(8), lambda n: [torch.randn(2, 8, 14 + n, 16) + 3]),
    "convolution-before-a-batch-norm": (
        lambda: Chain(nn.Conv2d(2, 12, 3), nn.BatchNorm2d(12), nn.ReLU()),
        lambda n: [torch.randn(2, 2, 16 + n, 18) + 3],
    ),
    "convolution-before-a-group-norm": (
        lambda: Chain(nn.Conv1d(8, 24, 3, groups=2), nn.Sigmoid(), nn.GroupNorm(3, 24), nn.ReLU()),
        lambda n: [torch.randn(2, 8, 255 + n)],
    ),
    "half-convolution-before-a-norm-of-equal-values": (
        lambda: Chain(nn.Conv1d(4, 8, 1), nn.Sigmoid(), nn.InstanceNorm1d(8), nn.Sigmoid()).half(),
        halved(lambda n: [torch.randn(2, 4, 1).repeat(1, 1, 260 + n)]),
    ),
    "transposed-before-a-norm": (
        lambda: Chain(nn.ConvTranspose1d(3, 64, 3), nn.GroupNorm(4, 64), nn.ReLU()),
        lambda n: [torch.randn(1, 3, 260 + n)],
    ),
    "convolution-before-an-instance-norm": (
        lambda: Chain(nn.ConstantPad3d(1, 0.0), nn.Conv3d(2, 8, 2, bias=False), nn.InstanceNorm3d(8), nn.Softmax(1)),
        normal((2, 2, 0, 7, 8)),
    ),
    "convolution-of-an-image": (  # on a GPU, at a size where ptxas once lost the padding
        lambda: Chain(nn.Conv2d(3, 64, 3, padding=1, bias=False)),
        normal((0, 3, 224, 224) if DEVICE == "cuda" else (1, 3, 0, 6)),
    ),
    "grouped-convolution": (lambda: Chain(nn.Conv2d(6, 20, (3, 2), 2, (2, 1), (2, 1), 2)), normal((2, 6, 0, 9))),
    "convolution-and-softmax": (lambda: Chain(nn.Conv1d(3, 10, 2, bias=False), nn.Softmax(1)), normal((2, 3, 0))),
    "transposed": (lambda: Chain(nn.ConvTranspose2d(4, 16, (4, 3), (2, 3), 1, 1, 2), nn.SiLU()), normal((1, 4, 0, 4))),
    "transposed-with-uneven-phases": (lambda: Chain(nn.ConvTranspose1d(3, 8, 3, 2)), normal((1, 3, 0))),
    "transposed-with-gaps": (
        lambda: Chain(nn.ConvTranspose3d(5, 8, 2, (2, 1, 2), 1, 0, 1, True, 2)),
        normal((1, 5, 2, 0, 3)),
    ),
    "depthwise-after-a-norm": (
        lambda: Chain(nn.GroupNorm(2, 4), nn.ReLU6(), nn.Conv2d(4, 4, (3, 2), (2, 1), 1, groups=4), nn.Tanh()),
        lambda n: [torch.randn(2, 4, 14 + n, 16)],
    ),
    "max-pool": (lambda: Chain(nn.MaxPool3d(2, (1, 2, 2), 1, (1, 2, 1))), normal((1, 2, 3, 0, 5))),
    "average-pool": (
        lambda: Chain(nn.InstanceNorm1d(2, affine=True), nn.AvgPool1d(4, 3, 2, count_include_pad=False)),
        lambda n: [torch.randn(2, 2, 300 + n)],
    ),
    "routing": (lambda: layers.routing, normal((0, 20))),
    "routing-with-ties": (lambda: layers.largest_eight, lambda n: [tied(torch.randn(20 * n, 200))]),
    "threshold-by-top-k": (lambda: layers.keep_the_largest, lambda n: [(torch.randn(2, n, 100) * 8).round()]),
    "threshold-in-longer-rows-than-were-traced": (
        lambda: layers.keep_the_largest,
        lambda n: [(torch.randn(2, 33_000 if n == 3 else 100) * 8).round()],
    ),
    "depthwise-behind-a-state": (
        lambda: layers.causal_convolution,
        lambda n: normal((1, 0, 2 if n == 3 else 2100), (1, 0, 3), (0, 4), (0,))(3 if n == 3 else 2),
    ),
    "causal-depthwise-of-odd-lengths": (
        lambda: layers.gated_causal_convolution,
        lambda n: normal((2, 4, 0), (4, 1, 4), (2, 4, 0))(19 if n == 3 else 267),
    ),
    "convolution-behind-padding": (lambda: layers.padded_convolution, normal((1, 4, 0, 6), (16, 2, 2, 3))),
    "masked-scatter": (lambda: layers.store_in_cache, cached),
    "short-middle-sum": (lambda: layers.sum_of_experts, normal((0, 4, 50))),
    "scan": (lambda: layers.running_share, normal((0, 50))),
    "half-product": (
        lambda: layers.gated_projection,
        halved(lambda n: normal((0, 24), (136, 24), (136,), (0, 136))(126 + n)),
    ),
    "optimiser-step": (lambda: layers.adamw, optimiser_state),
    "writes-to-slices": (lambda: layers.turned_in_place, normal((0, 3, 20), (2, 0, 1, 10))),
    "writes-that-overlap-reads": (lambda: layers.shifted_in_place, normal((0, 20))),
    "grouped-attention": (lambda: layers.grouped_attention, normal((2, 4, 0, 8), (2, 2, 7, 8), (2, 2, 7, 8))),
    "trained-rms-norm": (lambda: layers.rms_norm, needing(2, normal((20, 0, 100), (100,)))),
    "trained-rms-norm-of-long-rows": (lambda: layers.rms_norm, needing(2, normal((0, 8200), (8200,)))),
    "trained-layer-norm": (lambda: layers.add_then_norm, needing(4, normal((0, 50), (0, 50), (50,), (50,)))),
    "trained-two-norms": (lambda: layers.norms_around_a_residual, needing(4, normal((0, 50), (0, 50), (50,), (50,)))),
    "trained-swiglu": (lambda: layers.swiglu, needing(2, normal((0, 70), (0, 70)))),
    "trained-activations": (lambda: layers.activations, needing(2, normal((0, 4, 9), (4, 1)))),
    "trained-bias": (lambda: layers.biased_gelu, needing(2, normal((2, 0, 30), (30,)))),
    "trained-summaries": (lambda: layers.summaries, needing(2, normal((0, 30), (0, 1)))),
    "trained-rotary": (lambda: layers.rotary, needing(2, heads_first)),
    "trained-norm-and-rotary": (lambda: layers.normed_rotary, needing(2, heads_last)),
    "trained-norm-of-moved-heads-and-rotary": (lambda: layers.rotary_of_normed_heads, needing(2, heads_last)),
    "trained-projections": (lambda: layers.projections, needing(5, normal((2, 0, 8), (12, 8), (6, 8), (6, 8), (6,)))),
    "trained-cross-entropy": (lambda: layers.cross_entropy, needing(1, labelled)),
    "trained-linear-and-loss": (lambda: layers.language_model_loss, needing(3, tokens)),
}


class Counted:
    def __init__(self, kernel, launches):
        self.kernel, self.launches = kernel, launches

    def __getitem__(self, grid):
        self.launches.append(grid)
        return self.kernel[grid]


def interpreted_libdevice():
    """The interpreter has no libdevice."""
    import triton.language as tl

    return types.SimpleNamespace(
        tanh=lambda x: 2 / (1 + tl.exp(-2 * x)) - 1, log1p=lambda x: tl.log(1 + x), expm1=lambda x: tl.exp(x) - 1
    )


def load(source, launches):
    path = Path(tempfile.mkdtemp(dir=FOLDER.name), "generated.py")
    path.write_text(source)
    spec = importlib.util.spec_from_file_location("generated", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module).update({name: Counted(k, launches) for name, k in vars(module).items() if name.endswith("_kernel")})
    if DEVICE == "cpu":
        module.libdevice, module._multiprocessors = interpreted_libdevice(), lambda _: 1
    return module


def fast(module, function, inputs):
    """Called from the globals of the function's file, as in a patch."""
    given = (
        [function, *inputs]
        if isinstance(function, nn.Module)
        else [*inputs, *(inspect.unwrap(function).__defaults__ or ())]
    )
    return eval("fast(*given)", vars(layers), {"fast": module._fast_case, "given": given})


def with_gradients(results, inputs):
    """The first derivatives by the kernels, and the second through the backward pass's own graph."""
    attached, needed = (
        [x for x in leaves(each, "").values() if x is not None and x.requires_grad] for each in (results, inputs)
    )
    if not needed:
        return results
    weights = [torch.arange(1, x.numel() + 1).view(x.shape).cos().to(x.dtype) for x in attached]
    first = torch.autograd.grad(attached, needed, weights, retain_graph=True)
    if not all(x.isfinite().all() for x in inputs):
        return results
    recorded = torch.autograd.grad([(x * x).sum() for x in attached], needed, create_graph=True)
    return results, first, torch.autograd.grad(sum((x * x).sum() for x in recorded), needed)


def copies(inputs, *, wide=False):
    made = (x.detach().to(torch.float64 if wide and x.is_floating_point() else x.dtype, copy=True) for x in inputs)
    return [new.requires_grad_(old.requires_grad) for new, old in zip(made, inputs, strict=True)]


def error_of(module, function, inputs):
    """The largest error, as a share of the largest value. Buffers, inputs and gradients count as results."""
    is_module = isinstance(function, nn.Module)
    ours, theirs = (copy.deepcopy(function), copy.deepcopy(function).double()) if is_module else (function, function)
    our_inputs, their_inputs = copies(inputs), copies(inputs, wide=True)
    got, wanted = fast(module, ours, our_inputs), theirs(*their_inputs)
    assert got is not None, "the guard did not take it"
    # In its own type, since on a GPU a convolution in fp64 never keeps the channels last.
    laid_out = copy.deepcopy(function)(*copies(inputs))
    got, wanted, laid_out = ([], [], []) if wanted is None else (got, wanted, laid_out)
    for one, other in zip(leaves(got, "").values(), leaves(laid_out, "").values(), strict=True):
        strides = [(a, b) for a, b, size in zip(one.stride(), other.stride(), one.shape, strict=True) if size > 1]
        assert all(a == b for a, b in strides), f"strides {one.stride()}, not {other.stride()}"
    got, wanted = (
        (with_gradients(result, given), list(owner.buffers()) if is_module else [], given)
        for result, owner, given in ((got, ours, our_inputs), (wanted, theirs, their_inputs))
    )
    errors = []
    for (name, one), other in zip(leaves(got, "").items(), leaves(wanted, "").values(), strict=True):
        if DEVICE == "cpu" and not one.is_floating_point() and not all(x.isfinite().all() for x in inputs):
            continue  # a CPU's top-k breaks ties in an order of its own
        assert one.shape == other.shape and torch.equal(one.isfinite(), other.isfinite()), f"{name} is not as finite"
        if name.startswith("[0]"):  # a running mean may be NaN for infinite
            torch.testing.assert_close(one[~one.isfinite()], other[~one.isfinite()].to(one.dtype), equal_nan=True)
        one, other = one.detach().double().nan_to_num(0, 0, 0), other.detach().double().nan_to_num(0, 0, 0)
        errors.append(float((one - other).abs().max() / other.abs().max().clamp(min=1e-9)))
    return max(errors)


def spoilt(inputs):
    """The inputs with NaN or an infinity near the end of one of them, and with a row of minus infinity."""
    for at, x in enumerate(inputs):
        for value in (math.nan, math.inf, -math.inf) if x.is_floating_point() else ():
            changed = x.detach().clone()
            changed[(*(-1,) * (x.dim() - 1), -2 if x.shape[-1] > 1 else -1)] = value
            if value < 0 and x.dim() > 1:
                changed[(0,) * (x.dim() - 1)] = value
            yield f"{value} in input {at}", [*inputs[:at], changed.requires_grad_(x.requires_grad), *inputs[at + 1 :]]


def generated(function, inputs):
    """The regions, and for each of their settings that is tried, the module and a list of its launches."""
    traced = tracer.trace(outline := Call(function, tuple(inputs), {}, Project(Path.cwd())).outline)
    traced.folding = other_ranks.folding(outline, traced)
    rewrites.simplify(traced.graph)
    planned = plan.plan(traced.graph)
    forms = {anchor: region.configs() for anchor, region in planned.regions.items()}
    # The interpreter is slow, so there only the first, and those whose text differs in more than a tile's size.
    placed = [each for configs in forms.values() for each in enumerate(configs)]
    other_texts = [turn for turn, config in placed if "streaming" in config or config.get("chunks") == 2]
    modules = []
    for turn in range(max(map(len, forms.values()), default=1)) if DEVICE == "cuda" else (0, *other_texts):
        choices = {anchor: configs[turn % len(configs)] for anchor, configs in forms.items()}
        if DEVICE == "cpu":  # the interpreter runs one block at a time, so blocks cannot wait for each other
            looped = {"form": "looped", "tile": 16384, "per_thread": 16, "loop_columns": 16384}
            choices = {anchor: looped if c.get("form") == "split" else c for anchor, c in choices.items()}
        launches = []
        modules.append((load(fast_path.fast_path("case", traced, planned, choices, None).source, launches), launches))
    return [region.operators for region in planned.regions.values()], modules


def run(make, inputs):
    function = make()
    regions, modules = generated(function, inputs(5))
    seen = {"regions": regions, "errors": [], "launches": [], "launches_by_rank": [], "faults": {}}

    def compare(label, module, given):
        try:
            seen["errors"].append(error_of(module, function, given))
        except AssertionError as fault:
            seen["faults"][label] = str(fault)

    for module, launches in modules:
        for size in (5, 3):
            compare(f"size {size}", module, inputs(size))
            seen["launches"].append(len(launches))
            launches.clear()
    (module, launches), (first, *others) = modules[0], inputs(3)
    for rank in (2, 3, 4) if hasattr(module, "_are_rows") else ():
        compare(f"rank {rank}", module, [at_rank(rank, x, first) for x in (first, *others)])
        seen["launches_by_rank"].append(len(launches))
        launches.clear()
    for label, given in spoilt([first, *others]):
        compare(label, module, given)
    for label, other in {"an empty input": first[:0], "another layout": relaid(first)}.items():
        if fast(module, function, [other, *others]) is not None:
            seen["faults"][label] = "the guard took it"
    for label, given in {"one": [relaid(first), *others], "all": list(map(relaid, (first, *others)))}.items():
        if label == "one" or others:
            compare(f"traced with {label} in another layout", generated(function, given)[1][0][0], given)
    return seen


if __name__ == "__main__":
    if DEVICE == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    product._LEAST_TILES = 1
    FOLDER = tempfile.TemporaryDirectory()
    results = {}
    warnings.simplefilter("ignore", RuntimeWarning)  # the interpreter's NumPy, on infinities
    with FOLDER, torch.device(DEVICE):
        for name in sys.argv[1:] or CASES:
            torch.manual_seed(0)
            trains = name.startswith("trained")
            # Attention's kernel needs TF32. In training the products are cuBLAS's, whose rounding would hide ours.
            torch.backends.cuda.matmul.fp32_precision = "ieee" if trains else "tf32"
            try:
                with torch.set_grad_enabled(trains):
                    results[name] = run(*CASES[name])
            except Exception:
                results[name] = {"raised": traceback.format_exc()}
    print(json.dumps(results))
