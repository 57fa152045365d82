"""How much of a call goes to each of PyTorch's own operators, beside kernels of other origins."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytest_kernelpro.capture import torch_adapter
from pytest_kernelpro.capture.frontends import cupti
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.measure.timeline import timeline
from pytest_kernelpro.model import Span

# The kernel of `hold_stream`.
_MARK = "spin_kernel"


def operator_times(
    run: Callable[[], Any], device: torch.device, tracer: cupti.DriverTracer | None
) -> tuple[dict[str, float], float]:
    """Microseconds by operator, and those of all that ran on the GPU. Raises NotChecked if they cannot be told."""
    if device.type == "cpu":
        times: dict[str, float] = {}
        for span in timeline(run, device, None, None):
            times[span.name] = times.get(span.name, 0.0) + span.duration_us
        return times, 0.0
    names: list[str] = []

    def between_marks(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A kernel's name does not tell which operator launched it, but its place between two marks does."""
        if getattr(operator, "namespace", "") != "aten" or not torch_adapter.moves_data(operator):
            return operator(*args, **kwargs)
        names.append(torch_adapter.operator_name(operator))
        torch_adapter.hold_stream(1)
        try:
            return operator(*args, **kwargs)
        finally:
            torch_adapter.hold_stream(1)

    def marked() -> None:
        with torch_adapter.operator_mode(between_marks):
            run()

    spans = timeline(marked, device, tracer, None)
    return attributed(spans, names)


def attributed(spans: Sequence[Span], names: Sequence[str]) -> tuple[dict[str, float], float]:
    """Each of `names` has a mark before and after its launches."""
    times: dict[str, float] = {}
    marks, total_us = 0, 0.0
    work = [span for span in spans if span.kind in ("launch", "copy", "transfer")]
    if not work or sum(_MARK in span.symbol for span in work) != 2 * len(names):
        raise NotChecked("CUPTI did not record all of its launches")
    for span in work:
        if _MARK in span.symbol:
            marks += 1
            continue
        total_us += span.duration_us
        if marks % 2:
            times[names[marks // 2]] = times.get(names[marks // 2], 0.0) + span.duration_us
    return times, total_us
