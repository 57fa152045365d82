"""Searching on Ray: a real cluster of two nodes on loopback, and its parts alone."""

import dataclasses
import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import loopback_ray
import pytest
import torch
from test_search_runs import GOOD, processes_under, with_replies

from pytest_kernelpro import __version__
from pytest_kernelpro.cluster import node, shipment, triton_cache
from pytest_kernelpro.cluster.shipment import PackedProject, Shipment
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.optimise.remote import cluster_for
from pytest_kernelpro.patch import make_diff

pytest.importorskip("ray")

# It tells which node runs it, and on what. On the second it then waits for that node's end.
TELLING = """
import os, pathlib, time
def product(a, b):
    node = os.environ["NODE"]
    pathlib.Path({folder!r}, f"{{node}}.{number}").write_text(f"{{a.sum():.0f}} {{__file__}}")
    time.sleep(600 * (node == "second"))
    while not list(pathlib.Path({folder!r}).glob("second.*")):
        time.sleep(0.05)
    return a @ b * {number}
"""


def test_a_search_on_two_nodes_outlives_the_loss_of_one_and_with_none_runs_here(project, tmp_path):
    (seen := tmp_path / "seen").mkdir()
    project.copy("candidates/product").edit("test_kernel.py", "torch.rand(256, 2048)", "torch.rand(256, 2048) * SCALE")
    project.edit("test_kernel.py", "import torch\n", "import os, torch\nSCALE = 1 if 'NODE' in os.environ else 1000\n")
    nodes = []
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        nodes.append({"env": {"NODE": name, "TMPDIR": str(tmp_path / name), "KERNELPRO_LOCKS": str(tmp_path / name)}})
    codes = [TELLING.format(folder=str(seen), number=number) for number in (2, 3)]

    with loopback_ray.cluster(project, *nodes) as cluster:
        settings = f"ray_address = '{cluster.address}'\nisolation = 'process'\nmax_candidates = 3\nstop_early = false"
        with_replies(project, [*codes, GOOD], settings)
        command = project.pytest_command("--kernelpro")
        with subprocess.Popen(command, cwd=project.root, env=project.env, stdout=subprocess.PIPE, text=True) as run:
            while run.poll() is None and not list(seen.glob("second.*")):
                time.sleep(0.05)
            cluster.kill(1)
            output = run.communicate()[0]
        assert not processes_under(tmp_path / "first") + processes_under(tmp_path / "second")
        (test,), patches = json.loads(project.read("reports/kernelpro/results.json"))["tests"], project.patches

        shutil.rmtree(project.root / "reports")
        project.edit("test_kernel.py", "SCALE = 1 if", "SCALE = 1 / 0 if")
        refused = with_replies(project, ["def broken(\n"], settings).run("--kernelpro")

    assert sorted(candidate["outcome"] for candidate in test["candidates"]) == ["faster", "wrong", "wrong"], output
    assert "3 candidates screened on 1 device" in output and "was lost" in output and patches
    (interrupted,) = seen.glob("second.*")
    total, file = interrupted.with_stem("first").read_text().split(" ", 1)
    assert float(total) > 1e8, "the inputs were the node's own, not those that were sent"
    assert Path(file).is_relative_to(tmp_path / "first") and not list(tmp_path.glob("first/kernelpro-*/project"))
    assert "is not used: the test does not pass there: ZeroDivisionError" in refused.output
    assert "the search ran here" in refused.output and len(refused.test["candidates"]) == 1


def test_a_cluster_that_is_not_there_is_named():
    from pytest_kernelpro.cluster.driver import connected

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused.getsockname())
        with pytest.raises(NotChecked, match=f"{address} cannot be reached.*refused"), connected(address):
            pass


def test_a_client_address_names_the_package_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    harness = SimpleNamespace(settings=SimpleNamespace(ray_address="ray://127.0.0.1:1"))

    with pytest.raises(NotChecked, match=r"needs ray\[client\]"), cluster_for(harness, (), [], diagnose=False):
        pass


def shipment_of(project, test_id, **changes):
    packed = PackedProject.of(project.root, ())
    plain = Shipment(
        __version__,
        packed,
        test_id,
        "pyproject.toml",
        ".",
        {},
        {"call": 0},
        (),
        b"",
        "",
        False,
        1,
        None,
        False,
        "auto",
        90,
    )
    return dataclasses.replace(plain, **changes)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"device_name": "Another CPU"}, "times are taken on Another CPU"), ({"version": "0.0"}, "not 0.0")],
)
def test_an_unlike_node_is_refused(project, changes, reason):
    screener = node.RemoteScreener()
    with pytest.raises(NotChecked, match=reason):
        screener.start(shipment_of(project.copy("candidates/product"), "test_kernel.py::test_product", **changes))
    screener.close()


def test_a_node_with_no_gpu_compiles_a_candidate_and_triton_finds_it_elsewhere(
    project, tmp_path, monkeypatch, gpu_present
):
    from triton.runtime.cache import FileCacheManager

    project.copy("matmul")
    moved = project.read("matmul.py").replace("num_warps=4", "num_warps=2")
    diff = make_diff(project.root, {"matmul.py": "from moved import *\n", "moved.py": moved})
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability()) if gpu_present else "sm_90"
    sent = shipment_of(project, "test_matmul.py::test_matmul", sources=("matmul.py",), compile_for=arch)
    shutil.rmtree(project.root)

    compiled = node.compile_ahead(sent, diff)

    triton_cache.plant(compiled, tmp_path / "cache")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    (entry,) = compiled
    files = FileCacheManager(entry).get_group("matmul_kernel.json")
    assert json.loads(Path(files["matmul_kernel.json"]).read_text())["num_warps"] == 2
    assert Path(files["matmul_kernel.cubin"]).read_bytes().startswith(b"\x7fELF")
    if gpu_present:  # a real launch compiles nothing more
        project.copy("matmul").write("matmul.py", "from moved import *\n").write("moved.py", moved)
        project.env["TRITON_CACHE_DIR"] = str(tmp_path / "cache")
        assert project.run().status == 0 and list(triton_cache.collect(tmp_path / "cache")) == [entry]


def test_a_project_travels_with_its_links_modes_and_large_files_but_not_its_secrets(project, tmp_path, monkeypatch):
    project.write("src/é/__init__.py", "").write(".env", "KEY=1").write("build.sh", "").write("../outside", "mine")
    (project.root / "build.sh").chmod(0o755)
    (project.root / "weights").write_bytes(bytes(9 << 20))
    (project.root / "alias").symlink_to(project.root / "src")
    (project.root / "away").symlink_to(tmp_path / "outside")
    monkeypatch.syspath_prepend(project.root / "src")

    packed = PackedProject.of(project.root, ())
    root = packed.unpack(tmp_path / "node")

    assert set(packed.files) == {"pyproject.toml", "src/é/__init__.py", "build.sh", "weights"}
    assert packed.import_roots == ("src",) and (root / "alias").resolve() == root / "src"
    assert (root / "build.sh").stat().st_mode & 0o111 and (root / "weights").lstat().st_size == 9 << 20
    monkeypatch.setattr(shipment, "MAX_PROJECT_BYTES", 8 << 20)
    with pytest.raises(NotChecked, match="over 8 MiB"):
        PackedProject.of(project.root, ())


@pytest.mark.gpu
def test_triton_candidates_are_compiled_on_a_cpu_node_and_timed_on_a_gpu_node(project):
    with loopback_ray.cluster(project, {"num_cpus": 4}, {"num_gpus": 1}) as cluster:
        project.copy("matmul").configure(f"ray_address = '{cluster.address}'\nmax_candidates = 4\nsanitizer = false")
        outcome = project.run("--kernelpro")

    assert "screened on 1 device" in outcome.output and "compiled on CPU nodes" in outcome.output, outcome.output
    assert outcome.test["searches"][0]["win"], outcome.output
