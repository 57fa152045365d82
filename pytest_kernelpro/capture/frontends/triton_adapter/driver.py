"""Triton's driver, for GPUs that are not there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from pytest_kernelpro.target import GPUS, Target


class StandInDriver:
    """Reports each target as one device, loads nothing and launches nothing."""

    def __init__(self, targets: tuple[str, ...], on_launch: Callable[[Sequence[Any] | None], None]) -> None:
        self.targets, self.device, self.on_launch = targets, 0, on_launch
        self.utils = SimpleNamespace(
            get_device_properties=self._properties,
            load_binary=lambda *_: (object(), 0, 0, 0, 1024),
            unload_module=lambda _: None,
        )

    @contextmanager
    def on(self, target: str) -> Iterator[None]:
        outer, self.device = self.device, self.targets.index(target)
        try:
            yield
        finally:
            self.device = outer

    def _properties(self, device: int) -> dict[str, int]:
        gpu = GPUS[self.targets[device]]
        return {
            "max_shared_mem": gpu.shared_bytes,
            "max_num_regs": 65536,
            "multiprocessor_count": gpu.multiprocessors,
            "warpSize": Target(self.targets[device]).lanes,
        }

    def get_current_device(self) -> int:
        return self.device

    def is_active(self) -> bool:
        return True

    def set_current_device(self, device: int) -> None: ...

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        target = Target(self.targets[self.device])
        backend, arch = ("hip", target.name) if target.vendor == "amd" else ("cuda", target.number)
        return GPUTarget(backend, arch, target.lanes)

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda

    def launcher_cls(self, *_: Any) -> Callable[..., None]:
        return lambda *_, **__: None

    def get_empty_cache_for_benchmark(self) -> None: ...

    def clear_cache(self, cache: None) -> None: ...

    def get_benchmarker(self) -> Callable[..., list[float]]:
        def run_once(launch: Callable[[], None], **_: Any) -> list[float]:
            event = self.get_device_interface().Event()
            launch()
            return [event.elapsed_time(event)] * 3

        return run_once
