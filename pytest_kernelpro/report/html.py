"""index.html: one file that loads nothing, and in which every outside text is escaped."""

import base64
import contextlib
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import jinja2

from pytest_kernelpro import __version__, wording
from pytest_kernelpro.model import TestResult
from pytest_kernelpro.report import claims, plots, terminal, views
from pytest_kernelpro.storage import cache_folder

_TEMPLATES = Path(__file__).with_name("templates")
# In a longer report the sections start closed, and the browser builds only the table.
_MOST_OPEN = 5


def _compiled_templates() -> jinja2.BytecodeCache | None:
    """Compiling them takes longer than all the rest of a small run's report."""
    folder = cache_folder() / "templates"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return jinja2.FileSystemBytecodeCache(str(folder)) if os.access(folder, os.W_OK) else None


def render(results: Sequence[TestResult], targets: Sequence[str], folder: str) -> str:
    """`folder` is where the report lies, as seen from pytest's root."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        bytecode_cache=_compiled_templates(),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(claims=claims, plots=plots, views=views)
    environment.filters.update(duration=wording.duration, counted=wording.counted)
    script = (_TEMPLATES / "report.js").read_text(encoding="utf-8")
    page = environment.get_template("page.html").render(
        rows=sorted(map(views.row, results), key=lambda row: row.urgency),
        verdict=claims.verdict(results),
        tally=terminal.tally(results),
        wins=[win for result in results for win in claims.wins(result)],
        devices=sorted({profile.device for result in results for profile in result.profiles}),
        targets=targets,
        folder=folder,
        version=__version__,
        most_open=_MOST_OPEN,
        style=(_TEMPLATES / "report.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    # Source that was not UTF-8 arrives with lone surrogates.
    return page.encode(errors="replace").decode()
