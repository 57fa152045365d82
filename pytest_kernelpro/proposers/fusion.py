"""Turns a chain of PyTorch operators into fused kernels, by having Inductor compile the function."""

from collections.abc import Callable

from pytest_kernelpro.metrics import is_gpu
from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.proposers.file_beside import FileBeside
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.search.tree import Node, Proposal, Tree
from pytest_kernelpro.structure.fast_path import compiled_path
from pytest_kernelpro.wording import counted

# More than this comes from a Python loop, which torch.compile would unroll for minutes.
MAX_OPERATORS = 300
# Refining takes Inductor up to a minute, and seldom closes a larger gap to another proposer's kernel than this.
_MOST_BEHIND = 1.3
_FUSE = ("fuse its {operators} with torch.compile", "")
_TUNE = (
    "fuse with torch.compile, and have Inductor tune each kernel's blocks",
    'options={"coordinate_descent_tuning": True}',
)
_TEMPLATES = (
    "fuse with torch.compile, epilogues into the matrix products too",
    'mode="max-autotune-no-cudagraphs"',
)


def is_plain_compile(proposal: Proposal) -> bool:
    """With no options."""
    return proposal.proposer == Fusion.name and not proposal.state.get("step")


class Fusion:
    name, concurrency = "fusion", 0

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._function = problem.function
        self._steps = [_FUSE]
        if is_gpu(problem.arch):
            roofline = problem.profile.roofline
            self._steps += [_TUNE, _TEMPLATES] if roofline and roofline.flops else [_TUNE]

    @property
    def obstacle(self) -> str:
        """Why it has nothing to offer, if so."""
        operators = self._problem.profile.operators or 0
        if not self._problem.is_plain_pytorch:
            return "it is not plain PyTorch code"
        if not 2 <= operators <= MAX_OPERATORS:
            return f"it runs {counted(operators, 'operator')}, and fusion takes 2 to {MAX_OPERATORS}"
        return "" if self._function else "it is not a `def` in one of its sources"

    def _next_step(self, node: Node) -> int | None:
        """Plain fusion grows from the original, and its refinements from that."""
        step = node.proposal.state.get("step") if node.proposal.proposer == self.name else None
        rivals = [sibling.speedup for sibling in node.parent.children] if node.parent else []
        is_worth_refining = step == 0 and node.evaluation.works and node.speedup * _MOST_BEHIND >= max(rivals)
        open_steps = [0] if node.parent is None else range(1, len(self._steps)) if is_worth_refining else []
        taken = [child.proposal.state.get("step") for child in node.children if child.proposal.proposer == self.name]
        return next((step for step in open_steps if step not in taken), None)

    def offers(self, node: Node) -> bool:
        return not self.obstacle and self._next_step(node) is not None

    def begin(self, node: Node, tree: Tree) -> Callable[[], Proposal]:
        step = self._next_step(node)
        assert step is not None
        return lambda: self.proposal(step)

    def proposal(self, step: int = 0) -> Proposal:
        assert self._function and self._problem.definition
        idea, options = self._steps[step]
        beside, device = FileBeside(self._problem), "cuda" if is_gpu(self._problem.arch) else "cpu"
        path = compiled_path(beside.name, self._function, device, options)
        diff = make_diff(self._problem.root, beside.decorating(path, "torch.compile"))
        operators = counted(self._problem.profile.operators or 0, "operator")
        return Proposal(self.name, idea.format(operators=operators), diff, {"step": step})
