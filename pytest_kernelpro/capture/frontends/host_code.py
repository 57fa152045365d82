"""For compilers whose output is host code with kernels inside. With no GPU a call is left out, and those are gated."""

import hashlib
import importlib.metadata
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pytest_kernelpro.capture.frontends.frontend import AbsentGpu, Compiled, Frontend, Listener
from pytest_kernelpro.capture.import_hooks import when_imported
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.model import Origin
from pytest_kernelpro.target import Target
from pytest_kernelpro.targets import elf

_log = logging.getLogger(__name__)


@dataclass
class _State:
    listener: Listener = field(default_factory=Listener)
    # By frontend: why it cannot see its compiler's kernels.
    problems: dict[str, str] = field(default_factory=dict)


state = _State()


class HostCode(Frontend):
    """On a GPU the driver shows these kernels, under the same names."""

    origin: ClassVar[Origin]
    # The module to wait for, and the distribution that has its version.
    module: ClassVar[str]
    distribution: ClassVar[str]
    gpu: AbsentGpu

    def patch(self) -> None:
        """Once the compiler is imported: have its calls go to `left_out`."""
        raise NotImplementedError

    def readiness(self) -> tuple[bool, str]:
        try:
            return True, importlib.metadata.version(self.distribution)
        except importlib.metadata.PackageNotFoundError:
            return False, f"{self.distribution} is not installed"

    def install(self, absent_gpu: AbsentGpu | None) -> None:
        if absent_gpu:
            self.gpu = absent_gpu
            when_imported(self.module, self._patch_or_say_why_not)

    def _patch_or_say_why_not(self) -> None:
        try:
            self.patch()
        except (ImportError, AttributeError) as error:
            _log.debug("a compiler could not be patched", exc_info=True)
            self.could_not_patch(error)

    def could_not_patch(self, error: Exception) -> None:
        state.problems[self.origin] = f"{self.title} has changed inside ({error}), so its kernels cannot be seen"

    @property
    def target(self) -> Target:
        """What these compilers build for. They keep one build in a process, whatever the device."""
        return Target(self.gpu.targets[0])

    @contextmanager
    def reporting_to(self, listener: Listener) -> Iterator[None]:
        outer, state.listener = state.listener, listener
        try:
            yield
        finally:
            state.listener = outer
            if self.origin in state.problems:
                listener.missed(state.problems[self.origin])

    def kernels_in(self, cubins: Sequence[bytes], file: str = "") -> list[Compiled]:
        """Raises NotChecked if none is for the target."""
        built_for = {cubin: elf.cubin_arch(cubin) for cubin in cubins}
        usable = [cubin for cubin, arch in built_for.items() if elf.runs_on(arch, self.target.name)]
        if cubins and not usable:
            arches = ", ".join(sorted(set(built_for.values())))
            raise NotChecked(f"a kernel of {self.title} is built for {arches}, not for {self.target.name}")
        versions = {self.distribution: importlib.metadata.version(self.distribution)} if self.distribution else {}
        # Newest last, as the driver prefers the closest architecture.
        kernels = {
            symbol: cubin
            for cubin in sorted(usable, key=lambda cubin: Target(built_for[cubin]).number)
            for symbol, (_, is_kernel) in elf.cubin_functions(cubin).items()
            if is_kernel
        }
        if not kernels:
            raise NotChecked(f"what {self.title} built holds no machine code that can be read")
        return [
            Compiled(
                symbol,
                f"{symbol} {hashlib.sha256(cubin).hexdigest()}",
                self.target.name,
                cubin,
                file,
                origin=self.origin,
                toolchain=versions,
            )
            for symbol, cubin in kernels.items()
        ]

    def left_out(self, kernels: Callable[[], Sequence[Compiled]], written: Sequence[Any] | None) -> None:
        """In place of a call."""
        self.report(kernels)
        self.gpu.host_code_left_out = True
        self.gpu.launch_left_out(written)

    def report(self, kernels: Callable[[], Sequence[Compiled]]) -> None:
        try:
            for kernel in kernels():
                state.listener.launched(kernel.key, lambda kernel=kernel: kernel, direct=False)  # type: ignore[misc]
        except NotChecked as gap:
            state.listener.missed(str(gap))
        if others := self.gpu.targets[1:]:
            state.listener.missed(f"{self.title} builds for one target in a run, so {', '.join(others)} needs its own")


def remembered(owner: object, find: Callable[[], Sequence[Compiled]]) -> Callable[[], Sequence[Compiled]]:
    """A compiled function is called many times, and taken apart once."""

    def kernels() -> Sequence[Compiled]:
        if "_kernelpro_kernels" not in vars(owner):
            vars(owner)["_kernelpro_kernels"] = find()
        return vars(owner)["_kernelpro_kernels"]  # type: ignore[no-any-return]

    return kernels
