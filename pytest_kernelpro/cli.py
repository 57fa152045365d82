"""The `kernelpro` command."""

import argparse
import importlib
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence

from pytest_kernelpro import __version__, commands
from pytest_kernelpro.errors import ConfigError

USAGE_ERROR = 4


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kernelpro", description="The companion of `pytest --kernelpro`.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.set_defaults(takes_pytest_arguments=False)
    subcommands = parser.add_subparsers(dest="command", required=True)
    for module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
        importlib.import_module(module.name).add_to(subcommands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and not arguments.takes_pytest_arguments:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.rest = rest
    if isinstance(sys.stdout, io.TextIOWrapper):  # a CI job's locale may have no µ or ×
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = int(arguments.run(arguments))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`. Python flushes once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except ConfigError as error:
        from pytest_kernelpro.publish.actions import for_this_log

        print(for_this_log(f"kernelpro: {error}"), file=sys.stderr)
        return USAGE_ERROR
