"""The `kernelpro` command."""

import argparse
import importlib
import pkgutil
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
    try:
        return int(arguments.run(arguments))
    except ConfigError as error:
        print(f"kernelpro: {error}", file=sys.stderr)
        return USAGE_ERROR
