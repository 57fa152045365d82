"""When each launch or operator of one call ran."""

import time
from collections.abc import Callable
from typing import Any

import torch

from pytest_kernelpro.capture import cupti, torch_adapter
from pytest_kernelpro.capture.cupti_activity import kernel_times
from pytest_kernelpro.machine_code.names import qualified_name
from pytest_kernelpro.model import Span

MAX_SPANS = 200


def timeline(run: Callable[[], Any], device: torch.device, tracer: cupti.Tracer | None) -> tuple[Span, ...]:
    """Empty on a GPU while another profiler holds CUPTI."""
    if device.type == "cpu":
        events = _operator_times(run)
    else:
        events = kernel_times(tracer.library, run) if tracer and tracer.subscribed else []
    first = min((start for _, start, _ in events), default=0)
    spans = (
        Span(qualified_name(name), (start - first) / 1e3, (end - start) / 1e3)
        for name, start, end in events[:MAX_SPANS]
    )
    return tuple(sorted(spans, key=lambda span: span.start_us))


def _operator_times(run: Callable[[], Any]) -> list[tuple[str, int, int]]:
    events = []

    def timed(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start = time.perf_counter_ns()
        result = operator(*args, **kwargs)
        if torch_adapter.moves_data(operator):
            events.append((torch_adapter.operator_name(operator), start, time.perf_counter_ns()))
        return result

    with torch_adapter.operator_mode(timed):
        run()
    return events
