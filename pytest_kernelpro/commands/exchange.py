"""`kernelpro ask` and `tell`."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from pytest_kernelpro.commands import Commands, add_json_flag, positive, print_json, refuse_pytest_options
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.model import Search, TestResult, Win
from pytest_kernelpro.prompt_files import PROMPT_FOLDER, PROMPT_SUFFIX, REPLY_SUFFIX


def _exchange(arguments: argparse.Namespace) -> int:
    if arguments.offline:
        return _ask_offline(arguments)
    flags = ["--kernelpro-tell"] if arguments.command == "tell" else []
    flags += [f"--kernelpro-ask={arguments.count}"] if arguments.count else []
    flags += ["--kernelpro-builtins"] if arguments.builtins else []
    command = [sys.executable, "-m", "pytest", "-q", "--kernelpro", *flags, *arguments.rest]
    if not arguments.json:
        return subprocess.call(command)
    status = subprocess.call(command, stdout=sys.stderr)
    print_json({"exit_status": status, **_from_report(arguments.rest)})
    return status


def _from_report(pytest_arguments: list[str]) -> dict[str, Any]:
    from pytest_kernelpro.project_place import project_place
    from pytest_kernelpro.report.files import read_report

    try:
        report = read_report(folder := project_place(pytest_arguments).report_folder)
    except ConfigError as error:
        return {"kernels": [], "problems": [f"pytest wrote no report, and its output says why: {error}"]}
    kernels = [_kernel(result, s, folder) for result in report.tests for s in result.searches if not s.led_by]
    problems = [*report.problems, *(f"{result.id} failed" for result in report.tests if not result.passed)]
    return {"kernels": kernels, "problems": problems or ([] if kernels else ["no passing test has optimize=True"])}


def _kernel(result: TestResult, search: Search, folder: Path) -> dict[str, Any]:
    candidates = {each.id: each for each in result.candidates if each.kernel == search.kernel}
    verdicts = [
        {"reply": os.path.relpath(folder / PROMPT_FOLDER / f"{name}{REPLY_SUFFIX}")}
        | {key: getattr(candidates[number], key) for key in ("id", "outcome", "speedup", "reason", "details")}
        for name, number in search.answered.items()
    ]
    patch = search.win and _patch(search.win, folder)
    prompts = [folder / PROMPT_FOLDER / f"{name}{PROMPT_SUFFIX}" for name in search.awaited]
    told = {"summary": search.summary, "replies": verdicts, "patch": patch, "notes": search.notes}
    return _asked(result.id, search.kernel, prompts) | told


def _patch(win: Win, folder: Path) -> dict[str, Any]:
    times = {key: getattr(win.comparison, key) for key in ("speedup", "low", "high", "old_us", "new_us")}
    return {"path": os.path.relpath(folder / win.patch_file), "objective": win.objective, **times}


def _asked(test: str, kernel: str, prompts: list[Path]) -> dict[str, Any]:
    stems = [os.path.relpath(path).removesuffix(PROMPT_SUFFIX) for path in prompts]
    files = [{"prompt": stem + PROMPT_SUFFIX, "reply": stem + REPLY_SUFFIX} for stem in stems]
    return {"test": test, "kernel": kernel, "summary": "", "prompts": files, "replies": [], "patch": None, "notes": []}


def _ask_offline(arguments: argparse.Namespace) -> int:
    refuse_pytest_options(arguments.rest)
    if arguments.builtins:
        raise ConfigError("--builtins runs kernels, which --offline does not")

    from pytest_kernelpro.optimise import offline
    from pytest_kernelpro.project_place import project_place

    tasks, problems = offline.stored_tasks(place := project_place(arguments.rest))
    kernels = [_asked(task.test_id, task.problem.name, offline.ask(task, place, arguments.count)) for task in tasks]
    if arguments.json:
        print_json({"exit_status": 0, "kernels": kernels, "problems": problems})
    else:
        print(*(f"answer {files['prompt']}" for each in kernels for files in each["prompts"]), *problems, sep="\n")
    return 0


def add_to(commands: Commands) -> None:
    # With no prompt to write, `ask` would be an ordinary search, which may call a model.
    for name, option, kind, default, text in (
        ("ask", "--count", positive, 2, "write the search's next prompts to files, for any agent to answer"),
        ("tell", "--ask", int, 0, "judge the replies to those prompts, and verify the best kernel so far"),
    ):
        exchange = commands.add_parser(name, help=text, epilog="Other arguments go to pytest.", allow_abbrev=False)
        add = exchange.add_argument
        wanted = f"prompts to write for each kernel (default: {default})"
        add(option, dest="count", type=kind, default=default, metavar="N", help=wanted)
        add("--builtins", action="store_true", help="first run the built-in proposers, and tune the best reply")
        if name == "ask":
            add("--offline", action="store_true", help="run no test: write them from an earlier round's report folder")
        add_json_flag(exchange)
        exchange.set_defaults(run=_exchange, takes_pytest_arguments=True, offline=False)
