"""Kinds of slowdown that show in how Triton kernels are launched, and advice that follows from the evidence."""

import re

import pytest

from pytest_kernelpro.diagnose.rulebook import Rulebook, Subject
from pytest_kernelpro.model import Reading

RULES = Rulebook()
EACH_FUNCTION = """
    import launches, pytest, torch

    @pytest.mark.kernelpro
    @pytest.mark.parametrize("name", [name for name in vars(launches) if name.startswith(("KP", "harmless"))])
    def test(name):
        getattr(launches, name)(torch.empty(16384, 512, device="cuda"))
"""
NARROW_LOADS = """
    import pytest, torch, triton, triton.language as tl

    @triton.jit
    def kernel(x_ptr, y_ptr, table_ptr, start, STEP: tl.constexpr, FROM: tl.constexpr):
        at = tl.arange(0, 1024)
        if FROM != "argument":
            start = tl.load(table_ptr + (at // 8 if FROM == "gather" else tl.program_id(0)))
        if FROM == "cured":
            start = tl.multiple_of(start, 16)
        tl.store(y_ptr + at, tl.load(x_ptr + start + at * STEP))

    @pytest.mark.kernelpro(expect="wide-loads")
    @pytest.mark.parametrize(("warps", "start", "step", "source"), [
        (32, 0, 1, "argument"), (4, 0, 3, "argument"), (4, 7, 1, "argument"),
        (4, 0, 1, "gather"), (4, 0, 1, "table"), (4, 0, 1, "cured"),
    ])
    def test(warps, start, step, source):
        x = torch.empty(4096, device="cuda", dtype=torch.float16)
        kernel[(1,)](x, x[3072:], torch.zeros_like(x, dtype=torch.int32), start, step, source, num_warps=warps)
"""


def test_each_edit_gets_its_verdict(project):
    project.copy("slowdowns").write("test_launches.py", EACH_FUNCTION)
    assert project.run("--kernelpro-target=sm_90", "--kernelpro-update").status == 0

    outcome = project.edit("launches.py", "AFTER = False", "AFTER = True").run("--kernelpro-target=sm_90")

    found = {test["id"]: (test["outcome"], test["blocked_by"]) for test in outcome.tests}
    assert len(found) == 14 and found == {name: ("checked", re.findall(r"KP\d+", name)) for name in found}
    assert "--> launches.py:" in outcome.output and "return y.half() if AFTER else y" in outcome.output


@pytest.mark.gpu
def test_copies_are_seen_on_a_gpu(project):
    project.copy("slowdowns").write("test_launches.py", EACH_FUNCTION)
    flags = ("--kernelpro", "-k", "copy or cast or clone")
    assert project.run(*flags, "--kernelpro-update").status == 0

    outcome = project.edit("launches.py", "AFTER = False", "AFTER = True").run(*flags)

    found = {test["id"]: test["blocked_by"] for test in outcome.tests}
    assert len(found) == 4 and found == {name: re.findall(r"KP\d+", name) for name in found}, outcome.output


def test_the_first_help_for_narrow_loads_names_their_cause(project):
    outcome = project.write("test_narrow.py", NARROW_LOADS).run("--kernelpro-target=sm_90")

    firsts = {
        test["id"].partition("[")[2][:-1]: test["findings"][0]["help"][0] for test in outcome.tests if test["findings"]
    }
    cures = {
        "32-0-1-argument": "fewer warps",
        "4-0-3-argument": "a computed or gathered index",
        "4-7-1-argument": "let Triton specialise",
        "4-0-1-gather": "a computed or gathered index",
        "4-0-1-table": "as from a table",
    }
    assert len(outcome.tests) == 6 and firsts.keys() == cures.keys()
    assert {case: firsts[case] for case, cure in cures.items() if cure not in firsts[case]} == {}


def advice(code, arch="sm_90", bottleneck=None, **metrics):
    subject = Subject.of("k", arch, Reading(metrics), origin="triton")
    return next((finding for finding in RULES.advice(subject, bottleneck) if finding.code == code), None)


@pytest.mark.parametrize(("grid", "advised"), [("too few blocks", False), ("fills", True)])
def test_a_few_blocks_that_step_through_small_tiles_are_promised_nothing_from_wider_loads(grid, advised):
    found = advice("KP105", load_bits=16, time_us=900, narrow_because="few values", has_loop=True, grid=grid)

    assert bool(found) == advised


@pytest.mark.parametrize(
    ("limiter", "cure"),
    [
        ("the number of blocks that an SM can hold", "use blocks of 128"),
        ("shared memory", "ask for less shared memory"),
    ],
)
def test_low_occupancy_gets_only_the_help_for_its_limit(limiter, cure):
    counters = {"allowed_occupancy": 0.5, "occupancy": 0.3, "waves": 9, "busiest": 0.2, "tensor_busy": 0}

    (only,) = advice("KP501", occupancy_limiter=limiter, **counters).help

    assert only.startswith(cure)


@pytest.mark.parametrize(
    ("kind", "arch", "advised"),
    [("DMMA fp64", "sm_90", False), ("IMMA int8", "sm_103", False), ("IMMA int8", "sm_100", True)],
)
def test_newer_tensor_cores_are_asked_for_only_where_they_exist(kind, arch, advised):
    assert bool(advice("KP102", arch, tensor_cores=kind)) == advised


def test_a_long_scalar_product_is_named_though_its_spills_make_it_wait():
    product = {"scalar_dot": "matrix", "products_a_byte": 32}

    assert advice("KP101", bottleneck="latency-bound", time_us=1055, **product)
    assert not advice("KP101", bottleneck="latency-bound", time_us=6, **product)
    assert not advice("KP101", bottleneck="compute-bound", time_us=1055, scalar_dot="matrix", products_a_byte=0.25)


@pytest.mark.parametrize(("time_us", "advised"), [(20, True), (1884, False)])
def test_an_operator_beside_a_kernel_is_blamed_only_if_its_bytes_take_a_share_of_the_time(time_us, advised):
    call = {"launches": 2, "own_kernels": 1, "operator_bytes": 1064960, "bytes_moved": 1097728, "floor_us": 4.6}

    assert bool(advice("KP301", time_us=time_us, **call)) == advised


@pytest.mark.parametrize(
    ("code", "evidence", "cure"),
    [
        ("KP105", {"sector_excess": 16}, "let a block's range run along"),
        ("KP105", {"sector_excess": 1, "narrow_because": "index", "divisions": "some"}, "make the sizes"),
        ("KP301", {"copies": 1, "own_kernels": 1}, "drop the copies"),
        ("KP301", {"copies": 0, "own_kernels": 1}, "do the work of the PyTorch operators"),
        ("KP301", {"copies": 0, "own_kernels": 0}, "fuse the chain"),
        ("KP302", {"transfers": 1, "host_syncs": 1, "transfer_bytes": 4096}, "a blocking copy"),
        ("KP302", {"transfers": 1, "host_syncs": 1, "transfer_bytes": 4}, "keep values on the device"),
        ("KP502", {"grid": "tiny blocks"}, "give each block a few kilobytes"),
        ("KP502", {"grid": "fills"}, "issue several independent loads"),
        ("KP508", {"newest_mma": 1, "narrowest_operand_bits": 8}, "store both operands"),
        ("KP508", {"newest_mma": 1, "narrowest_operand_bits": 16}, "Triton lays out shared memory"),
        ("KP511", {"sectors_per_request": 1}, "every thread repeats"),
        ("KP511", {"sectors_per_request": 16, "l1_busy": 0.2, "l2_busy": 0.2}, "compute once"),
        ("KP511", {"sectors_per_request": 16, "l1_busy": 0.9, "l2_busy": 0.2}, "give each thread a tile"),
        ("KP514", {"fences": "some", "atomic_busy": 0.1, "busiest": 0.3}, 'pass sem="relaxed"'),
        ("KP514", {"fences": "some", "atomic_busy": 0.9, "busiest": 0.3}, "reduce within the warp"),
    ],
)
def test_the_first_help_follows_the_evidence(code, evidence, cure):
    assert RULES.find(code).fixes_for({"origin": "triton"} | evidence)[0].startswith(cure)
