"""How much of the host's memory a worker takes, and how much there is to take."""

import contextlib
import mmap
import os
import re
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usual_limit() -> float:
    """Most of what is free. The system's own killer comes later, and in a container it may end pytest too."""
    free = [float("inf")]
    with contextlib.suppress(OSError, IndexError):
        free.append(int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) << 10)
    with contextlib.suppress(OSError, IndexError, ValueError):  # "max" where the container has no limit
        used = int(re.findall(r"^anon (\d+)", (_CGROUP / "memory.stat").read_text(), re.MULTILINE)[0])
        free.append(int((_CGROUP / "memory.max").read_text()) - used)
    return 0.9 * min(free)


def largest_in_group(group: int) -> int:
    """The bytes, mapped files aside, of the group's largest process. A sum would count a fork's pages twice."""
    largest = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(process.name)) == group:
                _, resident, mapped, *_ = map(int, (process / "statm").read_text().split())
                largest = max(largest, (resident - mapped) * mmap.PAGESIZE)
    return largest
