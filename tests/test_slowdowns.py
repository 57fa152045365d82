"""Kinds of slowdown that show in machine code, and their harmless neighbours, built by the real nvcc."""

import dataclasses
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from pytest_kernelpro import tools
from pytest_kernelpro.diagnose.rulebook import Rulebook
from pytest_kernelpro.gate.compare import Gate
from pytest_kernelpro.gate.entry import FIRST_TRAITS, entry_of
from pytest_kernelpro.model import Kernel, Reading
from pytest_kernelpro.target import GPUS, LaunchShape
from pytest_kernelpro.targets.nvidia import latency, ptx
from pytest_kernelpro.targets.nvidia.sass_traits import read_sass

SOURCE = Path(__file__).parents[1] / "fixtures/slowdowns/kernels.cu"
NAMES = re.findall(r"^KERNEL (\w+)", SOURCE.read_text(), re.MULTILINE)
RULES = Rulebook()
pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def build(source, arch, cubin, *flags):
    subprocess.run(["nvcc", "-O3", "-lineinfo", f"-arch={arch}", "-cubin", *flags, "-o", cubin, source], check=True)
    return cubin


def readings_of(cubin):
    sections = tools.run("nvdisasm", "-c", "-gi", "-ndf", cubin).split("//--------------------- .text.")[1:]
    return {(name := text.split()[0]): read_sass(text, name) for text in sections}


@pytest.fixture(scope="module", params=["sm_90", "sm_120"])
def built(request, tmp_path_factory):
    folder, arch = tmp_path_factory.mktemp("slowdowns"), request.param
    return arch, [readings_of(build(SOURCE, arch, folder / "k.cubin", f"-DAFTER={after}")) for after in (0, 1)]


def compare(arch, was, now):
    old, new = ([Kernel(name, arch, "cuda", reading) for name, reading in side.items()] for side in (was, now))
    return Gate(RULES, arch, lambda *_: "", lambda _: iter(())).compare(entry_of(old, [], {}), new, [], {})


def test_each_edit_gets_its_verdict(built):
    arch, (before, after) = built
    found = {
        name: [each.code for each in compare(arch, {name: before[name]}, {name: after[name]}).findings]
        for name in NAMES
    }

    assert found == {name: re.findall(r"^KP\d+", name) for name in NAMES}


def test_a_baseline_of_the_first_release_blocks_on_none_of_the_later_traits(built):
    arch, (before, after) = built
    old = {name: Reading({k: v for k, v in each.traits.items() if k in FIRST_TRAITS}) for name, each in before.items()}

    assert not compare(arch, old, after).findings


def test_an_empty_kernel_may_come_and_go_but_replaces_none(built, tmp_path):
    arch, (before, _) = built
    (tmp_path / "empty.cu").write_text('extern "C" __global__ void empty() {}')
    empty = readings_of(build(tmp_path / "empty.cu", arch, tmp_path / "empty.cubin"))
    real = {"norm": before["KP111_norm"]}

    for result in (compare(arch, real, real | empty), compare(arch, real | empty, real)):
        assert not result.findings and not result.gaps
    assert [finding.code for finding in compare(arch, real, empty).findings] == ["KP002"]


def test_the_type_of_a_tcgen05_product_is_its_own_kernels(tmp_path):
    instruction = "{{ .reg .pred p; tcgen05.mma.cta_group::1.kind::{} [%0], %1, %1, %0, p; }}"
    product = f"""asm volatile("{instruction}" :: "r"(at), "l"(of));"""
    (tmp_path / "two.cu").write_text(
        f"__device__ __noinline__ void helper(int at, long of) {{ {product.format('tf32')} }}\n"
        f'extern "C" __global__ void wide(int at, long of) {{ {product.format("tf32")} }}\n'
        f'extern "C" __global__ void narrow(int at, long of) {{ {product.format("f16")} }}\n'
        'extern "C" __global__ void calling(int at, long of) { helper(at, of); }\n'
    )
    cubin = build(tmp_path / "two.cu", "sm_100a", tmp_path / "two.cubin").read_bytes()

    assert [ptx.multiplies_tf32(cubin, name) for name in ("wide", "narrow", "calling")] == [True, False, True]


@pytest.mark.parametrize(
    ("kernel", "change", "verdict"),
    [
        ("harmless_gather", {}, "fills"),
        ("harmless_gather", {"blocks": 128}, "too few blocks"),
        ("harmless_gather", {"blocks": 1056}, "none"),
        (
            "harmless_gather",
            {"threads": 128, "shared_bytes": 200 << 10, "data_bytes": 1 << 30},
            "too much shared memory",
        ),
        ("harmless_gather", {"blocks": 8, "data_bytes": 1 << 20}, "none"),
        ("KP119_rare_path", {"blocks": 1 << 20, "threads": 32}, "tiny blocks"),
        ("KP119_rare_path", {"blocks": 1 << 15, "threads": 1024}, "fills"),
    ],
)
def test_grids(built, kernel, change, verdict):
    launch = dataclasses.replace(LaunchShape(blocks=8448, threads=256), **change)

    assert latency.grid(built[1][0][kernel].facts, launch, GPUS["sm_90"]) == verdict
