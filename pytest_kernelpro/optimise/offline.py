"""What can be done for a search from its report folder alone: checking that replies compile, and writing prompts."""

import dataclasses
import importlib.metadata
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_kernelpro.check.diagnosis import advice_on
from pytest_kernelpro.diagnose.rulebook import Rulebook
from pytest_kernelpro.errors import ConfigError, NotChecked
from pytest_kernelpro.keys import JOURNAL_FOLDER, OPTIONS_VARIABLE, without_parameters
from pytest_kernelpro.model import Value
from pytest_kernelpro.optimise.compile_check import Compilation, Verdict, compile_all
from pytest_kernelpro.optimise.feedback import finding_in_words
from pytest_kernelpro.patch import apply_diff
from pytest_kernelpro.project_place import ProjectPlace
from pytest_kernelpro.prompt_files import PROMPT_FOLDER
from pytest_kernelpro.proposers import stored_task
from pytest_kernelpro.proposers.agent import Mailbox, Reply
from pytest_kernelpro.proposers.stored_task import StoredTask
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.tree import Tree
from pytest_kernelpro.storage import scratch_folder
from pytest_kernelpro.target import Target
from pytest_kernelpro.worker import sandbox
from pytest_kernelpro.worker.client import Job

_SHOWN_TRAITS = ("thread_registers", "spills", "tensor_cores", "load_bits", "store_bits", "vector_bits")


@dataclass(frozen=True)
class CheckedReply:
    test: str
    kernel: str
    reply: str
    target: str
    verdict: Verdict
    reason: str = ""
    details: str = ""
    # By name, the main traits of each kernel's machine code.
    kernels: tuple[dict[str, Value], ...] = ()
    findings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def stored_tasks(place: ProjectPlace) -> tuple[list[StoredTask], list[str]]:
    """Those of the tests that were named, and why others of them are passed over."""
    folder = place.report_folder / PROMPT_FOLDER
    stored = [stored_task.load(path) for path in sorted(folder.glob(f"*{stored_task.SUFFIX}"))]
    found = [stored_task.in_project(task, place.root) for task in stored if _is_named(task.test_id, place)]
    tasks, notes = [each for each in found if not isinstance(each, str)], [e for e in found if isinstance(e, str)]
    if not tasks:
        raise ConfigError(
            "; ".join(notes) or f"{folder} has no prompts for these tests; run `kernelpro ask` where the kernel can run"
        )
    return tasks, notes


def _is_named(test_id: str, place: ProjectPlace) -> bool:
    file, _, name = test_id.partition("::")
    for path, _, wanted in (each.partition("::") for each in place.tests or ["."]):
        is_case = wanted in ("", name, without_parameters(test_id).partition("::")[2]) or name.startswith(f"{wanted}::")
        if is_case and (place.root / file).is_relative_to((place.cwd / path).resolve()):
            return True
    return False


@contextmanager
def _opened(task: StoredTask, place: ProjectPlace) -> Iterator[tuple[Mailbox, Tree, Journal]]:
    tree = Tree(task.original, greedy=task.search == "greedy")
    if not (path := place.report_folder / JOURNAL_FOLDER / f"{task.stem}.jsonl").is_file():
        raise ConfigError(f"{path} is missing; copy the whole report folder")
    try:
        with Journal(path, tree) as journal:
            yield Mailbox(place.report_folder / PROMPT_FOLDER, task.stem, task.problem, tree, journal), tree, journal
    except (NotChecked, OSError) as error:
        raise ConfigError(str(error)) from None


def ask(task: StoredTask, place: ProjectPlace, count: int) -> list[Path]:
    with _opened(task, place) as (mailbox, _, _):
        return mailbox.ask(count, task.feedback)


def check(task: StoredTask, place: ProjectPlace, target: str | None, *, records: bool) -> list[CheckedReply]:
    """With `records`, a reply that does not compile is closed, and enters the search as a failed candidate."""
    settings, arch = place.settings, task.problem.arch
    arch = target if target and Target(arch).is_gpu else arch
    rules = Rulebook([place.root / folder for folder in settings.rules], settings.ignore, settings.select)
    with _opened(task, place) as (mailbox, tree, journal):
        replies = mailbox.read()
        compilations = _compiled(task, place, arch, replies)
        for reply, compiled in zip(replies, compilations, strict=True):
            if reply.proposal is None or arch != task.problem.arch:
                continue
            if compiled.verdict == "compiles":
                journal.note_compiled(reply.proposal)
            elif records and compiled.refusal:
                journal.add(tree.add(reply.parent, reply.proposal, compiled.refusal, tree.nodes[-1].at_s))
                journal.answer(reply.name)
    return [_as_told(task, arch, rules, *pair) for pair in zip(replies, compilations, strict=True)]


def _compiled(task: StoredTask, place: ProjectPlace, arch: str, replies: Sequence[Reply]) -> list[Compilation]:
    usable = {reply.name: apply_diff(place.root, reply.proposal.diff) for reply in replies if reply.proposal}
    with scratch_folder() as scratch, pytest.MonkeyPatch.context() as environment:
        if task.options:
            environment.setenv(OPTIONS_VARIABLE, task.options)
        environment.syspath_prepend(place.cwd)  # as `python -m pytest` has it
        job = Job(
            root=place.root,
            test_id=task.test_id,
            ini_file=place.ini_file,
            cwd=place.cwd,
            subject={},
            shapes={},
            leave_out=(place.report_folder.resolve(),),
            scratch=scratch,
            isolation=sandbox.choose(place.settings.isolation),
            timeout_s=task.timeout_s,
            memory_bytes=place.settings.candidate_memory and place.settings.candidate_memory * (1 << 30),
        )
        compiled = dict(zip(usable, compile_all(job, arch, list(usable.values())), strict=True))
    return [compiled.get(r.name) or Compilation("unusable" if r.fault else "missing", r.fault) for r in replies]


def _as_told(task: StoredTask, arch: str, rules: Rulebook, reply: Reply, compiled: Compilation) -> CheckedReply:
    """With no more feedback than the task's prompts have."""
    path = os.path.relpath(reply.path)
    notes = (*compiled.notes, *(_other_triton(task) if reply.proposal else ()))
    told = CheckedReply(
        task.test_id, task.problem.name, path, arch, compiled.verdict, compiled.reason, compiled.details, notes=notes
    )
    if task.feedback == "none":
        return told
    traits = [(k.name, k.reading.traits | k.reading.facts) for k in compiled.kernels]
    kernels = tuple({"name": name} | {key: each[key] for key in _SHOWN_TRAITS if key in each} for name, each in traits)
    # The original's roofline says which rules matter. Its times say nothing of a reply.
    profile = task.problem.profile
    untimed = {name: value for name, value in profile.metrics.items() if name in ("arch", "input_bits")}
    profiles = [dataclasses.replace(profile, metrics=untimed)]
    advice = advice_on(rules, compiled.kernels, [], profiles) if task.feedback == "diagnoses" else ()
    findings = tuple(f"{each.code} {each.name}, {finding_in_words(each, rules)}" for each in advice)
    return dataclasses.replace(told, kernels=kernels, findings=findings)


def _other_triton(task: StoredTask) -> list[str]:
    """One release refuses code that another takes."""
    there = [each for each in task.problem.toolchain if each.startswith("triton ")]
    here = [f"triton {package.version}" for package in importlib.metadata.distributions(name="triton")][:1]
    return (
        [f"this machine has {(here or ['no Triton'])[0]}, and the GPU's has {there[0]}"]
        if there and there != here
        else []
    )
