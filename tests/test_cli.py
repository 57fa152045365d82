"""The `kernelpro` command in a pipe and in a bare locale."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-c", "import sys, pytest_kernelpro.cli as c; sys.exit(c.main())", "rules", "--markdown"]


def test_a_reader_that_has_left_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as pipe:
        done = subprocess.run(COMMAND, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_an_ascii_terminal_gets_escapes():
    done = subprocess.run(COMMAND, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and rb"\xb5s" in done.stdout
