"""A launch as the user's code wrote it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any


@dataclass(frozen=True)
class LaunchRequest:
    """The expression `kernel[grid](...)`, before any autotuner or heuristic has seen it."""

    name: str
    launch: Callable[..., None]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frame: FrameType
    function: Callable[..., Any]
    parameters: tuple[str, ...]
    constants: tuple[str, ...]
    configs: tuple[dict[str, Any], ...]
    grid: Any = None
    # By the name that each sets.
    heuristics: dict[str, Callable[..., Any]] = field(default_factory=dict)
    has_config_hook: bool = False
    # The constants and options that reach the compiler. Empty until the launch has run.
    ran: dict[str, Any] = field(default_factory=dict)
