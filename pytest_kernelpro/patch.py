"""Unified diffs: the one form in which a candidate is proposed, judged and shipped."""

import difflib
import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import webencodings

from pytest_kernelpro.errors import PatchError

MAX_DIFF_BYTES = 4 << 20
_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_MNEMONIC = re.compile(r'diff --git "?[ciow]/.* "?([ciow]/)')
_NEXT_COMMIT = re.compile(r"(From|commit) [0-9a-f]{40}")
# What git says in a file's header alone, so that no hunk would show it.
_NOT_A_CHANGE = {
    "rename from ": "renames a file",
    "copy from ": "copies a file",
    "deleted file mode ": "deletes a file",
    "GIT binary patch": "changes a binary file",
    "Binary files ": "changes a binary file",
}
_NO_NEWLINE = "\\ No newline at end of file\n"
_MAIL_SIGNATURE = "--"
_BOM = "\ufeff"
_NO_FILE = "/dev/null"
_NEW_NAME = re.compile(r"(?!\d)\w{1,200}\.(py|c|cc|cpp|cu|cuh|h|hpp)")
# Python, pytest and the tools of a build or a CI job run these without being asked to.
_RUNS_BY_NAME = re.compile(
    r"__\w+__|test_\w*|\w*_test|tests?|conftest|(site|user)customize|setup|conf|tasks|manage|dodo|hatch_build"
    r"|pdm_build|(nox|fab|tox|conan)file",
    re.IGNORECASE,
)


@dataclass
class _Hunk:
    start: int
    # Each line with its sign: " ", "-" or "+".
    lines: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class Change:
    """One file's part of a diff. Its names are as written, less git's prefixes; `old` is empty if it adds the file."""

    old: str
    new: str
    hunks: list[_Hunk] = field(default_factory=list)
    # Its lines, from the two that name the file to the end of its last hunk.
    text: str = ""


def is_baseline(path: str) -> bool:
    return PurePosixPath(path.strip()).parent.name == "__kernelpro__"


def read_source(path: Path) -> str:
    """A file's text with its BOM and line ends as they are."""
    return path.read_bytes().decode(errors="surrogateescape")


def without_mark(source: str) -> str:
    """For parsing or showing a source. Its byte-order mark stays in the file, since a patch must match every byte."""
    return source.removeprefix(_BOM)


def read_saved(path: Path, limit: int, errors: str) -> str:
    """Of a text over the limit, enough to refuse it."""
    with path.open("rb") as file:
        text: str = webencodings.decode(file.read(4 * limit + 4), "utf-8", errors)[0]
    return text


def read_diff(path: Path) -> str:
    try:
        return read_saved(path, MAX_DIFF_BYTES, errors="surrogateescape")
    except UnicodeDecodeError as error:
        raise PatchError(f"{path.name} cannot be read: {error}") from None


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
    for name, text in sorted(files.items(), key=lambda item: (is_baseline(item[0]), item[0])):
        end = "\t" if " " in name else ""
        is_new = not os.path.lexists(root / name)
        before, old_name = ([], _NO_FILE) if is_new else (split_lines(read_source(root / name)), f"a/{name}{end}")
        for line in difflib.unified_diff(before, split_lines(text), old_name, f"b/{name}{end}"):
            lines.append(line if line.endswith("\n") else f"{line}\n{_NO_NEWLINE}")
    return "".join(lines)


def apply_diff(root: Path, diff: str, texts: Mapping[str, str] | None = None) -> dict[str, str]:
    """The new text of each file that the diff changes or adds. `texts` stand in for files; nothing is written."""
    return apply_changes(root, _named(diff), texts)


def apply_changes(
    root: Path, changes: Iterable[tuple[str, Change]], texts: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Each change comes after its file's name. They apply in turn, as the commits of a series do."""
    files: dict[str, str] = {}
    texts = texts or {}
    for name, change in changes:
        if not change.old:
            if name in files or os.path.lexists(root / name):
                raise PatchError(f"the diff adds {name}, which exists already")
            before = ""
        elif name in files or name in texts:
            before = files[name] if name in files else texts[name]
        elif os.path.isfile(root / name):  # noqa: PTH113  Path.is_file raises for an overlong name
            before = read_source(root / name)
        else:
            raise PatchError(f"the diff changes {name}, which is not a file in {root}, where its paths must start")
        try:
            files[name] = _apply_hunks(name, before, change.hunks)
        except PatchError:
            if _is_applied(before, change.hunks):
                raise PatchError(f"{name} has the diff's change already; undo it there first") from None
            raise
    return files


def changed_paths(diff: str) -> list[str]:
    """With those that it adds."""
    return list(dict.fromkeys(name for name, _ in _named(diff)))


def added_paths(diff: str) -> list[str]:
    return [name for name, change in _named(diff) if not change.old]


def code_and_baselines(diff: str) -> tuple[str, str]:
    """For showing a patch. One that cannot be read counts as code."""
    try:
        changes = changes_in(diff)
    except PatchError:
        return diff, ""
    baselines = "".join(change.text for change in changes if is_baseline(change.new))
    return "".join(change.text for change in changes if not is_baseline(change.new)) if baselines else diff, baselines


def check_paths(root: Path, names: Collection[str], sources: Collection[str]) -> None:
    """Raises PatchError unless each is a source, or a harmless new file beside a source that is among them."""
    folders = {PurePosixPath(name).parent for name in names if name in sources}
    for name in sorted(set(names) - set(sources)):
        if os.path.lexists(root / name):
            raise PatchError(f"it changes {name}, and may change only {', '.join(sources)}; see the marker's sources=")
        if PurePosixPath(name).parent not in folders:
            raise PatchError(f"it adds {name}, and may add a file only beside a source that it changes")
        if why := objection_to_new_file(root / name):
            raise PatchError(f"it adds {name}, {why}; give the file another name")


def objection_to_new_file(path: Path) -> str:
    """A new file may take effect only through the source that is changed to use it."""
    stem, is_python = path.stem, path.suffix == ".py"
    if not _NEW_NAME.fullmatch(path.name):
        return "which is not a plain name of a Python, C, C++ or CUDA file"
    if is_python and _RUNS_BY_NAME.fullmatch(stem):
        return "which Python or a tool would run for its name alone"
    neighbours = list(path.parent.iterdir())
    for other in neighbours:
        is_module = other.is_dir() or other.suffix in (".py", ".pyc", ".pyd", ".pyi", ".pyx", ".so")
        hides = is_python and is_module and other.name.partition(".")[0].lower() == stem.lower()
        if hides or other.name.lower() == path.name.lower():
            return f"which would take the place of {other.name}"
    if is_python and (stem in sys.stdlib_module_names or stem in sys.modules or importlib.util.find_spec(stem)):
        return f"which would take the place of the module {stem}"
    # Such as an optional package that is not installed here.
    wanted = rf"^[ \t]*(import|from)[ \t]+{stem}\b" if is_python else rf'#[ \t]*include[ \t]*["<]{re.escape(path.name)}'
    for other in neighbours:
        if _NEW_NAME.fullmatch(other.name) and other.is_file() and re.search(wanted, read_source(other), re.MULTILINE):
            return f"which would take the place of what {other.name} imports or includes by that name"
    return ""


def _path_of(header: str) -> str:
    name = header[4:].split("\t")[0].rstrip("\r\n ")
    if name.startswith('"') and name.endswith('"'):  # git quotes names outside ASCII, with octal escapes
        name = re.sub(r'(?:\\[0-3][0-7]{2})+|\\(["\\])', lambda match: match[1] or _unescape_octal(match), name[1:-1])
    if "\0" in name:
        raise PatchError(f"the diff names {name!r}, which no file is called")
    return re.sub(r"^[ab]/", "", name)


def _change_of(old: str, new: str, prefixes: set[str]) -> Change:
    """With diff.mnemonicPrefix git writes c/, i/, o/ and w/ in place of a/ and b/. `prefixes` are those seen."""
    if new == _NO_FILE:
        raise PatchError(f"the diff deletes {old}; a candidate may only change and add files")
    if old == _NO_FILE:
        return Change("", new[2:] if new[:2] in prefixes else new)
    is_mnemonic = old != new and old[1:] == new[1:] and all(re.match("[ciow]/", name) for name in (old, new))
    return Change(old[2:], new[2:]) if is_mnemonic else Change(old or new, new)


def _named(diff: str) -> Iterator[tuple[str, Change]]:
    for change in changes_in(diff):
        for name in (change.old, change.new):
            if name.startswith("/") or ".." in PurePosixPath(name).parts:
                raise PatchError(f"the diff names {name}, which is outside the project or not from its root")
        yield str(PurePosixPath(change.new)), change


def _unescape_octal(match: re.Match[str]) -> str:
    return bytes(int(digits, 8) for digits in match[0].split("\\")[1:]).decode(errors="surrogateescape")


def changes_in(diff: str) -> list[Change]:
    if len(diff) > MAX_DIFF_BYTES:
        raise PatchError(f"the diff is larger than {MAX_DIFF_BYTES >> 20} MiB")
    lines = split_lines(without_mark(diff))
    prefixes = {found[1] for line in lines if (found := _MNEMONIC.match(line))}
    changes: list[Change] = []
    change: Change | None = None
    index, in_header = 0, False
    while index < len(lines):
        first, line = index, lines[index]
        index += 1
        if _starts_a_file(lines, first):
            changes.append(change := _change_of(_path_of(line), _path_of(lines[index]), prefixes))
            change.text, index, in_header = line + lines[index], index + 1, False
        elif line.startswith("@@") and change:
            if not (header := _HUNK.match(line)):
                raise PatchError(f"line {index} of the diff is not a hunk's header, such as @@ -7,3 +7,4 @@")
            hunk, index = _parse_hunk(header, lines, index)
            _refuse_uncounted_changes(header, lines, index)
            change.hunks.append(hunk)
            change.text += "".join(lines[first:index])
        elif line.startswith("diff --git ") or _NEXT_COMMIT.match(line):
            change, in_header = None, line.startswith("diff")
        elif in_header and (what := next((_NOT_A_CHANGE[key] for key in _NOT_A_CHANGE if line.startswith(key)), "")):
            raise PatchError(f"line {index} of the diff {what}; a candidate may only change and add text files")
    if not any(change.hunks for change in changes):
        raise PatchError(
            "no changes found; expected a unified diff, as `git diff --no-color`, `diff -u` or "
            "`git format-patch --stdout` writes"
        )
    return changes


def _starts_a_file(lines: list[str], index: int) -> bool:
    return lines[index].startswith("--- ") and index + 1 < len(lines) and lines[index + 1].startswith("+++ ")


def _refuse_uncounted_changes(header: re.Match[str], lines: list[str], index: int) -> None:
    """Whoever edits a diff forgets its counts, and only a part of their change would be judged."""
    while index < len(lines) and lines[index][0] in " \r\n":
        index += 1
    if index == len(lines) or _starts_a_file(lines, index) or lines[index].rstrip() == _MAIL_SIGNATURE:
        return
    if lines[index][0] in "+-":
        raise PatchError(f"line {index + 1} of the diff is beyond those that {header[0]} counts; correct the counts")


def _parse_hunk(header: re.Match[str], lines: list[str], index: int) -> tuple[_Hunk, int]:
    old, new = int(header[2] or 1), int(header[3] or 1)
    hunk = _Hunk(start=int(header[1]) - (1 if old else 0))
    while old > 0 or new > 0:
        if index == len(lines):
            raise PatchError(f"the diff ends in the middle of the hunk {header[0]}; correct the counts")
        line = lines[index]
        # Editors strip the space that marks an empty context line.
        sign, text = (" ", line) if not line.strip("\r\n") else (line[0], line[1:])
        if sign not in " -+":
            raise PatchError(f"line {index + 1} of the diff does not belong in {header[0]}; correct the counts")
        index += 1
        text = text if text.endswith("\n") else text + "\n"
        if index < len(lines) and lines[index].startswith("\\"):
            text, index = text.rstrip("\r\n"), index + 1
        hunk.lines.append((sign, text))
        old, new = old - (sign != "+"), new - (sign != "-")
        if min(old, new) < 0:
            raise PatchError(f"line {index} of the diff is beyond those that {header[0]} counts; correct the counts")
    return hunk, index


def _bare(line: str) -> str:
    """Editors and mailers add and strip blanks at the ends of a diff's lines."""
    return without_mark(line.rstrip(" \t\r\n"))


def _apply_hunks(name: str, source: str, hunks: list[_Hunk]) -> str:
    lines = split_lines(without_mark(source))
    bare = list(map(_bare, lines))
    line_end = _line_end_of(source)
    result: list[str] = []
    cursor = shift = 0
    for hunk in hunks:
        old = [_bare(text) for sign, text in hunk.lines if sign != "+"]
        places = _nearest_first(hunk.start + shift, cursor, len(lines) - len(old))
        start = next((at for at in places if all(bare[at + row] == text for row, text in enumerate(old))), None)
        if start is None:
            raise PatchError(f"the hunk at line {hunk.start + 1} does not match {name}; make the diff again")
        shift = start - hunk.start
        result += lines[cursor:start]
        cursor = start
        for sign, text in hunk.lines:
            if sign == "+":
                result.append(text.rstrip("\r\n") + line_end if text.endswith("\n") else text)
                continue
            if sign == " ":
                result.append(lines[cursor])
            cursor += 1
    patched = "".join(result + lines[cursor:])
    return _BOM + without_mark(patched) if source.startswith(_BOM) else patched


def _is_applied(source: str, hunks: list[_Hunk]) -> bool:
    opposite = {"+": "-", "-": "+", " ": " "}
    undoing = [_Hunk(hunk.start, [(opposite[sign], text) for sign, text in hunk.lines]) for hunk in hunks]
    try:
        _apply_hunks("", source, undoing)
    except PatchError:
        return False
    return any(sign == "+" for hunk in hunks for sign, _ in hunk.lines)


def _nearest_first(wanted: int, first: int, last: int) -> Iterator[int]:
    wanted = max(min(wanted, last), first)
    pairs = itertools.zip_longest(range(wanted, last + 1), range(wanted - 1, first - 1, -1))
    return (at for pair in pairs for at in pair if at is not None)
