"""Workers are forks of a warm parent, and as confined as new processes."""

import os

import pytest

from pytest_kernelpro.worker import sandbox

PROBE = """
import os, pathlib, sys
def product(a, b):
    status = dict(line.split(":\\t") for line in pathlib.Path("/proc/self/status").read_text().splitlines())
    powers = {int(status[name], 16) for name in ("CapEff", "CapPrm")}
    folders = [name for name in os.listdir("/proc/self/fd") if os.path.isdir(f"/proc/self/fd/{name}")]
    is_fork = "forking" in sys.orig_argv[3]
    raise ValueError(is_fork, powers, status["NoNewPrivs"], os.path.exists("/proc/JUDGE/cmdline"), folders)
"""


def test_a_fork_has_no_privilege_no_sight_of_other_processes_and_no_open_folder(project):
    if sandbox.choose("auto") != "bubblewrap":
        pytest.skip("needs a working bubblewrap")

    outcome = project.copy("candidates/product").judge("kernel.py", PROBE.replace("JUDGE", str(os.getpid())))

    assert "(True, {0}, '1', False, [])" in outcome.test["candidates"][0]["reason"], outcome.output


def test_workers_are_new_processes_if_a_library_makes_forks_unsafe(project):
    project.copy("candidates/product")
    project.write(
        "../site/sitecustomize.py",
        """
        import sys, threading, time
        if "pytest_kernelpro.worker.forking" in sys.orig_argv:
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        """,
    )
    project.env["PYTHONPATH"] = os.pathsep.join([str(project.root.parent / "site"), project.env.get("PYTHONPATH", ".")])

    outcome = project.judge("kernel.py", "import sys\ndef product(a, b):\n    raise ValueError(sys.orig_argv[3])\n")

    assert "ValueError: pytest_kernelpro.worker," in outcome.test["candidates"][0]["reason"], outcome.output
    assert "as new processes, since a library has started a thread" in outcome.output


def test_a_call_is_not_timed_while_the_parent_imports(project):
    done = project.root.parent / "imported"
    project.copy("candidates/product").write(
        "../site/sitecustomize.py",
        f"""
        import pathlib, sys, time
        if "pytest_kernelpro.worker.forking" in sys.orig_argv:
            time.sleep(8)
            pathlib.Path("{done}").touch()
        """,
    )
    project.write("conftest.py", f"import os\ndef pytest_runtest_teardown(): assert os.path.exists('{done}')")
    project.env["PYTHONPATH"] = os.pathsep.join([str(project.root.parent / "site"), project.env.get("PYTHONPATH", ".")])

    outcome = project.judge("kernel.py", "def product(a, b): raise ValueError\n")

    assert outcome.test["passed"] and outcome.test["profiles"], outcome.output


def test_a_patch_of_the_same_size_in_the_same_second_is_not_mistaken_for_cached_bytecode(tmp_path):
    from pytest_kernelpro.worker.tree import write_into

    seconds = []
    for text in (b"x = 1", b"x = 2", b"x = 3"):
        write_into(tmp_path, "kernel.py", text)
        seconds.append(int((tmp_path / "kernel.py").stat().st_mtime))

    assert len(set(seconds)) == 3


def test_a_fork_keeps_inductors_headers_in_its_own_cache(monkeypatch, tmp_path):
    from torch._inductor import codecache

    from pytest_kernelpro.worker import inductor_adapter

    for name in [name for name in vars(codecache) if name.startswith("_HEADER")]:
        monkeypatch.setattr(codecache, name, getattr(codecache, name))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    names = set(vars(codecache))

    inductor_adapter.move_precompiled_headers()

    folders = [value for value in vars(codecache).values() if "precompiled_headers" in str(value)[:300]]
    assert set(vars(codecache)) == names and all(folder.startswith(str(tmp_path)) for folder in folders)
