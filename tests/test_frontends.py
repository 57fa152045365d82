"""A compiler is one file and one line."""

COMPILER = """
import contextlib, triton
from triton.backends.compiler import GPUTarget
from pytest_kernelpro.capture import recorder
from pytest_kernelpro.capture.frontends import registry
from pytest_kernelpro.capture.frontends.frontend import Compiled, Frontend

listeners = []

class Toy(Frontend):
    @contextlib.contextmanager
    def reporting_to(self, listener):
        listeners.append(listener)
        yield
        listeners.pop()

recorder.frontends = lambda tracer: [*registry.frontends(tracer), Toy()]

def launch():
    from kernel import forward_kernel
    types = {"x_ptr": "*fp32", "y_ptr": "*fp32", "size": "i32", "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(forward_kernel, types, {"BLOCK": 1024})
    cubin = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
    built = Compiled("forward_kernel", "key", "sm_90", cubin, __file__, origin="cuda", toolchain={"toy": "1.0"})
    listeners[-1].launched(built.key, lambda: built, direct=False)
"""


def test_what_a_frontend_reports_is_gated(project):
    project.copy("gate/backward").write("toy.py", COMPILER)
    project.write("test_kernel.py", "import pytest, toy\n@pytest.mark.kernelpro\ndef test_toy():\n    toy.launch()\n")
    project.run("--kernelpro-target=sm_90", "--kernelpro-update")
    project.edit("kernel.py", "x * x", "x.to(tl.float64) / 3").edit("toy.py", '"1.0"', '"2.0"')

    outcome = project.run("--kernelpro-target=sm_90")

    assert outcome.test["blocked_by"] == ["KP109"] and "toy 1.0 -> 2.0" in outcome.output, outcome.output
