"""index.html: one file that loads nothing, and in which every outside text is escaped."""

import base64
import contextlib
import hashlib
import pickle
from collections.abc import Sequence
from pathlib import Path

import jinja2
from jinja2.bccache import Bucket

from pytest_kernelpro import __version__, wording
from pytest_kernelpro.model import TestResult
from pytest_kernelpro.patch import code_and_baselines
from pytest_kernelpro.report import claims, plots, terminal, views
from pytest_kernelpro.storage import cache_folder

_TEMPLATES = Path(__file__).with_name("templates")
# In a longer report the sections start closed, and the browser builds only the table.
_MOST_OPEN = 5


class _CompiledTemplates(jinja2.FileSystemBytecodeCache):
    """Compiling them takes longer than all the rest of a small run's report. A bad cache only costs time."""

    def load_bytecode(self, bucket: Bucket) -> None:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with contextlib.suppress(OSError):
            Path(self.directory).mkdir(parents=True, exist_ok=True)
            super().dump_bytecode(bucket)


def render(results: Sequence[TestResult], targets: Sequence[str], folder: str, problems: Sequence[str] = ()) -> str:
    """`folder` is where the report lies, as seen from pytest's root."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        bytecode_cache=_CompiledTemplates(str(cache_folder() / "templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(claims=claims, plots=plots, views=views, code_and_baselines=code_and_baselines)
    environment.filters.update(duration=wording.duration, counted=wording.counted)
    script = (_TEMPLATES / "report.js").read_text(encoding="utf-8")
    page = environment.get_template("page.html").render(
        rows=sorted(map(views.row, results), key=lambda row: row.urgency),
        verdict=claims.verdict(results, problems),
        problems=problems,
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
