"""An exception of the code under test, as its author needs it: the line that raised, and what a compiler said."""

import contextlib
import re
import subprocess
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.model import Location
from pytest_kernelpro.wording import exception_line

_LINE_LENGTH, _DETAILS_LENGTH = 600, 4000
_MOST_ERRORS, _MOST_FRAMES, _MOST_CAUSES = 3, 6, 5
# As gcc, clang, nvcc, ptxas, MLIR and the linker write them.
_COMPILER_ERROR = re.compile(
    r"^(\S.*[\d)][:;] (fatal |catastrophic )?error\b|\w+ (error|fatal) +:|.*: undefined reference to ).*", re.MULTILINE
)
# Triton numbers lines from the start of the kernel, and puts a caret under the one that it means.
_ABOVE_A_CARET = re.compile(r"^ *(\S.*)\n *\^$", re.MULTILINE)


@dataclass(frozen=True)
class Raised:
    line: str
    details: str = ""
    # Whether it says that the code cannot be built, which no device or input would change.
    is_build_error: bool = False

    def with_printed(self, printed: str) -> "Raised":
        """A compiler whose output was not captured has printed its errors instead."""
        if _COMPILER_ERROR.search(self.details) or not (errors := _errors_in(printed)):
            return self
        return Raised(f"{self.line}; the compiler said: {errors}", f"{self.details}\n{_excerpt(printed)}", True)


def described(error: BaseException, project: Project) -> Raised:
    if isinstance(error, pytest.Collector.CollectError) and error.__cause__:
        error = error.__cause__
    chain = list(_with_causes(error))
    said = "\n".join(f"{type(each).__name__}: {_words_of(each)}" for each in chain).replace(f"{project.root}/", "")
    places = _places(chain, project)
    from_triton = any(type(each).__module__.startswith("triton.") for each in chain)
    line = exception_line(error, _LINE_LENGTH).replace(f"{project.root}/", "")
    if errors := _errors_in("\n".join(map(_words_of, chain)).replace(f"{project.root}/", "")):
        line = f"{type(error).__name__}: {errors}"
    elif from_triton and (marked := _ABOVE_A_CARET.findall(said)):
        cause = " ".join(str(chain[-1]).rpartition("^\n")[2].split())
        line = f"{type(error).__name__}: {cause[:_LINE_LENGTH]}"
        places += _lines_that_read(marked[-1], places, project)
    where = f", at {places[-1].path}:{places[-1].line}" if places else ""
    frames = "".join(f"{place.path}:{place.line}: {place.text}\n" for place in places[-_MOST_FRAMES:])
    is_build_error = bool(errors) or from_triton or isinstance(error, SyntaxError | NameError)
    return Raised(line + where, frames + _excerpt(said), is_build_error)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MOST_CAUSES):
        if error is not None:
            yield error
            error = error.__cause__ if error.__suppress_context__ else error.__context__


def _words_of(error: BaseException) -> str:
    captured = (error.stdout, error.stderr) if isinstance(error, subprocess.CalledProcessError) else ()
    texts = (each.decode(errors="replace") if isinstance(each, bytes) else each for each in captured if each)
    return "\n".join((str(error), *texts)).strip()


def _places(chain: list[BaseException], project: Project) -> list[Location]:
    """The project's lines that were running, innermost last."""
    lines = [
        (frame.f_code.co_filename, line) for each in chain for frame, line in traceback.walk_tb(each.__traceback__)
    ]
    lines += [(each.filename or "<>", each.lineno or 1) for each in chain if isinstance(each, SyntaxError)]
    found = (project.localise(Location(*line)) for line in dict.fromkeys(lines) if project.relative(line[0]))
    return [place for place in found if place]


def _lines_that_read(text: str, places: list[Location], project: Project) -> list[Location]:
    """The one such line in the files of those places, if there is just one."""
    found = []
    for name in dict.fromkeys(place.path for place in places):
        with contextlib.suppress(OSError):
            lines = Path(project.root, name).read_text(errors="replace").split("\n")
            found += [Location(name, number, text) for number, line in enumerate(lines, 1) if line.strip() == text]
    return found if len(found) == 1 else []


def _errors_in(output: str) -> str:
    errors = dict.fromkeys(" ".join(match[0].split()) for match in _COMPILER_ERROR.finditer(output))
    return "; ".join(list(errors)[:_MOST_ERRORS])[:_LINE_LENGTH]


def _excerpt(output: str) -> str:
    """A C++ compiler's first errors cause the rest. Other messages put the cause last."""
    if first := _COMPILER_ERROR.search(output):
        return output[first.start() :][:_DETAILS_LENGTH].rstrip()
    half = _DETAILS_LENGTH // 2
    return output if len(output) <= _DETAILS_LENGTH else f"{output[:half]}\n...\n{output[-half:]}"
