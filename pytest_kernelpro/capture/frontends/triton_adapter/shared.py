"""What the parts of the adapter share."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_kernelpro.capture.frontends.frontend import Listener
from pytest_kernelpro.capture.frontends.launch_request import LaunchRequest
from pytest_kernelpro.capture.frontends.triton_adapter.driver import StandInDriver

OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


class JitCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class TunerCall:
    tuner: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    configs: list[Any]
    # Those that its pruning leaves, once that is known.
    offered: list[Any] | None = None


class _Thread(threading.local):
    jit_call: JitCall | None = None
    tuner_call: TunerCall | None = None
    in_trial = False
    launches_heard = 0
    # While a launch is under way: those of its requests that a listener has asked for.
    requests: tuple[LaunchRequest, ...] | None = None
    # While the adapter itself compiles a configuration: what the JIT function gave, and how it was called.
    probes: list[tuple[Any, JitCall]] | None = None


@dataclass
class _State:
    listener: Listener = field(default_factory=Listener)
    installed: bool = False
    problem: str = ""
    driver: StandInDriver | None = None
    is_unwatched: bool = False
    # Whether an autotuner is to take a configuration without timing any.
    is_untuned: Callable[[Any], bool] = lambda _: False


state = _State()
thread = _Thread()


def version() -> str:
    return str(getattr(sys.modules.get("triton"), "__version__", ""))


def changed_inside(how: object) -> str:
    return f"Triton {version()} has changed inside ({how}), so its kernels cannot be seen"


def method(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return wrapped


def launch_method(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """One that every launch goes through, and that steps aside in a timed call."""

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if state.is_unwatched else wrapper(original, *args, **kwargs)

    return wrapped


def machine_code(kernel: Any) -> bytes:
    return kernel.asm["amdgcn"].encode() if kernel.metadata.target.backend == "hip" else kernel.asm["cubin"]  # type: ignore[no-any-return]


def layers(kernel: Any) -> list[Any]:
    """Autotuners, heuristics and a library's own wrappers from the outside in, and last the JIT function."""
    found = [kernel]
    while not is_jit(found[-1]) and hasattr(found[-1], "fn"):
        found.append(found[-1].fn)
    return found


def is_jit(kernel: Any) -> bool:
    """A wrapper may hand on every attribute of the function that it wraps."""
    return hasattr(kernel, "params") and inspect.isfunction(getattr(kernel, "fn", None))


def jit_function(kernel: Any) -> Any:
    return layers(kernel)[-1]
