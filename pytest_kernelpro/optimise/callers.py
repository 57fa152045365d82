"""Which tests a patch to a function concerns: by what this run has seen, and by what the baselines record."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_kernelpro.capture.call import identity_of
from pytest_kernelpro.check.gating import Check
from pytest_kernelpro.check.kernel_call import KernelCall
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.gate import baseline
from pytest_kernelpro.keys import without_parameters
from pytest_kernelpro.optimise.call_words import arguments_in_words
from pytest_kernelpro.worker.tree import project_folders

_OWN = ("triton", "cuda", "cpu")


@dataclass(frozen=True)
class Usage:
    """What one test function has run, in any of its cases: names of functions and kernels, and their files."""

    names: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    # Its profiled calls, for prompts: the function, the arguments in words, and the microseconds.
    calls: tuple[tuple[str, str, float], ...] = ()

    @classmethod
    def of(cls, check: Check) -> "Usage":
        watch, project = check.watch, check.watch.environment.project
        names = {*watch.times_called, *(call.name for call in check.calls)}
        names |= {kernel.name for kernel in check.inspection.kernels if kernel.origin in _OWN}
        paths: list[str | Path] = [sighting.file for sighting in watch.recorder.sightings if sighting.file]
        paths += [record.code.co_filename for record in watch.calls if record.code]
        paths += map(watch.find_file, watch.settings.sources)
        calls = [(function_of(check, r), arguments_in_words(r), r.profile.median_us) for r in watch.calls if r.profile]
        return cls(tuple(names), tuple(set(filter(None, map(project.relative, paths)))), tuple(calls))

    def __or__(self, other: "Usage") -> "Usage":
        return Usage(tuple({*self.names, *other.names}), tuple({*self.files, *other.files}), self.calls + other.calls)


def recorded_usage(root: Path) -> Iterator[tuple[str, Usage]]:
    """Baselines name the tests that another shard runs, or that this run has left out."""
    for folder, files in project_folders(root):
        for name in files if folder.name == baseline.FOLDER else ():
            test_file = folder.parent / f"{Path(name).stem}.py"
            if baseline.path_for(test_file) != folder / name or not test_file.is_file():
                continue
            with contextlib.suppress(ConfigError):  # the run of its own tests reports it
                for test, entries in baseline.load(folder / name).items():
                    test_id = without_parameters(f"{test_file.relative_to(root).as_posix()}::{test}")
                    for entry in entries.values():
                        kernels = (kernel for kernel, recorded in entry.kernels.items() if recorded.origin in _OWN)
                        yield test_id, Usage((*entry.calls, *kernels))


def function_of(check: Check, record: KernelCall) -> str:
    """Calls with the same one are searched together."""
    project = check.watch.environment.project
    if record.is_launch:
        return f"{project.relative(record.sites[0].kernel_file) or ''}::{record.name}"
    # One that is not the project's own only leads to the code that the marker names.
    is_own = record.code is not None and project.role(record.code.co_filename) == "project"
    return " ".join([identity_of(record.call.function, project), *(() if is_own else check.watch.settings.sources)])


@dataclass(frozen=True)
class Callers:
    """Each id is a test function's, and stands for all its cases, whether or not this run has selected them."""

    tests: tuple[str, ...]
    usage: tuple[tuple[str, Usage], ...] = ()

    @classmethod
    def of(cls, check: Check, record: KernelCall, usage: Iterable[tuple[str, Usage]]) -> "Callers":
        names, usage = {record.name, *record.kernel_names} - {"<lambda>"}, tuple(usage)
        tests = {test for test, used in usage if names.intersection(used.names)}
        return cls(tuple(sorted({without_parameters(check.test_id), *tests})), usage)

    def reaching(self, files: Collection[str]) -> tuple[str, ...]:
        """These, and the tests of other functions in the files that a patch changes."""
        neighbours = {test for test, used in self.usage if any(name in files for name in used.files)}
        return tuple(sorted({*self.tests, *neighbours}))

    def __contains__(self, test_id: str) -> bool:
        return test_id in self.tests or without_parameters(test_id) in self.tests
