"""The subcommands of `kernelpro`. Each module here has an `add_to(commands)`, and imports PyTorch only when it runs."""

import argparse
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
