"""`kernelpro bench`: the search on a suite of task files, beside eager and torch.compile."""

import argparse
import tomllib
from pathlib import Path
from typing import Any

from pytest_kernelpro import settings
from pytest_kernelpro.commands import Commands, positive
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.wording import unknown_name


def add_suite_arguments(parser: argparse.ArgumentParser, out: str) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="task files in KernelBench's format, or folders of them")
    add("--out", type=Path, default=Path(out), metavar="DIR", help=f"for results, and to resume from (default: {out})")
    add("--jobs", type=positive, default=1, metavar="N", help="tasks at a time, memory allowing; timings stay apart")
    add("--no-tf32", dest="tf32", action="store_false", help="forbid TF32 for every version")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting, as in [tool.kernelpro]")


def chosen_settings(arguments: argparse.Namespace, defaults: dict[str, Any]) -> dict[str, Any]:
    """With no model and no counters, unless --set says otherwise."""
    chosen = {"proposers": list(settings.BUILT_IN_PROPOSERS), "counters": False} | defaults
    for given in arguments.set:
        name, equals, value = (part.strip() for part in given.partition("="))
        if not equals:
            raise ConfigError(f"--set {given}: expected NAME=VALUE")
        try:
            chosen[name] = tomllib.loads(f"value = {value}")["value"]
        except tomllib.TOMLDecodeError:  # a bare word
            chosen[name] = value
    if unknown := [name for name in chosen if name.replace("-", "_") not in settings.FILE_SETTINGS]:
        raise ConfigError(f"--set: {unknown_name('setting', unknown[0], settings.FILE_SETTINGS)}")
    if "report" in chosen:
        raise ConfigError("--set report: each task's report lies in its own folder; use --out")
    settings.with_flags(settings.Settings(), chosen)
    return chosen


def _bench(arguments: argparse.Namespace) -> int:
    chosen = chosen_settings(arguments, {"budget": arguments.budget, "against_compile": True})

    from pytest_kernelpro.bench import table
    from pytest_kernelpro.bench.suite import Suite
    from pytest_kernelpro.bench.tasks import find_tasks
    from pytest_kernelpro.storage import write_atomically

    tasks = find_tasks(arguments.paths)
    suite = Suite(arguments.out.resolve(), chosen, arguments.tf32, say=lambda line: print(line, flush=True))
    try:
        rows = suite.run(tasks, arguments.jobs)
        summary = table.summary(suite.stored())
        write_atomically(arguments.out / "bench.md", summary)
    except OSError as error:
        raise ConfigError(f"{error.filename or arguments.out}: {error.strerror}") from None
    print(f"\n{summary}")
    return int(any(row.failed for row in rows))


def add_to(commands: Commands) -> None:
    bench = commands.add_parser("bench", help="search and verify a suite of tasks; exits with 1 if one could not run")
    add_suite_arguments(bench, "reports/bench")
    bench.add_argument("--budget", type=float, default=90.0, metavar="SECONDS", help="of search a task (default: 90)")
    bench.set_defaults(run=_bench)
