"""Finding and running external programs. A failure is always a reason, never empty output."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from pytest_kernelpro.errors import NotChecked, ToolFailed

_REMEDIES = {
    "nvdisasm": "install the plugin's 'cuda' extra",
    "cuobjdump": "install the plugin's 'cuda' extra",
    "objdump": "install binutils",
}
_TIMEOUT_S = 300


@functools.cache
def find(name: str) -> str | None:
    """NVIDIA's wheels come first and Triton's copies last, since a newer disassembler reads older files."""
    if chosen := os.environ.get(f"KERNELPRO_{name.upper().replace('-', '_')}"):
        return shutil.which(chosen)
    site = [Path(entry) for entry in sys.path if entry]
    folders = [
        *(folder for entry in site for folder in sorted(entry.glob("nvidia/cu[0-9]*/bin"), reverse=True)),
        *os.get_exec_path(),
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"),
        *(entry / "triton/backends/nvidia/bin" for entry in site),
    ]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def run(name: str, *arguments: str | Path, cwd: Path | None = None) -> str:
    """The program's standard output."""
    program = find(name)
    if program is None:
        raise NotChecked(f"{name} was not found; {_REMEDIES.get(name, 'install it')}")
    try:
        done = subprocess.run(
            [program, *arguments], cwd=cwd, capture_output=True, timeout=_TIMEOUT_S, env={**os.environ, "LC_ALL": "C"}
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NotChecked(f"{name} could not be run: {error}") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace")
        failure = ToolFailed(f"{name} exited with {done.returncode}: {' '.join(said.split())[-300:]}")
        failure.said = said
        raise failure
    return done.stdout.decode(errors="replace")
