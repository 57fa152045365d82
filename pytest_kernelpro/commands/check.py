"""`kernelpro check`: whether the open replies compile, with no GPU."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_kernelpro.commands import Commands, add_json_flag, print_json, refuse_pytest_options
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.settings import Settings, with_flags

if TYPE_CHECKING:
    from pytest_kernelpro.optimise.offline import CheckedReply


def _check(arguments: argparse.Namespace) -> int:
    refuse_pytest_options(arguments.rest)
    target, *others = with_flags(Settings(), {"target": arguments.target}).target or [None]
    if others:
        raise ConfigError("--target takes one GPU; check once for each")

    from pytest_kernelpro.worker.warm_parent import warm_parent

    warm_parent()  # it imports PyTorch while this process does

    from pytest_kernelpro.optimise import offline
    from pytest_kernelpro.project_place import project_place
    from pytest_kernelpro.publish.actions import for_this_log

    tasks, problems = offline.stored_tasks(place := project_place(arguments.rest))
    replies = [reply for task in tasks for reply in offline.check(task, place, target, records=arguments.record)]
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
    add_json_flag(check)
    check.set_defaults(run=_check, takes_pytest_arguments=True)
