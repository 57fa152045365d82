"""Cases keep their entries when ids shift, and none passes on the strength of another's."""

import dataclasses
import enum
import functools
import shutil

import pytest
import torch

from pytest_kernelpro.gate import baseline
from pytest_kernelpro.gate.case_digest import case_digest
from pytest_kernelpro.gate.entry import Entry
from pytest_kernelpro.gate.pairing import Pairing

TARGET, STORED = "--kernelpro-target=sm_90", "__kernelpro__/test_kernel.json"
KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def product_kernel(x_ptr, y_ptr):
    places = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + places)
    tl.store(y_ptr + places, tl.dot(x, x, input_precision="ieee"))

def product(x):
    product_kernel[(1,)](x, torch.empty_like(x, dtype=torch.float32))
"""
SOURCE = """
import pytest, torch
from kernel import product

@pytest.mark.kernelpro
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_product(dtype):
    product(torch.ones(16, 16, dtype=dtype, device="cuda"))
"""
UPCAST = ("kernel.py", "](x, torch", "](x.float(), torch")
REORDER = ("test_kernel.py", "torch.bfloat16, torch.float32", "torch.float32, torch.bfloat16")
NEW_AXIS = ("test_kernel.py", "def test_product(", "@pytest.mark.parametrize('seed', [0, 1])\ndef test_product(seed, ")


@pytest.fixture(scope="module")
def recorded(new_project):
    project = new_project().write("kernel.py", KERNEL).write("test_kernel.py", SOURCE)
    assert project.run(TARGET, "--kernelpro-update").status == 0
    return project


@pytest.fixture
def suite(recorded, project):
    shutil.copytree(recorded.root, project.root, dirs_exist_ok=True)
    return project


def verdicts(outcome):
    return {
        test["id"].partition("product")[2]: " ".join(test["blocked_by"]) or test["outcome"] for test in outcome.tests
    }


def test_added_and_reordered_cases_block_nothing_and_a_partial_update_keeps_each_entry(suite):
    before = baseline.load(suite.root / STORED)
    suite.edit(*REORDER).edit("test_kernel.py", "[torch.float32", "[torch.float16, torch.float32")
    assert verdicts(suite.run(TARGET)) == {"[dtype0]": "new", "[dtype1]": "checked", "[dtype2]": "checked"}

    suite.run(TARGET, "--kernelpro-update", "-k", "dtype0")

    after = baseline.load(suite.root / STORED)
    assert len(after) == 3 and after["test_product[dtype2]"] == before["test_product[dtype0]"]


def test_a_case_that_falls_to_anothers_form_blocks_however_the_ids_have_moved(suite):
    assert verdicts(suite.edit(*UPCAST).run(TARGET)) == {"[dtype0]": "KP101", "[dtype1]": "checked"}
    assert verdicts(suite.edit(*REORDER).run(TARGET)) == {"[dtype0]": "checked", "[dtype1]": "KP101"}

    renamed = suite.edit(*NEW_AXIS).run(TARGET)
    assert renamed.status == 1 and verdicts(renamed)["[dtype0]"] == "KP002", renamed.output
    assert set(verdicts(suite.run(TARGET, "-k", "0-dtype1")).values()) == {"new"}


def test_cases_with_new_ids_and_values_are_paired_by_what_they_launch(suite):
    outcome = suite.edit(*NEW_AXIS).run(TARGET, "--kernelpro-strict")
    assert outcome.status == 0 and list(verdicts(outcome).values()) == ["checked"] * 4, outcome.output

    suite.edit("kernel.py", "tl.load(x_ptr + places)", "tl.load(x_ptr + places).to(tl.float32)")
    assert sorted(verdicts(suite.run(TARGET)).values()) == ["KP101", "KP101", "checked", "checked"]


def test_format_1_gates_by_id_as_before_and_an_update_migrates_it(suite):
    recorded = suite.read(STORED)
    suite.write(STORED, baseline.dumps(baseline.load(suite.root / STORED), 1))
    assert suite.run(TARGET, "--kernelpro-strict").status == 0
    assert verdicts(suite.edit(*UPCAST).run(TARGET)) == {"[dtype0]": "KP101", "[dtype1]": "checked"}

    suite.write("kernel.py", KERNEL).run(TARGET, "--kernelpro-update")
    assert suite.read(STORED) == recorded


def test_a_test_whose_entry_a_merge_has_broken_blocks_until_an_update(suite):
    recorded = suite.read(STORED)
    first, second = (line for line in recorded.splitlines() if line.startswith('"test_'))
    other_run = second.split('"')[3].partition(":")[0]
    suite.edit(STORED, first, f'{first}\n"test_product[dtype0]": "{other_run}:{first.rpartition(":")[2]}')

    outcome = suite.run(TARGET)
    assert verdicts(outcome) == {"[dtype0]": "KP003", "[dtype1]": "checked"} and "a merge has left" in outcome.output

    assert suite.run(TARGET, "--kernelpro-update").status == 0 and suite.read(STORED) == recorded


def test_another_gpus_entries_keep_their_ids_and_a_displaced_one_is_not_lost():
    stored = {f"t[{n}]": {arch: Entry(case=case) for arch in ("sm_80", "sm_90")} for n, case in enumerate("ab")}

    renamed = Pairing(stored, {"t[0]": "b"}).renamed(["sm_80"])

    assert {(name, arch): entry.case for name, entries in renamed.items() for arch, entry in entries.items()} == {
        ("t[0]", "sm_80"): "b",
        ("t[0]#a", "sm_80"): "a",
        ("t[0]", "sm_90"): "a",
        ("t[1]", "sm_90"): "b",
    }


def test_values_are_told_apart_and_known_again():
    class Plain:
        def __init__(self, dtype):
            self.dtype = dtype

    class Broken:
        def __repr__(self):
            raise ValueError

    def values():
        kinds = (torch.float16, torch.bfloat16)
        config, colour = dataclasses.make_dataclass("Config", ["dtype"]), enum.Enum("Colour", "RED BLUE")
        makers = [Plain, config, lambda k: {"dtype": k}, lambda k: torch.rand(2, dtype=k), lambda k: lambda x: x.to(k)]
        makers += [lambda k: k, lambda k: (4, [k]), lambda k: functools.partial(torch.ones, dtype=k)]
        simple = [1, True, 1.0, "1", None, torch.neg, torch.abs, torch.nn.ReLU, torch.nn.GELU(), Broken(), *colour]
        return [*simple, *(make(kind) for make in makers for kind in kinds), lambda x: x.sin(), lambda x: x.cos()]

    first, again = ([case_digest({"value": value}) for value in each] for each in (values(), values()))

    assert first == again and len(set(first)) == len(first)
