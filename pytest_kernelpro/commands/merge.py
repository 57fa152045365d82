"""`kernelpro merge`: one report from those of a CI run's shards."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_kernelpro.commands import Commands
from pytest_kernelpro.errors import ConfigError

if TYPE_CHECKING:
    from pytest_kernelpro.model import TestResult

_BY_COVERAGE = ("not-checked", "partly-checked", "new", "checked")


def _weight(result: "TestResult") -> tuple[bool, bool, bool, int]:
    """Of two results for one test, no failure or patch may be hidden, and a run says more than a skip."""
    has_win = any(search.win for search in result.searches)
    return bool(result.blocked_by), not result.passed, has_win, _BY_COVERAGE.index(result.outcome)


def _read(shards: Sequence[Path]) -> tuple[list["TestResult"], list[str]]:
    from pytest_kernelpro.report.files import read_results

    reports = [read_results(shard) for shard in shards]
    targets = reports[0][1]
    by_id: dict[str, TestResult] = {}
    for shard, (results, own_targets) in zip(shards, reports, strict=True):
        if set(own_targets) != set(targets):
            first, other = (", ".join(names) or "no target" for names in (targets, own_targets))
            raise ConfigError(f"{shards[0]} is for {first}, and {shard} for {other}. Merge each target's shards apart")
        for result in results:
            by_id[result.id] = max(by_id.get(result.id, result), result, key=_weight)
    return [by_id[name] for name in sorted(by_id)], targets


def _merge(arguments: argparse.Namespace) -> int:
    from pytest_kernelpro import settings
    from pytest_kernelpro.publish import actions
    from pytest_kernelpro.report import files, terminal

    paths = (shard.parent if shard.name == "results.json" else shard for shard in arguments.shards)
    shards = list({path.resolve(): path for path in paths}.values())
    if arguments.expect not in (None, len(shards)):
        raise ConfigError(f"--expect is {arguments.expect}, but the shards given are {', '.join(map(str, shards))}")
    results, targets = _read(shards)
    folder = arguments.report or Path(settings.from_project(Path()).report)
    try:
        results = files.write_report(folder, results, targets, Path.cwd())
    except OSError as error:
        raise ConfigError(f"the report cannot be written to {folder}: {error.strerror}") from None
    failed = [result for result in results if not result.passed]
    lines = [f"FAILED {result.id}\n{terminal.failure_text(result)}".rstrip() for result in failed]
    lines += [*terminal.summary(results, folder, verbose=False), f"report: {folder / 'index.html'}"]
    lines += filter(None, [actions.write_step_summary(results, targets)])
    print(actions.as_log_text("\n".join(lines)))
    return int(bool(failed) or not results)


def add_to(commands: Commands) -> None:
    merge = commands.add_parser("merge", help="merge the reports of a run's shards; exits with 1 if a test failed")
    merge.add_argument("shards", nargs="+", type=Path, metavar="SHARD", help="a report folder or its results.json")
    merge.add_argument("--report", type=Path, metavar="DIR", help="where the report goes (default: the setting)")
    merge.add_argument("--expect", type=int, metavar="N", help="refuse to merge unless there are this many shards")
    merge.set_defaults(run=_merge)
