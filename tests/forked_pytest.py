"""`python -m pytest` in a fork of a process that has imported PyTorch, which saves each run three seconds."""

import atexit
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch"])


def _as_a_new_python(arguments, cwd, env, log):
    import pytest
    import torch

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
    sys.path[:] = [str(cwd), *(entry for entry in sys.path if entry not in ("", str(Path(__file__).parent)))]
    sys.argv = ["pytest", *arguments]
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    status = pytest.main(arguments)
    atexit._run_exitfuncs()
    sys.exit(int(status))


def run(arguments, cwd, env, timeout):
    """The exit status, and all that it printed."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        process = FORKS.Process(target=_as_a_new_python, args=(arguments, cwd, env, log.name))
        process.start()
        try:
            process.join(timeout)
        finally:
            process.kill()
            process.join()
        return process.exitcode, log.read()
