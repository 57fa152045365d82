"""Moving a kernel's screening to the Ray cluster that the settings name."""

import importlib.util
import io
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from pytest_kernelpro import __version__
from pytest_kernelpro.cluster.shipment import PackedProject, Shipment
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.keys import OPTIONS_VARIABLE
from pytest_kernelpro.optimise.harness import Harness

if TYPE_CHECKING:
    from pytest_kernelpro.cluster.driver import Cluster


def _shipment(harness: Harness, sources: Collection[str], *, diagnose: bool) -> Shipment:
    job, record = harness.job, harness.record
    assert record.profile

    def from_root(path: Path | None) -> str | None:
        return str(path.relative_to(job.root)) if path and path.is_relative_to(job.root) else None

    inputs = io.BytesIO()
    if not harness.large:
        torch.save(record.inputs, inputs)
    on_gpu = record.device.type == "cuda"
    return Shipment(
        version=__version__,
        project=PackedProject.of(job.root, job.leave_out),
        test_id=job.test_id,
        ini_file=from_root(job.ini_file),
        cwd=from_root(job.cwd) or ".",
        environment={name: os.environ[name] for name in (OPTIONS_VARIABLE,) if name in os.environ},
        subject=record.subject,
        sources=tuple(sources),
        inputs=inputs.getvalue(),
        device_name=record.profile.device,
        on_gpu=on_gpu,
        threads=torch.get_num_threads(),
        compile_for=harness.watch.environment.arch_of(record.device) if on_gpu and record.sites else None,
        diagnose=diagnose,
        isolation=harness.settings.isolation,
        timeout_s=job.timeout_s,
    )


@contextmanager
def cluster_for(
    harness: Harness, sources: Collection[str], notes: list[str], *, diagnose: bool
) -> Iterator["Cluster | None"]:
    """None if no cluster is set, or none of its devices can be used. Raises NotChecked if it cannot be reached."""
    if not (address := harness.settings.ray_address):
        yield None
        return
    if importlib.util.find_spec("ray") is None:
        raise NotChecked("ray_address is set, but Ray is not installed; install the plugin's 'ray' extra")
    if address.startswith("ray://") and importlib.util.find_spec("grpc") is None:
        raise NotChecked("an address with ray:// needs ray[client]; install the plugin's 'ray' extra")
    from pytest_kernelpro.cluster.driver import Cluster, connected

    shipment = _shipment(harness, sources, diagnose=diagnose)
    with connected(address):
        cluster = Cluster(shipment)
        try:
            yield cluster if cluster.wait_until_ready() else None
        finally:
            notes += cluster.close()
