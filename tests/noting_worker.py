"""A real worker whose kernel notes something of each call in a file, and gives its input plus one."""

import contextlib

from pytest_kernelpro.worker.client import Job, Worker


def noting_worker(project, calls, end="", noted="int(x[0])"):
    source = f"""
        from resource import RUSAGE_SELF, getrusage

        def note(x):
            before = getrusage(RUSAGE_SELF).ru_minflt
            result = x + 1
            page_faults = getrusage(RUSAGE_SELF).ru_minflt - before
            with open({str(calls)!r}, "a") as file:
                print({noted}, end={end!r}, file=file)
            return result

        def test_note(kernelpro):
            kernelpro(note, __import__("torch").zeros(2))
    """
    root = project.write("test_note.py", source).root
    (scratch := calls.with_name("scratch")).mkdir()
    job = Job(root, "test_note.py::test_note", None, root, {"call": 0}, {}, (), scratch, "process", 60)
    return contextlib.closing(Worker(job, "original").load({}))
