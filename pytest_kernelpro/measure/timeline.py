"""When each launch, copy, wait or operator of one call ran."""

import time
from collections.abc import Callable
from typing import Any

import torch

from pytest_kernelpro.capture import torch_adapter
from pytest_kernelpro.capture.frontends import cupti
from pytest_kernelpro.capture.frontends.cupti_activity import Activity, activities
from pytest_kernelpro.measure.gaps import MAX_SPANS as MAX_SPANS
from pytest_kernelpro.model import Span
from pytest_kernelpro.targets.names import qualified_name


def timeline(
    run: Callable[[], Any],
    device: torch.device,
    tracer: cupti.DriverTracer | None,
    most: int | None = MAX_SPANS,
    warm_up: Callable[[], Any] | None = None,
) -> tuple[Span, ...]:
    """Empty on a GPU while another profiler holds CUPTI."""
    if device.type == "cpu":
        events = [Activity("launch", *times) for times in _operator_times(run)]
    else:
        events = activities(tracer.library, run, warm_up) if tracer and tracer.subscribed else []
    events.sort(key=lambda event: (event.start_ns, -event.end_ns))
    spans: list[Span] = []
    host_is_busy_until = 0
    for event in events:
        if event.kind in ("sync", "allocation"):
            if event.end_ns <= host_is_busy_until:  # the driver's call inside the runtime's
                continue
            host_is_busy_until = event.end_ns
        is_kernel = event.kind == "launch" and device.type == "cuda"
        spans.append(
            Span(
                qualified_name(event.name) if is_kernel else event.name,
                (event.start_ns - events[0].start_ns) / 1e3,
                (event.end_ns - event.start_ns) / 1e3,
                event.kind,
                event.name if is_kernel else "",
                event.size_bytes,
            )
        )
    return tuple(spans[:most])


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
