"""`kernelpro merge`: one report from those of a CI run's shards."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_kernelpro.commands import Commands
from pytest_kernelpro.errors import ConfigError

if TYPE_CHECKING:
    from pytest_kernelpro.model import TestResult
    from pytest_kernelpro.report.files import Report

_BY_COVERAGE = ("not-checked", "partly-checked", "new", "checked")


def _weight(result: "TestResult") -> tuple[bool, bool, bool, int]:
    """Of two results for one test, no failure or patch may be hidden, and a run says more than a skip."""
    has_win = any(search.win for search in result.searches)
    return bool(result.blocked_by), not result.passed, has_win, _BY_COVERAGE.index(result.outcome)


def _merged(shards: Sequence[Path], expected: int | None) -> "Report":
    from pytest_kernelpro.model import RunEnding
    from pytest_kernelpro.report.files import Report, read_report

    if expected not in (None, len(shards)):
        raise ConfigError(f"--expect is {expected}, but the shards given are {', '.join(map(str, shards))}")
    reports = {shard: read_report(shard) for shard in shards}
    targets = reports[shards[0]].targets
    by_id: dict[str, TestResult] = {}
    for shard, report in reports.items():
        if set(report.targets) != set(targets):
            first, other = (", ".join(names) or "no target" for names in (targets, report.targets))
            raise ConfigError(f"{shards[0]} is for {first}, and {shard} for {other}. Merge each target's shards apart")
        for result in report.tests:
            by_id[result.id] = max(by_id.get(result.id, result), result, key=_weight)
    problems = tuple(f"{shard}: {problem}" for shard, report in reports.items() for problem in report.problems)
    is_clean = by_id and not problems and all(result.passed for result in by_id.values())
    return Report(tuple(by_id[name] for name in sorted(by_id)), targets, RunEnding(int(not is_clean), problems))


def _merge(arguments: argparse.Namespace) -> int:
    from pytest_kernelpro import settings
    from pytest_kernelpro.publish import actions
    from pytest_kernelpro.report import files, terminal

    paths = (shard.parent if shard.name == files.RESULTS else shard for shard in arguments.shards)
    shards = {path.resolve(): path for path in paths}
    folder = arguments.report or Path(settings.from_project(Path()).report)
    try:
        try:
            merged = _merged(list(shards.values()), arguments.expect)
        except ConfigError:
            if folder.resolve() not in shards:
                files.withdraw(folder)
            raise
        results = files.write_report(folder, merged.tests, merged.targets, Path.cwd(), merged.ending)
    except OSError as error:
        raise ConfigError(f"the report cannot be written to {folder}: {error.strerror}") from None
    lines = [f"FAILED {result.id}\n{terminal.failure_text(result)}".rstrip() for result in results if not result.passed]
    lines += terminal.summary(results, folder, verbose=False, problems=merged.problems)
    lines += [f"report: {folder / files.PAGE}"]
    lines += filter(None, [actions.write_step_summary(results, merged.targets, merged.problems)])
    print(actions.as_log_text("\n".join(lines)))
    assert merged.ending
    return merged.ending.exit_status


def add_to(commands: Commands) -> None:
    merge = commands.add_parser("merge", help="merge the reports of a run's shards; exits with 1 if one failed")
    merge.add_argument("shards", nargs="+", type=Path, metavar="SHARD", help="a report folder or its results.json")
    merge.add_argument("--report", type=Path, metavar="DIR", help="where the report goes (default: the setting)")
    merge.add_argument("--expect", type=int, metavar="N", help="refuse to merge unless there are this many shards")
    merge.set_defaults(run=_merge)
