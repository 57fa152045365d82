"""Adding to a user's files. Nothing that is there is changed, and a failed write is taken back."""

import os
from dataclasses import dataclass
from pathlib import Path

from pytest_kernelpro.errors import ConfigError


@dataclass(frozen=True)
class Addition:
    path: Path
    content: bytes
    # Whether it goes after what the file holds. Otherwise a file that exists is kept as it is.
    appends: bool = False

    def make(self, *, dry_run: bool) -> str:
        """What was done, in a word or two."""
        try:
            exists = os.path.lexists(self.path)
            if exists and not self.appends:
                is_same = self.path.is_file() and self.path.read_bytes() == self.content
                return "up to date" if is_same else "kept yours"
            if dry_run:
                return "would extend" if exists else "would write"
            self._write(self.path.read_bytes() if exists else None)
        except OSError as error:
            raise ConfigError(f"{self.path} cannot be written: {error.strerror}") from None
        return "extended" if exists else "wrote"

    def _write(self, old: bytes | None) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        file = self.path.open("xb" if old is None else "ab")
        try:
            with file:
                file.write(self.after(old or b""))
        except BaseException:
            if old is None:
                self.path.unlink()
            else:
                os.truncate(self.path, len(old))
            raise

    def after(self, old: bytes) -> bytes:
        """Set off by an empty line, and with the file's own line ends."""
        text = (b"\n" if old.endswith(b"\n") else b"\n\n") + self.content if old else self.content
        return text.replace(b"\n", b"\r\n") if b"\r\n" in old else text
