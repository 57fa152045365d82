"""The subcommands of `kernelpro`. Each module here has an `add_to(commands)`, and imports PyTorch only when it runs."""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from pytest_kernelpro.errors import ConfigError

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
JSON_FORMAT = 1


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not '{text}'")
    return int(text)


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, and all else to standard error")


def print_json(document: Mapping[str, object]) -> None:
    print(json.dumps({"format": JSON_FORMAT, **document}, indent=1))


def refuse_pytest_options(words: Sequence[str]) -> None:
    """For a command that collects no tests, and so could only ignore a -k or a -m."""
    finding_the_project = ("-c", "--config-file", "--rootdir", "--kernelpro-report")
    for word in words:
        if word.startswith("-") and word.partition("=")[0] not in finding_the_project:
            raise ConfigError(
                f"{word} is not taken here; name files, folders or ids, or {', '.join(finding_the_project)}"
            )
