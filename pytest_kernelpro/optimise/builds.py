"""A patch that builds native code must work where there is no compiler, and build once where there is one."""

import contextlib
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pytest_kernelpro.errors import WorkerError, Wrong
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.patch import read_source, split_lines
from pytest_kernelpro.verify.runner import Request
from pytest_kernelpro.worker.client import Worker
from pytest_kernelpro.worker.tree import copy_project, write_into

_MAY_BUILD = re.compile(
    r"subprocess|cpp_extension|load_inline|cffi|setuptools|distutils|nvcc|ctypes|load_library|\b(system|popen)\("
)
# A compiler that is started by its full path still finds its assembler, linker or host compiler on the PATH.
_COMPILER = re.compile(r"(.*-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|nvcc|nvc\+\+|icx|icpx|as|ld)(-[\d.]+|\.\w+)?")
# Any use that writes no file only asks for a version or a flag.
_COUNTING = '#!/bin/sh\ncase " $* " in *" -o"*) echo >> {log};; esac\nexec {program} "$@"\n'


def check_builds(harness: Harness, files: Mapping[str, str]) -> tuple[str, ...]:
    """Raises Wrong. Gives what could not be checked, for the list of what was left out."""
    if not any(_may_build(harness.root / name, text) for name, text in files.items()):
        return ()
    harness.set_up()
    notes = []
    probes: dict[Callable[[Harness, Mapping[str, str]], str], str] = {
        _fault_with_no_compiler: "It was not shown to work with no compiler",
        _fault_in_a_second_process: "It was not shown to keep its build for the next process",
    }
    for probe, doubt in probes.items():
        if fault := probe(harness, files):
            if not probe(harness, {}):
                raise Wrong(fault)
            notes.append(f"{doubt}, as the original fails that check too.")
    return tuple(notes)


def _may_build(path: Path, text: str) -> bool:
    """So that other patches do not pay for three more processes."""
    if path.suffix != ".py":
        return not path.exists()
    before = set(split_lines(read_source(path))) if path.exists() else set()
    return any(_MAY_BUILD.search(line) for line in split_lines(text) if line not in before)


def _fault_with_no_compiler(harness: Harness, files: Mapping[str, str]) -> str:
    with _on_a_new_machine(harness, files, has_compilers=False) as (worker, _):
        try:
            harness.judge.screen(worker)
        except (WorkerError, Wrong) as error:
            return f"with no compiler it must fall back to the original code, but: {error}"
    return ""


def _fault_in_a_second_process(harness: Harness, files: Mapping[str, str]) -> str:
    with _on_a_new_machine(harness, files, has_compilers=True) as (worker, machine):
        try:
            worker.run(harness.hidden.base, Request())
            worker.discard_process()
            shutil.rmtree(machine / "project")
            copy_project(worker.tree, machine / "project", ())  # with what was built beside the sources
            (machine / "builds").unlink(missing_ok=True)
            worker.run(harness.hidden.base, Request())
        except WorkerError as error:
            return f"with an empty cache, or the one that it has left, it {error}"
        if (machine / "builds").exists():
            return "it runs the compiler again in each process; keep the build under a name that hashes its source"
    return ""


@contextlib.contextmanager
def _on_a_new_machine(
    harness: Harness, files: Mapping[str, str], *, has_compilers: bool
) -> Iterator[tuple[Worker, Path]]:
    """A worker whose caches start empty and outlive its process, and the folder that holds them."""
    job = harness.job
    # It is the worker's cache folder too, since that is where the sandbox lets it write.
    prefix = job.cache_folder("builds-").name
    with tempfile.TemporaryDirectory(prefix=prefix, dir=job.scratch, ignore_cleanup_errors=True) as name:
        machine = Path(name)
        copy_project(job.root, machine / "project", job.leave_out)
        for file, text in files.items():
            write_into(machine / "project", file, text.encode(errors="surrogateescape"))
        env = _empty_caches(machine) | _programs(machine, has_compilers=has_compilers)
        worker = harness.worker(f"builds-{machine.name.removeprefix(prefix)}", source=machine / "project", env=env)
        try:
            yield worker, machine
        finally:
            harness.release(worker)


def _empty_caches(machine: Path) -> dict[str, str]:
    folders = {"HOME": "home", "XDG_CACHE_HOME": "home/.cache", "TMPDIR": "tmp", "TORCH_EXTENSIONS_DIR": "extensions"}
    for folder in folders.values():
        (machine / folder).mkdir()
    for entry in _entries(Path.home()):
        if entry.name != ".cache":
            (machine / "home" / entry.name).symlink_to(entry)
    return {variable: str(machine / folder) for variable, folder in folders.items()}


def _programs(machine: Path, *, has_compilers: bool) -> dict[str, str]:
    """A PATH with all the usual programs, on which each compiler is either missing or counted."""
    folder = machine / "bin"
    folder.mkdir()
    programs = {entry.name: entry for each in reversed(os.get_exec_path()) for entry in _entries(Path(each).absolute())}
    chosen = {name: shutil.which(os.environ[name]) for name in ("CC", "CXX") if name in os.environ}
    programs |= {Path(path).name: Path(path) for path in chosen.values() if path}
    for name, program in programs.items():
        if not _COMPILER.fullmatch(name):
            (folder / name).symlink_to(program)
        elif has_compilers:
            log = shlex.quote(str(machine / "builds"))
            (folder / name).write_text(_COUNTING.format(log=log, program=shlex.quote(str(program))))
            (folder / name).chmod(0o755)
    env = {"PATH": str(folder)} | {name: str(folder / Path(path).name) for name, path in chosen.items() if path}
    if not has_compilers:
        return env | {"CUDA_HOME": str(machine / "no-cuda")}
    # PyTorch would take the folder of the counting nvcc for the toolkit's.
    nvcc = programs.get("nvcc") if not {"CUDA_HOME", "CUDA_PATH"} & os.environ.keys() else None
    return env | ({"CUDA_HOME": str(nvcc.parents[1])} if nvcc else {})


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []
