"""`kernelpro init`."""

import argparse
import os
from pathlib import Path

from pytest_kernelpro.commands import Commands


def _init(arguments: argparse.Namespace) -> int:
    from pytest_kernelpro.scaffold.plan import Plan, Wishes

    wishes = Wishes(
        arguments.target, arguments.all, arguments.package, arguments.gpu_runner, arguments.enterprise_server
    )
    plan = Plan(Path.cwd(), wishes)
    outcomes = []
    for addition in plan.additions:
        outcomes.append(addition.make(dry_run=arguments.dry_run))
        print(f"{outcomes[-1]:<13}{os.path.relpath(addition.path)}")
    if "kept yours" in outcomes:
        print("note: a file that was kept differs from what init would write; move it away to have it written")
    for note in plan.notes:
        print(f"note: {note}")
    print("Record the baselines, and commit them with these files:")
    print(f"  python -m pytest {' '.join(plan.gate_flags)} --kernelpro-update")
    return 0


def add_to(commands: Commands) -> None:
    init = commands.add_parser(
        "init",
        help="write the settings and GitHub workflows for the project in this folder",
        epilog="Run it in pytest's root folder. It replaces no file.",
    )
    add = init.add_argument
    add("--target", action="append", default=[], metavar="ARCH", help="a GPU to gate for; repeatable (default: sm_90)")
    add("--all", action=argparse.BooleanOptionalAction, help="gate unmarked tests too (default: if none is marked)")
    add("--gpu-runner", default="", metavar="LABEL", help="also write the nightly search, for the runner of this label")
    add("--package", default="", metavar="SPEC", help="what CI installs the plugin from (default: a wheel of this one)")
    add("--enterprise-server", action="store_true", help="use the artifact actions that GitHub Enterprise Server has")
    add("--dry-run", action="store_true", help="say what would be written")
    init.set_defaults(run=_init)
