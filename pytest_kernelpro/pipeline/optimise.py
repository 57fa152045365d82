"""Optimising one kernel: search within the budget, then verify the best that was found."""

import dataclasses
import time
from pathlib import Path

from pytest_kernelpro.capture.call import tensors_in
from pytest_kernelpro.capture.project import code_of
from pytest_kernelpro.errors import KernelProError, NotChecked, ProposerError
from pytest_kernelpro.model import Candidate, Search, Win
from pytest_kernelpro.patch import read_source
from pytest_kernelpro.pipeline.check import Check
from pytest_kernelpro.pipeline.finalist import Finalist, NotFaster
from pytest_kernelpro.pipeline.kernel_call import KernelCall
from pytest_kernelpro.pipeline.rig import Rig
from pytest_kernelpro.pipeline.screening import Screener, in_words, patched_files, rejection
from pytest_kernelpro.proposers.fusion import Fusion
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.tuner import Tuner
from pytest_kernelpro.search import loop
from pytest_kernelpro.search.tree import Evaluation, Node, Proposal, Tree
from pytest_kernelpro.wording import counted

DEFAULT_SECONDS, SECONDS_WITH_A_MODEL = 60.0, 600.0
MAX_FINALISTS = 3
# A kernel at this share of its roofline has too little left to gain.
NEAR_ROOFLINE = 0.9
_PATIENCE = 8


class Optimiser:
    def __init__(self, check: Check, record: KernelCall) -> None:
        self._check, self._record = check, record
        self._settings, self._environment = check.watch.settings, check.watch.environment
        self._tree = Tree(Evaluation("not-faster", "the original", 1.0))
        self._notes: list[str] = []
        self._win: Win | None = None

    def run(self) -> tuple[Search, list[Candidate]]:
        began = time.monotonic()
        try:
            self._problem = self._describe()
            summary = self._judge_given(self._settings.candidate) if self._settings.candidate else self._search()
        except KernelProError as error:
            summary = f"not searched: {error}"
        except OSError as error:
            summary = f"the search failed: {error}"
        search = Search(self._record.name, summary, round(time.monotonic() - began, 1), self._win, tuple(self._notes))
        return search, [self._candidate(node) for node in self._tree.nodes[1:]]

    def _candidate(self, node: Node) -> Candidate:
        proposal, evaluation = node.proposal, node.evaluation
        verified = self._win is not None and self._win.candidate == node.id
        return Candidate(
            id=node.id,
            parent=node.parent.id if node.parent else 0,
            kernel=self._record.name,
            proposer=proposal.proposer,
            idea=proposal.idea,
            outcome=evaluation.outcome,
            reason=evaluation.reason,
            diff=proposal.diff,
            at_s=round(node.at_s, 1),
            speedup=evaluation.speedup,
            verified=verified,
        )

    def _describe(self) -> Problem:
        record, project = self._record, self._environment.project
        assert record.profile
        code = code_of(record.call.function)
        defined_in = code and project.relative(code.co_filename)
        sites = [
            dataclasses.replace(
                site,
                file=project.relative(site.file) or site.file,
                kernel_file=project.relative(site.kernel_file) or site.kernel_file,
            )
            for site in record.sites
        ]
        kernels = self._check.inspection.kernels
        return Problem(
            root=project.root,
            name=record.name,
            sources={name: read_source(project.root / name) for name in source_names(self._check, record)},
            definition=(defined_in, code.co_firstlineno) if code and defined_in else None,
            inputs=tuple(
                f"{name}: {value.dtype}, shape {tuple(value.shape)}, strides {value.stride()}, on {value.device.type}"
                + (", needs a gradient" if value.requires_grad else "")
                if name in tensors_in(record.inputs)
                else f"{name} = {value!r}"
                for name, value in record.inputs.items()
            ),
            arch=self._environment.arch_of(record.device),
            profile=record.profile,
            sites=tuple(sites),
            is_plain_pytorch=all(kernel.origin == "library" for kernel in kernels) and not record.is_launch,
            sizes_vary=not record.is_launch,
        )

    def _rig(self) -> Rig:
        return Rig(self._check.test_id, self._check.watch, self._record, self._check.inspection)

    def _judge_given(self, diff_file: str) -> str:
        proposal = Proposal(
            "given", f"the diff in {Path(diff_file).name}", read_source(self._environment.cwd / diff_file)
        )
        node = self._tree.add(self._tree.root, proposal, Evaluation("invalid", "it was not judged"))
        with self._rig() as rig:
            try:
                finalist = Finalist(rig, patched_files(rig, proposal.diff, self._problem.sources))
                rig.set_up()
            except KernelProError as error:
                node.evaluation = rejection(error)
            else:
                self._verify(finalist, node)
        return f"the given candidate is {node.evaluation.outcome}: {node.evaluation.reason}"

    def _proposers(self) -> list[loop.Proposer]:
        proposers: list[loop.Proposer] = []
        obstacles = []
        for site in self._problem.sites if "tuner" in self._settings.proposers else ():
            try:
                proposers.append(Tuner(self._problem, site))
            except ProposerError as obstacle:
                obstacles.append(str(obstacle))
        if "fusion" in self._settings.proposers and not self._problem.sites:
            fusion = Fusion(self._problem)
            proposers += [] if fusion.obstacle else [fusion]
            obstacles += [f"it launches no Triton kernel to tune, and {fusion.obstacle}"] if fusion.obstacle else []
        if not proposers:
            remedy = (
                "set ANTHROPIC_API_KEY to have a model rewrite it, or judge your own diff with --kernelpro-candidate"
            )
            raise NotChecked(f"{'; '.join(obstacles) or 'no proposer is switched on'}; {remedy}")
        self._notes += obstacles
        return proposers

    def _budget(self) -> loop.Budget:
        profile = self._problem.profile
        floor_us = profile.roofline.floor_us if profile.roofline else 0
        good_enough = NEAR_ROOFLINE * profile.median_us / floor_us if floor_us else float("inf")
        seconds = DEFAULT_SECONDS if self._settings.budget is None else self._settings.budget
        # A floor that the kernel already beats is no floor: the call does less than its inputs suggest.
        return loop.Budget(
            seconds, self._settings.max_candidates, good_enough if good_enough > 1.1 else float("inf"), _PATIENCE
        )

    def _search(self) -> str:
        proposers = self._proposers()
        with self._rig() as rig:
            screener = Screener(rig, self._problem.sources)
            rig.set_up()
            search = loop.Search(self._tree, proposers, screener, self._budget(), self._announce)
            stopped = search.run()
            self._notes += search.notes
            screener.close()
            self._verify_best(rig)
        found = f"{self._win.idea}: {in_words(self._win.comparison)}" if self._win else "no verified speed-up"
        return f"{found}, from {counted(len(self._tree.nodes) - 1, 'candidate')}; the search stopped as {stopped}"

    def _announce(self, node: Node) -> None:
        result = f"{node.speedup:.2f}×" if node.evaluation.works else node.evaluation.outcome
        self._environment.say(f"{self._record.name} #{node.id} at {node.at_s:.0f} s: {result}, {node.proposal.idea}")

    def _verify_best(self, rig: Rig) -> None:
        faster = [node for node in self._tree.ranking() if node.evaluation.outcome == "faster"]
        for node in faster[:MAX_FINALISTS]:
            self._environment.say(f"{self._record.name}: verifying #{node.id}")
            if self._verify(Finalist(rig, patched_files(rig, node.proposal.diff, self._problem.sources)), node):
                return

    def _verify(self, finalist: Finalist, node: Node) -> bool:
        try:
            self._win = finalist.verify(node)
            comparison = self._win.comparison
            verdict = Evaluation("faster", f"verified at {in_words(comparison)}", comparison.speedup)
        except NotFaster as error:
            verdict = Evaluation("not-faster", str(error), error.speedup)
        except KernelProError as error:
            verdict = rejection(error)
        node.evaluation = dataclasses.replace(
            node.evaluation, outcome=verdict.outcome, reason=verdict.reason, speedup=verdict.speedup
        )
        return self._win is not None


def source_names(check: Check, record: KernelCall) -> list[str]:
    """The files that a patch may change, from the root."""
    watch, project = check.watch, check.watch.environment.project
    if watch.settings.sources:
        paths = [watch.find_file(name) for name in watch.settings.sources]
        if missing := [path for path in paths if not path.is_file() or not project.relative(path)]:
            raise NotChecked(f"sources= names {missing[0]}, which is not a file under {project.root}")
    elif record.is_launch:
        paths = [Path(record.sites[0].file), Path(record.sites[0].kernel_file)]
    else:
        code = code_of(record.call.function)
        paths = [Path(code.co_filename)] if code else []
    names = list(dict.fromkeys(filter(None, map(project.relative, paths))))
    if not names:
        raise NotChecked(f"{record.name} is not defined in a file under {project.root}; name its files with sources=")
    return names
