"""Programs that were written against a release's import paths and names."""

import subprocess
import sys

# In a process of its own, where nothing is imported yet.
PROGRAM = """
import importlib
from pytest_kernelpro.forwards import FORWARDS

def found(entry):
    path, _, name = entry.partition(":")
    module = importlib.import_module(f"pytest_kernelpro.{path}")
    return getattr(module, name) if name else module

for old, new in FORWARDS.items():
    assert found(old) is found(new), old

import pytest_kernelpro.machine_code.sass
from pytest_kernelpro.pipeline import thrift
from pytest_kernelpro.pipeline.rig import *
from pytest_kernelpro.pipeline.searches import Searches

assert pytest_kernelpro.machine_code.sass.parse and Rig is Harness
assert thrift.Thrift.thriftier_than is thrift.EnergyChoice.using_less_than
assert Searches(allowance="limits")._run_budget == Searches(run_budget="limits")._run_budget == "limits"
assert not hasattr(thrift, "NeverThere")
"""


def test_every_old_path_name_and_keyword_leads_to_the_present_one():
    run = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
