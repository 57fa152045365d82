"""A call that is bound by its launches is replayed as a CUDA graph. With no GPU, a stand-in plays the graph."""

import copy
import dataclasses
import importlib
import runpy
import sys
from pathlib import Path

import graph_stand_in
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import pytest_kernelpro
from pytest_kernelpro.capture.call import Call
from pytest_kernelpro.capture.project import Project, code_of
from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.model import Profile
from pytest_kernelpro.patch import apply_diff
from pytest_kernelpro.proposers import graphs
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.search.tree import Evaluation, Proposal, Tree

SOURCE = Path(__file__).parents[1] / "fixtures/structure/decoding.py"
ORIGINAL = runpy.run_path(str(SOURCE))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Grows with each one."""
    for name, part in graph_stand_in.PARTS.items() if DEVICE == "cpu" else ():
        monkeypatch.setattr(torch.cuda, name, part)
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(1), replay(graph))[1])
    with torch.no_grad():
        yield seen


def normal(*shape):
    return torch.randn(*shape, device=DEVICE)


@pytest.fixture
def patched(tmp_path, monkeypatch):
    def patched(make, *args, **changes):
        (tmp_path / "decoding.py").write_text(SOURCE.read_text())
        names = runpy.run_path(str(tmp_path / "decoding.py"))
        function, args = make(names), tuple(each(names) if callable(each) else each for each in args)
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability()) if DEVICE == "cuda" else "sm_90"
        definition, profile = ("decoding.py", code_of(function).co_firstlineno), Profile("f", "", 1, ())
        outline = Call(function, args, {}, Project(tmp_path)).outline
        problem = Problem(
            tmp_path, "f", {"decoding.py": SOURCE.read_text()}, definition, (), arch, profile, outline=outline
        )
        _, proposal = graphs.proposal(dataclasses.replace(problem, **changes), Tree(Evaluation("not-faster", "", 1.0)))
        for name, text in apply_diff(tmp_path, proposal.diff).items():
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return make(vars(importlib.import_module("decoding")))

    yield patched
    for name in [name for name in sys.modules if name.lstrip("_").startswith("decoding")]:
        del sys.modules[name]


def stack(names):
    return names["Stack"]().to(DEVICE)


def unpatched(layers, *args):
    return ORIGINAL["Stack"].forward(layers, *args)


def test_a_replay_follows_all_that_the_call_reads(patched, replays):
    layers = patched(stack, normal(4, 32))

    def replays_in_five_calls(module=layers, rows=4, shift=0.25):
        replays.clear()
        inputs = [normal(rows, 32) for _ in range(5)]
        results = [module(x, shift) for x in inputs]  # all are kept, so none may be overwritten by the next
        torch.testing.assert_close(results, [unpatched(module, x, shift) for x in inputs])
        return len(replays)

    assert (replays_in_five_calls(), replays_in_five_calls()) == (3, 5)
    layers.layers[2].weight.mul_(2)
    assert replays_in_five_calls() == 5
    kept = layers.layers[2].weight
    layers.layers[2].weight = torch.nn.Parameter(-kept)
    assert replays_in_five_calls() == 3
    layers.gain = 0.75
    assert replays_in_five_calls() == 3
    assert replays_in_five_calls(shift=1.0) == replays_in_five_calls(rows=3) == 3
    assert replays_in_five_calls(copy.deepcopy(layers)) == 3
    with torch.inference_mode():
        assert replays_in_five_calls() == 3
    assert replays_in_five_calls() == 5
    assert replays_in_five_calls(rows=17) == 0


def test_a_replay_follows_the_tensors_of_a_layer_that_is_read_whole(patched, replays):
    layers, x = patched(lambda names: names["Normed"]().to(DEVICE).eval(), normal(4, 32)), normal(4, 32)
    for _ in range(3):
        layers(x)

    layers.norm.running_mean = normal(32)

    torch.testing.assert_close(layers(x), layers.norm(unpatched(layers, x)))
    assert len(replays) == 1


def test_a_graph_of_pytorchs_own_operators_keeps_a_norm_whole(patched, tmp_path):
    patched(lambda names: names["Normed"]().to(DEVICE).eval(), normal(4, 32))

    steps = (tmp_path / "_decoding_normed_fast.py").read_text().partition("def _steps_of_")[2]
    assert "= norm(" in steps and "_running_terms" not in steps


def tokens():
    return torch.randint(50, (3, 5), device=DEVICE)


def encoder(names):
    return names["Encoder"]().to(DEVICE)


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def last(model):
    return model.transformer.layers[1]


# With how many of the next five calls are replayed.
CHANGES = {
    "nothing": (lambda model: None, 5),
    "a-weight-in-place": (lambda model: last(model).linear1.weight.mul_(2), 5),
    "another-weight": (lambda model: setattr(last(model).linear1, "bias", None), 3),
    "a-switch": (lambda model: setattr(last(model), "norm_first", True), 3),
    "a-number": (lambda model: setattr(last(model).norm1, "eps", 0.5), 3),
    "a-momentum": (lambda model: setattr(model.norm, "momentum", 0.5), 3),
    "an-activation": (lambda model: setattr(last(model), "activation", torch.tanh), 3),
    "a-layer-of-pytorchs": (lambda model: setattr(last(model), "norm1", torch.nn.Tanh()), 3),
    "a-layer-run-twice": (lambda model: model.transformer.layers.append(last(model)), 3),
    "a-weight-that-is-no-parameter": (lambda model: vars(last(model).norm1).update(bias=model.norm.weight.data), 0),
    "a-layer-of-the-users": (lambda model: setattr(last(model), "norm1", Counting()), 0),
    "a-function-of-the-users": (lambda model: setattr(last(model), "activation", Counting().forward), 0),
    "a-replaced-forward": (lambda model: setattr(last(model).norm1, "forward", torch.tanh), 0),
    "a-hook": (lambda model: last(model).norm1.register_forward_hook(lambda *args: -args[2]), 0),
    "an-average-over-all-batches": (lambda model: setattr(model.norm, "momentum", None), 0),
    "a-norm-across-processes": (lambda model: setattr(last(model), "norm1", torch.nn.SyncBatchNorm(5).to(DEVICE)), 0),
    "an-embedding-that-rescales-itself": (lambda model: setattr(model.embedding, "max_norm", 1.0), 0),
}


@pytest.mark.parametrize(("change", "replayed"), CHANGES.values(), ids=CHANGES)
def test_pytorchs_own_layers_are_replayed_with_their_state_and_settings(patched, replays, change, replayed):
    ours, theirs = patched(encoder, tokens()), encoder(ORIGINAL)
    theirs.load_state_dict(ours.state_dict())

    def replays_in_five_calls():
        replays.clear()
        inputs = [tokens() for _ in range(5)]
        torch.testing.assert_close([ours(x) for x in inputs], [theirs(x) for x in inputs], rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
        return len(replays)

    assert replays_in_five_calls() == 3
    change(ours), change(theirs)
    assert replays_in_five_calls() == replayed


def test_dropout_inside_a_layer_is_not_replayed(patched, replays):
    model, x = patched(encoder, tokens()), tokens()
    last(model).dropout.p = 0.5

    *_, one, other = (model(x) for _ in range(5))

    assert not replays and not torch.equal(one, other)


def test_a_layer_with_a_padding_mask_gets_no_graph(patched):
    with pytest.raises(ProposerError, match=r"self\.transformer may read its padding mask on the host"):
        patched(encoder, tokens(), tokens() == 0)


def test_whoever_watches_the_launches_sees_them(patched, replays, monkeypatch):
    layers, x = patched(stack, normal(4, 32)), normal(4, 32)
    for _ in range(3):
        layers(x)

    with FlopCounterMode(display=False) as counter:
        layers(x)
    with torch.enable_grad():
        assert layers(x).requires_grad
    monkeypatch.setattr(pytest_kernelpro, "is_recording", True)
    layers(x)

    assert (len(replays), counter.get_total_flops()) == (1, 6 * 2 * 4 * 32 * 32)


def test_a_cache_is_written_once_a_call_where_it_lies(patched, replays):
    weight, cache, position = normal(8, 8), normal(10, 8), torch.tensor([0], device=DEVICE)
    step, theirs = patched(lambda names: names["step_into_cache"], normal(1, 8), weight, cache, position), cache.clone()

    for _ in range(6):
        x, version = normal(1, 8), cache._version
        torch.testing.assert_close(
            step(x, weight, cache, position), ORIGINAL["step_into_cache"](x, weight, theirs, position)
        )
        assert cache._version > version
        position += 1

    torch.testing.assert_close(cache, theirs)
    assert len(replays) == 4


def test_a_cache_object_is_traced_through_its_methods_for_any_layer(patched, replays, tmp_path):
    rows = normal(2, 9, 32)
    patched(lambda names: names["Cached"](0).to(DEVICE), normal(1, 32), lambda names: names["Cache"](normal(9, 32)))
    names = vars(sys.modules["decoding"])
    ours, theirs = (each["Cache"](*(shelf.clone() for shelf in rows)) for each in (names, ORIGINAL))
    layer, twin = names["Cached"](1).to(DEVICE), ORIGINAL["Cached"](1).to(DEVICE)
    twin.load_state_dict(layer.state_dict())

    for count in (1, 1, 1, 2, 1):  # two tokens take the other branch, which must find the cache as it was
        x = normal(count, 32)
        torch.testing.assert_close(layer(x, ours), twin(x, theirs))
    torch.testing.assert_close(*([vars(shelf) for shelf in cache.shelves] for cache in (ours, theirs)))
    assert len(replays) == 2
    assert "rows.index_copy_(" in (tmp_path / "_decoding_cached_fast.py").read_text()

    ours.shelves[1].put = lambda _: torch.zeros(9, 32, device=DEVICE)
    assert not layer(normal(1, 32), ours).any()


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("with_noise", {}, "draws random numbers"),
        ("with_its_input", {}, "shares its memory with an argument"),
        ("short", {}, "it takes 2 steps, and a graph with its copies 4"),
        ("short", {"involves_the_host": True}, "waits for the GPU"),
    ],
)
def test_what_a_graph_cannot_stand_for_is_declined(patched, name, changes, cause):
    with pytest.raises(ProposerError, match=cause):
        patched(lambda names: names[name], normal(4, 8), normal(8, 8), **changes)


def test_only_a_gpu_that_mostly_waits_gets_a_graph():
    def is_bound(launches, busy_us, **changes):
        metrics = {"device_operations": launches, "busy_us": busy_us, "timeline_us": 1000}
        return graphs.is_bound_by_launches(Profile("f", "", 1, (), metrics=metrics, **changes))

    assert is_bound(40, 200)
    assert not (is_bound(40, 800) or is_bound(3, 20) or is_bound(40, 200, times_backward=True))


def test_a_graph_replays_fused_kernels_only_if_they_beat_pytorchs():
    tree = Tree(Evaluation("not-faster", "", 1.0))
    tree.add(tree.root, Proposal("structure", "", "slower"), Evaluation("not-faster", "", 0.7))
    assert graphs.to_replay(tree) is tree.root

    faster = tree.add(tree.root, Proposal("structure", "", "faster"), Evaluation("faster", "", 1.2))
    assert graphs.to_replay(tree) is faster


def test_a_graph_goes_ahead_of_the_kernels_that_it_replays_but_not_of_a_models_faster_one():
    tree = Tree(Evaluation("not-faster", "", 1.0))
    for proposer, speedup in {"fusion": 3.5, "agent": 9.0, "graphs": 3.0, "structure": 4.0, "command": 3.8}.items():
        tree.add(tree.root, Proposal(proposer, "", proposer), Evaluation("faster", "", speedup))

    order = [node.proposal.proposer for node in graphs.in_order(tree.ranking())]

    assert order == ["agent", "graphs", "structure", "command", "fusion"]


TEST = """
import pytest, torch
from decoding import Stack

@pytest.mark.kernelpro(optimize=True, counters=False, max_candidates=1, assume=["same-dtype", "finite"])
@pytest.mark.parametrize("rows", [4, 3])
def test_stack(kernelpro, rows):
    with torch.no_grad():
        assert kernelpro(Stack(depth=4).to({device!r}), torch.randn(rows, 32, device={device!r})).any()
"""
# A wait in each of the original's steps, which the trace does not see, plays the host's time.
ON_A_CPU = """
import time, torch, graph_stand_in
from pytest_kernelpro.proposers import graphs, structure
from pytest_kernelpro.target import Target

vars(torch.cuda).update(graph_stand_in.PARTS)
graphs.is_bound_by_launches = lambda _: True
structure.Target = lambda _: Target("sm_90")
call = torch.nn.Module._call_impl
torch.nn.Module._call_impl = lambda *args, **kwargs: (time.sleep(0.0005), call(*args, **kwargs))[1]
"""


def searched(project, conftest="", test=TEST):
    project.write("decoding.py", SOURCE.read_text()).write("test_kernel.py", test.format(device=DEVICE))
    if DEVICE == "cpu":
        project.write("graph_stand_in.py", Path(graph_stand_in.__file__).read_text())
        project.write("conftest.py", ON_A_CPU + conftest).configure("budget = 0.001")
    outcome = project.run("--kernelpro")
    assert any(test["candidates"] for test in outcome.tests), outcome.output
    return outcome, next(test for test in outcome.tests if test["candidates"])


def test_a_search_verifies_the_graph_on_the_wall_clock_for_every_shape(project):
    outcome, test = searched(project)

    win = test["searches"][0]["win"]
    assert win and win["proposer"] == "graphs", outcome.output
    assert [call["comparison"]["includes_host"] for call in win["calls"]] == [True, True]
    assert ", on the wall clock" in outcome.output
    assert "reduce-overhead" in project.read("reports/kernelpro/index.html")
    assert project.command("git", "apply", project.patches[0]).returncode == 0


WITH_STATE = """
import pytest, torch
from decoding import Normed

@pytest.mark.kernelpro(optimize=True, counters=False, max_candidates=1, assume=["same-dtype", "finite"])
def test_stack(kernelpro):
    with torch.no_grad():
        assert kernelpro(Normed().to({device!r}), torch.randn(8, 32, device={device!r})).any()
"""


def test_a_search_verifies_a_graph_that_moves_running_statistics(project):
    outcome, test = searched(project, test=WITH_STATE)

    win = test["searches"][0]["win"]
    assert win and win["proposer"] == "graphs", outcome.output


@pytest.mark.skipif(DEVICE == "cuda", reason="it spoils the stand-in")
def test_a_replay_that_leaves_running_statistics_behind_is_rejected(project):
    spoilt = """
def replay(self, replay=graph_stand_in.Graph.replay):
    (statistics,) = [args[3] for operator, (args, _, _) in self._steps if "batch_norm" in str(operator)]
    before = statistics.clone()
    replay(self)
    statistics.copy_(before)

graph_stand_in.Graph.replay = replay
"""
    outcome, test = searched(project, spoilt, WITH_STATE)

    assert "running_mean" in test["candidates"][-1]["reason"] and not project.patches, outcome.output


@pytest.mark.skipif(DEVICE == "cuda", reason="it spoils the stand-in")
def test_a_replay_that_is_wrong_only_at_another_size_is_rejected(project):
    spoilt = """
replay = graph_stand_in.Graph.replay
graph_stand_in.Graph.replay = lambda self: len(self._steps[-1][1][2]) in (3, 4) and replay(self)
"""
    outcome, test = searched(project, spoilt)

    assert "in a row with" in test["candidates"][-1]["reason"] and not project.patches, outcome.output
