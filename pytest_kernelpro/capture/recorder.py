"""Recording which kernels one test runs, and what each call puts on the device."""

import math
import platform
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType

import pytest_kernelpro
from pytest_kernelpro.capture.frontends import cupti, triton_adapter
from pytest_kernelpro.capture.frontends.frontend import Compiled, Listener
from pytest_kernelpro.capture.frontends.frontend import Sighting as Sighting
from pytest_kernelpro.capture.frontends.launch_request import LaunchRequest
from pytest_kernelpro.capture.frontends.registry import frontends
from pytest_kernelpro.capture.habits import Habits, Sizes, is_large_copy
from pytest_kernelpro.capture.project import Caller, Project
from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.model import CallLaunches, Evidence, Location, Origin, Reading, Value
from pytest_kernelpro.target import LaunchShape

_TRAIT_OF = {"launch": "launches", "graph": "launches", "sync": "host_syncs", "transfer": "transfers"}


@dataclass
class Tally:
    """The launches, syncs and transfers of one call."""

    name: str
    arch: str
    has_own_kernel: bool = False
    # Whether a launch would have been counted, so that none is a finding and not blindness.
    is_observed: bool = False
    grids: list[tuple[int, ...]] = field(default_factory=list)
    places: dict[str, list[Location | None]] = field(default_factory=lambda: {key: [] for key in _TRAIT_OF.values()})
    # The size of the tensors of its largest Triton launch, and of each copy or cast on the device.
    data_bytes: int = 0
    copies: list[tuple[int, Location | None]] = field(default_factory=list)

    @property
    def counted(self) -> dict[str, list[Location | None]]:
        """Copies only beside a launch whose size is known."""
        large = [location for size, location in self.copies if is_large_copy(size, self.data_bytes)]
        return self.places | ({"copies": large} if self.data_bytes else {})


class Recorder(Listener):
    def __init__(
        self, project: Project, reference: CodeType | None, tracer: cupti.DriverTracer | None, arch: str
    ) -> None:
        self._project, self._reference, self._tracer, self._arch = project, reference, tracer, arch
        self._frontends = frontends(tracer)
        self._seen: dict[bool, dict[str, Sighting]] = {True: {}, False: {}}
        self._tallies: dict[bool, list[Tally]] = {True: [], False: []}
        self._called: dict[bool, set[Path]] = {True: set(), False: set()}
        self._scope: Tally | None = None
        self._entry: FrameType | None = None
        self._paused = False
        self._just_launched = ""
        self.has_scopes = self._is_on = False
        self.habits = Habits()
        # Whether `copied` hears of every large copy.
        self.sees_copies = False
        self.gaps: list[str] = []
        self.notes: set[str] = set()
        self.on_request: Callable[[LaunchRequest], None] | None = None
        self.on_triton_launch: Callable[[], None] = lambda: None

    @property
    def in_scope(self) -> bool:
        return self._scope is not None

    @property
    def sightings(self) -> list[Sighting]:
        """If the test marks out what to watch, with the fixture or `region()`, then only that."""
        return list(self._seen[self.has_scopes].values())

    def calls(self) -> list[CallLaunches]:
        """For each function, the most that any one call of it did."""
        worst: dict[tuple[str, str], dict[str, list[Location | None]]] = {}
        tallies = self._tallies[self.has_scopes]
        # Beside a function that launches the project's kernels, one that launches none is a reference or set-up.
        own = {tally.name for tally in tallies if tally.has_own_kernel}
        for tally in tallies if self.has_scopes or not own else [tally for tally in tallies if tally.name in own]:
            places = worst.setdefault((tally.name, tally.arch), {})
            places |= {trait: max(places.get(trait, []), found, key=len) for trait, found in tally.counted.items()}
        observed = {(tally.name, tally.arch) for tally in tallies if tally.is_observed}
        return [
            CallLaunches(name, arch, self._reading(places))
            for (name, arch), places in worst.items()
            if places["launches"] or (name, arch) in observed
        ]

    def _reading(self, places: dict[str, list[Location | None]]) -> Reading:
        traits: dict[str, Value] = {trait: len(found) for trait, found in places.items()}
        evidence = {
            trait: Evidence("", self._project.localise(Counter(found).most_common(1)[0][0]))
            for trait, found in places.items()
            if found
        }
        return Reading(traits, evidence)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for frontend in self._frontends:
                stack.enter_context(frontend.reporting_to(self))
            self._is_on = True
            self._tell_frontends()
            try:
                yield
            finally:
                self._is_on = pytest_kernelpro.is_recording = False
                self._entry = None
                self.habits.end()

    @contextmanager
    def scope(self, name: str, *, counted: bool = True, arch: str = "") -> Iterator[Tally]:
        outer, self._scope = self._scope, Tally(name, arch or self._arch)
        self.has_scopes = True
        if counted:
            self._tallies[True].append(self._scope)
        try:
            yield self._scope
        finally:
            self._scope = outer

    @contextmanager
    def paused(self, paused: bool = True) -> Iterator[None]:
        outer, self._paused = self._paused, paused
        self._tell_frontends()
        try:
            yield
        finally:
            self._paused = outer
            self._tell_frontends()

    trial = paused

    def _tell_frontends(self) -> None:
        pytest_kernelpro.is_recording = self._is_on and not self._paused
        for frontend in self._frontends:
            frontend.set_paused(self, self._paused)

    def location(self) -> Location | None:
        """The line of the project or of the test that is running."""
        return self._project.caller(None).location

    def _caller(self) -> Caller | None:
        """None for what is not under test."""
        if self._paused:
            return None
        caller = self._project.caller(None if self.in_scope else self._reference)
        return None if caller.in_reference or caller.in_trial else caller

    def requested(self, describe: Callable[[], LaunchRequest]) -> None:
        if self.on_request and self._caller():
            self.on_request(describe())

    def launched(self, key: str, describe: Callable[[], Compiled], *, direct: bool) -> None:
        self.on_triton_launch()
        seen = self._seen[self.in_scope]
        if key in seen:
            self._just_launched = seen[key].symbol
        elif (caller := self._caller()) and not (direct and caller.in_inductor):
            try:
                kernel = describe()
            except NotChecked as gap:
                self.gaps.append(str(gap))
                return
            # Only Triton says where a kernel is defined.
            own = (
                caller.entry is not None or kernel.origin != "triton" or self._project.relative(kernel.file) is not None
            )
            seen[key] = Sighting.of(kernel, from_project=own)
            self._just_launched = kernel.name

    def missed(self, what: str) -> None:
        if self._caller() and what not in self.gaps:
            self.gaps.append(what)

    def called_into(self, file: Path) -> None:
        if self._caller():
            self._called[self.in_scope].add(file)

    @property
    def called_files(self) -> list[Path]:
        return sorted(self._called[self.has_scopes])

    def noted(self, remark: str) -> None:
        if remark and self._caller():
            self.notes.add(remark)

    def shaped(self, key: str, describe: Callable[[], tuple[LaunchShape, Sizes]]) -> None:
        if self._paused or not (sighting := self._seen[self.in_scope].get(key)):
            return
        shape, sizes = describe()
        self.habits.launched(key, sighting.symbol, shape, sizes)
        if not (caller := self._caller()):
            return
        if self.sees_copies and caller.entry:
            self.habits.launched_in(caller.entry, sighting.symbol, shape)
        elif self._tracer and (tally := self._scope or self._tally_of(caller.entry)):
            tally.data_bytes = max(tally.data_bytes, shape.data_bytes or 0)

    def copied(self, storage: object) -> None:
        """With the new memory of a large copy or cast on the device."""
        if (caller := self._caller()) and caller.entry:
            self.habits.copied_in(caller.entry, storage, caller.location)

    def graph_ran(self, code: CodeType) -> None:
        if self._caller():
            self.habits.graph_ran(code.co_filename, code.co_name)

    def gave_up_compiling(self, code: CodeType) -> None:
        if not self._paused:
            self.habits.fell_to_eager(Location(code.co_filename, code.co_firstlineno))

    def compiled_cpu_code_ran(self, library: Path) -> None:
        if str(library) not in self._seen[self.in_scope] and self._caller():
            self._seen[self.in_scope][str(library)] = Sighting("kernel", "inductor", platform.machine(), library)

    def driver_called(self, event: cupti.Event, symbol: str, grid: tuple[int, ...]) -> None:
        caller = self._caller()
        if caller is None or self._tracer is None:
            return
        tally = self._scope or self._tally_of(caller.entry)
        if tally and (size := cupti.copied_bytes(event, symbol, grid)):
            tally.copies.append((size, caller.location))
        if tally and event in _TRAIT_OF:
            tally.places[_TRAIT_OF[event]].append(caller.location)
            tally.grids.append(grid)
        if event != "launch":
            return
        seen = self._seen[self.in_scope]
        is_reported = symbol == self._just_launched or any(each.is_launching() for each in self._frontends)
        if not is_reported and symbol not in seen:
            origin: Origin = (
                "inductor" if caller.in_inductor else "library" if cupti.launched_by_vendor_library(symbol) else "cuda"
            )
            seen[symbol] = Sighting(symbol, origin, self._arch, None)
        if not is_reported and seen[symbol].origin == "cuda" and grid:
            self.habits.launched(symbol, symbol, LaunchShape(math.prod(grid[:3]), math.prod(grid[3:6])), {})
        if tally and (is_reported or seen[symbol].origin != "library"):
            tally.has_own_kernel = True

    def _tally_of(self, entry: FrameType | None) -> Tally | None:
        """With no scope, each call from the test into the project's code is one call."""
        if entry is not None and entry is not self._entry:
            self._tallies[False].append(Tally(entry.f_code.co_qualname, self._arch))
        self._entry = entry
        return None if entry is None else self._tallies[False][-1]


def report_cpu_code(library: Path) -> None:
    if isinstance(recorder := triton_adapter.state.listener, Recorder):
        recorder.compiled_cpu_code_ran(library)


def report_graph(code: CodeType) -> None:
    if isinstance(recorder := triton_adapter.state.listener, Recorder):
        recorder.graph_ran(code)


def report_giving_up(code: CodeType) -> None:
    if isinstance(recorder := triton_adapter.state.listener, Recorder):
        recorder.gave_up_compiling(code)
