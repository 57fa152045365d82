"""Unified diffs: the one form in which a candidate is proposed, judged and shipped."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pytest_kernelpro.errors import PatchError

MAX_DIFF_BYTES = 4 << 20
_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_NO_NEWLINE = "\\ No newline at end of file\n"
_BOM = "\ufeff"


@dataclass
class _Hunk:
    start: int
    # Each line with its sign: " ", "-" or "+".
    lines: list[tuple[str, str]] = field(default_factory=list)


def read_source(path: Path) -> str:
    """A file's text with its BOM and line ends as they are."""
    return path.read_bytes().decode(errors="surrogateescape")


def split_lines(text: str) -> list[str]:
    """Lines as git sees them; `str.splitlines` would also break at form feeds."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _line_end_of(text: str) -> str:
    return "\r\n" if text.count("\r\n") * 2 > text.count("\n") else "\n"


def with_line_ends_of(original: str, text: str) -> str:
    if text == original:
        return text
    plain = text.replace("\r\n", "\n")
    return plain.replace("\n", "\r\n") if _line_end_of(original) == "\r\n" else text


def make_diff(root: Path, files: Mapping[str, str]) -> str:
    """A diff from the files under `root` to these texts, which `git apply` takes when run in `root`."""
    lines: list[str] = []
    for name, text in sorted(files.items()):
        before = split_lines(read_source(root / name))
        end = "\t" if " " in name else ""
        for line in difflib.unified_diff(before, split_lines(text), f"a/{name}{end}", f"b/{name}{end}"):
            lines.append(line if line.endswith("\n") else f"{line}\n{_NO_NEWLINE}")
    return "".join(lines)


def apply_diff(root: Path, diff: str, texts: Mapping[str, str] | None = None) -> dict[str, str]:
    """The new text of each file that the diff changes. `texts` stand in for files on disk; nothing is written."""
    files = {}
    for name, hunks in _parse(diff).items():
        if not (root / name).is_file():
            raise PatchError(f"the diff changes {name}, which is not a file in {root}")
        files[name] = _apply_hunks(name, texts[name] if texts and name in texts else read_source(root / name), hunks)
    return files


def changed_paths(diff: str) -> list[str]:
    return list(_parse(diff))


def _path_of(header: str) -> str:
    name = header[4:].split("\t")[0].rstrip("\r\n")
    if name.startswith('"') and name.endswith('"'):  # git quotes names outside ASCII, with octal escapes
        name = re.sub(r"(?:\\[0-3][0-7]{2})+", _unescape_octal, name[1:-1])
    if name == "/dev/null":
        raise PatchError("the diff adds or deletes a file; a candidate may only change existing sources")
    path = PurePosixPath(re.sub(r"^[ab]/", "", name))
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise PatchError(f"the diff names {name}, which is outside the project")
    return str(path)


def _unescape_octal(match: re.Match[str]) -> str:
    return bytes(int(digits, 8) for digits in match[0].split("\\")[1:]).decode(errors="surrogateescape")


def _parse(diff: str) -> dict[str, list[_Hunk]]:
    if len(diff) > MAX_DIFF_BYTES:
        raise PatchError(f"the diff is larger than {MAX_DIFF_BYTES >> 20} MiB")
    lines = split_lines(diff.removeprefix(_BOM))
    files: dict[str, list[_Hunk]] = {}
    hunks: list[_Hunk] | None = None
    index = 0
    while index < len(lines):
        line = lines[index]
        index += 1
        if line.startswith("--- ") and index < len(lines) and lines[index].startswith("+++ "):
            _path_of(line)
            hunks = files.setdefault(_path_of(lines[index]), [])
            index += 1
        elif (header := _HUNK.match(line)) and hunks is not None:
            hunk, index = _parse_hunk(header, lines, index)
            hunks.append(hunk)
    if not any(files.values()):
        raise PatchError("no changes found; expected a unified diff, as `git diff` or `diff -u` writes")
    return files


def _parse_hunk(header: re.Match[str], lines: list[str], index: int) -> tuple[_Hunk, int]:
    old, new = int(header[2] or 1), int(header[3] or 1)
    hunk = _Hunk(start=int(header[1]) - (1 if old else 0))
    while old > 0 or new > 0:
        if index == len(lines):
            raise PatchError(f"the diff ends in the middle of the hunk {header[0]}")
        line = lines[index]
        # Editors strip the space that marks an empty context line.
        sign, text = (" ", line) if not line.strip("\r\n") else (line[0], line[1:])
        if sign not in " -+":
            raise PatchError(f"line {index + 1} of the diff does not belong in the hunk {header[0]}")
        index += 1
        text = text if text.endswith("\n") else text + "\n"
        if index < len(lines) and lines[index].startswith("\\"):
            text, index = text.rstrip("\r\n"), index + 1
        hunk.lines.append((sign, text))
        old, new = old - (sign != "+"), new - (sign != "-")
    return hunk, index


def _bare(line: str) -> str:
    return line.rstrip("\r\n").removeprefix(_BOM)


def _apply_hunks(name: str, source: str, hunks: list[_Hunk]) -> str:
    lines = split_lines(source)
    bare = list(map(_bare, lines))
    line_end = _line_end_of(source)
    result: list[str] = []
    cursor = 0
    for hunk in hunks:
        old = [_bare(text) for sign, text in hunk.lines if sign != "+"]
        places = [at for at in range(cursor, len(lines) - len(old) + 1) if bare[at : at + len(old)] == old]
        if not places:
            raise PatchError(f"the hunk at line {hunk.start + 1} does not match {name}; make the diff again")
        start = min(places, key=lambda at: abs(at - hunk.start))
        result += lines[cursor:start]
        cursor = start
        for sign, text in hunk.lines:
            if sign == "+":
                result.append(text.rstrip("\r\n") + line_end if text.endswith("\n") else text)
                continue
            if sign == " ":
                result.append(lines[cursor])
            cursor += 1
    return "".join(result + lines[cursor:])
