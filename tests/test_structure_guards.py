"""A fused patch steps aside for whatever it was not written for, and what it cannot stand for is declined."""

import dataclasses
import runpy
import sys

import pytest
import torch
from structure_patches import BLOCK, first_patch, patched_names, structure_for
from torch import nn

from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.proposers.structure import Structure
from pytest_kernelpro.search.tree import Evaluation, Tree


def test_the_fast_path_is_taken_only_for_what_was_traced(project, monkeypatch):
    x = torch.randn(2, 4, 8, 8)
    patched = first_patch(project, structure_for(project, BLOCK, lambda names: names["Block"](), x))
    assert "kernelpro" not in patched and max(map(len, patched.splitlines())) <= 120
    monkeypatch.syspath_prepend(project.root)
    names = runpy.run_path(str(project.root / "kernel.py"))["Block"].forward.__globals__
    block = names["Block"]
    assert block.forward.__doc__ == "Keeps its docstring."
    sys.modules.pop("_kernel_block_fast")._block_conv2d_mul_leaky_relu = lambda *_: "fused"

    def is_fused(module, *inputs):
        return isinstance(module(*inputs), str)

    hooked = block()
    hooked.convolve.register_forward_hook(lambda *_: None)
    assert not is_fused(block(), x) and block()(x).requires_grad
    with torch.no_grad():
        assert is_fused(block(), x) and is_fused(block(), torch.randn(3, 4, 5, 9)) and is_fused(block(gain=3.0), x)
        others = [(block(2), x), (block(gain=3), x), (block(norm=True), x), (hooked, x), (block(), x, True)]
        others += [(block(), x[0]), (block().double(), x.double()), (block(), torch.randn(9, 4, 8, 8))]
        assert not any(is_fused(*other) for other in others)
        names["SLOPE"] = 0.2
        assert not is_fused(block(), x)


CONFIGURED = """
    SCALES = {"soft": 0.5, "hard": 2.0}

    class Config:
        def __init__(self, kind="soft", **more):
            vars(self).update(kind=kind, **more)

    class Mix(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.config = config

        def forward(self, pair, step=1, **kwargs):
            x, y = pair
            mixed = (x * y).tanh()
            mixed /= getattr(self.config, "divisor", 3) * SCALES[self.config.kind]
            return mixed * 0.5**step + kwargs.get("shift", 0)
"""


def test_containers_settings_and_tables_are_traced_and_guarded(project, monkeypatch):
    pair = tuple(torch.randn(2, 8, 8))
    first_patch(project, structure_for(project, CONFIGURED, lambda n: n["Mix"](n["Config"]()), pair, 2))
    names = patched_names(project, monkeypatch, "_kernel_mix_fast", "_mix_mul_tanh_div")["Mix"].forward.__globals__

    def is_fused(config, *args, **kwargs):
        return isinstance(names["Mix"](names["Config"](**config))(*args, **kwargs), str)

    assert is_fused({}, pair, 2) and is_fused({"unread": 1}, pair, 7)
    assert not is_fused({"kind": "hard"}, pair) and not is_fused({"divisor": 4}, pair)
    assert not is_fused({}, list(pair)) and not is_fused({}, pair, shift=1) and not is_fused({}, pair, 2.5)
    names["SCALES"]["soft"] = 0.25
    assert not is_fused({}, pair)


LOGGED = """
    class Holder:
        pass

    LOG = {start}

    class Logged(nn.Module):
        def __init__(self):
            super().__init__()
            self.holder, self.log = Holder(), {start}
            self.holder.log = {start}

        def forward(self, x):
            {change}
            return (x * 2).relu()
"""


@pytest.mark.parametrize("log", ["self.log", "self.holder.log", "LOG"])
@pytest.mark.parametrize(
    ("start", "change"), [("[]", "{}.append(1)"), ("([0],)", "{}[0][0] += 1"), ("{'calls': 0}", "{}['calls'] += 1")]
)
def test_a_change_to_a_list_or_a_table_is_not_traced_away(project, log, start, change):
    source = LOGGED.format(start=start, change=change.format(log))

    with pytest.raises(ProposerError, match=f"it changes (the global variable )?{log}"):
        structure_for(project, source, lambda names: names["Logged"](), torch.randn(8, 8))


TABLES = """
    class Tables:
        def __init__(self):
            self.rows = [torch.ones(8), torch.ones(8)]

    class Pick(nn.Module):
        def __init__(self, index=1):
            super().__init__()
            self.index, self.tables = index, Tables()

        def forward(self, x):
            {first}
            return (x * self.tables.rows[self.index]).tanh() * gain
"""


@pytest.mark.parametrize(("first", "is_free"), [("gain = 2", True), ("gain = 2 if self.index else 3", False)])
def test_an_index_is_free_only_while_it_does_nothing_but_pick(project, monkeypatch, first, is_free):
    x = torch.randn(8, 8)
    first_patch(project, structure_for(project, TABLES.format(first=first), lambda names: names["Pick"](), x))
    pick = patched_names(project, monkeypatch, "_kernel_pick_fast", "_pick_mul_tanh")["Pick"]

    assert [isinstance(pick(index)(x), str) for index in (1, 0)] == [True, is_free]


@pytest.mark.parametrize(
    ("first", "cause"),
    [("self.tables.rows.append(x)", "it reads self.tables.rows.append"), ("self.tables.last = x", "it sets")],
)
def test_a_cache_that_grows_is_declined(project, first, cause):
    with pytest.raises(ProposerError, match=cause):
        structure_for(project, TABLES.format(first=first), lambda names: names["Pick"](), torch.randn(8, 8))


SIZED = """
    class Heads(nn.Module):
        def __init__(self, size=4, kept=2, swapped=1):
            super().__init__()
            self.size, self.kept, self.swapped = size, kept, swapped

        def forward(self, x):
            heads = x.split([self.size * 2, x.shape[1] - self.size * 2], 1)[0].reshape(len(x), -1, self.size)
            heads = heads.transpose(0, self.swapped)
            return heads.masked_fill(heads < heads.topk(self.kept).values[..., -1:], 0.0)
"""


def test_a_modules_sizes_are_free_and_its_dimensions_and_a_kernels_constants_are_not(project, monkeypatch):
    x = torch.randn(8, 32)
    first_patch(project, structure_for(project, SIZED, lambda names: names["Heads"](), x))
    heads = patched_names(project, monkeypatch, "_kernel_heads_fast", "_heads_kth_largest_lt_masked_fill")["Heads"]

    changes = ({}, {"size": 8}, {"kept": 3}, {"swapped": 0})
    assert [isinstance(heads(**each)(x), str) for each in changes] == [True, True, False, False]


def test_a_step_in_place_leaves_tensors_that_share_memory_to_the_original(project, monkeypatch):
    source = "def f(x, y):\n    with torch.no_grad():\n        x.mul_(0.5).add_(y)\n"
    x, y = nn.Parameter(torch.ones(8, 8)), torch.ones(8, 8)
    first_patch(project, structure_for(project, source, lambda names: names["f"], x, y, trains=True))
    step = patched_names(project, monkeypatch, "_kernel_f_fast", "_f_mul_add")["f"]

    assert step(x, y) is None and (x == 1).all()  # the word stood in for the kernel
    assert step(x, x.detach()[:]) is None and (x == 1).all() and x._version == 2


def test_a_training_patch_takes_only_the_gradients_and_layers_that_it_was_traced_with(project, monkeypatch):
    x = torch.randn(2, 4, 8, 8)
    first_patch(project, structure_for(project, BLOCK, lambda names: names["Block"](), x, trains=True))
    block = patched_names(project, monkeypatch, "_kernel_block_fast", "_block_mul_leaky_relu")["Block"]
    frozen, hooked = block().requires_grad_(False), block()
    hooked.convolve.register_full_backward_hook(lambda *_: None)

    assert block()(x) == "fused"
    assert not any(isinstance(result, str) for result in (frozen(x), hooked(x), block()(x.clone().requires_grad_())))
    with torch.no_grad():
        assert frozen(x) == "fused"


def test_a_backward_pass_of_the_functions_own_is_not_traced_away(project):
    source = """
        class Round(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.round())
            backward = staticmethod(lambda ctx, grad: grad)

        def f(x):
            return Round.apply(x).sin() * 2
    """
    with pytest.raises(ProposerError, match="backward pass of its own"):
        structure_for(project, source, lambda names: names["f"], torch.randn(8, 8, requires_grad=True), trains=True)


def test_the_kernels_run_only_on_their_own_kind_of_gpu_and_where_triton_can_build(project, monkeypatch):
    problem = structure_for(
        project, "def f(x):\n    return x.relu() * 2\n", lambda n: n["f"], torch.randn(8, 8)
    )._problem
    moved = dataclasses.replace(problem.outline, args=(dataclasses.replace(problem.outline.args[0], device="cuda"),))
    patched = first_patch(project, Structure(dataclasses.replace(problem, outline=moved)))
    names = runpy.run_path(str(project.root / "_kernel_f_fast.py"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 0) if index else (9, 0))
    usable = names["_usable_gpu"].__wrapped__

    assert "_gpu_of(x, (9, 0))" in patched and names["_fast_f"](torch.randn(8, 8)) is None
    assert (usable(0, (9, 0)), usable(1, (9, 0))) == (torch.device("cuda", 0), None)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert usable(0, (9, 0)) is None


def test_a_number_that_decides_the_kernel_or_needs_python_is_guarded(project):
    source = """
        class Loss(nn.Module):
            def __init__(self, rounds):
                super().__init__()
                self.loss, self.power, self.rounds = nn.CrossEntropyLoss(), 2.0, rounds

            def forward(self, x, target):
                return self.loss(x.pow(round(self.power) if self.rounds else self.power), target)
    """
    for rounds in (False, True):
        structure = structure_for(project, source, lambda n, r=rounds: n["Loss"](r), torch.randn(8, 8), torch.arange(8))
        patched = first_patch(project, structure)
        assert "_picked_loss" in patched and "libdevice.pow" not in patched
        assert ("_equals(self.power, 2.0)" if rounds else "self.power != 2.0") in patched


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return x.sin() * 2 if x.sum() > 0 else x", "depends on the values"),
        ("x += 1; return x.sin() * 2, x[0]", "takes a view of an argument after"),
        ("x[0] = 1; return x.sin() * 2 if len(x) > 1 else x", "after it has changed an argument"),
        ("x.unsqueeze_(0); return x.sin() * 2", "shape of a tensor in place"),
        ("return x.sin() * CACHE.get('gain', 2)", "reads the global variable CACHE"),
        ("SETTINGS['gain'] += 1; return x.sin() * 2", "changes the global variable SETTINGS"),
        ("y = torch.rand_like(x) * x; return y.sin() if y.shape[0] > 1 else y", "drawn random numbers"),
        ("return x @ x", "nothing to fuse"),
        ("import torch; return x.sin() * 2", "by the name torch"),
    ],
)
def test_what_cannot_be_stood_for_is_declined_with_the_cause(project, body, cause):
    source = f"SETTINGS = {{'gain': 2}}\nCACHE = {{}}\n\ndef f(x):\n    {body}\n"
    with pytest.raises(ProposerError, match=cause):
        structure_for(project, source, lambda names: names["f"], torch.randn(8, 8))
    assert "__getattribute__" not in vars(nn.Module) and sys.getprofile() is None


@pytest.mark.parametrize("on_a_gpu", ["x.is_cuda", "not x.is_cpu", "(2 * x).device.type == 'cuda'"])
def test_a_branch_on_the_device_is_taken_as_the_call_took_it(project, on_a_gpu):
    source = f"def f(x):\n    return (x + 1).relu() if {on_a_gpu} else (x + 1).tanh()\n"
    problem = structure_for(project, source, lambda names: names["f"], torch.randn(8, 8))._problem
    moved = dataclasses.replace(problem.outline, args=(dataclasses.replace(problem.outline.args[0], device="cuda"),))
    tree = Tree(Evaluation("not-faster", "", 1.0))

    ideas = [Structure(p).begin(tree.root, tree)().idea for p in (problem, dataclasses.replace(problem, outline=moved))]

    assert "tanh" in ideas[0] and "relu" in ideas[1], ideas


@pytest.mark.parametrize(
    ("body", "ranks"),
    [
        ("(x * w).softmax(-1)", [2, 3, 4]),
        ("(x * w)[..., : x.shape[-1] // 2].tanh() * x.chunk(2, -1)[1]", [2, 3, 4]),
        ("(x * w).softmax(-1) if x.dim() < 4 else (x * w).exp()", [2, 3]),
        ("(x * w).softmax(1)", [2]),
        ("(x * w).softmax(-2)", [2]),
        ("(x * w).tanh() * x.shape[0]", [2]),
        ("(x * w).tanh() * x.numel()", [2]),
        ("(x * w).tanh() * x.sum(-1)", [2]),
        ("(x * w[:, None]).tanh()", [2]),
        ("(x * w).tanh().flip(0)", [2]),
        ("(x * w).tanh(), x", [2]),
    ],
)
def test_another_rank_is_taken_only_where_each_row_is_treated_alone(project, monkeypatch, body, ranks):
    source, w = f"def f(x, w):\n    return {body}", torch.randn(8)
    first_patch(project, structure_for(project, source, lambda names: names["f"], torch.randn(8, 8), w))
    monkeypatch.syspath_prepend(project.root)
    runpy.run_path(str(project.root / "kernel.py"))
    fast = sys.modules.pop("_kernel_f_fast")
    reached = []
    fast._is_written_for = lambda x, *_: reached.append(x.dim() == 2)

    for rank in (2, 3, 4):
        fast._fast_f(torch.randn((8,) * rank), w)
    fast._fast_f(torch.randn(8, 8, 8).transpose(0, 1), w)

    assert reached == [rank in ranks for rank in (2, 3, 4)] + [False]


TYPE_CHECKS = """
    def is_size(value):
        return isinstance(value, int)

    def f(x, w):
        return (x * w).tanh() if {} else (x * w).exp()
"""


@pytest.mark.parametrize(
    "condition",
    [
        "x.dim() == w.ndimension() + 1",
        "isinstance(x, torch.Tensor) and is_size(x.shape[0])",
        "torch.is_tensor(x * 2)",
        "x.layout == torch.strided",
        "not isinstance(x, (tuple, list)) and not is_size(x)",
    ],
)
def test_a_question_about_a_tensor_gets_the_real_calls_answer(project, condition):
    seen = []
    source, x = TYPE_CHECKS.format(condition), torch.randn(8, 8)
    structure = structure_for(project, source, lambda names: seen.append(names["f"]) or names["f"], x, x[0])

    patch = first_patch(project, structure)

    assert "_f_mul_tanh" in patch and '"isinstance"' not in patch
    assert "isinstance" not in vars(torch) and "isinstance" not in seen[0].__globals__


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("isinstance(w, nn.Parameter)", "it asks whether a tensor is a parameter"),
        ("x.type() == 'torch.FloatTensor'", "it asks for the name of a tensor's type"),
    ],
)
def test_a_question_that_an_example_cannot_answer_is_declined(project, condition, cause):
    source, x = TYPE_CHECKS.format(condition), torch.randn(8, 8)
    with pytest.raises(ProposerError, match=cause):
        structure_for(project, source, lambda names: names["f"], x, x[0])


@pytest.mark.parametrize(("rounding", "chunks"), [("ceil", [2, 2, 3]), ("floor", [1, 2, 2])])
def test_a_rounded_count_of_chunks_leaves_the_length_free(project, monkeypatch, rounding, chunks):
    source = f"import math\ndef f(x):\n    return (x * 2).tanh(), math.{rounding}(x.shape[0] / 4)"
    first_patch(project, structure_for(project, source, lambda names: names["f"], torch.randn(7, 8)))
    f = patched_names(project, monkeypatch, "_kernel_f_fast", "_f_mul_tanh")["f"]

    assert [f(torch.randn(length, 8)) for length in (5, 8, 9)] == [("fused", count) for count in chunks]
