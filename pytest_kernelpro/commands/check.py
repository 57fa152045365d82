"""`kernelpro check`: whether the open replies compile, with no GPU."""

import argparse
import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_kernelpro.commands import Commands, add_json_flag, print_json, refuse_pytest_options
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.settings import Settings, with_flags

if TYPE_CHECKING:
    from pytest_kernelpro.optimise.offline import CheckedReply


def _of_this_project(tests: list[str], target: str | None, *, records: bool) -> tuple[list["CheckedReply"], list[str]]:
    from pytest_kernelpro.optimise import offline
    from pytest_kernelpro.project_place import project_place

    tasks, problems = offline.stored_tasks(place := project_place(tests))
    return [reply for task in tasks for reply in offline.check(task, place, target, records=records)], problems


def _of_a_suite(folder: Path, target: str | None) -> tuple[list["CheckedReply"], list[str]]:
    from pytest_kernelpro.bench.replies import answered_projects

    replies, problems = [], []
    for project, written_in in answered_projects(folder).items():
        with contextlib.chdir(project):
            own, own_problems = _of_this_project([], target, records=False)
        replies += [dataclasses.replace(r, reply=os.path.relpath(written_in / Path(r.reply).name)) for r in own]
        problems += own_problems
    return replies, problems


def _check(arguments: argparse.Namespace) -> int:
    refuse_pytest_options(arguments.rest)
    target, *others = with_flags(Settings(), {"target": arguments.target}).target or [None]
    if others:
        raise ConfigError("--target takes one GPU; check once for each")
    if arguments.suite and (arguments.record or arguments.rest):
        raise ConfigError("--suite checks all of a folder's replies and leaves them open; give it no tests or --record")
    if arguments.suite and not arguments.suite.is_dir():
        raise ConfigError(f"--suite: {arguments.suite} is not a folder")

    from pytest_kernelpro.worker.warm_parent import warm_parent

    warm_parent()  # it imports PyTorch while this process does

    from pytest_kernelpro.publish.actions import for_this_log

    if arguments.suite:
        replies, problems = _of_a_suite(arguments.suite.resolve(), target)
    else:
        replies, problems = _of_this_project(arguments.rest, target, records=arguments.record)
    verdicts = {reply.verdict for reply in replies} - {"missing"}
    problems += [] if verdicts else ["nothing was checked, as no open prompt has a reply"]
    status = int(verdicts != {"compiles"})
    if arguments.json:
        print_json({"exit_status": status, "replies": list(map(dataclasses.asdict, replies)), "problems": problems})
    else:
        print(for_this_log("\n".join((*(line for reply in replies for line in _lines(reply)), *problems))))
    return status


def _lines(reply: "CheckedReply") -> Iterator[str]:
    yield f"{reply.reply} on {reply.target}: {reply.verdict}" + (f": {reply.reason}" if reply.reason else "")
    yield from (f"    {line}" for line in reply.details.splitlines())
    for kernel in reply.kernels:
        traits = (f"{name.replace('_', ' ')} {value}" for name, value in kernel.items() if name != "name")
        yield f"  {kernel['name']}: {', '.join(traits)}"
    yield from (f"  {finding}" for finding in reply.findings)
    yield from (f"  note: {note}" for note in reply.notes)


def add_to(commands: Commands) -> None:
    check = commands.add_parser(
        "check",
        help="compile the replies to open prompts with no GPU; exits with 1 unless all compile",
        epilog="Name test files, folders or ids to check only their replies.",
        allow_abbrev=False,
    )
    add = check.add_argument
    add("--target", metavar="ARCH", help="the GPU to compile for (default: the one that the prompts were written on)")
    add("--record", action="store_true", help="close replies that do not compile, so that `ask` asks for their repair")
    add("--suite", type=Path, metavar="DIR", help="check the replies in the --out folder of `bench` or `ablate`")
    add_json_flag(check)
    check.set_defaults(run=_check, takes_pytest_arguments=True)
