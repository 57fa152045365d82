"""The readers, on real output of nvdisasm and objdump. fixtures/recordings/record.py makes it."""

import gzip
import random
from pathlib import Path

import pytest

from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.targets import names
from pytest_kernelpro.targets.cpu import objdump
from pytest_kernelpro.targets.cpu.cpu_traits import read_cpu
from pytest_kernelpro.targets.elf import open_built_file, runs_on
from pytest_kernelpro.targets.nvidia.sass_traits import read_sass

RECORDINGS = Path(__file__).parents[1] / "fixtures/recordings"


def recording(name):
    return gzip.decompress((RECORDINGS / f"{name}.txt.gz").read_bytes()).decode()


def read(name, text=None):
    text, arch = recording(name) if text is None else text, name.partition(".")[2]
    if arch.startswith("sm_"):
        return read_sass(text, "sine" if name.startswith("sine") else "product", tiled=True)
    return read_cpu(objdump.parse(text), "normalise", arch)


def source_line(evidence):
    return (RECORDINGS / "record.py").read_text().splitlines()[evidence.location.line - 1]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("bf16.sm_80", "HMMA bf16"),
        ("bf16.sm_90", "HGMMA bf16"),
        ("bf16.sm_100", "UTCHMMA 16-bit"),
        ("bf16.sm_120", "HMMA bf16"),
    ],
)
def test_tensor_cores(name, kind):
    reading = read(name)

    assert (reading.traits["tensor_cores"], reading.traits["scalar_dot"], reading.traits["load_bits"]) == (
        kind,
        "none",
        128,
    )
    assert reading.traits["async_copies"] and not reading.traits["serialised_mma"]
    assert "tl.dot(" in source_line(reading.evidence["tensor_cores"]) and kind.split()[0] in reading.instruction_mix


def test_tf32_operands():
    assert read("tf32.sm_90").traits["tensor_cores"] == "HGMMA tf32"


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_scalar_fallback(arch):
    reading = read(f"ieee.{arch}")

    assert (reading.traits["tensor_cores"], reading.traits["scalar_dot"]) == ("none", "matrix")
    assert "tl.dot(" in source_line(reading.evidence["scalar_dot"])


def test_fp64_on_a_cold_path_does_not_count_and_on_the_hot_one_does():
    assert "DMUL" in recording("sine.sm_90")
    assert {"fp64": False, "spills": "none", "scalar_dot": "none", "load_bits": 128}.items() <= read(
        "sine.sm_90"
    ).traits.items()
    assert read("sine64.sm_90").traits["fp64"]


@pytest.mark.parametrize(("arch", "bits"), [("x86_64", 256), ("aarch64", 128)])
def test_cpu_loops(arch, bits):
    def traits(build):
        return list(read(f"{build}.{arch}").traits.values())

    assert traits("vector") == [bits, 2, 0, False, False, "whole", 32]
    # For AArch64 this compiler leaves the whole sum scalar, rather than adding up the lanes of a vector product.
    assert traits("ordered") == [bits, 1, 1, arch == "x86_64", False, "whole", 32]
    assert traits("scalar") == [0, 0, 2, False, False, "none", 32]


def test_output_that_is_cut_short_is_not_a_reading():
    text = recording("bf16.sm_90")
    with pytest.raises(NotChecked, match="cut short"):
        read("bf16.sm_90", text[: text.index("HGMMA")])


@pytest.mark.parametrize("name", ["bf16.sm_90", "sine.sm_90", "vector.x86_64", "ordered.aarch64"])
def test_damaged_output_gives_a_reading_or_a_reason(name):
    draw, lines, readings = random.Random(name), recording(name).splitlines(), 0
    for _ in range(40):
        damaged = list(lines)
        for at in draw.sample(range(len(lines)), 20):
            damaged[at] = draw.choice(["", lines[at][: draw.randrange(90)], draw.choice(lines), lines[at][::-1]])
        try:
            readings += read(name, "\n".join(damaged)).traits.keys() == read(name).traits.keys()
        except NotChecked as reason:
            assert "printed no instructions" in str(reason) or "cut short" in str(reason)
    assert readings > 20


@pytest.mark.parametrize("glob", ["scale", "kernels::scale", "*scale<256>*", "sc?le"])
def test_a_glob_matches_the_demangled_or_the_bare_name(glob):
    assert names.matches("_ZN7kernels5scaleILi256EEEvPKfPfi", [glob])
    assert not names.matches("_ZN7kernels5shiftILi256EEEvPKfPfi", [glob])


def test_a_cubin_runs_only_within_its_generation():
    assert runs_on("sm_80", "sm_89") and not runs_on("sm_89", "sm_80") and not runs_on("sm_90", "sm_100")


def test_a_file_that_is_not_elf(tmp_path):
    (tmp_path / "lib.so").write_text("hello")
    with pytest.raises(NotChecked, match="not a readable ELF file"):
        open_built_file(tmp_path / "lib.so")
