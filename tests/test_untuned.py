"""Checks on other sizes tune only the kernels that a patch has changed or runs itself."""

import pytest

from pytest_kernelpro.capture.frontends.triton_adapter import autotuning
from pytest_kernelpro.capture.frontends.triton_adapter.untuned import untuned

triton = pytest.importorskip("triton")


@triton.jit
def old_kernel(x):
    pass


before_the_patch = old_kernel


@triton.jit
def old_kernel(x):
    pass


@triton.jit
def new_kernel(x):
    pass


def configs_shown(kernel, warps, picks=()):
    tuner = triton.autotune([triton.Config({}, num_warps=each) for each in warps], key=[])(kernel)
    tuner.cache.update(picks)
    shown = autotuning.on_tuner_run(lambda tuner, _: len(tuner.configs), tuner, 0)
    assert len(tuner.configs) == len(warps)
    return shown


def test_only_the_originals_own_autotuner_is_spared(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotuning, "_build", lambda *_: True)

    with untuned(is_original=False):
        assert configs_shown(old_kernel, (4, 8)) == 2
    with untuned(is_original=True):
        assert configs_shown(before_the_patch, (4, 8), {"the test": "a pick"}) == 1
    with untuned(is_original=False):
        assert configs_shown(old_kernel, (4, 8)) == 1
        assert configs_shown(old_kernel, (4, 8), {"the test": "a pick"}) == 2
        assert configs_shown(old_kernel, (4, 8, 16)) == 3
        assert configs_shown(new_kernel, (4, 8)) == 2
    assert configs_shown(old_kernel, (4, 8)) == 2
