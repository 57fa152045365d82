"""Hardware counters for several versions of one kernel, from one run of ncu."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.check.diagnosis import launches_to_count
from pytest_kernelpro.diagnose.rulebook import Rulebook
from pytest_kernelpro.measure.counters import columns_for
from pytest_kernelpro.measure.launch_class import with_counters
from pytest_kernelpro.measure.ncu_output import CountedLaunch
from pytest_kernelpro.model import Location
from pytest_kernelpro.optimise.observation import Observation
from pytest_kernelpro.targets.nvidia import sass
from pytest_kernelpro.worker import sandbox
from pytest_kernelpro.worker.client import Job
from pytest_kernelpro.worker.recount import WantedCall, count_calls
from pytest_kernelpro.worker.tree import copy_project, write_into

# The text of each of its files, and what a worker saw of it.
Version = tuple[Mapping[str, str], Observation]


def count_versions(
    job: Job, rules: Rulebook, versions: Sequence[Version], timeout_s: float, device: torch.device
) -> list[Observation | str]:
    """Each with its counters, or why it has none. Raises NotChecked if ncu gave nothing at all."""
    with tempfile.TemporaryDirectory(prefix="counted-", dir=job.scratch) as name:
        folder, cache = Path(name), job.cache_folder("candidates")
        trees, wanted = {}, []
        for number, (files, seen) in enumerate(versions):
            trees[str(number)] = tree = folder / str(number) / job.root.name
            copy_project(job.root, tree, job.leave_out)
            for file, text in files.items():
                write_into(tree, file, text.encode(errors="surrogateescape"))
            symbols = tuple(launch.symbol for launch in launches_to_count(seen.profile))
            wanted.append(WantedCall(job.test_id, job.subject, symbols, str(number)))
        answers = count_calls(
            wanted,
            job.root,
            timeout_s,
            ini_file=job.ini_file,
            cwd=job.cwd,
            versions=trees,
            scratch=folder,
            env=sandbox.environment(folder, cache, [job.cache_folder("original")]),
            prefix=sandbox.prefix(job.isolation, [folder, cache]),
            columns=columns_for(rules.metrics_used),
            device=device,
        )
        return [
            answer if isinstance(answer, str) else _with_counters(version, answer, Project(tree))
            for version, answer, tree in zip(versions, answers, trees.values(), strict=True)
        ]


def _with_counters(version: Version, launches: Sequence[CountedLaunch], project: Project) -> Observation:
    files, seen = version
    # A listing's paths are those of the worker that compiled it, whose files have changed since.
    by_name = {Path(file).name: str(project.root / file) for file in files}

    def localise(_: str, place: Location | None) -> Location | None:
        return place and project.localise(place, by_name.get(Path(place.path).name, ""))

    builds = {symbol: [sass.from_entry(text, symbol)] for symbol, text in seen.listings.items()}
    return dataclasses.replace(seen, profile=with_counters(seen.profile, launches, builds, localise))
