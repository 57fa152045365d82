"""All that can be tuned about one Triton launch, with each setting given to the rewrite that can reach it."""

from collections.abc import Callable
from typing import TypeVar

from pytest_kernelpro.capture.frontends.launch_site import LaunchSite
from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.proposers.launch_guard import Reach
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.source_edits import Draft
from pytest_kernelpro.proposers.triton_decorators import AutotunedLaunch, OverriddenLaunch
from pytest_kernelpro.proposers.triton_knobs import DEFAULTS, Config, Space, anatomy_of
from pytest_kernelpro.proposers.triton_launch import DirectLaunch
from pytest_kernelpro.target import Target

_LEAST_SHARED_BYTES = 99 << 10
_Rewrite = TypeVar("_Rewrite", DirectLaunch, AutotunedLaunch, OverriddenLaunch)


class LaunchSettings:
    """Raises ProposerError, with the causes, if no setting can be reached."""

    def __init__(self, problem: Problem, site: LaunchSite) -> None:
        self._site = site
        anatomy = anatomy_of(site.kernel_source, site.settings)
        obstacles: list[str] = []
        self._rewrites: list[DirectLaunch | AutotunedLaunch | OverriddenLaunch] = []
        reached: Config = {}

        def attempt(make: Callable[[], _Rewrite]) -> _Rewrite | None:
            try:
                rewrite = make()
            except ProposerError as obstacle:
                obstacles.append(str(obstacle))
                return None
            self._rewrites.append(rewrite)
            reached.update(rewrite.start)
            return rewrite

        direct = attempt(lambda: DirectLaunch(problem, site, anatomy))
        self._autotuned = attempt(lambda: AutotunedLaunch(problem, site, anatomy)) if site.configs else None
        attempt(lambda: OverriddenLaunch(problem, site, anatomy, taken=tuple(reached)))
        if not reached:
            raise ProposerError(", and ".join(dict.fromkeys(obstacles)))
        self._reached = reached
        settings = DEFAULTS | site.settings
        sizes = [tensor.element_bytes for tensor in (site.arguments or site.tensors).values()]
        self.space = Space(
            anatomy,
            {knob: settings[knob] for knob in DEFAULTS} | reached,
            min(sizes, default=2),
            Target(problem.arch).shared_bytes(otherwise=_LEAST_SHARED_BYTES),
            {name: size for rewrite in self._rewrites for name, size in rewrite.largest_tile.items()},
            {name: settings[name] for name in anatomy.blocks if name not in reached},
            direct.inherited if direct else (),
        )

    def effective(self, config: Config) -> Config:
        """Without what no edit can change, and what the autotuner would choose for itself."""
        start = self.space.start
        config = start | {knob: value for knob, value in config.items() if knob in self._reached}
        if self._autotuned:
            return config | self._autotuned.start if self._autotuned.holds(config) else config
        is_listed = any(all(held.get(k, start[k]) == config[k] for k in config) for held in self._site.configs)
        return start if is_listed else config

    def edit(self, draft: Draft, config: Config, reach: Reach) -> None:
        for rewrite in self._rewrites:
            rewrite.edit(draft[rewrite.path], config, reach)
