"""The fused kernels give PyTorch's results, and their patch steps aside for whatever it was not written for."""

import dataclasses
import json
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from structure_cases import CASES
from torch import nn

from pytest_kernelpro.capture.call import Call
from pytest_kernelpro.capture.project import Project, code_of
from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.model import Profile
from pytest_kernelpro.patch import apply_diff
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.structure import Structure
from pytest_kernelpro.search import loop
from pytest_kernelpro.search.tree import Evaluation, Tree

ROUNDED = ("attention", "residual", "convolution", "transposed", "half")


@pytest.fixture(scope="module")
def seen():
    program = Path(__file__).with_name("structure_cases.py")
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def test_kernels_give_pytorchs_results_on_other_sizes_and_layouts_and_on_infinities(seen):
    assert {name: case["raised"] for name, case in seen.items() if "raised" in case} == {}
    bounds = {name: 2e-3 if any(word in name for word in ROUNDED) else 2e-6 for name in CASES}
    bounds |= {name: 2e-5 for name in CASES if name.startswith("trained")}  # second derivatives among them
    assert {name: max(seen[name]["errors"]) for name in CASES if not max(seen[name]["errors"]) < bounds[name]} == {}
    assert {name: case["faults"] for name, case in seen.items() if case["faults"]} == {}
    assert [name for name in CASES if not all(seen[name]["launches"])] == ["mean-of-a-linear-layer"]
    several = {name for name in CASES if len(seen[name]["regions"]) != 1}
    assert several == {"residual-block-in-training", "writes-that-overlap-reads"}
    rotations = {name for name in CASES if seen[name]["regions"] == [["rotation"]]}
    assert rotations == {"rotary", "rotary-of-one-tensor", "trained-rotary"}


def test_a_backward_pass_and_a_step_in_place_each_take_one_kernel(seen):
    # One launch forward. Of three backward passes, the one that is differentiated again is PyTorch's.
    trained = {name: set(case["launches"]) for name, case in seen.items() if name.startswith("trained")}
    assert trained.pop("trained-linear-and-loss") == {4}  # two for each of two chunks
    assert trained == {name: {3} for name in trained}
    assert {*seen["optimiser-step"]["launches"], *seen["writes-to-slices"]["launches"]} == {1}


def structure_for(project, source, make, *inputs, trains=False, **keywords):
    project.write("kernel.py", f"import torch\nfrom torch import nn\n\n{textwrap.dedent(source)}")
    function = make(runpy.run_path(str(project.root / "kernel.py")))
    with torch.set_grad_enabled(trains):
        outline = Call(function, inputs, keywords, Project(project.root)).outline
    definition, sources = ("kernel.py", code_of(function).co_firstlineno), {"kernel.py": project.read("kernel.py")}
    profile = Profile("f", "H100", 1, ())
    return Structure(Problem(project.root, "f", sources, definition, (), "sm_90", profile, outline=outline))


def first_patch(project, structure):
    tree = Tree(Evaluation("not-faster", "", 1.0))
    added, changed = apply_diff(project.root, structure.begin(tree.root, tree)().diff).items()
    project.write(*added).write(*changed)
    return added[1]


BLOCK = '''
    SLOPE = 0.1

    class Block(nn.Module):
        def __init__(self, stride=1, gain=2.0, norm=False):
            super().__init__()
            self.convolve, self.gain = nn.Conv2d(4, 16, 3, stride), gain
            if norm:
                self.norm = nn.Tanh()

        def forward(self, x, twice=False):
            """Keeps its docstring."""
            y = nn.functional.leaky_relu(self.convolve(x) * self.gain, SLOPE)
            y = self.norm(y) if hasattr(self, "norm") else y
            return y * 2 if twice or x.shape[0] > 8 else y
'''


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


def patched_names(project, monkeypatch, module, region):
    """The patched file's globals, with its one region replaced by a word."""
    monkeypatch.syspath_prepend(project.root)
    names = runpy.run_path(str(project.root / "kernel.py"))
    fast = sys.modules.pop(module)
    assert hasattr(fast, region)
    setattr(fast, region, lambda *_: "fused")
    return names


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
    ("body", "operators", "is_offered"),
    [("x.relu() * 2", 2, False), ("x.softmax(-1)", 1, True), ("(x @ x).relu() * 2", 3, True)],
)
def test_inductor_for_a_whole_function_is_left_to_fusion(project, body, operators, is_offered):
    problem = structure_for(project, f"def f(x):\n    return {body}\n", lambda n: n["f"], torch.randn(8, 8))._problem
    structure = Structure(
        dataclasses.replace(
            problem, is_plain_pytorch=True, profile=dataclasses.replace(problem.profile, operators=operators)
        )
    )
    tree = Tree(Evaluation("not-faster", "", 1.0))

    while node := tree.select(structure.offers):
        tree.add(node, structure.begin(node, tree)(), Evaluation("not-faster", "", 1.0))

    assert any("(inductor)" in node.proposal.idea for node in tree.nodes) == is_offered


@pytest.mark.parametrize(
    ("first", "second", "is_dropped"),
    [
        ("mean(1, True)", "logsumexp(1, True)", True),
        ("amax((1, 2), True)", "logsumexp(-1, True)", True),
        ("mean(1, True)", "logsumexp(2, True)", False),
        ("mean(1)", "logsumexp(1, True)", False),
        ("mean(1, True)", "logsumexp(1)", False),
        ("softmax(0)", "logsumexp(0, True)", False),
    ],
)
def test_a_summary_of_one_value_is_dropped(project, first, second, is_dropped):
    source = f"def f(x):\n    return (x.relu() * 2).{first}.{second}\n"

    graph = structure_for(project, source, lambda names: names["f"], torch.randn(1, 8, 8))._traced.graph

    assert ("logsumexp" not in str(graph)) == is_dropped


@pytest.mark.parametrize(
    ("halves", "is_matched"),
    [
        ("-x[..., 8:], x[..., :8]", True),
        ("-x.split(8, -1)[1], x.split(8, -1)[0]", True),
        ("-x[..., :8], x[..., 8:]", False),
        ("x[..., 8:], -x[..., :8]", False),
        ("-x[..., 1::2], x[..., ::2]", False),
        ("-x.chunk(2, -1)[0], x.chunk(2, -1)[1]", False),
        ("-y[..., 8:], y[..., :8]", False),
    ],
)
def test_only_a_true_rotation_gets_the_rotary_kernel(project, halves, is_matched):
    source = f"def f(x, y, cos, sin):\n    return x * cos + torch.cat(({halves}), -1) * sin\n"
    inputs = (*torch.randn(2, 2, 3, 5, 16), *torch.randn(2, 5, 16))

    patched = first_patch(project, structure_for(project, source, lambda names: names["f"], *inputs))

    assert ("_f_rotation_kernel" in patched) == is_matched
    assert max(map(len, patched.splitlines())) <= 120


def test_tuning_follows_the_best_kernel_and_tries_the_library_for_a_convolution(project):
    structure = structure_for(project, BLOCK, lambda names: names["Block"](), torch.randn(2, 4, 8, 8))

    def evaluate(proposal, _):
        choices = list(proposal.state["choices"].values())
        gain = (2 if proposal.state["libraries"] else 1.2) + (choices[0].get("tile") == 2048)
        return Evaluation("faster", "", gain)

    tree = Tree(Evaluation("not-faster", "", 1.0))
    loop.SearchLoop(tree, [structure], evaluate, loop.Budget(60, 30)).run()

    best = tree.ranking()[0]
    assert best.speedup == 3 and best.parent.speedup == 2 and "= torch.conv2d(x, self.convolve" in best.proposal.diff
    assert not any(node.is_duplicate for node in tree.nodes)


@pytest.mark.gpu
def test_plain_pytorch_ends_with_a_verified_patch_that_beats_torch_compile(project):
    project.copy("structure").write(
        "test_layers.py",
        """
        import pytest, torch, layers

        @pytest.mark.kernelpro(optimize=True, proposers="structure", max_candidates=2)
        def test_depthwise(kernelpro):
            chain = layers.Chain(torch.nn.Conv2d(32, 32, 3, groups=32), torch.nn.SiLU()).cuda()
            with torch.no_grad():
                assert kernelpro(chain, torch.randn(48, 32, 256, 256, device="cuda")).min() > -0.3
        """,
    )

    outcome = project.run("--kernelpro", "test_layers.py")

    assert outcome.test["searches"][0]["win"]["against_compile"]["verdict"] == "faster", outcome.output


def test_a_patch_keeps_a_files_byte_order_mark_line_ends_and_tabs(project):
    structure = structure_for(
        project, "def größe(x):\n\treturn x.relu() * 2\n", lambda n: n["größe"], torch.randn(8, 8)
    )
    written = "\ufeff" + project.read("kernel.py").replace("\n", "\r\n")
    (project.root / "kernel.py").write_bytes(written.encode())
    structure = Structure(dataclasses.replace(structure._problem, sources={"kernel.py": written}))
    tree = Tree(Evaluation("not-faster", "", 1.0))

    files = apply_diff(project.root, structure.begin(tree.root, tree)().diff)

    assert files["kernel.py"].startswith("\ufeffimport torch\r\n") and "\n\t\t\treturn fast\r\n" in files["kernel.py"]
    assert files["kernel.py"].count("\n") == files["kernel.py"].count("\r\n")
    assert all(compile(text.encode(), name, "exec") for name, text in files.items())


HEADS = """
    def norm(x, weight):
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    def heads(x, to_queries, to_keys, query_gain, key_gain):
        queries, keys = ((x @ weight).view(4, -1, 64) for weight in (to_queries, to_keys))
        return norm(queries, query_gain), norm(keys, key_gain)
"""


@pytest.mark.parametrize("trains", [False, True])
def test_small_norms_beside_large_weights_share_one_kernel_that_casts_too(project, trains):
    shapes = ((4, 1024), (1024, 1024), (1024, 1024), (64,), (64,))
    inputs = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=trains) for shape in shapes]

    patched = first_patch(project, structure_for(project, HEADS, lambda names: names["heads"], *inputs, trains=trains))

    steps = patched.partition("def _fast_heads")[2]
    assert steps.count("_heads_pow_mean_add(") == 2 and "float" not in steps
    assert patched.count("_kernel[") == 1 + trains


def test_a_result_that_is_a_view(project):
    source = "def pooled(x):\n    return torch.flatten(x.relu().mean((2, 3), keepdim=True), 1)\n"

    assert "_kernel[" in first_patch(
        project, structure_for(project, source, lambda names: names["pooled"], torch.randn(2, 4, 8, 8))
    )
