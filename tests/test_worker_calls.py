"""What a worker does around a call must leave the test's program as it was, and as fast."""

import mmap
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from noting_worker import noting_worker

from pytest_kernelpro.capture.tensors import have_same_bits
from pytest_kernelpro.optimise.costs import handicap
from pytest_kernelpro.verify.runner import Request
from pytest_kernelpro.worker import cuda_ipc
from pytest_kernelpro.worker.server import with_other_values

BUILDS_AROUND_A_COMPILED_CALL = """
import torch
from pytest_kernelpro.worker import construction

for width in (2, 3, 4):
    construction.note_arguments(True)
    layer = torch.nn.Linear(width, 1)
    assert construction.arguments_of(layer)["in_features"] == width
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
construction.note_arguments(False)
assert not construction.arguments_of(torch.nn.Linear(5, 1))
"""
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_modules_are_built_and_noted_after_torch_compile_has_wrapped_their_constructor():
    # In a new process, since torch.compile wraps it only once.
    done = subprocess.run([sys.executable, "-c", BUILDS_AROUND_A_COMPILED_CALL], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-500:]


@pytest.mark.parametrize("device", DEVICES)
def test_a_rehearsal_has_other_values_at_the_same_addresses_and_leaves_no_trace(device):
    x = torch.full((3, 4), 2.0, device=device, requires_grad=True)
    row, steps = torch.full((4,), 6.0, device=device).expand(3, 4), torch.zeros(2, dtype=torch.long, device=device)

    with (
        pytest.raises(ZeroDivisionError),
        with_other_values({"x": x, "row": row, "steps": steps, "eps": 0.1}) as others,
    ):
        assert (others["x"].data_ptr(), others["x"].requires_grad, others["eps"]) == (x.data_ptr(), True, 0.1)
        assert others["x"].eq(1).all() and others["row"].eq(3).all()
        others["steps"].add_(1)
        raise ZeroDivisionError

    assert x.eq(2).all() and row.eq(6).all() and not steps.any() and x.is_leaf


@pytest.mark.parametrize("device", DEVICES)
def test_each_pair_gets_its_own_verdict_on_its_bits(device):
    nan, zero = torch.full((5,), torch.nan, device=device), torch.zeros(2, 2, device=device)
    pairs = [(nan, nan.clone()), (zero, -zero), (torch.ones(3), torch.ones(3)), (zero[:0], zero[:0])]
    pairs.append((nan, nan.nan_to_num()))
    assert have_same_bits(pairs) == [True, False, True, True, False]


@pytest.mark.parametrize("mebibytes", [1, 8, 30])
def test_a_new_workers_timed_calls_pay_no_page_faults_for_their_results(project, tmp_path, mebibytes):
    x, notes = torch.zeros(mebibytes << 20, dtype=torch.uint8), tmp_path / "page faults"
    with noting_worker(project, notes, " ", "page_faults") as worker:
        (result,) = worker.run({"args[0]": x}, Request(clock="wall")).outputs.values()
        assert result.nbytes == x.nbytes
        notes.write_text("")
        for _ in range(16):
            worker.run({"args[0]": x}, Request(clock="wall"))

    faults = list(map(int, notes.read_text().split()))
    # New memory faults on every page. The shared inputs do at first too, but only on every sixteenth.
    assert len(faults) == 16 and max(faults) < x.nbytes / mmap.PAGESIZE / 2, faults


@pytest.mark.parametrize(("wanted", "mebibytes"), [(1, 2), (2 << 20, 2), ((300 << 20) + 12345, 302)])
def test_shared_device_memory_comes_in_whole_pages(monkeypatch, wanted, mebibytes):
    sizes = []
    driver = SimpleNamespace(
        cuMemAlloc_v2=lambda _, size: sizes.append(size.value), cuMemFree_v2=id, cuIpcGetMemHandle=lambda *_: 0
    )
    monkeypatch.setattr(cuda_ipc, "_driver", lambda: driver)

    assert [cuda_ipc.DeviceBlock(wanted).size] == sizes == [mebibytes << 20]


def test_an_original_that_is_slower_in_the_race_than_in_its_test_is_a_warning():
    assert not [*handicap(371, 377), *handicap(None, 506)]
    (warning,) = handicap(371, 506)
    assert "506.0 µs in the race and 371.0 µs in the test's own process" in warning
