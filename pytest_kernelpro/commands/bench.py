"""`kernelpro bench`: the search on a suite of tasks, beside PyTorch's own versions."""

import argparse
import functools
import tomllib
from pathlib import Path
from typing import Any

from pytest_kernelpro import settings
from pytest_kernelpro.commands import Commands, positive
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.wording import unknown_name


def add_suite_arguments(parser: argparse.ArgumentParser, out: str) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="KernelBench tasks, Atrex-Bench operators, or folders")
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
    defaults = {"budget": arguments.budget, "against_compile": True, "compile_every_call": True}
    chosen = chosen_settings(arguments, defaults)

    from pytest_kernelpro.bench import table
    from pytest_kernelpro.bench.suite import Suite
    from pytest_kernelpro.bench.tasks import find_tasks
    from pytest_kernelpro.storage import write_atomically

    tasks = find_tasks(arguments.paths, all_shapes=arguments.all_shapes)
    say = functools.partial(print, flush=True)
    suite = Suite(arguments.out.resolve(), chosen, arguments.tf32, say, arguments.train, arguments.ask, arguments.tell)
    try:
        rows = suite.run(tasks, arguments.jobs)
        summary = table.summary(suite.stored())
        write_atomically(arguments.out / "bench.md", summary)
    except OSError as error:
        raise ConfigError(f"{error.filename or arguments.out}: {error.strerror}") from None
    print(f"\n{summary}")
    if arguments.ask:
        print("Answer each NAME.prompt.md in NAME.reply.md beside it, and run this with --tell:", end="")
        print("", *suite.open_prompts(tasks), sep="\n  ")
    return int(any(row.failed for row in rows))


def add_to(commands: Commands) -> None:
    bench = commands.add_parser("bench", help="search and verify a suite of tasks; exits with 1 if one could not run")
    add_suite_arguments(bench, "reports/bench")
    bench.add_argument("--budget", type=float, default=90.0, metavar="SECONDS", help="of search a task (default: 90)")
    bench.add_argument("--train", action="store_true", help="time the forward and backward passes together")
    bench.add_argument("--all-shapes", action="store_true", help="of an operator; default: largest, median, smallest")
    bench.add_argument("--ask", type=positive, default=0, metavar="N", help="write N prompts for each finished task")
    bench.add_argument("--tell", action="store_true", help="judge the replies, and verify the best kernel so far")
    bench.set_defaults(run=_bench)
