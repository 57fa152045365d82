"""A count, a floor or a timeline advises. It is right, or it is left out with a note."""

import dataclasses
from pathlib import Path

import pytest
import torch
from torch.utils import flop_counter

from pytest_kernelpro.capture.call import Call, copied
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.check.kernel_call import KernelCall
from pytest_kernelpro.measure import roofline
from pytest_kernelpro.measure.work import count_work
from pytest_kernelpro.optimise.floors import without_beaten_floors
from pytest_kernelpro.report.files import read_results


def test_grouped_query_attention_counts_every_query_head(monkeypatch):
    formula = flop_counter.sdpa_flop_count

    def as_in_torch_2_11(query, key, value):
        assert query[1] == key[1] == value[1]
        return formula(query, key, value)

    monkeypatch.setattr(flop_counter, "sdpa_flop_count", as_in_torch_2_11)
    query, key = torch.ones(3, 8, 16, 32), torch.ones(3, 2, 16, 32)

    _, work = count_work(lambda: torch.nn.functional.scaled_dot_product_attention(query, key, key, enable_gqa=True))

    assert (work.matrix_flops, work.uncounted) == (2 * 2 * 3 * 8 * 16 * 16 * 32, "")


def test_causal_attention_needs_half_the_products():
    q, attend = torch.ones(3, 8, 16, 32), torch.nn.functional.scaled_dot_product_attention
    whole = count_work(lambda: attend(q, q, q))[1]
    causal = count_work(lambda: attend(q, q, q, is_causal=True))[1]
    masked = count_work(lambda: (q @ q.mT).tril() @ q)[1]

    assert whole.needed_flops == masked.matrix_flops == 2 * causal.needed_flops == 2 * masked.needed_flops > 0


def test_fp8_products_have_half_the_floor_of_bf16_ones(monkeypatch):
    monkeypatch.setattr(roofline, "_copy_bytes_per_s", lambda *_: 1e12)
    monkeypatch.setattr(roofline, "_matmul_flops_per_s", lambda *_: 1e14)
    gpu, types = torch.device("cuda"), (torch.bfloat16, torch.float8_e4m3fn)

    assert [roofline.roofline(gpu, each, 10**11, 1000, tf32=True).floor_us for each in types] == [1000, 500]


def momentum(weight, gradient, mean):
    mean.lerp_(gradient, 0.1)
    weight.sub_(mean)


def into(out, a, b):
    torch.add(a, b, out=out)


@pytest.mark.parametrize(
    ("function", "passes"), [(momentum, 5), (into, 3), (lambda a, b, c: a.addcmul_(b, c), 4), (torch.addcmul, 4)]
)
def test_an_input_that_is_updated_in_place_is_both_read_and_written(function, passes):
    call = Call(function, tuple(torch.randn(3, 100)), {}, Project(Path()))
    record = KernelCall("f", {"call": 0}, call, copied(call.inputs))

    record.count(lambda: None)

    assert record.bytes_moved == passes * 400


def test_failing_aids_become_notes_and_the_candidate_is_still_judged(project):
    project.copy("candidates/product").edit("kernel.py", "def product(a, b):\n", "def product(a, b):\n    a[:1] @ b\n")
    project.write(
        "broken.py",
        """
        from pytest_kernelpro.capture import torch_adapter
        from pytest_kernelpro.check import kernel_call

        torch_adapter.matrix_flops = kernel_call.timeline = lambda *_: [][0]
        """,
    )

    outcome = project.judge("kernel.py", "def product(a, b):\n    return a @ b\n", "-p", "broken")

    assert outcome.test["candidates"][0]["verified"] and outcome.test["outcome"] == "new", outcome.output
    assert "note: product has no roofline: counting the FLOPs of " in outcome.output
    assert "note: product has no timeline: measuring it raised IndexError" in outcome.output


@pytest.mark.parametrize(("share", "is_kept"), [(0.9, True), (1.1, False)])
def test_a_floor_above_a_verified_time_is_withdrawn(share, is_kept):
    won = read_results(Path(__file__).with_name("report") / "recorded_results.json")[0][0]
    roofline = dataclasses.replace(won.profiles[0].roofline, floor_us=share * won.searches[0].win.comparison.new_us)

    result = without_beaten_floors(
        dataclasses.replace(won, profiles=(dataclasses.replace(won.profiles[0], roofline=roofline),))
    )

    assert (result.profiles[0].roofline is not None) == is_kept
    assert any("the floor was wrong" in note for note in result.notes) != is_kept
