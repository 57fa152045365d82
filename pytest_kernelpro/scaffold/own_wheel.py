"""This installation packed as a wheel, so that CI runs the very code that recorded the baselines."""

import base64
import hashlib
import importlib.metadata
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from pytest_kernelpro import __version__
from pytest_kernelpro.diagnose.rulebook import built_in_folder
from pytest_kernelpro.errors import ConfigError

NAME = f"pytest_kernelpro-{__version__}-py3-none-any.whl"
_INFO = f"pytest_kernelpro-{__version__}.dist-info"
_WHEEL = b"Wheel-Version: 1.0\nGenerator: kernelpro\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def _files(folder: Path, place: str) -> Iterator[tuple[str, bytes]]:
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if path.is_file() and not any(part.startswith(".") or part == "__pycache__" for part in parts):
            yield "/".join((place, *parts)), path.read_bytes()


def _metadata(name: str) -> bytes:
    installed = importlib.metadata.distributions(name="pytest-kernelpro")
    text = next((each.read_text(name) for each in installed if each.version == __version__), None)
    if text is None:
        raise ConfigError(f"pytest-kernelpro {__version__} is not installed, so it cannot be packed; give --package")
    return text.encode()


def pack() -> bytes:
    """The same bytes each time. It needs no build tool and no network."""
    files = dict(_files(Path(__file__).parents[1], "pytest_kernelpro"))
    files |= _files(built_in_folder(), "pytest_kernelpro/rules")
    files = dict(sorted(files.items()))
    files |= {f"{_INFO}/{name}": _metadata(name) for name in ("METADATA", "entry_points.txt")}
    files[f"{_INFO}/WHEEL"] = _WHEEL
    rows = [
        f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}\n"
        for name, data in files.items()
    ]
    files[f"{_INFO}/RECORD"] = "".join([*rows, f"{_INFO}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()
