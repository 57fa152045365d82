"""`kernelpro ask` and `tell`."""

import argparse
import subprocess
import sys

from pytest_kernelpro.commands import Commands, positive


def _exchange(arguments: argparse.Namespace) -> int:
    flags = ["--kernelpro-tell"] if arguments.command == "tell" else []
    flags += [f"--kernelpro-ask={arguments.count}"] if arguments.count else []
    return subprocess.call([sys.executable, "-m", "pytest", "-q", "--kernelpro", *flags, *arguments.rest])


def add_to(commands: Commands) -> None:
    # With no prompt to write, `ask` would be an ordinary search, which may call a model.
    for name, option, kind, default, text in (
        ("ask", "--count", positive, 2, "write the search's next prompts to files, for any agent to answer"),
        ("tell", "--ask", int, 0, "judge the replies to those prompts, and verify the best kernel so far"),
    ):
        exchange = commands.add_parser(name, help=text, epilog="Other arguments go to pytest.", allow_abbrev=False)
        wanted = f"prompts to write for each kernel (default: {default})"
        exchange.add_argument(option, dest="count", type=kind, default=default, metavar="N", help=wanted)
        exchange.set_defaults(run=_exchange, takes_pytest_arguments=True)
