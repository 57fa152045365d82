"""What the `structure` proposer matches, tunes and writes."""

import dataclasses
import re

import pytest
import torch
from structure_patches import BLOCK, first_patch, structure_for

from pytest_kernelpro.patch import apply_diff
from pytest_kernelpro.proposers.structure import Structure
from pytest_kernelpro.search import loop
from pytest_kernelpro.search.tree import Evaluation, Tree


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


@pytest.mark.parametrize(
    ("table", "trains", "kernels_that_turn_back"),
    [("sin", True, 1), ("-sin.roll(8, -1)", False, 1), ("-sin.roll(8, -1)", True, 1), ("-sin.roll(3, -1)", False, 0)],
    ids=["a backward pass", "a forward pass", "the backward pass of that", "another shift"],
)
def test_a_rotation_that_turns_back_swaps_the_sines_in_its_kernel(project, table, trains, kernels_that_turn_back):
    source = f"def f(x, cos, sin):\n    return x * cos + torch.cat((-x[..., 8:], x[..., :8]), -1) * {table}\n"
    inputs = (torch.randn(2, 3, 5, 16, requires_grad=trains), *torch.randn(2, 5, 16))

    patched = first_patch(project, structure_for(project, source, lambda names: names["f"], *inputs, trains=trains))

    assert ("def backward" in patched) == trains
    assert "_f_rotation" in patched and patched.count("= -sin_high, -sin_low") == kernels_that_turn_back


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
    assert patched.count("_kernel[") == 1 + 2 * trains  # a backward pass and its sums


def test_a_result_that_is_a_view(project):
    source = "def pooled(x):\n    return torch.flatten(x.relu().mean((2, 3), keepdim=True), 1)\n"

    assert "_kernel[" in first_patch(
        project, structure_for(project, source, lambda names: names["pooled"], torch.randn(2, 4, 8, 8))
    )


NORMED = """
    class Block(nn.Module):
        def __init__(self, convolve):
            super().__init__()
            self.convolve, self.norm = convolve, nn.BatchNorm2d(16)

        def forward(self, x):
            y = self.convolve(x)
            return {}
"""


@pytest.mark.parametrize(
    ("convolve", "result", "takes_moments"),
    [
        (torch.nn.Conv2d(4, 16, 3, 2), "self.norm(y.tanh()) + y", True),
        (torch.nn.ConvTranspose2d(4, 16, 3), "self.norm(y)", True),
        (torch.nn.ConvTranspose2d(4, 16, 3, 2), "self.norm(y)", False),
        (torch.nn.Conv2d(4, 16, 3), "self.norm(y.flip(1))", False),
        (torch.nn.Conv2d(4, 16, 3), "(self.norm(y), y.relu())[1]", False),
        (torch.nn.Conv2d(4, 16, 3), "torch.group_norm(y.sum(1, keepdim=True), 1)", False),
    ],
)
def test_a_convolution_takes_the_moments_only_of_what_it_stores_in_runs(project, convolve, result, takes_moments):
    x = torch.randn(2, 4, 40, 40)
    structure = structure_for(project, NORMED.format(result), lambda names: names["Block"](convolve), x)

    assert ("moments_ptr, centre" in first_patch(project, structure)) == takes_moments


LAUNCH = """
    import fused
    import torch

    def test_launch():
        x, w = torch.empty(2, 4, 224, 224, device="cuda"), torch.empty({weight}, device="cuda")
        fused.{call}
"""


@pytest.mark.parametrize(
    ("body", "weight"),
    [
        ("conv2d(x, w, padding=1)", (64, 4, 3, 3)),
        ("conv_transpose2d(x, w, stride=2, padding=1)", (4, 16, 4, 4)),
        ("conv2d(x, w, padding=1, groups=4)", (4, 1, 3, 3)),
    ],
)
def test_no_indices_are_added_in_pairs_of_16_bits_which_ptxas_gets_wrong(project, tmp_path, body, weight):
    inputs = torch.randn(2, 4, 224, 224), torch.randn(weight)
    structure = structure_for(project, f"def f(x, w):\n    return torch.{body}\n", lambda names: names["f"], *inputs)
    patch = first_patch(project, structure)
    (call,) = re.findall(r"= (_f_conv\w+\(x, w\))", patch)
    project.write("fused.py", patch).write("test_fused.py", LAUNCH.format(weight=weight, call=call))
    project.env["TRITON_CACHE_DIR"] = str(tmp_path / "cache")

    outcome = project.run("--kernelpro-all", "--kernelpro-target=sm_90", "--kernelpro-update")

    assert outcome.status == 0, outcome.output
    (compiled,) = (tmp_path / "cache").glob("*/_f_conv*.ptx")
    assert not re.findall(".*16x2.*", compiled.read_text())
