"""What a frontend is: one way of seeing kernels, such as a compiler's launches or the files that a build made."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from pytest_kernelpro.capture.frontends.cupti import Event
from pytest_kernelpro.capture.frontends.launch_request import LaunchRequest
from pytest_kernelpro.capture.habits import Sizes
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.model import Origin
from pytest_kernelpro.target import LaunchShape


@dataclass(frozen=True)
class Compiled:
    """A kernel as it was launched."""

    name: str
    key: str
    arch: str
    cubin: bytes
    file: str
    signature: dict[str, Any] | None = None
    # For an autotuned kernel: what each of its configurations compiles to.
    alternatives: Callable[[], Iterator[bytes]] | None = None
    ptx: str = ""
    # For an autotuned kernel: the configurations that are gated.
    sample: "Callable[[], Sample] | None" = None
    origin: Origin = "triton"
    # The compiler's version, by its name.
    toolchain: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    """Those of a launch's configurations that are gated. It does not depend on which of them a GPU picks."""

    builds: tuple[Compiled, ...]
    # Given the baseline's signatures: what those of the other configurations compile to, and a few more.
    rest: Callable[[Sequence[dict[str, Any]]], Iterator[bytes]]
    # Says which were left out, if any were.
    note: str = ""
    gaps: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sighting:
    """Machine code that ran, or that the marker names."""

    symbol: str
    origin: Origin
    arch: str
    code: bytes | Path | None
    file: str = ""
    from_project: bool = True
    signature: dict[str, Any] | None = None
    alternatives: Callable[[], Iterator[bytes]] | None = None
    ptx: str = ""
    sample: Callable[[], Sample] | None = None
    toolchain: dict[str, str] = field(default_factory=dict)
    key: str = ""

    @classmethod
    def of(cls, kernel: Compiled, *, from_project: bool = True) -> "Sighting":
        return cls(
            kernel.name,
            kernel.origin,
            kernel.arch,
            kernel.cubin,
            kernel.file,
            from_project,
            kernel.signature,
            kernel.alternatives,
            kernel.ptx,
            kernel.sample,
            kernel.toolchain,
            kernel.key,
        )


@dataclass
class Wanted:
    """Code that a test asks to have gated whether or not it ran, and what stood in the way."""

    files: Sequence[Path]
    globs: Sequence[str]
    arches: Sequence[str]
    # A file's name as the user knows it.
    shown: Callable[[Path], str]
    gaps: list[str] = field(default_factory=list)
    # (file, architecture, what it does have code for)
    without_code: list[tuple[str, str, str]] = field(default_factory=list)
    has_cuda_binaries: bool = False
    # The files of extensions that the test has called.
    called: Sequence[Path] = ()


class Listener:
    """What frontends report to."""

    def requested(self, describe: Callable[[], LaunchRequest]) -> None: ...

    def launched(self, key: str, describe: Callable[[], Compiled], *, direct: bool) -> None:
        """`key` is the same for each launch of one build. `describe` raises NotChecked if it cannot.

        `direct` is for a compiled kernel that was launched without its JIT function, as Inductor may do.
        """

    def missed(self, what: str) -> None:
        """Something was launched that cannot be gated."""

    def called_into(self, file: Path) -> None:
        """A function of this built file was called, and may have launched any of its kernels."""

    def noted(self, remark: str) -> None: ...

    def shaped(self, key: str, describe: Callable[[], tuple[LaunchShape, Sizes]]) -> None:
        """After `launched`, from a frontend that knows the launch's grid."""

    def trial(self) -> AbstractContextManager[None]:
        """Entered while an autotuner tries a configuration."""
        return nullcontext()

    def driver_called(self, event: Event, symbol: str, grid: tuple[int, ...]) -> None: ...


class AbsentGpu(Protocol):
    """With --kernelpro-target: launches compile for these GPUs, and do not run."""

    targets: tuple[str, ...]
    project: Project
    gpu_used: bool
    # It would have checked its arguments, and might have raised.
    host_code_left_out: bool

    def guessed(self, result: Any) -> Any:
        """The same result, whose shape may be wrong. A test that then fails has only stopped."""

    def launch_left_out(self, written: Sequence[Any] | None) -> None:
        """With the tensors that it would have written, or None if that could be any."""

    def compile_left_out(self, why: str) -> None:
        """A function under torch.compile runs, and its kernels are not known."""

    def allow_tracing(self) -> None:
        """From now on, a compiler's fake tensors may be on the GPU."""

    def compiling(self) -> AbstractContextManager[None]:
        """Inside it, PyTorch's compilers too are told of the target, and no operator is left out."""

    def switched_on(self) -> AbstractContextManager[None]: ...


class Frontend(Protocol):
    """Subclass it, override what applies, and add a line to registry.py."""

    title: ClassVar[str] = ""

    def readiness(self) -> tuple[bool, str] | None:
        """For `kernelpro doctor`: whether it can gate here with no GPU, and with what, or what is missing."""
        return None

    def install(self, absent_gpu: AbsentGpu | None) -> None:
        """Once in a process, before the project's code is imported."""
        return

    def reporting_to(self, listener: Listener) -> AbstractContextManager[None]:
        """Entered around a test."""
        return nullcontext()

    def set_paused(self, listener: Listener, paused: bool) -> None:
        """A paused listener ignores what it hears, so this is only for reports that cost time."""
        return

    def is_launching(self) -> bool:
        """Whether a launch that the driver sees now is one that this frontend reports."""
        return False

    def find(self, wanted: Wanted) -> list[Sighting]:
        """After a test: kernels that are gated without having been launched."""
        return []
