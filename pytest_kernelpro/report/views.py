"""Results rearranged for the HTML report: table rows, bars, the search tree and the diff."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_kernelpro.measure.gaps import MAX_SPANS, length_us
from pytest_kernelpro.measure.launch_class import class_and_floor
from pytest_kernelpro.model import CallLaunches, Candidate, Kernel, Launch, Profile, Span, TestResult, Value
from pytest_kernelpro.report import claims

_MOST_OPCODES = 12
_UNITS = {
    "dram_busy": "DRAM",
    "l2_busy": "L2",
    "l1_busy": "L1",
    "tensor_busy": "tensor cores",
    "fma_busy": "fp32 pipe",
    "slow_pipe_busy": "a slower pipe",
    "issue_busy": "issue",
}


@dataclass(frozen=True)
class OverviewRow:
    """One test in the overview."""

    result: TestResult
    status: claims.Label
    urgency: int
    kernels: list[str]
    codes: list[str]
    time_us: float | None
    roofline_share: float | None
    speedup: float | None
    energy_saved: float | None = None


@dataclass(frozen=True)
class Mix:
    """A kernel's machine code, beside what the patch made of it."""

    before: Kernel | None
    after: Kernel | None
    # The baseline's traits, if `before` has regressed from them.
    was: dict[str, Value] | None = None

    @property
    def sides(self) -> list[tuple[str, Kernel]]:
        return [(style, kernel) for style, kernel in (("before", self.before), ("after", self.after)) if kernel]

    @property
    def titles(self) -> dict[str, str]:
        return {"before": "Before" if self.after and not self.was else "Now", "after": "Patched"}

    @property
    def columns(self) -> dict[str, dict[str, Value]]:
        """The traits under each title."""
        own = {self.titles[style]: kernel.reading.traits for style, kernel in self.sides}
        return {"Was": self.was} | own if self.was else own

    @property
    def traits(self) -> list[str]:
        """Those that differ come first."""
        names = dict.fromkeys(name for _, kernel in self.sides for name in kernel.reading.traits)
        return sorted(names, key=lambda name: not self.differs(name))

    def differs(self, trait: str) -> bool:
        return len({column.get(trait) for column in self.columns.values()}) > 1

    @property
    def opcodes(self) -> list[tuple[str, int]]:
        """The commonest on either side, each with its larger count."""
        most: dict[str, int] = {}
        for _, kernel in self.sides:
            for opcode, count in kernel.reading.instruction_mix.items():
                most[opcode] = max(count, most.get(opcode, 1))
        ranked = enumerate(sorted(most.items(), key=lambda item: -item[1]))
        return [(opcode, count) for rank, (opcode, count) in ranked if rank < _MOST_OPCODES or opcode.endswith("MMA")]


def row(result: TestResult) -> OverviewRow:
    status = claims.status(result)
    speedup = max((win.comparison.speedup for win in claims.wins(result) if win.objective == "speed"), default=None)
    saved = max(filter(None, map(claims.energy_saved, claims.wins(result))), default=None)
    slowest = max(result.profiles, key=lambda profile: profile.median_us, default=None)
    floor = floor_us(slowest) if slowest and slowest.median_us else None
    names = [*(profile.name for profile in result.profiles), *(kernel.name for kernel in result.kernels)]
    return OverviewRow(
        result,
        status,
        urgency=0 if status.tone == "bad" else 1 if speedup or saved else 2 if status.tone == "warn" else 3,
        kernels=list(dict.fromkeys([*names, *(call.name for call in result.calls)])),
        codes=list(dict.fromkeys([*result.blocked_by, *(finding.code for finding in result.findings)])),
        time_us=slowest.median_us if slowest else None,
        roofline_share=floor / slowest.median_us if slowest and floor else None,
        speedup=speedup,
        energy_saved=saved,
    )


def floor_us(profile: Profile) -> float | None:
    placed = class_and_floor(profile)
    return placed[1] if placed else None


def busiest_unit(launch: Launch) -> str:
    shares = {name: float(launch.counters[metric]) for metric, name in _UNITS.items() if metric in launch.counters}
    unit = max(shares, key=lambda name: shares[name], default="")
    return unit and f"{unit}, {shares[unit]:.0%}"


def recorded_traits(result: TestResult, subject: Kernel | CallLaunches) -> dict[str, Value] | None:
    """What the gate compared it with, if it found a regression."""
    for finding in result.findings:
        compared = finding.compared
        is_about_it = compared and (finding.subject, compared.arch) == (subject.name, subject.arch)
        if compared and is_about_it and subject.reading.traits.items() <= compared.now.items():
            return compared.was
    return None


def mixes(result: TestResult) -> list[Mix]:
    after = [kernel for win in claims.wins(result) for kernel in win.kernels_after]
    pairs = []
    for kernel in result.kernels:
        twin = next((other for other in after if (other.name, other.arch) == (kernel.name, kernel.arch)), None)
        if twin:
            after.remove(twin)
        pairs.append(Mix(kernel, twin, recorded_traits(result, kernel)))
    return pairs + [Mix(None, kernel) for kernel in after]


def timeline(profile: Profile) -> tuple[float, list[tuple[str, float, list[Span]]]]:
    """The call's length, and one lane for each name, with its total time."""
    lanes: dict[str, list[Span]] = {}
    for span in profile.timeline:
        lanes.setdefault(span.name, []).append(span)
    length = length_us(profile.timeline)
    return length, [(name, sum(span.duration_us for span in spans), spans) for name, spans in lanes.items()]


def timeline_extent(profile: Profile) -> str:
    count = len(profile.timeline)
    return "one call" if count < MAX_SPANS else f"the first {count} events of a call"


def tree(candidates: Sequence[Candidate]) -> Iterator[tuple[int, Candidate]]:
    """Depth first, each with its depth."""
    known = {candidate.id for candidate in candidates}
    children: dict[int, list[Candidate]] = {}
    for candidate in candidates:
        parent = candidate.parent if candidate.parent in known and candidate.parent < candidate.id else 0
        children.setdefault(parent, []).append(candidate)
    waiting = [(1, candidate) for candidate in reversed(children.pop(0, []))]
    while waiting:
        depth, candidate = waiting.pop()
        yield depth, candidate
        waiting += [(depth + 1, child) for child in reversed(children.pop(candidate.id, []))]


def diff_lines(diff: str) -> Iterator[tuple[str, str]]:
    """Each line with its CSS class."""
    for line in diff.removesuffix("\n").split("\n"):
        is_header = line.startswith(("--- ", "+++ ", "@@"))
        yield "hunk" if is_header else {"+": "added", "-": "removed"}.get(line[:1], "context"), line.rstrip("\r")
