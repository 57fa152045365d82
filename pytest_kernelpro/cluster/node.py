"""What runs in Ray's own processes. They unpack the project and start optimise/node_screening.py on it."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from pytest_kernelpro import __version__
from pytest_kernelpro.cluster import triton_cache
from pytest_kernelpro.cluster.shipment import Shipment
from pytest_kernelpro.errors import NotChecked, PatchError
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.keys import WORKER_VARIABLE
from pytest_kernelpro.patch import apply_diff, check_paths
from pytest_kernelpro.search.tree import Evaluation, Proposal
from pytest_kernelpro.storage import scratch_folder
from pytest_kernelpro.worker import sandbox
from pytest_kernelpro.worker.channel import Message
from pytest_kernelpro.worker.process import Process

START_S = 60.0
# The screener enforces its own limits. This one is for a screener that hangs itself.
GRACE_S = 300.0


def _unpack(shipment: Shipment, scratch: Path) -> Path:
    if shipment.version != __version__:
        raise NotChecked(f"it has pytest-kernelpro {__version__}, not {shipment.version}")
    return shipment.project.unpack(scratch / "project")


def _run_test(
    shipment: Shipment, root: Path, prefix: Sequence[str], base: Mapping[str, str], task: Message, cleanup: ExitStack
) -> Process:
    environment = {name: value for name, value in base.items() if name != WORKER_VARIABLE} | shipment.environment
    paths = [*(str(root / folder) for folder in shipment.project.import_roots), base.get("PYTHONPATH")]
    environment |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "OMP_NUM_THREADS": str(shipment.threads)}
    cwd = root / shipment.cwd if (root / shipment.cwd).is_dir() else root
    process = Process(prefix, environment, cwd, [], module="pytest_kernelpro.optimise.node_screening")
    cleanup.callback(process.end)
    process.send(task | {"root": str(root), "test_id": shipment.test_id, "ini_file": shipment.ini_file})
    return process


def compile_ahead(shipment: Shipment, diff: str) -> triton_cache.Compiled:
    """On a node with no GPU: the Triton kernels that the patched test launches. It runs as isolated as a worker."""
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(scratch_folder())
        root = _unpack(shipment, scratch)
        files = apply_diff(root, diff)
        try:
            check_paths(root, files, shipment.sources)
        except PatchError:  # screening says why
            return {}
        for name, text in files.items():
            (root / name).unlink(missing_ok=True)
            (root / name).write_bytes(text.encode(errors="surrogateescape"))
        environment = sandbox.environment(scratch, scratch / "cache")
        prefix = sandbox.prefix(sandbox.choose(shipment.isolation), [scratch])
        process = _run_test(shipment, root, prefix, environment, {"compile_for": shipment.compile_for}, cleanup)
        process.receive(START_S + shipment.timeout_s)
        process.end()
        return triton_cache.collect(Path(environment["TRITON_CACHE_DIR"]))


class RemoteScreener:
    """A Ray actor with one device, on which it times the original and each candidate in turns."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()

    def start(self, shipment: Shipment) -> None:
        """Raises a KernelProError if this node cannot stand in for the machine that sent the shipment."""
        scratch = self._cleanup.enter_context(scratch_folder())
        root = _unpack(shipment, scratch)
        (scratch / "inputs").write_bytes(shipment.inputs)
        task = {name: getattr(shipment, name) for name in ("subject", "sources", "device_name", "diagnose")}
        environment = os.environ | {"TMPDIR": str(scratch)}
        self._process = _run_test(
            shipment, root, [], environment, task | {"inputs": str(scratch / "inputs")}, self._cleanup
        )
        self._triton_cache = Path(self._answer(START_S + shipment.timeout_s)["triton_cache"])

    def screen(self, proposal: Proposal, seconds_left: float, compiled: triton_cache.Compiled) -> Evaluation:
        with suppress(OSError):  # it is then compiled here
            triton_cache.plant(compiled, self._triton_cache)
        self._process.send({"proposal": dataclasses.asdict(proposal), "seconds_left": seconds_left})
        return from_json(Evaluation, self._answer(seconds_left + GRACE_S))

    def _answer(self, timeout_s: float) -> Message:
        reply = self._process.receive(timeout_s)
        if "failure" in reply:
            raise NotChecked(reply["failure"])
        return reply

    def close(self) -> None:
        self._cleanup.close()
