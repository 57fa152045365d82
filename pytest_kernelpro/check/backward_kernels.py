"""The kernels that only a call's backward pass launches. They are diagnosed and tuned, and no baseline holds them."""

from pytest_kernelpro.capture.frontends.launch_request import LaunchRequest
from pytest_kernelpro.capture.frontends.launch_site import site_of
from pytest_kernelpro.capture.inspection import Inspector
from pytest_kernelpro.capture.recorder import Recorder
from pytest_kernelpro.check.environment import Environment
from pytest_kernelpro.check.kernel_call import KernelCall


def read_backward_kernels(record: KernelCall, environment: Environment, gates: Recorder) -> None:
    """With a recorder of its own, while `gates`, the one that the gate reads, is paused."""

    def note_site(request: LaunchRequest) -> None:
        if request.name not in [site.kernel for site in record.sites]:
            record.sites.append(site_of(request))

    recorder = Recorder(environment.project, None, environment.tracer, environment.arch_of(record.device))
    recorder.on_request = note_site if gates.on_request else None
    with record.timed_on_copies() as run, recorder.recording(), recorder.scope(record.name):
        run()
    gated = {sighting.symbol for sighting in gates.sightings}
    record.backward_sightings = [s for s in recorder.sightings if s.origin != "library" and s.symbol not in gated]
    if record.backward_sightings:
        inspector = Inspector(environment.project, (), environment.gpu_arches, environment.cubin_of)
        inspector.habits = recorder.habits
        record.backward_kernels = tuple(inspector.inspect(record.backward_sightings, [], scoped=True).kernels)
        record.kernel_names |= {kernel.name for kernel in record.backward_kernels}
