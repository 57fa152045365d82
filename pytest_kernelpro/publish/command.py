"""`kernelpro pr`: publish an earlier run's results, from a job that holds the token and runs no candidate."""

import argparse
import contextlib
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("report", nargs="?", type=Path, help="a report folder or its results.json (default: the report setting)")
    add("--root", type=Path, default=Path(), metavar="DIR", help="pytest's root folder (default: this one)")
    add("--base", metavar="BRANCH", help="the branch to merge into (default: the one checked out)")
    add("--dry-run", action="store_true", help="print what would be sent; needs no token and no network")
    add("--comment", action="store_true", help="open nothing; keep the run's summary in one comment on a pull request")
    add("--number", type=int, help="the pull request for --comment (default: the one that started the workflow)")


def run(args: argparse.Namespace) -> int:
    """0 if nothing failed, and 1 otherwise."""
    # Imported here, since every `kernelpro` command builds this one's parser.
    from pytest_kernelpro import settings as configuration
    from pytest_kernelpro.errors import ConfigError
    from pytest_kernelpro.publish.actions import as_log_text
    from pytest_kernelpro.publish.api import Api
    from pytest_kernelpro.publish.comment import comment_text, keep_comment, number_from_event, withdraw_comment
    from pytest_kernelpro.publish.failures import PublishError
    from pytest_kernelpro.publish.pull_requests import publish
    from pytest_kernelpro.report.files import read_report
    from pytest_kernelpro.report.redaction import redact, without_secrets

    if not args.root.is_dir():
        raise ConfigError(f"--root: {args.root} is not a folder")
    if args.number is not None and not args.comment:
        raise ConfigError("--number names the pull request for --comment, which was not given")
    settings = configuration.from_project(args.root)
    report = args.report or args.root / settings.report
    try:
        contents = read_report(report)
    except ConfigError:
        if args.comment and not args.dry_run:
            with contextlib.suppress(ConfigError, PublishError):  # the missing report is the error to name
                withdraw_comment(Api.from_environment(), args.number or number_from_event())
        raise
    results = without_secrets(contents.tests)
    if args.comment:
        text = comment_text(results, contents.targets, list(map(redact, contents.problems)))
        try:
            if not args.dry_run:
                text = keep_comment(Api.from_environment(), args.number or number_from_event(), text)
        except PublishError as error:
            print(as_log_text(f"no comment: {error}"), file=sys.stderr)
            return 1
        print(as_log_text(text))
        return 0
    folder, failed = report.parent if report.is_file() else report, False
    root = args.root.resolve()
    for outcome in publish(results, root, folder, settings.max_open_prs, base=args.base, dry_run=args.dry_run):
        print(as_log_text(outcome.text), file=sys.stderr if outcome.failed else sys.stdout)
        failed |= outcome.failed
    return int(failed)
