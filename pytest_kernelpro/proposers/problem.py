"""What proposers are told about the kernel. It holds no input values, hidden or not."""

from dataclasses import dataclass
from pathlib import Path

from pytest_kernelpro.capture.launch_site import LaunchSite
from pytest_kernelpro.model import Profile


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
