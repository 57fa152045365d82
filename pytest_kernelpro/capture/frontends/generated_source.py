"""From the Triton code that another compiler wrote, back to the user's."""

import re
from pathlib import Path

from pytest_kernelpro.model import Location

# Helion writes one above each statement.
_ORIGIN = re.compile(r"^\s*# src\[([^:\]]+):(\d+)\]", re.MULTILINE)
# By the name of a generated file, which is a digest of it: its text, and the user's file.
_files: dict[str, tuple[str, str]] = {}


def register(generated: str, source: str) -> None:
    """Reads it now, since a test may remove its compiler's cache before its kernels are inspected."""
    name = Path(generated).name
    _files[name] = _files[name][0] if name in _files else Path(generated).read_text(), source


def users_file(path: str) -> str:
    return _files[name][1] if (name := Path(path).name) in _files else path


def users_line(location: Location | None) -> Location | None:
    if location is None or Path(location.path).name not in _files:
        return location
    generated, source = _files[Path(location.path).name]
    above = "\n".join(generated.split("\n")[: location.line])
    lines = [int(line) for name, line in _ORIGIN.findall(above) if name == Path(source).name]
    return Location(source, lines[-1]) if lines else location
