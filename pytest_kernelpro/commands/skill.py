"""`kernelpro skill`."""

import argparse
import importlib.resources
import os
from pathlib import Path

from pytest_kernelpro.commands import Commands
from pytest_kernelpro.scaffold.additions import Addition


def _skill(arguments: argparse.Namespace) -> int:
    text = importlib.resources.files("pytest_kernelpro.scaffold").joinpath("SKILL.md").read_bytes()
    addition = Addition(arguments.folder / "kernelpro" / "SKILL.md", text)
    outcome = addition.make(dry_run=False)
    print(f"{outcome:<13}{os.path.relpath(addition.path)}")
    if outcome == "kept yours":
        print("note: it differs from this release's; move it away to have it written")
    return 0


def add_to(commands: Commands) -> None:
    skill = commands.add_parser("skill", help="write SKILL.md, which teaches a coding agent to ask, check and tell")
    where = "where the agent looks for skills (default: .claude/skills)"
    skill.add_argument("folder", nargs="?", type=Path, default=Path(".claude/skills"), help=where)
    skill.set_defaults(run=_skill)
