"""What proposers are told about the kernel. It holds no input values, hidden or not."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

from pytest_kernelpro.capture.call import CallOutline
from pytest_kernelpro.capture.frontends.launch_site import LaunchSite
from pytest_kernelpro.model import Finding, Profile
from pytest_kernelpro.proposers.source_edits import function_at
from pytest_kernelpro.search.tree import Times


@dataclass(frozen=True)
class Problem:
    root: Path
    name: str
    # The files that a patch may change, by path from the root, with their text.
    sources: dict[str, str]
    # Where the called function is defined: the file, and the line of its first decorator or its `def`.
    definition: tuple[str, int] | None
    inputs: tuple[str, ...]
    arch: str
    profile: Profile
    # Its paths are from the root too.
    sites: tuple[LaunchSite, ...] = ()
    # Whether all that it launches comes from PyTorch's own operators.
    is_plain_pytorch: bool = False
    # False for a bare launch, whose sizes the verifier cannot vary.
    sizes_vary: bool = True
    multiprocessors: int = 0
    language: str = "any"
    toolchain: tuple[str, ...] = ()
    outline: CallOutline | None = None
    # The advice on the kernel as it is.
    findings: tuple[Finding, ...] = ()
    # Whether energy is the second objective.
    saves_energy: bool = False
    # Whether the time to beat is that of the forward and the backward pass together.
    times_backward: bool = False
    times: Times = field(default_factory=dict)
    # The arguments of the function's other calls, each with its time.
    other_calls: tuple[str, ...] = ()
    # The source or the name of the test's reference.
    reference: str = ""
    # What PyTorch takes for the same call, by a description of each version.
    yardsticks_us: dict[str, float] = field(default_factory=dict)
    # Whether a call waits for the GPU, or copies from or to the host.
    involves_the_host: bool = False
    # The marker's `assume`, in words.
    promises: tuple[str, ...] = ()

    @property
    def function(self) -> ast.FunctionDef | None:
        """The called function, if it is a `def` in one of the sources."""
        path, line = self.definition or ("", 0)
        return function_at(self.sources[path], line) if path in self.sources else None
