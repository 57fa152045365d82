"""A guard knows a function by its name, whether an object holds it or a global variable does."""

import pytest
import torch
from structure_patches import first_patch, patched_names, structure_for

from pytest_kernelpro.errors import ProposerError

FUNCTIONS = """
    from functools import lru_cache, partial, wraps

    def scaled(x, by=2):
        return x * by

    def scaling(by):
        return lambda x: x * by
"""
HELD = (
    FUNCTIONS
    + """
    class Holder:
        pass

    class Act(nn.Module):
        def __init__(self, act):
            super().__init__()
            self.holder = Holder()
            {owner}.act = act

        def forward(self, x):
            return {owner}.act(x).tanh()
"""
)


@pytest.mark.parametrize("owner", ["self", "self.holder"])
@pytest.mark.parametrize(
    ("traced", "region", "others"),
    [
        (
            "partial(nn.functional.gelu, approximate='tanh')",
            "_act_gelu_tanh",
            ["partial(nn.functional.gelu)", "partial(nn.functional.gelu, approximate='none')", "nn.functional.gelu"],
        ),
        ("partial(torch.mul, torch.ones(8))", "_act_mul_tanh", ["partial(torch.add, torch.ones(8))", "torch.relu"]),
        ("partial(scaled, by=3)", "_act_mul_tanh", ["partial(scaled, by=4)", "scaled"]),
        ("scaled", "_act_mul_tanh", ["scaling(2)", "partial(scaled, by=3)"]),
    ],
)
def test_a_held_function_is_traced_and_guarded(project, monkeypatch, owner, traced, region, others):
    x = torch.randn(8, 8)
    first_patch(project, structure_for(project, HELD.format(owner=owner), lambda n: eval(f"Act({traced})", n), x))
    names = patched_names(project, monkeypatch, "_kernel_act_fast", region)["Act"].forward.__globals__

    assert eval(f"Act({traced})", names)(x) == "fused"
    assert not any(isinstance(eval(f"Act({other})", names)(x), str) for other in others)


@pytest.mark.parametrize("owner", ["self", "self.holder"])
@pytest.mark.parametrize(
    "act", ["scaling(2)", "lambda x: x.relu()", "partial(scaling(2))", "wraps(scaled)(scaling(3))"]
)
def test_a_held_function_that_shares_its_name_with_others_is_declined(project, owner, act):
    with pytest.raises(ProposerError, match="could not tell from another"):
        structure_for(project, HELD.format(owner=owner), lambda names: eval(f"Act({act})", names), torch.randn(8, 8))


def test_a_layer_under_two_names_has_its_held_function_guarded_under_both(project, monkeypatch):
    source = HELD.format(owner="self") + "\n    class Both(nn.Sequential):\n        def forward(self, x):\n"
    source += "            return self[1](self[0](x))\n"
    x = torch.randn(8, 8)
    first_patch(project, structure_for(project, source, lambda n: n["Both"](*[n["Act"](torch.relu)] * 2), x))
    names = patched_names(project, monkeypatch, "_kernel_both_fast", "_both_relu_tanh")

    results = [names["Both"](names["Act"](torch.relu), names["Act"](act))(x) for act in (torch.relu, torch.sin)]

    assert [isinstance(result, str) for result in results] == [True, False]


GLOBAL = (
    FUNCTIONS
    + """
    from torch.nn.functional import max_pool1d

    def logged(function):
        return wraps(function)(lambda x: function(x))

    @logged
    def decorated(x):
        return x * 2

    @lru_cache
    def gain():
        return 2

    class Scale:
        def by_two(self, x):
            return x * 2

        @classmethod
        def by_three(cls, x):
            return x * 3

    ACT = {}

    def f(x):
        return {}.tanh()
"""
)


@pytest.mark.parametrize(
    ("act", "use"),
    [
        ("scaling(2)", "ACT(x)"),
        ("lambda x: x.relu()", "ACT(x)"),
        ("wraps(scaled)(scaling(3))", "ACT(x)"),
        ("partial(scaled, by=3)", "ACT(x)"),
        ("Scale().by_two", "ACT(x)"),
        ("torch.autocast('cpu', enabled=False)(scaled)", "ACT(x)"),
        ("nn.modules.utils._ntuple(2)", "x.view(*ACT(8)).relu()"),
        ("{'relu': torch.relu, 'twice': lambda x: x * 2}", "ACT['twice'](x)"),
    ],
)
def test_a_global_function_that_shares_its_name_with_others_is_declined(project, act, use):
    with pytest.raises(ProposerError, match=r"global variable ACT.*could not tell from another"):
        structure_for(project, GLOBAL.format(act, use), lambda names: names["f"], torch.randn(8, 8))


@pytest.mark.parametrize(
    ("act", "use"),
    [
        ("scaled", "ACT(x)"),
        ("decorated", "ACT(x)"),
        ("torch.relu", "ACT(x)"),
        ("gain", "(x * ACT())"),
        ("Scale", "ACT.by_three(x)"),
        ("max_pool1d", "ACT(x.view(2, 4, 8), 2)"),
        ("{'relu': torch.relu, 'twice': lambda x: x * 2}", "ACT['relu'](x)"),
    ],
)
def test_a_global_function_with_a_name_of_its_own_is_traced(project, act, use):
    structure = structure_for(project, GLOBAL.format(act, use), lambda names: names["f"], torch.randn(8, 8))

    assert "ACT" in first_patch(project, structure)


def test_operators_that_pytorch_makes_with_one_function_are_told_apart(project, monkeypatch):
    source, x = GLOBAL.format("max_pool1d", "ACT(x, 2)"), torch.randn(2, 4, 8)
    first_patch(project, structure_for(project, source, lambda names: names["f"], x))
    names = patched_names(project, monkeypatch, "_kernel_f_fast", "_f_max_pool1d_tanh")["f"].__globals__
    assert names["f"](x) == "fused"

    names["ACT"] = torch.nn.functional.max_pool2d

    assert torch.equal(names["f"](x), torch.nn.functional.max_pool2d(x, 2).tanh())
