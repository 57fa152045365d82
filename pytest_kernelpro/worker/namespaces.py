"""Moving a running process into a sandbox. Bubblewrap builds it, but can only start new programs there."""

import ctypes
import fcntl
import itertools
import json
import os
import subprocess
from collections.abc import Sequence

_GET_OWNER = 0xB701  # NS_GET_USERNS
_DROP_FROM_BOUNDING_SET, _NO_NEW_PRIVILEGES = 24, 38
_CAPABILITIES_VERSION = 0x20080522
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _prctl(option: int, value: int) -> int:
    return int(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def enter(bubblewrap: Sequence[str]) -> "subprocess.Popen[bytes]":
    """From now on this process's children are as confined as a program of that command. It must have one thread.

    The sandbox lasts as long as the process that is returned. Raises OSError if it cannot be entered.
    """
    reading, writing = os.pipe()
    keeper = subprocess.Popen(
        [*bubblewrap, "--info-fd", str(writing), "cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=[writing],
        bufsize=0,
    )
    os.close(writing)
    assert keeper.stdin and keeper.stdout
    keeper.stdin.write(b".")
    if not keeper.stdout.read(1):  # the echo comes once the sandbox is complete
        raise OSError("bwrap failed")
    with os.fdopen(reading, "rb") as info:
        _join(json.load(info)["child-pid"])
    _drop_privileges()
    return keeper


def _join(pid: int) -> None:
    kinds = ("mnt", "net", "pid", "user")
    spaces = [(kind, os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)) for kind in kinds]
    # For a user who is not root, bubblewrap nests two user namespaces, and only the outer one admits to the others.
    spaces.insert(0, ("user", fcntl.ioctl(spaces[0][1], _GET_OWNER)))
    current = {kind: os.stat(f"/proc/self/ns/{kind}").st_ino for kind in kinds}  # noqa: PTH116
    root = os.stat(f"/proc/{pid}/root")  # noqa: PTH116
    for kind, descriptor in spaces:
        if (wanted := os.fstat(descriptor).st_ino) != current[kind]:
            _checked(_libc.setns(descriptor, 0))
            current[kind] = wanted
        os.close(descriptor)
    if not os.path.samestat(root, os.stat("/")) or not os.statvfs("/").f_flag & os.ST_RDONLY:  # noqa: PTH116
        raise OSError("the sandbox has another root")


def _drop_privileges() -> None:
    _checked(_prctl(_NO_NEW_PRIVILEGES, 1))
    for capability in itertools.count():
        if _prctl(_DROP_FROM_BOUNDING_SET, capability):  # past the last one
            break
    _checked(_libc.capset((ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()))
