"""Writes fused Triton kernels for plain PyTorch code, matched on its traced graph, and then tunes them."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.proposers.file_beside import FileBeside
from pytest_kernelpro.proposers.fusion import Fusion
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.search.tree import Node, Proposal, Tree
from pytest_kernelpro.structure.codegen.region import EAGER, INDUCTOR, Config
from pytest_kernelpro.structure.codegen.replay import Replay
from pytest_kernelpro.structure.fast_path import fast_path
from pytest_kernelpro.structure.freest import freest_trace
from pytest_kernelpro.structure.patterns.division import divide
from pytest_kernelpro.structure.patterns.plan import Plan, plan
from pytest_kernelpro.structure.patterns.rewrites import simplify, tidy
from pytest_kernelpro.target import Target
from pytest_kernelpro.wording import counted

# {"libraries": the nodes that are left to cuDNN and cuBLAS, "choices": a configuration for each region}
State = dict[str, Any]
# A region with less than this share of the work is not worth a candidate of its own.
_LEAST_SHARE = 0.1
_NEAR_BEST = 0.99
# A CUDA graph has to cut the launches by this factor.
_LEAST_SAVING = 2


class Structure:
    """Raises ProposerError, with the cause, if it has no kernel to offer."""

    name, concurrency = "structure", 0

    def __init__(self, problem: Problem, *, fuses: bool = True) -> None:
        """Unless it `fuses`, it keeps PyTorch's own operators, for a CUDA graph of them."""
        function, outline = problem.function, problem.outline
        if importlib.util.find_spec("triton") is None:
            raise ProposerError("Triton is not installed")
        if function is None or outline is None or function.body[0].lineno == function.lineno:
            raise ProposerError("it is not a `def` with a body of its own in one of its sources")
        self._problem, self._fuses = problem, fuses
        self._traced = freest_trace(outline, simplify if fuses else tidy)
        self._plans: dict[tuple[str, ...], Plan] = {}
        if fuses and not self._plan([]).regions:
            raise ProposerError("its operators are library calls with nothing to fuse")
        self._patched(self._start([]))

    def _plan(self, libraries: list[str]) -> Plan:
        if tuple(libraries) not in self._plans:
            graph = self._traced.graph
            self._plans[tuple(libraries)] = plan(graph, libraries) if self._fuses else divide(graph, ())
        return self._plans[tuple(libraries)]

    def _start(self, libraries: list[str], kept: dict[str, Config] | None = None) -> State:
        regions = self._plan(libraries).regions
        choices = {anchor: region.configs()[0] for anchor, region in regions.items()}
        choices |= {a: c for a, c in (kept or {}).items() if a in regions and c in (*regions[a].configs(), EAGER)}
        return {"libraries": libraries, "choices": choices}

    def _neighbours(self, state: State) -> Iterator[State]:
        """One region changed at a time, those with the most work first and most often."""
        regions = self._plan(state["libraries"]).regions
        total = sum(region.cost() for region in regions.values())
        moves: list[tuple[float, State]] = []
        for anchor, region in regions.items():
            share = region.cost() / total
            others = [
                {**state, "choices": state["choices"] | {anchor: c}} for c in (*region.configs(), EAGER, INDUCTOR)
            ]
            if region.rivals_a_library:
                others[-2:] = []
                others.insert(2, self._start(sorted([*state["libraries"], anchor]), state["choices"]))
            elif self._plan(state["libraries"]).is_one_region and not Fusion(self._problem).obstacle:
                others.pop()  # Inductor for all of it is fusion's patch
            moves += [(rank / share, other) for rank, other in enumerate(others, 1) if share >= _LEAST_SHARE]
        ordered = (other for _, other in sorted(moves, key=lambda move: move[0]))
        return (other for other in ordered if any(config != EAGER for config in other["choices"].values()))

    def _next_state(self, node: Node) -> State | None:
        *_, root = node.lineage()
        own = [each for each in _below(root) if each.proposal.proposer == self.name]
        best = max((each.speedup for each in own), default=0.0)
        options: Iterator[State] = iter(())
        if node is root:
            options = itertools.chain([self._start([])], () if best else self._neighbours(self._start([])))
        elif node in own and node.evaluation.works and node.speedup >= _NEAR_BEST * best:
            options = self._neighbours(node.proposal.state)
        tried = [each.proposal.state for each in own]
        return next((state for state in options if state not in tried), None)

    def offers(self, node: Node) -> bool:
        return self._next_state(node) is not None

    def begin(self, node: Node, tree: Tree) -> Callable[[], Proposal]:
        state = self._next_state(node)
        assert state is not None
        return lambda: Proposal(
            self.name, self._idea(state), make_diff(self._problem.root, self._patched(state)), state
        )

    def replayed(self, state: State) -> tuple[str, str]:
        """The idea and the diff for a CUDA graph of that state's kernels, or for no state of PyTorch's own."""
        # Inductor may compile and time again while a graph is captured, so `_start` drops that choice.
        state = self._start(state.get("libraries", []), state.get("choices"))
        replay, launches = Replay(self._traced), self._plan(state["libraries"]).launches
        if launches < _LEAST_SAVING * replay.launches and not replay.called:  # one layer may make any number
            steps = counted(launches, "step") + " once fused" * self._fuses
            raise ProposerError(f"it takes {steps}, and a graph with its copies {replay.launches}")
        is_fused = any(config != EAGER for config in state["choices"].values())
        idea = f"{self._idea(state)}, and replay it all" if is_fused else "replay its operators"
        return f"{idea} as one CUDA graph", make_diff(self._problem.root, self._patched(state, replay))

    def _idea(self, state: State) -> str:
        parts = []
        for anchor, region in self._plan(state["libraries"]).regions.items():
            config = state["choices"][anchor]
            how = config.get("run") or " ".join(f"{key}={value}" for key, value in config.items() if value)
            parts += [f"{' + '.join(region.operators)} ({how})"] if config != EAGER else []
        return f"fuse {'; '.join(parts[:3])}" + (f", and {len(parts) - 3} more" if len(parts) > 3 else "")

    def _patched(self, state: State, replay: Replay | None = None) -> dict[str, str]:
        beside, (major, minor) = FileBeside(self._problem), Target(self._problem.arch).capability
        planned = self._plan(state["libraries"])
        path = fast_path(beside.name, self._traced, planned, state["choices"], (major, minor), replay)
        return beside.tried_first(path, "A CUDA graph" if replay else "Fused Triton kernels")


def _below(node: Node) -> Iterator[Node]:
    for child in node.children:
        yield child
        yield from _below(child)
