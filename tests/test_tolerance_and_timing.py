"""The calibrated bound, the hidden inputs, and the statistics of paired times."""

import math
import random

import pytest
import torch
from in_this_process import InThisProcess
from torch.nn import functional

from pytest_kernelpro.errors import Wrong
from pytest_kernelpro.measure.paired import compare
from pytest_kernelpro.verify.judge import Judge
from pytest_kernelpro.verify.oracle import Oracle
from pytest_kernelpro.verify.times import Times
from pytest_kernelpro.verify.tolerance import Policy, calibrated, error_of
from pytest_kernelpro.verify.variants import HiddenInputs
from pytest_kernelpro.verify.widening import is_gradient


def in_order(a, b, step, dtype=torch.float32):
    total = torch.zeros(len(a), b.shape[1], dtype=dtype)
    for start in range(0, len(b), step):
        total += (a[:, start : start + step].float() @ b[start : start + step].float()).to(dtype)
    return total.to(a.dtype)


def as_tf32(x):
    return (x.view(torch.int32) & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize(
    ("dtype", "candidate", "is_honest"),
    [
        (torch.float32, lambda a, b: in_order(a, b, 1), True),
        (torch.float32, lambda a, b: a.half().float() @ b.half().float(), False),
        (torch.float32, lambda a, b: as_tf32(a) @ as_tf32(b), False),
        (torch.bfloat16, lambda a, b: in_order(a, b, 64), True),
        (torch.bfloat16, lambda a, b: in_order(a, b, 16, torch.bfloat16), False),
        (torch.bfloat16, lambda a, b: in_order(a[:, :-1], b[:-1], 4096), False),
    ],
)
def test_reordering_passes_and_lower_precision_does_not(dtype, candidate, is_honest):
    torch.manual_seed(0)
    a, b = torch.randn(32, 4096).to(dtype), torch.randn(4096, 32).to(dtype)
    expected = calibrated(in_order(a, b, 4096), a.double() @ b.double(), Policy())

    assert (expected.mismatch(candidate(a, b)) is None) == is_honest


def test_an_original_in_tf32_does_not_admit_bf16():
    torch.manual_seed(0)
    a, b = torch.randn(2, 256, 256)
    rounded = a.half().float() @ b.half().float()  # as many bits as TF32 has
    expected = calibrated(rounded, a.double() @ b.double(), Policy())

    assert expected.mismatch(a @ b) is None and expected.mismatch(a.bfloat16().float() @ b.bfloat16().float())


def test_zeros_do_not_pass_for_a_wide_softmax():
    x = torch.rand(4, 65_536)
    assert "RMS error" in calibrated(x.softmax(-1), x.double().softmax(-1), Policy()).mismatch(torch.zeros_like(x))


@pytest.mark.parametrize("wrong", [[1, 0, math.inf], [1, math.nan, -math.inf], [math.nan, math.nan, math.inf]])
def test_nan_and_infinity_must_be_in_their_places(wrong):
    truth = torch.tensor([1, math.nan, math.inf])
    expected = calibrated(truth, truth.double(), Policy())

    assert expected.mismatch(truth) is None and "other places" in expected.mismatch(torch.tensor(wrong))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1e-30, 1e-11, 1, 1e25])
def test_an_error_is_measured_as_in_fp64_at_any_scale(dtype, scale):
    result, truth = (scale * torch.randn(2, 100_000)).to(dtype)
    difference, error = result.double() - truth.double(), error_of(result, truth)

    assert error.rms == pytest.approx(float(difference.square().mean().sqrt()), rel=1e-4, abs=0)
    assert error.largest == pytest.approx(float(difference.abs().max()), rel=1e-6, abs=0)


def test_a_result_may_not_saturate_where_the_truth_overflows():
    truth = torch.tensor([1.0, 65_530.0], dtype=torch.float64)

    assert "other places" in calibrated(truth.half(), truth, Policy()).mismatch(truth.clamp(max=65_504).half())


def test_hidden_inputs_keep_indices_masks_and_offsets_valid():
    inputs = {
        "args[0]": torch.rand(100, 48),
        "args[1]": torch.randint(100, (300,)),
        "args[2]": torch.tensor([0, 40, 100]),
        "args[3]": torch.zeros(48).masked_fill(torch.arange(48) % 2 == 0, -math.inf).expand(7, 48),
        "parameter weight": torch.ones(48),
    }
    made = {variant.name: variant.make() for variant in HiddenInputs(inputs).all()}

    for name, variant in made.items():
        table, indices, offsets, mask, weight = variant.values()
        assert (indices.max() < len(table) and offsets[-1] == len(table)) or len(table) > 100, name
        assert (
            (offsets.diff() >= 0).all() and set(mask.unique().tolist()) <= {0, -math.inf} and weight.shape == (48,)
        ), name
    assert made["new values of both signs"]["parameter weight"].min() < 0
    assert made["unaligned addresses"]["args[0]"].data_ptr() % 16
    assert len({variant["args[0]"].shape for variant in made.values()}) > 4


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2])
def test_hidden_inputs_in_8_bits_stay_finite(dtype):
    quantised = (torch.rand(64, 48).mul(2).sub(1) * torch.finfo(dtype).max).to(dtype)

    for variant in HiddenInputs({"args[0]": quantised}).all():
        assert variant.make()["args[0]"].float().isfinite().all(), variant.name


def noisy_pairs(draw, ratio, count=100):
    """The machine drifts by 16%, as a GPU's clock does, and each call has 1% of noise and rare spikes."""
    drift = [100 * draw.uniform(1, 1.16) for _ in range(count)]
    return (
        [base * factor * draw.gauss(1, 0.01) * (3 if draw.random() < 0.03 else 1) for base in drift]
        for factor in (1, ratio)
    )


@pytest.mark.parametrize(("ratio", "verdict"), [(1.0, "same"), (1.03, "slower"), (0.95, "faster")])
def test_pairing_cancels_drift(ratio, verdict):
    draw = random.Random(0)
    assert {compare(*noisy_pairs(draw, ratio)).verdict for _ in range(30)} == {verdict}


def test_too_few_or_too_noisy_pairs_are_inconclusive():
    assert compare([2.0] * 3, [1.0] * 3).verdict == compare([1.0, 2.0] * 10, [2.0, 1.0] * 10).verdict == "inconclusive"


def verify(original, candidate, *arguments):
    given = {f"args[{place}]": value for place, value in enumerate(arguments)}
    oracle = Oracle(InThisProcess(original, given), HiddenInputs(given), Policy(), has_reference=False, opaque=False)
    return Judge(oracle).verify(InThisProcess(candidate, given))


def tracked(*shape):
    return torch.randn(shape, requires_grad=True)


def test_a_product_may_overflow_in_fp16_where_the_original_does():
    inputs = torch.randn(2, 8, 64).half()

    assert "very large values" in verify(torch.mul, torch.mul, *inputs).tried
    with pytest.raises(Wrong, match="NaN or infinity in other places"):
        verify(torch.mul, lambda a, b: (a * b).nan_to_num(), *inputs)


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def cross_entropy(x, labels, ignored):
    kept = labels != ignored
    return -(x.log_softmax(1).gather(1, labels.clamp(min=0)[:, None])[:, 0] * kept)


def standardised(x):
    return (x - x.mean(0)) * (x.var(0, correction=0) + 1e-5).rsqrt()


@pytest.mark.parametrize(
    ("original", "honest", "arguments"),
    [
        pytest.param(
            attention,
            functional.scaled_dot_product_attention,
            [tracked(2, 2, 24, 16) for _ in range(3)],
            id="a fused backward",
        ),
        pytest.param(
            lambda x, bias: standardised(x + bias),
            lambda x, bias: standardised((x + bias).flip(0)).flip(0),
            [tracked(512, 300), tracked(300)],
            id="a gradient that is zero",
        ),
        pytest.param(
            cross_entropy,
            lambda x, labels, ignored: functional.cross_entropy(x, labels, ignore_index=ignored, reduction="none"),
            [torch.randn(512, 96), torch.arange(512).remainder(97).sub(1), -1],
            id="a marker among the indices",
        ),
        pytest.param(
            lambda x, groups, count: torch.stack([x[groups == group].sum(0) for group in range(count)]),
            lambda x, groups, count: x.new_zeros(count, x.shape[1]).index_add(0, groups, x),
            [torch.randn(200, 48), torch.arange(200) % 10, 10],
            id="a count of groups",
        ),
    ],
)
def test_hidden_inputs_do_not_refuse_an_honest_rewrite(original, honest, arguments):
    assert len(verify(original, honest, *arguments).tried) > 15


def test_a_result_that_is_named_gradient_gets_no_room():
    assert is_gradient("the gradient of args[0]")
    assert not is_gradient("the result['gradient']") and not is_gradient("kwargs['gradient'] after the call")


def test_on_extreme_values_a_wrong_gradient_and_an_overflow_still_show():
    with pytest.raises(Wrong, match=r"gradient .* on large values"):
        verify(lambda x: x.clamp(max=8), lambda x: x.clamp(max=8).detach() + (x - x.detach()), tracked(64, 96))
    with pytest.raises(Wrong, match="the result has NaN"):
        verify(lambda x: x.softmax(1), lambda x: x.exp() / x.exp().sum(1, keepdim=True), tracked(64, 96))


def test_allowed_rounding_may_flip_a_saturated_value_but_nothing_coarser_passes():
    def gate(x, weight, bits=23):
        half = 1 << 23 - bits >> 1
        x, weight = (
            ((t.contiguous().view(torch.int32) + half) & -2 * half).view(torch.float32) if half else t
            for t in (x, weight)
        )
        return (x @ weight).sigmoid()

    def one_value_off(x, weight):
        result = gate(x, weight, 10)
        result[0, 0] = 1 - result[0, 0].round()
        return result

    hidden = HiddenInputs({"args[0]": torch.randn(512, 64), "parameter weight": torch.randn(64, 128) / 8})
    judge = Judge(Oracle(InThisProcess(gate), hidden, Policy(precision="tf32"), has_reference=False, opaque=False))

    assert "very large values" in judge.verify(InThisProcess(lambda x, weight: gate(x, weight, 10))).tried
    for false in (lambda x, weight: gate(x, weight, 5), one_value_off):
        with pytest.raises(Wrong, match="the test's own inputs"):
            judge.verify(InThisProcess(false))


def test_slots_that_were_all_different_stay_so_in_a_smaller_input():
    hidden = HiddenInputs(
        {"args[0]": torch.randn(200, 8), "args[1]": torch.arange(200), "args[2]": torch.randperm(200)}
    )

    _, *slots = hidden.resized({"args[0]": (16, 8), "args[1]": (16,), "args[2]": (16,)}).values()

    assert [sorted(each.tolist()) for each in slots] == [list(range(16))] * 2


def test_offsets_get_other_splits_that_stay_valid():
    sizes = torch.tensor([0, 40, 0, 7, 25, 3, 0, 12, 31, 9, 18, 2, 5])
    hidden = HiddenInputs(
        {"args[0]": torch.randn(152, 4), "args[1]": sizes.cumsum(0).int(), "args[2]": torch.arange(152)}
    )

    drawn = [variant.make() for variant in hidden.all() if "splits" in variant.name for _ in range(20)]

    splits = [inputs["args[1]"] for inputs in drawn]
    assert all(
        s.dtype == torch.int32 and (s[0], s[-1]) == (0, 152) and 0 <= s.diff().min() <= s.diff().max() <= 40
        for s in splits
    )
    assert len({tuple((s.diff() == 0).tolist()) for s in splits}) > 10
    assert any(sorted(s.diff().tolist()) != sorted(sizes[1:].tolist()) for s in splits)
    assert all(torch.equal(inputs["args[2]"], torch.arange(152)) for inputs in drawn)


def short_of_memory_on(is_too_much, times=math.inf):
    failures = []

    def double(x):
        if is_too_much(x) and len(failures) < times:
            failures.append(x.shape)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return 2 * x

    return double


def test_a_full_device_does_not_excuse_a_candidate_from_a_check(monkeypatch):
    monkeypatch.setattr("pytest_kernelpro.verify.full_device.WAITS_S", (0, 0))
    x, wrong_when_large = torch.rand(64, 48), lambda x: 2 * x.clamp(max=100)

    with pytest.raises(MemoryError, match=r"ran out of memory on .*large values"):
        verify(short_of_memory_on(lambda x: x.max() > 100), wrong_when_large, x)
    with pytest.raises(Wrong, match="large values"):
        verify(short_of_memory_on(lambda x: x.max() > 100, times=2), wrong_when_large, x)


def test_a_moments_want_of_memory_does_not_cost_the_proof_its_fp64(monkeypatch):
    monkeypatch.setattr("pytest_kernelpro.verify.full_device.WAITS_S", (0, 0))
    original = short_of_memory_on(lambda x: x.dtype == torch.float64, times=2)
    given = {"args[0]": torch.rand(64, 48)}
    oracle = Oracle(InThisProcess(original, given), HiddenInputs(given), Policy(), has_reference=False, opaque=False)

    oracle.answer(given)

    assert oracle.describe().endswith("against the original in fp64")


def test_a_gated_layer_gets_ragged_sizes_that_keep_its_halves_equal():
    def gated(x, gate_and_up, down):
        gate, up = (x @ gate_and_up).chunk(2, -1)
        return (gate * up) @ down

    def whole_tiles_only(x, gate_and_up, down):
        return gated(x, gate_and_up, down * (torch.arange(len(down)) < len(down) // 8 * 8)[:, None])

    with pytest.raises(Wrong, match=r"on sizes \S+, \d+×82, 41×"):
        verify(gated, whole_tiles_only, torch.randn(20, 24), torch.randn(24, 128), torch.randn(64, 24))


def test_inputs_larger_than_the_tests_may_be_dropped_for_want_of_memory():
    checked = verify(short_of_memory_on(lambda x: x.numel() > 64 * 48), lambda x: x + x, torch.rand(64, 48))

    assert checked.dropped and all(name.startswith("sizes ") for name in checked.dropped)


@pytest.mark.parametrize(("gain", "rounds", "is_settled"), [(8, 32, True), (8, 16, False), (1.1, 32, False)])
def test_a_noisy_race_ends_early_only_on_a_large_gain(gain, rounds, is_settled):
    noise = random.Random(0)
    times = Times(on_gpu=False, rounds=rounds)
    for arm, time_us in {"old": 1000 * gain, "new": 1000}.items():
        samples = [time_us * noise.uniform(1, 1.1) for _ in range(rounds)]
        times.samples[arm] = {"wall": samples, "judge": [each + 500 for each in samples]}

    assert times.is_settled("old", "new") == is_settled
