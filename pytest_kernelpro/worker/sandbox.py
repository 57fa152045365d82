"""What a worker may see and do."""

import functools
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from pytest_kernelpro import tools
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.keys import SECRET_NAME, SIGNS_VARIABLE, TRUSTED_CACHES_VARIABLE, WORKER_VARIABLE
from pytest_kernelpro.worker.heap import KEEP_FREED_MEMORY

_SECRET_IN_URL = re.compile(r"://[^/\s]*@")
_SECRET_FOLDERS = (".ssh", ".aws", ".config/gcloud", ".config/gh", ".config/anthropic", ".docker", ".kube")
DESCRIPTIONS = {
    "bubblewrap": "bubblewrap: no network, no keys or tokens, and writes only to its scratch folder",
    "process": "a separate process with no keys or tokens in its environment; it could reach the network and files",
}


def triton_cache(cache: Path) -> Path:
    return cache / "triton"


def _users_triton_cache() -> Path:
    home = os.environ.get("TRITON_HOME") or Path.home()
    return Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache")).absolute()


def common_environment() -> dict[str, str]:
    """All but the folders, of which each worker has its own."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not SECRET_NAME.search(name) and not _SECRET_IN_URL.search(value)
    }
    kept.pop("PYTEST_CURRENT_TEST", None)
    if "PYTHONPATH" in kept:
        kept["PYTHONPATH"] = os.pathsep.join(
            str(Path(entry).resolve()) for entry in kept["PYTHONPATH"].split(os.pathsep)
        )
    # Inductor's pool of compilers takes longer to start than one kernel takes to compile.
    fixed = {WORKER_VARIABLE: "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTHONHASHSEED": "0"}
    return kept | fixed | KEEP_FREED_MEMORY


def environment(scratch: Path, cache: Path, trusted: Sequence[Path] = ()) -> dict[str, str]:
    """Kernels that Triton has compiled for pytest itself, or into the `trusted` caches, are not compiled again."""
    folders = {
        "TMPDIR": scratch / "tmp",
        SIGNS_VARIABLE: scratch / "signs",
        "TORCH_EXTENSIONS_DIR": scratch / "extensions",
        "TRITON_CACHE_DIR": triton_cache(cache),
        "TORCHINDUCTOR_CACHE_DIR": cache / "inductor",
        "CUDA_CACHE_PATH": cache / "cuda",
        "CUPY_CACHE_DIR": cache / "cupy",
        "KERNELPRO_CACHE": cache / "kernelpro",
    }
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    layers = {
        "TRITON_CACHE_AUTOTUNING": "1",  # or each candidate would tune the test's other kernels again
        "TRITON_CACHE_MANAGER": "pytest_kernelpro.worker._layered_cache:LayeredCache",
        TRUSTED_CACHES_VARIABLE: os.pathsep.join(map(str, (_users_triton_cache(), *map(triton_cache, trusted)))),
    }
    return layers | common_environment() | {name: str(folder) for name, folder in folders.items()}


def _bubblewrap(writable: Sequence[Path]) -> list[str]:
    command = [str(tools.find("bwrap")), "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    command += ["--unshare-net", "--unshare-pid", "--die-with-parent", "--cap-drop", "ALL"]
    for device in (*Path("/dev").glob("nvidia*"), *Path("/dev").glob("dxg")):
        command += ["--dev-bind", str(device), str(device)]
    for folder in (Path.home() / name for name in _SECRET_FOLDERS):
        command += ["--tmpfs", str(folder.resolve())] if folder.is_dir() else []
    for folder in writable:
        command += ["--bind", str(folder), str(folder)]
    return command


@functools.cache
def _bubblewrap_problem() -> str:
    if not tools.find("bwrap"):
        return "bwrap is not installed"
    try:
        done = subprocess.run([*_bubblewrap([]), "true"], capture_output=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"bwrap could not be run: {error}"
    return done.stderr.strip() or "bwrap failed" if done.returncode else ""


def choose(setting: str) -> str:
    """The isolation that will be in force."""
    if setting == "process":
        return setting
    if setting == "bubblewrap" and _bubblewrap_problem():
        raise NotChecked(f'isolation = "bubblewrap", but {_bubblewrap_problem()}')
    return "process" if _bubblewrap_problem() else "bubblewrap"


def prefix(isolation: str, writable: Sequence[Path]) -> list[str]:
    return _bubblewrap(writable) if isolation == "bubblewrap" else []
