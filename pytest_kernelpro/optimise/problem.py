"""Describing a profiled call to the proposers."""

import dataclasses
import hashlib
import importlib.metadata
from collections.abc import Collection
from pathlib import Path

import torch

from pytest_kernelpro import tools
from pytest_kernelpro.check.gating import Check
from pytest_kernelpro.check.kernel_call import KernelCall
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.gate.entry import FIRST_TRAITS
from pytest_kernelpro.optimise.call_words import arguments_in_words, reference_in_words
from pytest_kernelpro.optimise.callers import Callers, function_of
from pytest_kernelpro.optimise.observation import times_in
from pytest_kernelpro.patch import read_source
from pytest_kernelpro.proposers.model_tools import header_folder
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.report.files import slug
from pytest_kernelpro.settings import PROMISES
from pytest_kernelpro.verify.variants import signs_in
from pytest_kernelpro.wording import duration

# Raise it when generated patches get other guards or regions, or a journal would go on with the old ones.
_GENERATION = 7
_MOST_OTHER_CALLS = 30


def source_names(check: Check, record: KernelCall) -> list[str]:
    """The files that a patch may change, from the root."""
    watch, project = check.watch, check.watch.environment.project
    if watch.settings.sources:
        paths = [watch.find_file(name) for name in watch.settings.sources]
        if missing := [path for path in paths if not path.is_file() or not project.relative(path)]:
            raise NotChecked(f"sources= names {missing[0]}, which is not a file under {project.root}")
    else:
        definition = [record.code.co_filename] if record.code and not record.is_launch else []
        launches = [file for site in record.sites for file in (site.file, site.kernel_file)]
        paths = [path for path in map(Path, definition + launches) if path.is_file()]
    names = list(dict.fromkeys(filter(None, map(project.relative, paths))))
    if not names:
        raise NotChecked(f"{record.name} is not defined in a file under {project.root}; name its files with sources=")
    return names


def describe(check: Check, record: KernelCall, callers: Callers | None = None) -> Problem:
    environment, project = check.watch.environment, check.watch.environment.project
    reference = None if record.is_launch else check.watch.settings.reference
    kernels = (*check.inspection.kernels, *record.backward_kernels)
    call_traits = [call.reading.traits for call in check.calls if call.name == record.name]
    assert record.profile

    def from_root(path: str) -> str:
        return project.relative(path) or path

    return Problem(
        root=project.root,
        name=record.name,
        sources={name: read_source(project.root / name) for name in source_names(check, record)},
        definition=(from_root(record.code.co_filename), record.code.co_firstlineno) if record.code else None,
        inputs=tuple(_described(name, value) for name, value in record.inputs.items()),
        arch=environment.arch_of(record.device),
        profile=record.profile,
        sites=tuple(
            dataclasses.replace(s, file=from_root(s.file), kernel_file=from_root(s.kernel_file)) for s in record.sites
        ),
        is_plain_pytorch=all(kernel.origin == "library" for kernel in kernels) and not record.is_launch,
        sizes_vary=not record.is_launch,
        multiprocessors=torch.cuda.get_device_properties(record.device).multi_processor_count
        if record.device.type == "cuda"
        else 0,
        language=check.watch.settings.language,
        toolchain=_toolchain(record.device),
        outline=record.call.outline,
        findings=tuple(check.advice()),
        times_backward=record.backward is not None,
        involves_the_host=any(each.get("host_syncs") or each.get("transfers") for each in call_traits),
        times=times_in(record.timeline),
        other_calls=_other_calls(check, record, callers) if callers else (),
        reference=reference_in_words(reference, project) if reference else "",
        promises=_promises(check.watch.settings.assume, record),
    )


def _promises(assume: tuple[str, ...], record: KernelCall) -> tuple[str, ...]:
    """A prompt holds no values, so it has to name the arguments that keep their sign."""
    signs = signs_in(record.inputs) if "same-sign" in assume else {}
    return (
        *(PROMISES[name] for name in assume if name != "same-sign"),
        *(f"{name} is never {'negative' if sign > 0 else 'positive'}" for name, sign in signs.items()),
    )


def _other_calls(check: Check, record: KernelCall, callers: Callers) -> tuple[str, ...]:
    """The slowest first."""
    function = function_of(check, record)
    times = {words: us for _, used in callers.usage for called, words, us in used.calls if called == function}
    times.pop(arguments_in_words(record), None)
    lines = [f"{words}: {duration(times[words])}" for words in sorted(times, key=lambda words: -times[words])]
    rest = lines[_MOST_OTHER_CALLS:]
    return (*lines[:_MOST_OTHER_CALLS], *([f"and {len(rest)} quicker ones"] if rest else []))


def _described(name: str, value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return f"{name} = {value!r}"
    gradient = ", needs a gradient" if value.requires_grad else ""
    return (
        f"{name}: {value.dtype}, shape {tuple(value.shape)}, strides {value.stride()}, on {value.device.type}{gradient}"
    )


def _toolchain(device: torch.device) -> tuple[str, ...]:
    found = [f"torch {torch.__version__}", *(name for name in ("cc", "c++", "ninja") if tools.find(name))]
    if device.type == "cpu":
        return (*found, f"a CPU with {torch.backends.cpu.get_cpu_capability()} and {torch.get_num_threads()} threads")
    found += [f"triton {package.version}" for package in importlib.metadata.distributions(name="triton")][:1]
    found += (
        ["nvcc (a library loaded with ctypes builds in seconds; one with PyTorch's headers takes a minute)"]
        if tools.find("nvcc")
        else []
    )
    return (
        *found,
        *(["CuTe's headers, in the package cutlass_library under source/include"] if header_folder() else []),
    )


def journal_stem(check: Check, record: KernelCall, problem: Problem, folder: Path) -> str:
    """An autotuner may pick other code in every run. Earlier releases named a journal after its pick too."""
    name = slug(check.test_id, record.name)
    stems = [f"{name}-{identity(check, problem, left_out)}" for left_out in (record.autotuned, ())]
    return next((stem for stem in stems if (folder / f"{stem}.jsonl").exists()), stems[0])


def identity(check: Check, problem: Problem, but_kernels: Collection[str] = ()) -> str:
    """Changes whenever what was learnt about the kernel may no longer hold."""
    settings = check.watch.settings
    parts = (
        {name: text.replace("\r\n", "\n") for name, text in problem.sources.items()},
        problem.inputs,
        problem.arch,
        # A trait that a later release learns to read must not cost a user the journal.
        [
            {name: value for name, value in kernel.reading.traits.items() if name in FIRST_TRAITS}
            for kernel in check.inspection.kernels
            if kernel.name not in but_kernels
        ],
        (settings.rtol, settings.atol, settings.precision, settings.feedback, settings.search),
        *([_GENERATION] if problem.is_plain_pytorch else []),
        *(["forward and backward"] if problem.times_backward else []),
    )
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:8]
