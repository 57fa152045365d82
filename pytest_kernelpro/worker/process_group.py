"""What the processes in a worker's group take: the host's memory, and a GPU."""

import contextlib
import mmap
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_GPU_FILES = ("/dev/nvidia", "/dev/dxg")


def _members(groups: Collection[int]) -> Iterator[Path]:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(process.name)) in groups:
                yield process


def gpu_users(groups: Collection[int]) -> Iterator[int]:
    """Those that have opened the driver. Compilers never do, and Python only some time before its first kernel."""
    for process in _members(groups):
        try:
            uses_gpu = any(str(file.readlink()).startswith(_GPU_FILES) for file in (process / "fd").iterdir())
        except FileNotFoundError:  # it closed a file meanwhile, and is looked at again soon
            continue
        except OSError:
            uses_gpu = True
        if uses_gpu:
            yield int(process.name)


def usual_memory_limit() -> float:
    """Most of what is free. The system's own killer comes later, and in a container it may end pytest too."""
    free = [float("inf")]
    with contextlib.suppress(OSError, IndexError):
        free.append(int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) << 10)
    with contextlib.suppress(OSError, IndexError, ValueError):  # "max" where the container has no limit
        used = int(re.findall(r"^anon (\d+)", (_CGROUP / "memory.stat").read_text(), re.MULTILINE)[0])
        free.append(int((_CGROUP / "memory.max").read_text()) - used)
    return 0.9 * min(free)


def largest_bytes(group: int) -> int:
    """The bytes, mapped files aside, of the group's largest process. A sum would count a fork's pages twice."""
    largest = 0
    for process in _members([group]):
        with contextlib.suppress(OSError, ValueError):
            _, resident, mapped, *_ = map(int, (process / "statm").read_text().split())
            largest = max(largest, (resident - mapped) * mmap.PAGESIZE)
    return largest
