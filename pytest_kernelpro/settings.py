"""Settings from pyproject.toml, the command line and the marker. The marker beats a flag, and a flag the file."""

import contextlib
import dataclasses
import difflib
import functools
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pytest_kernelpro import setting_values as read
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.wording import unknown_name

T = TypeVar("T")

CREDENTIALS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
MAX_FILE_BYTES = 4 << 20
BUILT_IN_PROPOSERS = ("tuner", "fusion", "structure", "fixes")
PROPOSERS = (*BUILT_IN_PROPOSERS, "claude", "command")
# Each value of `assume`, in words.
PROMISES = {
    "finite": "inputs hold no NaN or infinity",
    "no-grad": "no caller needs a gradient that the test does not",
    "same-dtype": "callers use the test's data types",
    "same-rank": "callers use the test's ranks",
    "non-empty": "no input is empty",
    "contiguous": "inputs are contiguous, or laid out as the test's are",
    "same-sign": "a floating-point argument that is never negative in the test, or never positive, stays so",
}
ASSUMPTIONS = tuple(PROMISES)


@dataclass(frozen=True)
class Declared:
    """How a setting is read, and where it may be given."""

    reader: Callable[[object], object]
    in_file: bool = False
    in_marker: bool = False


@dataclass(frozen=True)
class Flag:
    """A setting's --kernelpro-NAME. With no `metavar` it is a switch."""

    help: str
    metavar: str = ""
    argparse: Mapping[str, Any] = field(default_factory=dict)
    implies_kernelpro: bool = True


_file = functools.partial(Declared, in_file=True)
_marker = functools.partial(Declared, in_marker=True)
_anywhere = functools.partial(Declared, in_file=True, in_marker=True)


@dataclass(frozen=True)
class Settings:
    """Everything that applies to one test. docs/reference.md describes each field."""

    target: Annotated[
        tuple[str, ...],
        _file(read.targets),
        Flag("with no GPU, compile for this one, such as sm_90", "ARCH", {"action": "append"}),
    ] = ()
    report: Annotated[
        str,
        _file(read.path),
        Flag("where the report goes (default: reports/kernelpro)", "DIR", implies_kernelpro=False),
    ] = "reports/kernelpro"
    update: Annotated[bool, Declared(read.flag), Flag("record or accept the baseline in __kernelpro__/")] = False
    pr: Annotated[bool, Declared(read.flag), Flag("open or update a pull request for each verified patch")] = False
    candidate: Annotated[
        str | None, Declared(read.path), Flag("judge this unified diff as the only candidate", "FILE")
    ] = None
    against: Annotated[
        str | None, Declared(read.text), Flag("time this tree and that commit, and block a proven slowdown", "REF")
    ] = None
    rules: Annotated[tuple[str, ...], _file(read.texts)] = ()
    ignore: Annotated[tuple[str, ...], _file(read.texts)] = ()
    model: Annotated[str, _file(read.text)] = "claude-opus-5-6"
    provider: Annotated[str, _file(read.one_of("provider", "anthropic", "bedrock", "vertex"))] = "anthropic"
    effort: Annotated[str, _file(read.one_of("effort", "none", "low", "medium", "high", "xhigh", "max"))] = "high"
    price: Annotated[tuple[float, float] | None, _file(read.price)] = None
    command: Annotated[tuple[str, ...], _file(read.command)] = ()
    parallel_requests: Annotated[int, _file(read.count)] = 3
    run_budget: Annotated[float | None, _file(read.positive)] = None
    run_max_candidates: Annotated[int | None, _file(read.count)] = None
    run_max_tokens: Annotated[int | None, _file(read.count)] = None
    run_max_dollars: Annotated[float | None, _file(read.positive)] = None
    ask: Annotated[
        int, Declared(read.count), Flag("write N prompts a kernel, as `kernelpro ask` does", "N", {"type": int})
    ] = 0
    tell: Annotated[bool, Declared(read.flag), Flag("judge the replies to those prompts, as `kernelpro tell` does")] = (
        False
    )
    isolation: Annotated[str, _file(read.one_of("isolation", "auto", "bubblewrap", "process"))] = "auto"
    max_open_prs: Annotated[int, _file(read.count)] = 5

    strict: Annotated[
        bool, _anywhere(read.flag), Flag("fail a marked test unless it was compared with its baseline in full")
    ] = False
    budget: Annotated[
        float | None,
        _anywhere(read.number),
        Flag(
            "search time for each kernel; 0 turns the search off", "SECONDS", {"type": float}, implies_kernelpro=False
        ),
    ] = None
    max_candidates: Annotated[int, _anywhere(read.count)] = 40
    max_tokens: Annotated[int, _anywhere(read.count)] = 1_000_000
    max_dollars: Annotated[float | None, _anywhere(read.positive)] = None
    search: Annotated[str, _anywhere(read.one_of("search", "tree", "greedy"))] = "tree"
    feedback: Annotated[str, _anywhere(read.one_of("feedback", "diagnoses", "raw", "none"))] = "diagnoses"
    language: Annotated[str, _anywhere(read.one_of("language", "any", "triton", "cuda", "cute", "cpp"))] = "any"
    candidate_timeout: Annotated[float, _anywhere(read.positive)] = 90.0
    min_gain: Annotated[float, _anywhere(read.fraction)] = 0.03
    slowdown_threshold: Annotated[float, _anywhere(read.fraction)] = 0.05
    proposers: Annotated[tuple[str, ...], _anywhere(read.some_of("proposer", *PROPOSERS))] = PROPOSERS
    sanitizer: Annotated[bool, _anywhere(read.flag)] = True
    rtol: Annotated[float | None, _anywhere(read.number)] = None
    atol: Annotated[float | None, _anywhere(read.number)] = None
    precision: Annotated[str | None, _anywhere(read.precision)] = None
    waive: Annotated[Mapping[str, str], _anywhere(read.waivers)] = field(default_factory=dict)

    kernels: Annotated[tuple[str, ...], _marker(read.texts)] = ()
    binaries: Annotated[tuple[str, ...], _marker(read.texts)] = ()
    sources: Annotated[tuple[str, ...], _marker(read.texts)] = ()
    expect: Annotated[tuple[str, ...], _marker(read.expectations)] = ()
    reference: Annotated[Callable[..., Any] | None, _marker(read.function)] = None
    optimize: Annotated[bool, _marker(read.flag)] = False

    select: Annotated[tuple[str, ...], _file(read.texts)] = ()
    counters: Annotated[bool, _anywhere(read.flag)] = True
    candidate_memory: Annotated[float | None, _anywhere(read.positive)] = None
    ray_address: Annotated[str | None, _file(read.ray_address)] = None
    energy: Annotated[bool, _anywhere(read.flag)] = False
    screen_only: Annotated[bool, _anywhere(read.flag)] = False
    stop_early: Annotated[bool, _anywhere(read.flag)] = True
    against_compile: Annotated[bool | None, _anywhere(read.flag)] = None
    compile_every_call: Annotated[bool, _anywhere(read.flag)] = False
    offer_compile: Annotated[bool, _anywhere(read.flag)] = True
    assume: Annotated[tuple[str, ...], _anywhere(read.some_of("assumption", *ASSUMPTIONS))] = ()
    debug: Annotated[
        str | None,
        Declared(read.path),
        Flag("log every step, child process and caught exception", "FILE", implies_kernelpro=False),
    ] = None
    all: Annotated[bool, _file(read.flag), Flag("watch every test as if it had the marker")] = False
    reply_tokens: Annotated[int | None, _file(read.count)] = None
    compile_first: Annotated[bool, _anywhere(read.flag)] = True
    builtins: Annotated[
        bool,
        Declared(read.flag),
        Flag("with --kernelpro-ask or --kernelpro-tell, run the built-in proposers too", implies_kernelpro=False),
    ] = False

    @property
    def is_a_later_round(self) -> bool:
        """Of ask and tell, but not the last. The journal has the original's counters, and no report needs them."""
        return self.tell and bool(self.ask)

    @property
    def model_id(self) -> str:
        """Bedrock takes an inference profile. An id that is already in one of its forms is left as it is."""
        is_plain = self.provider == "bedrock" and self.model.startswith("claude-")
        return f"global.anthropic.{self.model}" if is_plain else self.model

    @property
    def where_sources_go(self) -> str:
        keeps = "which requires" if Settings.model in self.model else "which may require"
        return f"{self.model_id} ({self.provider}), {keeps} 30-day data retention"

    @property
    def uses_claude(self) -> bool:
        has_credentials = self.provider != "anthropic" or any(map(os.environ.get, CREDENTIALS))
        return "claude" in self.proposers and has_credentials

    @property
    def uses_command(self) -> bool:
        return "command" in self.proposers and bool(self.command)


def _annotations(kind: type[T]) -> dict[str, T]:
    marks = {name: hint.__metadata__ for name, hint in Settings.__annotations__.items()}
    return {name: mark for name, each in marks.items() for mark in each if isinstance(mark, kind)}


Readers = dict[str, Callable[[object], object]]
_DECLARED = _annotations(Declared)
COMMAND_LINE = _annotations(Flag)
FILE_SETTINGS: Readers = {name: each.reader for name, each in _DECLARED.items() if each.in_file}
FLAGS: Readers = FILE_SETTINGS | {name: _DECLARED[name].reader for name in COMMAND_LINE}
MARKER_OPTIONS: Readers = {name: each.reader for name, each in _DECLARED.items() if each.in_marker}


def _why_unknown(kind: str, written: str, readers: Readers) -> str:
    name = written.replace("-", "_")
    homes = (
        (FILE_SETTINGS, "in [tool.kernelpro] of pyproject.toml"),
        (MARKER_OPTIONS, "in the test's marker"),
        (FLAGS, f"on the command line, as --kernelpro-{name}"),
    )
    home = next((home for names, home in homes if name in names), None)
    return f"'{written}' is no {kind}; it belongs {home}" if home else unknown_name(kind, written, readers)


def _overlay(base: Settings, given: Mapping[str, object], readers: Readers, kind: str, where: str) -> Settings:
    changes: dict[str, Any] = {}
    for written, value in given.items():
        name = written.replace("-", "_")
        if name not in readers:
            raise ConfigError(f"{where}: {_why_unknown(kind, written, readers)}")
        if value is None:
            continue
        try:
            changes[name] = readers[name](value)
        except (ValueError, OverflowError) as error:
            raise ConfigError(f"{where}: {kind} '{written}': {error}") from None
    if "waive" in changes:
        changes["waive"] = {**base.waive, **changes["waive"]}
    settings = dataclasses.replace(base, **changes)
    if (settings.max_dollars or settings.run_max_dollars) and not settings.price:
        raise ConfigError(
            f"{where}: a limit in dollars needs the setting price = [input, output], for a million tokens"
        )
    return settings


def _table(document: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        document = document[key] if isinstance(document.get(key), dict) else {}
    return document


def _is_like(written: str, name: str) -> bool:
    return difflib.SequenceMatcher(None, written.lower(), name).ratio() >= 0.75


def _is_meant_for_us(name: str, table: dict[str, Any]) -> bool:
    """Other tools have names such as `kernels` and `kernprof`, so a name that is only near needs a setting in it."""
    bare = re.sub(r"^pytest|[-_ .]", "", name.lower())
    has_a_setting = any(key.replace("-", "_") in FILE_SETTINGS for key in table)
    return bare == "kernelpro" or (_is_like(bare, "kernelpro") and has_a_setting)


def _misnamed_tables(document: dict[str, Any]) -> Iterator[str]:
    """Passed over, such a table would take `strict = true` with it. Deeper down the name is a dependency's."""
    tools = [(key,) for key in document if _is_like(key, "tool")]
    for above in ((), *tools, ("tool", "pytest"), ("tool", "pytest", "ini_options")):
        for key, value in _table(document, *above).items():
            if isinstance(value, dict) and _is_meant_for_us(key, value) and (*above, key) != ("tool", "kernelpro"):
                yield ".".join((*above, key))


def _our_table(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        document = tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply; no setting has more than two levels") from None
    if misnamed := next(_misnamed_tables(document), None):
        raise ConfigError(f"{path}: [{misnamed}] would not be read; call it [tool.kernelpro]")
    table = _table(document, "tool").get("kernelpro")
    if not isinstance(table, dict | None):
        raise ConfigError(f"{path}: tool.kernelpro must be a table, written as [tool.kernelpro]")
    return table


def nearest_file(place: Path) -> Path | None:
    """The first pyproject.toml with our table, from there up to the top of the repository."""
    start = Path(os.path.normpath(place.absolute()))
    for folder in (start, *start.parents):
        if _our_table(folder / "pyproject.toml") is not None:
            return folder / "pyproject.toml"
        if (folder / ".git").exists():
            break
    return None


def from_project(root: Path, tests: Iterable[Path] = ()) -> Settings:
    """The settings in the pyproject.toml of `root` or above it; or else above the tests, where the root has moved."""
    nearest = nearest_file(root)
    paths = [nearest] if nearest else sorted(set(filter(None, map(nearest_file, set(tests)))))
    if not paths:
        return Settings()
    if len(paths) > 1:
        raise ConfigError(
            f"{paths[0]} and {paths[1]} both have [tool.kernelpro]; run each project's tests on their own"
        )
    (path,) = paths
    table = _our_table(path) or {}
    settings = _overlay(Settings(), table, FILE_SETTINGS, "setting", f"{path} [tool.kernelpro]")
    if path.parent.resolve() == root.resolve():
        return settings
    rules = tuple(str(path.parent / folder) for folder in settings.rules)
    return dataclasses.replace(settings, rules=rules, report=str(path.parent / settings.report))


def report_folder(root: Path, tests: Iterable[Path] = ()) -> Path:
    """As far as that can be told when other settings, or the whole file, may be wrong."""
    with contextlib.suppress(ConfigError, ValueError):
        for path in filter(None, map(nearest_file, (root, *tests))):
            return path.parent / read.path((_our_table(path) or {}).get("report", Settings.report))
    return root / Settings.report


def with_flags(base: Settings, flags: Mapping[str, object]) -> Settings:
    return _overlay(base, flags, FLAGS, "flag", "command line")


def with_marker(base: Settings, options: Mapping[str, object], test_id: str) -> Settings:
    return _overlay(base, options, MARKER_OPTIONS, "marker option", test_id)
