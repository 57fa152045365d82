"""What a run that wrote prompts knew of its kernel, kept so that a machine with no GPU can go on from it."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.patch import read_source
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.search.tree import Evaluation
from pytest_kernelpro.storage import write_atomically

FORMAT = 1
SUFFIX = ".task.json"


@dataclass(frozen=True)
class StoredTask:
    test_id: str
    # What the names of its journal and its prompts begin with.
    stem: str
    problem: Problem
    original: Evaluation
    feedback: str
    search: str
    timeout_s: float
    # The project's own command-line options, as JSON.
    options: str = ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.replace("\r\n", "\n").encode(errors="replace")).hexdigest()


def save(path: Path, task: StoredTask) -> None:
    problem = dataclasses.replace(
        task.problem,
        root=Path(),
        sources={name: _digest(text) for name, text in task.problem.sources.items()},
        profile=dataclasses.replace(task.problem.profile, samples_us=(), timeline=(), launches=()),
        sites=(),
        outline=None,
        findings=(),
    )
    document = {"format": FORMAT, **dataclasses.asdict(dataclasses.replace(task, problem=problem))}
    write_atomically(path, json.dumps(document, default=str) + "\n")


def load(path: Path) -> StoredTask:
    """Its problem has digests for sources, until `in_project`."""
    try:
        document = json.loads(path.read_bytes())
        if document["format"] > FORMAT:
            raise ConfigError(f"{path}: format {document['format']} is newer than this release reads; upgrade it")
        return from_json(StoredTask, document)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read ({error!r}); `kernelpro ask` writes it again") from None


def in_project(task: StoredTask, root: Path) -> StoredTask | str:
    """With the sources that lie under `root`, or else why those are not the task's."""
    sources = {name: read_source(root / name) for name in task.problem.sources if (root / name).is_file()}
    for name, digest in task.problem.sources.items():
        if name not in sources or _digest(sources[name]) != digest:
            return f"{name} has changed since the prompts for {task.problem.name} were written; ask again"
    return dataclasses.replace(task, problem=dataclasses.replace(task.problem, root=root, sources=sources))
