"""A real worker whose kernel writes each call's first value to a file, and gives its input plus one."""

import contextlib

from pytest_kernelpro.worker.client import Job, Worker


def noting_worker(project, calls, end=""):
    source = f"""
        def note(x):
            with open({str(calls)!r}, "a") as file:
                print(int(x[0]), end={end!r}, file=file)
            return x + 1

        def test_note(kernelpro):
            kernelpro(note, __import__("torch").zeros(2))
    """
    root = project.write("test_note.py", source).root
    (scratch := calls.with_name("scratch")).mkdir()
    job = Job(root, "test_note.py::test_note", None, root, {"call": 0}, {}, (), scratch, "process", 60)
    return contextlib.closing(Worker(job, "original").load({}))
