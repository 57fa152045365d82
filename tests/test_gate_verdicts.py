"""Verdicts on edits, in this process: recorded SASS from fixtures/recordings/edits, and C++ that is built here."""

import dataclasses
import gzip
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from pytest_kernelpro.diagnose.rulebook import Rulebook
from pytest_kernelpro.gate import baseline
from pytest_kernelpro.gate.compare import Gate
from pytest_kernelpro.metrics import default_traits
from pytest_kernelpro.model import Kernel
from pytest_kernelpro.targets import elf, names, reader
from pytest_kernelpro.targets.nvidia import ptx
from pytest_kernelpro.targets.nvidia.sass_traits import read_sass

EDITS = Path(__file__).parents[1] / "fixtures/recordings/edits"
RULES = Rulebook()
CURRENT = {baseline.READER: baseline.READER_VERSION}
ADDED_TRAITS = ("async_sites", "tile_copies", "wide_loops", "narrow_loops", "helpers", "vector_loads", "float_bits")


def recording(name):
    return gzip.decompress((EDITS / f"{name}.txt.gz").read_bytes()).decode()


def on_gpu(name, edit):
    origin = "cuda" if name in ("add", "normalise") else "triton"
    return [Kernel(name, "sm_90", origin, read_sass(recording(f"{name}.{edit}"), name, tiled=origin == "triton"))]


def compare(before, after, toolchain=CURRENT):
    gate = Gate(RULES, after[0].arch, lambda *_: "", lambda _: iter(()))
    return gate.compare(baseline.entry_of(before, [], toolchain), after, [], CURRENT)


def verdict(before, after, toolchain=CURRENT):
    result = compare(before, after, toolchain)
    return " ".join([finding.code for finding in result.findings] + result.gaps) or "pass"


def as_first_released(kernels):
    def forget(kernel):
        absent = {name: value for name, value in default_traits(kernel.arch).items() if name in ADDED_TRAITS}
        return dataclasses.replace(kernel.reading, traits=kernel.reading.traits | absent)

    return [dataclasses.replace(kernel, reading=forget(kernel)) for kernel in kernels]


GPU_EDITS = {
    "one operand leaves the pipeline": ("product", 1, "KP107"),
    "a bias in the main loop": ("product", 2, "pass"),
    "TMA with one stage": ("described", 1, "KP107"),
    "a scale for each group": ("copy", 1, "pass"),
    "a scalar tail on a branch": ("add", 1, "pass"),
    "a path for unaligned data": ("add", 2, "pass"),
    "one input is scalar": ("add", 3, "KP105"),
    "one of two passes is scalar": ("normalise", 1, "KP105"),
    "a double literal, once for a row": ("normalise", 2, "pass"),
    "a double literal in the loop": ("normalise", 3, "KP109"),
    "a helper takes its array in memory": ("normalise", 4, "KP104"),
}


@pytest.mark.parametrize(("name", "edit", "expected"), GPU_EDITS.values(), ids=GPU_EDITS)
def test_gpu_edit(name, edit, expected):
    edited = on_gpu(name, edit)

    assert verdict(on_gpu(name, 0), edited) == expected
    assert verdict(as_first_released(edited), edited, {}) == "pass"


def test_a_triton_load_is_shown_on_its_own_line():
    seen = on_gpu("copy", 1)[0].reading.evidence["loads"]

    line = ptx.true_location(seen, recording("copy.ptx")).line

    assert "value = tl.load(" in (EDITS / "record.py").read_text().splitlines()[line - 1]


SOURCE = """
static inline float shape(float v) { return v * 0.3f + 1; }
void passes(const float* __restrict x, float* __restrict y, float* __restrict z, long n) {
  for (long i = 0; i < n; i++) y[i] = shape(x[i]);
  for (long j = 0; j < n; j++) { z[j] = shape(y[j]); }
}
void rows(const float* a, float* __restrict y, long m, long n) {
#pragma omp parallel for
  for (long r = 0; r < m; r++) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long c = 0; c < n; c++) sum += a[r * n + c];
    y[r] = sum;
  }
}
template <class T> void twice(T* y, long n) {
  for (long i = 0; i < n; i++) y[i] *= 2;
}
template void twice(int*, long);
int version() { return 1; }
void pick(int op, float* y, long n) {
  switch (op) {
    case 0: for (long i = 0; i < n; i++) y[i] += 2; break;
    // more
  }
}
"""
FLAGS = "-O3 -g -mavx2 -fopenmp -fPIC -shared"
CASES = "".join(f"case {op}: y[{op}] = {op}; break;" for op in range(1, 7))
CPU_EDITS = {
    "one of two uses of a helper is scalar": ("{ z[j]", "{ if (y[j] != y[j]) return; z[j]", "KP201"),
    "a strided walk": ("r * n + c", "c * m + r", "KP201"),
    "a template is scalar": ("y[i] *= 2", "if (!(y[i] *= 2)) return", "KP201"),
    "a double literal": ("0.3f", "0.3", "KP109"),
    "stripped": ("-shared", "-shared -s", "pass"),
    "an object file": ("-shared", "-c -ffunction-sections", "pass"),
    "clones": ("void passes", '__attribute__((target_clones("avx512f", "default"))) void passes', "pass"),
    "a jump table": ("// more", CASES, "pass"),
    "a function with no loop goes": ("int version() { return 1; }", "", "pass"),
    "a function with no loop comes": ("int version", "int abi() { return 2; } int version", "pass"),
}
needs_gcc = pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("g++"), reason="needs g++ for x86-64")


def on_cpu(folder, old="", new=""):
    assert old in SOURCE + FLAGS
    (source := folder / "kernel.cpp").write_text(SOURCE.replace(old, new))
    subprocess.run(["g++", *FLAGS.replace(old, new).split(), "-o", built := folder / "built", source], check=True)
    return [
        Kernel(names.qualified_name(symbol), "x86_64", "cpu", reader.read_cpu_function(built, symbol, "x86_64"))
        for symbol in elf.open_built_file(built).exported
    ]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return on_cpu(tmp_path_factory.mktemp("original"))


@needs_gcc
@pytest.mark.parametrize(("old", "new", "expected"), CPU_EDITS.values(), ids=CPU_EDITS)
def test_cpu_edit(original, tmp_path, old, new, expected):
    edited = on_cpu(tmp_path, old, new)

    assert verdict(original, edited) == expected
    assert verdict(as_first_released(edited), edited, {}) == "pass"
    if expected == "pass":  # and not for want of seeing the loops
        vectorised = {kernel.name for kernel in edited if kernel.reading.traits["vector_loops"]}
        assert vectorised == {"passes", "rows", "twice", "pick"}


@needs_gcc
def test_a_call_in_a_loop_is_named(original, tmp_path):
    (finding,) = compare(original, on_cpu(tmp_path, "static inline ", "")).findings

    assert finding.code == "KP204" and finding.now.endswith("it calls shape")


@needs_gcc
def test_a_template_that_the_first_release_passed_over_leaves_its_baseline_complete(original):
    without = [kernel for kernel in original if kernel.name != "twice"]

    assert verdict(without, original, {}) == "pass"
    assert "twice is not in the baseline" in verdict(without, original)
