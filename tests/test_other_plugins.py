"""The user's time limits and warning filters hold for their tests, and not for the plugin's own work."""

import ast
import sys

import pytest

from pytest_kernelpro.structure.fast_path import compiled_path

KERNEL = "import time\n\ndef double(x):\n    time.sleep(0.002)\n    return x + x\n"
# Its reference and its inspection each take longer than the limit.
SLOW_WORK = """
    import time, warnings, pytest, torch
    from pytest_kernelpro.check.gating import Check

    run = Check.run
    Check.run = lambda self: time.sleep(1.1) or warnings.warn("from the inspection") or run(self)

    def reference(x, waits=[1.1]):
        time.sleep(waits.pop() if waits else 0)
        warnings.warn("from the reference")
        return -x

    @pytest.mark.kernelpro(reference=reference)
    def test_quick(kernelpro):
        kernelpro(torch.neg, torch.ones(4))

    def test_slow(kernelpro):
        for _ in range(2):
            time.sleep(0.6)
            kernelpro(torch.neg, torch.ones(4))
        print("not stopped", flush=True)
"""


@pytest.mark.parametrize(
    "flags",
    [
        ["--timeout=1"],
        ["--timeout=1", "--timeout-method=thread", "-o", "timeout_func_only=true"],
        ["-o", "faulthandler_timeout=1", "-o", "faulthandler_exit_on_timeout=true"],
    ],
    ids=["signal", "thread", "faulthandler"],
)
def test_only_the_tests_own_time_counts(project, flags):
    if "--timeout=1" in flags:
        pytest.importorskip("pytest_timeout")
    elif pytest.version_tuple < (9,):
        pytest.skip("faulthandler_exit_on_timeout came with pytest 9")

    outcome = project.write("test_k.py", SLOW_WORK).run("--kernelpro-update", "-Werror", "-vvs", *flags)

    passed, _, rest = outcome.output.partition("::test_slow")
    assert "PASSED" in passed and "Timeout" in rest and "not stopped\n" not in rest, outcome.output
    assert outcome.status == 1 and "INTERNALERROR" not in outcome.output
    if outcome.tests:  # the other two end the process
        assert outcome.tests[0]["outcome"] == "new" and "test_quick" in project.read("__kernelpro__/test_k.json")


def test_a_diff_is_verified_under_strict_warnings_and_a_short_limit(project):
    pytest.importorskip("pytest_timeout")
    options = "filterwarnings = ['error']\nsession_timeout = 1000\nfaulthandler_timeout = 2"
    project.write("pyproject.toml", f"[tool.pytest.ini_options]\n{options}\n").write("kernel.py", KERNEL)
    project.write(
        "test_kernel.py",
        """
        import pytest, torch
        from kernel import double

        @pytest.mark.filterwarnings("error")
        @pytest.mark.timeout(2)
        def test_double(kernelpro):
            assert kernelpro(double, torch.ones(64)).sum() == 128
        """,
    )
    # It warns only on inputs that the judge makes up.
    faster = "import warnings\n\ndef double(x):\n    if x.numel() != 64:\n        warnings.warn('deprecated')\n"

    outcome = project.judge("kernel.py", f"{faster}    return x + x\n", "--kernelpro-update")

    assert outcome.status == 0 and outcome.test["candidates"][0]["verified"], outcome.output
    assert "Timeout" not in outcome.output and "test_double" in project.read("__kernelpro__/test_kernel.json")


def test_a_torch_compile_patch_brings_no_warning_of_the_compilers_import(project):
    """A worker has imported it already, so no verification would show one."""
    source = compiled_path("double", ast.parse(KERNEL).body[1], "cpu", "").source
    project.write("fast.py", f"{source}\n_compiled(lambda x: x)\nimport torch._inductor.compile_fx\n")

    done = project.command(sys.executable, "-Werror", "fast.py")

    assert (done.returncode, done.stderr) == (0, "")
