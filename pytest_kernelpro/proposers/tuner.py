"""Tunes the tile sizes, warps and stages of the Triton launches that a kernel makes."""

import itertools
from collections.abc import Callable

from pytest_kernelpro.capture.gpus import GPUS
from pytest_kernelpro.capture.launch_site import LaunchSite
from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.triton_knobs import Config, Space, anatomy_of
from pytest_kernelpro.proposers.triton_launch import AutotunedLaunch, DirectLaunch
from pytest_kernelpro.search.tree import Node, Proposal, Tree

_LEAST_SHARED_BYTES = 99 << 10


class Tuner:
    """For one launch site. Raises ProposerError, with the cause, if it cannot rewrite that."""

    concurrency = 0

    def __init__(self, problem: Problem, site: LaunchSite) -> None:
        self.name, self._problem, self._kernel = "tuner", problem, site.kernel
        anatomy = anatomy_of(site.kernel_source, site.values | (site.configs[0] if site.configs else {}))
        self._launch = (AutotunedLaunch if site.configs else DirectLaunch)(problem, site, anatomy)
        sizes = [tensor.element_bytes for tensor in site.tensors.values() if tensor.is_launch_argument]
        shared = GPUS[problem.arch].shared_bytes if problem.arch in GPUS else _LEAST_SHARED_BYTES
        self._space = Space(anatomy, self._launch.start, min(sizes, default=2), shared, self._launch.largest_tile)
        self._offered = [{knob: config.get(knob) for knob in self._launch.start} for config in site.configs]
        if not any(map(self._space.allows, self._space.neighbours(self._space.start))):
            raise ProposerError(f"{site.kernel} has no setting that can be changed")

    def _next_config(self, node: Node) -> Config | None:
        if node.parent is None:
            options = itertools.chain(self._space.first_guesses(), self._space.neighbours(self._space.start))
        elif node.proposal.state.get("kernel") == self._kernel and node.evaluation.works:
            options = itertools.chain(self._space.neighbours(node.proposal.state["config"]))
        else:
            return None
        *_, root = node.lineage()
        tried = [*self._offered, *self._tried_below(root)]
        return next((config for config in options if config not in tried and self._space.allows(config)), None)

    def _tried_below(self, node: Node) -> list[Config]:
        own = [node.proposal.state["config"]] if node.proposal.state.get("kernel") == self._kernel else []
        return own + [config for child in node.children for config in self._tried_below(child)]

    def offers(self, node: Node) -> bool:
        return self._next_config(node) is not None

    def begin(self, node: Node, tree: Tree) -> Callable[[], Proposal]:
        config = self._next_config(node)
        assert config is not None

        def propose() -> Proposal:
            diff = make_diff(self._problem.root, {self._launch.path: self._launch.rewrite(config)})
            settings = ", ".join(f"{knob}={value}" for knob, value in config.items())
            return Proposal(
                self.name, f"launch {self._kernel} with {settings}", diff, {"kernel": self._kernel, "config": config}
            )

        return propose
