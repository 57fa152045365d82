"""Writing files so that a kill, a full disk or a second run never leaves half of one."""

import fcntl
import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_IN_USE = "scratch.lock"
_DRAFT = ".kernelpro-draft-"


def write_atomically(path: Path, text: str | bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned_drafts(path.parent)
        with _draft_in(path.parent) as draft:
            draft.write_bytes(text if isinstance(text, bytes) else text.encode(errors="surrogateescape"))
            draft.replace(path)
    except OSError as error:  # a failed write names no file
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    """It is locked while in use, so that another run can tell it from a killed run's."""
    while True:
        draft = folder / f"{_DRAFT}{uuid.uuid4().hex}"
        try:
            with draft.open("xb") as lock:
                with suppress(OSError):  # where files cannot be locked, no draft is taken for abandoned either
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if draft.exists():  # or it was, just before the lock
                    yield draft
                    return
        finally:
            draft.unlink(missing_ok=True)


def remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(f"{_DRAFT}*"):
        with suppress(OSError), draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()


def remove_drafts(path: Path) -> None:
    """Also those of release 0.1.0, which are named after the file. Only for the holder of the folder's lock."""
    remove_abandoned_drafts(path.parent)
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 32}"):
        draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold an exclusive lock on the folder itself, so that no lock file is left in the user's tree."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. It is locked while in use, so that the next run can tell a killed run's and remove it."""
    parent = Path(tempfile.gettempdir()).resolve()
    for sign in parent.glob(f"kernelpro-*/{_IN_USE}"):
        with suppress(OSError), sign.open("rb") as file:
            if sign.parent.lstat().st_uid == os.getuid():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(sign.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix="kernelpro-", dir=parent))
    try:
        with (folder / "lock").open("wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "lock").rename(folder / _IN_USE)  # so that it is never seen unlocked
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def cache_folder() -> Path:
    if chosen := os.environ.get("KERNELPRO_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelpro"
