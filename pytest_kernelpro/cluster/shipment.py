"""All that a node needs to screen one kernel's candidates. No disk is shared, so the project itself travels."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.storage import scratch_folder
from pytest_kernelpro.worker.tree import copy_project

MAX_PROJECT_BYTES = 256 << 20


@dataclass(frozen=True)
class PackedProject:
    name: str
    # By path from the root: a file's content and mode, and where a link points.
    files: dict[str, tuple[bytes, int]]
    links: dict[str, str]
    # The folders that its modules were imported from, as through an editable install.
    import_roots: tuple[str, ...]

    @classmethod
    def of(cls, root: Path, leave_out: Sequence[Path]) -> "PackedProject":
        """What a worker's copy holds, and so no secrets, environments or history."""
        files, links, size = {}, {}, 0
        with scratch_folder() as scratch:
            copy_project(root, tree := scratch / "project", leave_out)
            for path in tree.rglob("*"):
                name = path.relative_to(tree)
                if (root / name).is_symlink():
                    target = path.readlink()
                    links[str(name)] = (
                        os.path.relpath(target, path.parent) if target.is_relative_to(tree) else str(target)
                    )
                elif path.is_file():
                    if (size := size + path.stat().st_size) > MAX_PROJECT_BYTES:
                        raise NotChecked(f"{root} holds over {MAX_PROJECT_BYTES >> 20} MiB, too much to send to Ray")
                    files[str(name)] = path.read_bytes(), path.stat().st_mode
        return cls(root.name, files, links, _import_roots(root, files))

    def unpack(self, parent: Path) -> Path:
        root = parent / self.name
        for name in (*self.files, *self.links):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
        for name, (content, mode) in self.files.items():
            (root / name).write_bytes(content)
            (root / name).chmod(mode)
        for name, target in self.links.items():
            (root / name).symlink_to(target)
        return root


def _import_roots(root: Path, files: dict[str, Any]) -> tuple[str, ...]:
    folders = [Path(entry).resolve() for entry in sys.path]
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(f"/{name}/__init__.py"):
            folders.append(Path(file).resolve().parents[1])
    inside = dict.fromkeys(folder.relative_to(root) for folder in folders if folder.is_relative_to(root))
    return tuple(str(folder) for folder in inside if any(Path(name).is_relative_to(folder) for name in files))


@dataclass(frozen=True)
class Shipment:
    version: str
    project: PackedProject
    test_id: str
    # From the root.
    ini_file: str | None
    cwd: str
    environment: dict[str, str]
    subject: dict[str, Any]
    sources: tuple[str, ...]
    # As torch.save writes them. Empty for inputs so large that each node makes its own, by running the test.
    inputs: bytes
    device_name: str
    on_gpu: bool
    threads: int
    # The architecture that CPU nodes compile Triton kernels for, if there are any.
    compile_for: str | None
    diagnose: bool
    isolation: str
    timeout_s: float
