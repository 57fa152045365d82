"""The subcommands of `kernelpro`. Each module here has an `add_to(commands)`, and imports PyTorch only when it runs."""

import argparse
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not '{text}'")
    return int(text)
