"""Sharing the machine's devices: each test holds its device's lock, and xdist's workers spread over the GPUs."""

import functools
import os
from collections.abc import Generator, Sequence
from typing import Any

import pytest
import torch

from pytest_kernelpro import device_lock

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def spread(visible: Sequence[str], models: Sequence[str], workers: int) -> list[str]:
    """CUDA_VISIBLE_DEVICES for each worker. All GPUs stay visible, and only their order differs.

    A GPU of another model than the first is nobody's default, or a test's verdict would depend on its worker.
    """
    alike = [gpu for gpu, model in zip(visible, models, strict=False) if model == models[0]]
    firsts = [alike[worker % len(alike)] for worker in range(workers)]
    return [",".join([first, *(gpu for gpu in visible if gpu != first)]) for first in firsts]


class Devices:
    @functools.cached_property
    def _has_gpu(self) -> bool:
        # Under a target no GPU is visible, and PyTorch is made to say that there is one.
        return os.environ.get(_VISIBLE) != "" and torch.cuda.is_available()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        count = torch.cuda.device_count() if self._has_gpu else 0
        if count < 2:
            return
        visible = os.environ[_VISIBLE].split(",")[:count] if _VISIBLE in os.environ else list(map(str, range(count)))
        local = [spec for spec in specs if spec.popen and _VISIBLE not in spec.env]
        orders = spread(visible, [torch.cuda.get_device_name(index) for index in range(count)], len(local))
        for spec, order in zip(local, orders, strict=True):
            spec.env[_VISIBLE] = order

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, Any]:
        """Unmarked tests too, since their kernels disturb a timing just as much."""
        with device_lock.shared(torch.device("cuda", 0) if self._has_gpu else torch.device("cpu")):
            return (yield)
