"""The JSON files from which a suite or an ablation resumes."""

import json
from pathlib import Path
from typing import TypeVar

from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.storage import write_atomically

T = TypeVar("T")
FORMAT = 1


def save(path: Path, value: object) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **vars(value)}, default=vars, indent=1) + "\n")


def load(kind: type[T], path: Path) -> T:
    try:
        document = json.loads(path.read_bytes())
        if document.pop("format") > FORMAT:
            raise ConfigError(f"{path} has a newer format than this release reads. Upgrade pytest-kernelpro")
        return from_json(kind, document)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(f"{path} is damaged ({error!r}); delete its folder to run that again") from None
