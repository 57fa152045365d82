"""Inside a worker: what a candidate compiles to and launches."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pytest_kernelpro.capture import torch_adapter
from pytest_kernelpro.capture.frontends import cupti
from pytest_kernelpro.capture.frontends.frontend import Sighting
from pytest_kernelpro.capture.frontends.launch_request import LaunchRequest
from pytest_kernelpro.capture.frontends.launch_site import LaunchSite, TensorVariable, site_of
from pytest_kernelpro.capture.inspection import Inspector, loaded_libraries
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.capture.recorder import Recorder, report_cpu_code
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.measure.operator_times import operator_times
from pytest_kernelpro.measure.roofline import arch_name
from pytest_kernelpro.measure.timeline import timeline
from pytest_kernelpro.measure.work import count_work
from pytest_kernelpro.targets.elf import code_digest
from pytest_kernelpro.targets.reader import disassemble_cubin
from pytest_kernelpro.worker.channel import MAX_MESSAGE_BYTES

T = TypeVar("T")
_MOST_SPANS = 5000


class Tracing:
    """Made before the test runs, so that it sees each module being loaded."""

    def __init__(self) -> None:
        self._tracer: cupti.DriverTracer | None = None
        torch_adapter.on_compiled_cpu_code(report_cpu_code)
        if torch.cuda.is_available():
            try:
                self._tracer = cupti.DriverTracer()
                self._tracer.subscribe()
            except NotChecked:
                self._tracer = None

    def trace(
        self,
        run: Callable[[], T],
        project: Project,
        device: torch.device,
        trace: dict[str, Any],
        *,
        read: bool,
        disassemble: bool = False,
    ) -> T:
        """Fills `trace`. With `read`, also with the machine code's traits, which cost a run of the disassembler."""
        on_gpu = device.type == "cuda"
        arch = arch_name(device)
        recorder = Recorder(project, None, self._tracer, arch)
        sites: dict[str, LaunchSite] = {}
        recorder.on_request = functools.partial(_note_site, sites) if read else None
        with recorder.recording(), recorder.scope("call") as tally:
            result, work = count_work(run, lambda: None if on_gpu else tally.places["launches"].append(None))
        libraries = [] if on_gpu else loaded_libraries(project)
        code = [sighting.code or self._cubin_of(sighting.symbol) for sighting in recorder.sightings]
        digests = [code_digest(each) for each in (*code, *libraries) if each]
        # A call that shows nothing, such as plain NumPy, has no compiled code to be told apart by.
        is_visible = bool(digests or work.operators) and (self._tracer is not None or not on_gpu)
        shape = repr((digests, tally.grids, work.operators, work.operator_bytes))
        trace["fingerprint"] = hashlib.sha256(shape.encode()).hexdigest()[:16] if is_visible else ""
        if read:
            found = Inspector(project, (), [arch], self._cubin_of).inspect(recorder.sightings, libraries, scoped=True)
            trace["kernels"] = [dataclasses.asdict(kernel) for kernel in found.kernels]
            trace["calls"] = [dataclasses.asdict(call) for call in recorder.calls()]
            trace["operator_bytes"] = work.operator_bytes
            trace["sites"] = [_as_json(site, project) for site in sites.values()]
        if disassemble:
            trace["listings"] = self._listings(recorder.sightings)
        return result

    def timeline(self, run: Callable[[], T], device: torch.device, trace: dict[str, Any]) -> T:
        results: list[T] = []
        spans = timeline(lambda: results.append(run()), device, self._tracer, _MOST_SPANS)
        trace["timeline"] = [vars(span) for span in spans]
        return results[0] if results else run()  # it is not run if CUPTI will not record

    def operators(self, run: Callable[[], T], device: torch.device, trace: dict[str, Any]) -> T:
        results: list[T] = []
        trace["operators_us"], trace["busy_us"] = operator_times(lambda: results.append(run()), device, self._tracer)
        return results[0]

    def _listings(self, sightings: list[Sighting]) -> dict[str, str]:
        """With source lines, which tell a counter's instructions where they come from."""
        listings: dict[str, str] = {}
        for sighting in sightings:
            code = sighting.code or self._cubin_of(sighting.symbol)
            if sighting.origin in ("triton", "cuda") and isinstance(code, bytes):
                with contextlib.suppress(NotChecked):
                    text = disassemble_cubin(code, sighting.symbol)
                    if len(text) + sum(map(len, listings.values())) < MAX_MESSAGE_BYTES // 2:
                        listings[sighting.symbol] = text
        return listings

    def _cubin_of(self, symbol: str) -> bytes | None:
        return self._tracer.cubin_of(symbol) if self._tracer else None


def _note_site(sites: dict[str, LaunchSite], request: LaunchRequest) -> None:
    if request.name not in sites:
        with contextlib.suppress(OSError, TypeError):  # a kernel with no source file cannot be tuned
            sites[request.name] = site_of(request)


def _as_json(site: LaunchSite, project: Project) -> Any:
    file, kernel_file = (project.relative(path) or path for path in (site.file, site.kernel_file))
    fields = vars(site) | {"file": file, "kernel_file": kernel_file}
    return json.loads(
        json.dumps(fields, default=lambda each: vars(each) if type(each) is TensorVariable else str(each))
    )
