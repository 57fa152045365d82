"""--kernelpro-debug: the package's log, in a file."""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.keys import DEBUG_VARIABLE
from pytest_kernelpro.report.redaction import redact

_package = logging.getLogger("pytest_kernelpro")
_log = logging.getLogger(__name__)


class _WithoutSecrets(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "subprocess.Popen":
        _log.debug("starting %r in %s", arguments[1], arguments[2] or ".")


def start(path: Path) -> Callable[[], None]:
    """Gives the function that ends it. It appends, since xdist's workers write to the same file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise ConfigError(f"--kernelpro-debug: {path} cannot be written: {error.strerror}") from None
    handler.setFormatter(_WithoutSecrets("%(asctime)s %(process)d %(name)s: %(message)s"))
    _package.addHandler(handler)
    _package.setLevel(logging.DEBUG)
    os.environ[DEBUG_VARIABLE] = "1"
    sys.addaudithook(_on_audit_event)

    def end() -> None:
        os.environ.pop(DEBUG_VARIABLE, None)
        _package.setLevel(logging.NOTSET)
        _package.removeHandler(handler)
        handler.close()

    return end
