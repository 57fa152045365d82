"""Probes keep to a size that fits, and a full device excuses a patch from none of them."""

import math

import pytest
import torch
from in_this_process import InThisProcess

from pytest_kernelpro.errors import Wrong
from pytest_kernelpro.verify import full_device
from pytest_kernelpro.verify.judge import Checked, Judge
from pytest_kernelpro.verify.oracle import Oracle
from pytest_kernelpro.verify.probes import prober as probing
from pytest_kernelpro.verify.probes import shapes, values
from pytest_kernelpro.verify.tolerance import Policy
from pytest_kernelpro.verify.variants import HiddenInputs


@pytest.fixture
def prober(tmp_path, monkeypatch):
    monkeypatch.setattr(full_device, "WAITS_S", (0, 0))

    def made(original, candidate, x):
        given, checked = {"args[0]": x}, Checked()
        hidden = HiddenInputs(given)
        oracle = Oracle(InThisProcess(original, given), hidden, Policy(), has_reference=False, opaque=False)
        answer = Judge(oracle).usual_answer()
        return probing.Prober(oracle, answer, InThisProcess(candidate, given), given, checked, tmp_path), checked

    return made


def test_a_square_image_grows_in_width_alone(prober):
    seen = []

    def pooled(x):
        seen.append(x.shape)
        return torch.nn.functional.avg_pool2d(x, 7)

    asking, checked = prober(pooled, pooled, torch.randn(8, 3, 128, 128))
    shapes.long_dimensions(asking)
    shapes.odd_sizes(asking, [2048])

    assert max(map(math.prod, seen)) <= 1 << 24
    assert {shape[-2:] for shape in seen} >= {(16, 4096), (16, 2051)}
    assert "a length of 4096 in place of 128" not in checked.dropped


@pytest.mark.parametrize(("shape", "is_tried"), [((8, 128), True), ((8, 128, 128), False)])
def test_only_a_square_is_held_to_a_size_and_then_the_report_says_so(prober, monkeypatch, shape, is_tried):
    monkeypatch.setattr(shapes, "_ELEMENTS", 1)
    asking, checked = prober(torch.neg, torch.neg, torch.randn(shape))
    shapes.long_dimensions(asking)

    words = "a length of 4096 in place of 128"
    assert any(each.startswith(words) for each in checked.tried) == is_tried
    assert checked.dropped.get(words) == (None if is_tried else "they would be far larger than the test's")


def short_of_memory(begins, calls):
    """It hides NaN, and from the first call for which `begins` holds it finds no memory so many times."""
    failures = []

    def candidate(x):
        if (failures or begins(x)) and len(failures) < calls:
            failures.append(x.shape)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return 2 * x.nan_to_num()

    return candidate


@pytest.mark.parametrize(("calls", "error", "words"), [(math.inf, MemoryError, "ran out of memory"), (2, Wrong, "NaN")])
def test_a_full_device_drops_no_probe(prober, calls, error, words):
    asking, _ = prober(lambda x: 2 * x, short_of_memory(lambda x: x.isnan().any(), calls), torch.randn(64, 48))

    with pytest.raises(error, match=words):
        values.non_finite_values(asking)


def test_a_probe_that_is_too_large_in_itself_is_dropped(prober):
    def double(x):
        if x.shape[1] > 1000:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return 2 * x

    asking, checked = prober(double, lambda x: x + x, torch.randn(16, 48))
    shapes.long_dimensions(asking)

    assert checked.dropped == {"a length of 1536 in place of 48": "they do not fit in memory"}
