"""What a run finds, as frozen types that map one to one onto results.json."""

from dataclasses import dataclass, field
from typing import Any, Literal

Value = bool | int | float | str
Origin = Literal["triton", "inductor", "cuda", "library", "cpu", "cute", "tilelang", "extension"]
Severity = Literal["critical", "high", "medium", "low"]
TestOutcome = Literal["checked", "new", "partly-checked", "not-checked"]
CandidateOutcome = Literal["faster", "not-faster", "wrong", "crashed", "timeout", "invalid"]
Verdict = Literal["faster", "slower", "same", "inconclusive"]
EnergyVerdict = Literal["less", "more", "inconclusive"]
Objective = Literal["speed", "energy"]
# A search is complete when it has had all its candidates, or all that its proposers can give.
Ending = Literal["complete", "at-the-roofline", "stalled", "out-of-time", "not-searched", "failed"]
Bottleneck = Literal["compute-bound", "memory-bound", "latency-bound", "mixed"]
SpanKind = Literal["launch", "copy", "transfer", "sync", "allocation"]

RESULTS_FORMAT = 1
# The rivals: what a user can have for one line of PyTorch.
COMPILE, CUDNN, COMPILE_AND_CUDNN = "torch.compile", "cudnn.benchmark", "torch.compile with cudnn.benchmark"


@dataclass(frozen=True)
class Location:
    path: str
    line: int
    text: str = ""


@dataclass(frozen=True)
class Evidence:
    """The instructions or events behind a trait, in words, and where they come from."""

    text: str
    location: Location | None = None


@dataclass(frozen=True)
class Reading:
    """What one kernel's machine code, or one call's launches, amount to."""

    traits: dict[str, Value]
    evidence: dict[str, Evidence] = field(default_factory=dict)
    instruction_mix: dict[str, int] = field(default_factory=dict)
    # For advice. Harmless edits change them, so no baseline holds them.
    facts: dict[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Kernel:
    """One compiled form of a kernel."""

    name: str
    arch: str
    origin: Origin
    reading: Reading
    # Enough to compile a Triton kernel again without reaching its launch.
    signature: dict[str, Any] | None = None


@dataclass(frozen=True)
class CallLaunches:
    """What one call of a function put on the device."""

    name: str
    arch: str
    reading: Reading


@dataclass(frozen=True)
class Compared:
    """The traits that a regression was found between."""

    arch: str
    was: dict[str, Value]
    now: dict[str, Value]


@dataclass(frozen=True)
class Finding:
    code: str
    name: str
    severity: Severity
    message: str
    help: tuple[str, ...]
    kind: Literal["advice", "regression", "expectation", "failure"] = "advice"
    subject: str = ""
    location: Location | None = None
    was: str = ""
    now: str = ""
    note: str = ""
    waived: str = ""
    expected_gain: float | None = None
    # Shares, from 0 to 1, of the call's time and of the launch's energy that the fix should save.
    winnable_time: float | None = None
    winnable_energy: float | None = None
    compared: Compared | None = field(default=None, compare=False)

    @property
    def blocks(self) -> bool:
        return self.kind != "advice" and not self.waived


@dataclass(frozen=True)
class Roofline:
    bottleneck: Bottleneck
    flops: float
    bytes_moved: float
    peak_flops_per_s: float
    peak_bytes_per_s: float
    floor_us: float


@dataclass(frozen=True)
class Span:
    """One launch, copy, wait or allocation on a GPU, or one operator on a CPU, from the start of its call."""

    name: str
    start_us: float
    duration_us: float
    kind: SpanKind = "launch"
    symbol: str = ""
    size_bytes: int = 0


@dataclass(frozen=True)
class Launch:
    """All the launches of one kernel in one call. Its counters are those of the longest."""

    name: str
    symbol: str
    count: int
    total_us: float
    # Of the call's timeline.
    share: float
    bottleneck: Bottleneck | None = None
    floor_us: float | None = None
    counters: dict[str, Value] = field(default_factory=dict)
    evidence: dict[str, Evidence] = field(default_factory=dict)


@dataclass(frozen=True)
class Profile:
    name: str
    device: str
    median_us: float
    samples_us: tuple[float, ...]
    roofline: Roofline | None = None
    operators: int | None = None
    timeline: tuple[Span, ...] = ()
    kernels: tuple[str, ...] = ()
    metrics: dict[str, Value] = field(default_factory=dict)
    launches: tuple[Launch, ...] = ()
    why_no_counters: str = ""
    # If so, its times, timeline and roofline are of both passes. `operators` are always the forward pass's.
    times_backward: bool = False
    # Those that only the backward pass launches. No baseline holds them.
    backward_kernels: tuple[Kernel, ...] = ()


@dataclass(frozen=True)
class Unevaluated:
    """Rules whose metrics were not collected."""

    codes: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Comparison:
    """Paired times of two versions. A speed-up above 1 means that the new one is faster."""

    verdict: Verdict
    speedup: float
    low: float
    high: float
    old_us: float
    new_us: float
    pairs: int
    # Whether each time is that of the forward and the backward pass together.
    times_backward: bool = False
    # Whether a call on a GPU was timed on the wall clock, with the host's work for it.
    includes_host: bool = False


@dataclass(frozen=True)
class Estimate:
    """A mean, and its 99% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Energy:
    """Paired windows of two versions, each in a loop. A saving of 0.1 means that the new one uses 10% less."""

    verdict: EnergyVerdict
    saving: Estimate
    # Millijoules a call, above idle power.
    old_mj: Estimate
    new_mj: Estimate
    idle_watts: float
    pairs: int
    # The time of a call in those loops.
    old_us: float
    new_us: float
    # What the proxy expected.
    predicted_saving: float | None = None


@dataclass(frozen=True)
class Candidate:
    id: int
    parent: int
    kernel: str
    proposer: str
    idea: str
    outcome: CandidateOutcome
    reason: str
    diff: str
    at_s: float = 0.0
    speedup: float | None = None
    verified: bool = False
    # Of a failure: the traceback, and a compiler's output.
    details: str = ""


@dataclass(frozen=True)
class Verification:
    """What a finalist went through."""

    tolerance: str
    error: float
    original_error: float
    inputs_tried: tuple[str, ...]
    inputs_dropped: dict[str, str]
    peak_bytes: int
    original_peak_bytes: int
    isolation: str
    sanitizer: str = ""
    timed_calls: int = 0
    # Where the patch is known to differ from the original, on calls of a kind that the test does not make.
    warnings: tuple[str, ...] = ()
    # Tests and calls of the function that it could not be judged on.
    left_out: tuple[str, ...] = ()
    # What the marker lets the patch take for granted.
    assumed: tuple[str, ...] = ()
    # Whether it was also judged on kinds of call that the test does not make. A bare launch is not.
    is_probed: bool = False
    # Where the blocks of the original begin that no input reached, as file:line.
    unreached: tuple[str, ...] = ()
    test_passes_on_zeros: bool = False
    # Of a training call: what the forward pass keeps for the backward pass, besides its inputs and results.
    kept_bytes: int | None = None
    original_kept_bytes: int | None = None


@dataclass(frozen=True)
class JudgedCall:
    """One call of a patched function, as a test makes it."""

    test: str
    # Its tensors' shapes and types.
    inputs: str
    comparison: Comparison
    # Whether the patch launches on it just what the original does.
    is_unchanged: bool = False
    # By name, each rival that was timed on it, as the old side.
    rivals: dict[str, Comparison] = field(default_factory=dict)


@dataclass(frozen=True)
class Win:
    """A verified patch."""

    candidate: int
    proposer: str
    idea: str
    diff: str
    device: str
    comparison: Comparison
    verification: Verification
    # In these the old side is the reference, and the original under torch.compile.
    against_reference: Comparison | None = None
    against_compile: Comparison | None = None
    kernels_after: tuple[Kernel, ...] = ()
    # Times of single calls, for the report's plot.
    old_samples_us: tuple[float, ...] = ()
    new_samples_us: tuple[float, ...] = ()
    patch_file: str = ""
    # With "energy" it is only as fast as the original, and must not be called a speed-up.
    objective: Objective = "speed"
    energy: Energy | None = None
    # The first is the one that `comparison` is of.
    calls: tuple[JudgedCall, ...] = ()
    # Those that pass with it.
    tests: tuple[str, ...] = ()
    # For a patch that brings in torch.compile, with empty caches.
    first_call_s: float | None = None
    on_small_inputs: JudgedCall | None = None
    # PyTorch's operators that it still runs, each with its share of the patch's time. None if they were not timed.
    left_to_pytorch: dict[str, float] | None = None

    @property
    def rivals(self) -> dict[str, Comparison]:
        compiled = {COMPILE: self.against_compile} if self.against_compile else {}
        return (self.calls[0].rivals if self.calls else {}) | compiled

    def is_timed_in(self, test_id: str) -> bool:
        return not self.calls or self.calls[0].test == test_id


@dataclass(frozen=True)
class Search:
    kernel: str
    summary: str
    seconds: float = 0.0
    win: Win | None = None
    notes: tuple[str, ...] = ()
    # The same in every test of one function.
    function: str = ""
    # The test that holds the function's search, if this one does not.
    led_by: str = ""
    # None where another test holds the search, and in results that do not say.
    ending: Ending | None = None
    # The prompts that wait for a reply, or for a better one.
    awaited: tuple[str, ...] = ()
    # Those of the notes that say why a proposer gave no candidate.
    troubles: tuple[str, ...] = ()
    # By prompt, the candidate that this run made of its reply.
    answered: dict[str, int] = field(default_factory=dict)
    # With no patch: by name, each rival that raced the original, as the new side.
    rivals: dict[str, Comparison] = field(default_factory=dict)


@dataclass(frozen=True)
class Upgrade:
    """What became of a kernel whose baseline is from another toolchain."""

    # Such as "triton 3.6.0 -> 3.9.0".
    change: str
    kernel: str
    arch: str
    verdict: Literal["worse", "better", "same"]


@dataclass(frozen=True)
class TestResult:
    __test__ = False

    id: str
    outcome: TestOutcome
    passed: bool = True
    blocked_by: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    improvements: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    calls: tuple[CallLaunches, ...] = ()
    profiles: tuple[Profile, ...] = ()
    against: tuple[Comparison, ...] = ()
    searches: tuple[Search, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    not_evaluated: tuple[Unevaluated, ...] = ()
    upgrades: tuple[Upgrade, ...] = ()


@dataclass(frozen=True)
class RunEnding:
    """Of pytest's whole run."""

    exit_status: int
    # What went wrong outside the tests' results. With any, the run is not called clean.
    problems: tuple[str, ...] = ()
