"""Moving compiled Triton kernels from one machine's cache to another's."""

import json
from pathlib import Path

# By entry, then by file.
Compiled = dict[str, dict[str, bytes]]
_MAX_BYTES = 64 << 20
_INDEX = "__grp__"


def collect(cache: Path) -> Compiled:
    """Kernels only: the launchers beside them are built for this machine's CPU. A candidate wrote here, so no links."""
    compiled: Compiled = {}
    size = 0
    for entry in {index.parent for index in cache.glob(f"*/{_INDEX}*")}:
        files = [file for file in entry.iterdir() if file.is_file() and file.resolve() == file]
        if (size := size + sum(file.stat().st_size for file in files)) <= _MAX_BYTES:
            compiled[entry.name] = {file.name: file.read_bytes() for file in files}
    return compiled


def plant(compiled: Compiled, cache: Path) -> None:
    """An entry is named by a hash of the source, the options and the compiler, so one that does not fit is not used."""
    for name, files in compiled.items():
        entry = cache / name
        if entry.exists() or entry.resolve() != entry:
            continue
        entry.mkdir(parents=True)
        # The index comes last, and lists the others by their full paths.
        index = json.dumps({"child_paths": {file: str(entry / file) for file in files if not file.startswith(_INDEX)}})
        for file in sorted(files, key=lambda file: file.startswith(_INDEX)):
            (entry / file).write_bytes(index.encode() if file.startswith(_INDEX) else files[file])
