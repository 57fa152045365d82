"""What may be said of a result, in plain text, so that the report and a pull request never disagree."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_kernelpro.model import COMPILE, Candidate, Comparison, Energy, Estimate, Finding, TestResult, Win
from pytest_kernelpro.settings import PROMISES
from pytest_kernelpro.wording import code_ranges, counted, duration, size

Tone = Literal["bad", "warn", "good", "plain"]
NOT_MEASURED = "not measured"
BOTH_PASSES = "forward and backward"
BY_SHAPE = ("Test", "Inputs", "Before", "After", "Speed")
_AUTHORS = {
    "tuner": "the tuner (no model)",
    "fixes": "a rule's built-in fix (no model)",
    "structure": "the built-in templates for fused kernels (no model)",
    "graphs": "the built-in templates for fused kernels and CUDA graphs (no model)",
    "fusion": "the torch.compile patch (no model, no new kernel)",
    "given": "given with --kernelpro-candidate",
    "command": "model-written, through an external command",
    "agent": "model-written, by a coding agent",
}
_GAPS_OF_A_GRAPH = (
    "Its gain is in the host's time. A caller that keeps the GPU busy, or has a graph of its own, gains less.",
    'It was not timed against torch.compile(mode="reduce-overhead"), whose next call overwrites its results.',
    "The memory that its CUDA graphs keep is not in the peak.",
    "Other types, ranks and settings of a module were tried in single calls, which are not replayed.",
)


@dataclass(frozen=True)
class Label:
    text: str
    tone: Tone


def author(proposer: str) -> str:
    if proposer.startswith("claude:"):
        return f"model-written, by {proposer.removeprefix('claude:')}"
    return _AUTHORS.get(proposer, proposer)


def interval(comparison: Comparison) -> str:
    return f"{comparison.speedup:.2f}× (99% interval {comparison.low:.2f} to {comparison.high:.2f})"


def passes(comparison: Comparison) -> str:
    """To follow a time or a speed-up."""
    return f", {BOTH_PASSES}" * comparison.times_backward + ", on the wall clock" * comparison.includes_host


def _saving(energy: Energy) -> str:
    saving = energy.saving
    if energy.verdict == "inconclusive":
        return f"energy inconclusive (99% interval of the saving {saving.low:.1%} to {saving.high:.1%})"
    least, most = sorted((abs(saving.low), abs(saving.high)))
    return f"{abs(saving.mean):.1%} {energy.verdict} energy (99% interval {least:.1%} to {most:.1%})"


def _millijoules(estimate: Estimate) -> str:
    return f"{estimate.mean:.4g} ± {estimate.high - estimate.mean:.2g} mJ"


def energy_in_words(energy: Energy) -> str:
    calls = f"{_millijoules(energy.old_mj)} a call before and {_millijoules(energy.new_mj)} after"
    predicted = energy.predicted_saving
    proxy = "was not counted"
    if predicted is not None:
        proxy = f"predicted {abs(predicted):.1%} {'less' if predicted >= 0 else 'more'}"
    return f"{_saving(energy)}: {calls}, above {energy.idle_watts:.0f} W idle; the proxy {proxy}"


def energy_saved(win: Win) -> float | None:
    """Only for a patch that wins by energy alone."""
    return win.energy.saving.mean if win.energy and win.objective == "energy" else None


def gain(win: Win) -> str:
    """What the patch is offered for."""
    if win.energy and win.objective == "energy":
        return f"{_saving(win.energy)} with no loss of speed"
    return interval(win.comparison)


def headline(win: Win) -> str:
    saved = energy_saved(win)
    return f"{up_to(win)}{win.comparison.speedup:.2f}×" if saved is None else f"{saved:.1%} less energy"


def up_to(win: Win) -> str:
    """One call's gain must not read as that of all."""
    return "up to " if len(win.calls) > 1 else ""


def by_shape(win: Win) -> list[tuple[str, str, str, str, str]]:
    """For a function with several calls: each one's test, inputs, time before and after, and the patch's speed."""
    in_one_file = len({call.test.partition("::")[0] for call in win.calls}) == 1
    return [
        (
            call.test.partition("::")[2] if in_one_file else call.test,
            call.inputs + passes(call.comparison),
            duration(call.comparison.old_us),
            duration(call.comparison.new_us),
            interval(call.comparison) + (", same kernels" if call.is_unchanged else ""),
        )
        for call in (win.calls if len(win.calls) > 1 else ())
    ]


def prospect(finding: Finding) -> str:
    """What mending it should bring, by the rule's estimate."""
    if finding.winnable_energy:
        return f"about {finding.winnable_energy:.{0 if finding.winnable_energy >= 0.01 else 1}%} less energy"
    if finding.expected_gain and finding.winnable_time:
        return f"about {finding.expected_gain:.1f}×, or {finding.winnable_time:.0%} of the call's time"
    return ""


def unevaluated(result: TestResult) -> list[str]:
    return [f"{code_ranges(gap.codes)} not evaluated: {gap.reason}" for gap in result.not_evaluated]


def wins(result: TestResult) -> list[Win]:
    return [search.win for search in result.searches if search.win]


def status(result: TestResult) -> Label:
    if result.blocked_by:
        return Label("blocked", "bad")
    if not result.passed:
        return Label("failed", "bad")
    return Label(result.outcome.replace("-", " "), "good" if result.outcome == "checked" else "warn")


def verdict(results: Sequence[TestResult], problems: Sequence[str] = ()) -> Label:
    """The run in one line. Only a run in which every test met its baseline is called clean."""
    tests = counted(len(results), "test")
    if not results and problems:
        return Label("The run failed, and nothing was checked", "bad")
    if not results:
        return Label("Nothing was checked", "warn")
    if blocked := sum(bool(result.blocked_by) for result in results):
        return Label(f"{blocked} of {tests} blocked", "bad")
    if failed := sum(not result.passed for result in results):
        return Label(f"{failed} of {tests} failed", "bad")
    if problems:
        return Label(f"The run failed; nothing blocked in the {tests} that it reports", "bad")
    if unchecked := sum(result.outcome != "checked" for result in results):
        return Label(f"Nothing blocked; {unchecked} of {tests} not fully checked", "warn")
    return Label(f"No regression in {tests}", "good")


def candidate_status(candidate: Candidate) -> Label:
    if candidate.verified:
        return Label("verified", "good")
    if candidate.outcome == "faster":
        return Label("screened only", "warn")
    return Label(candidate.outcome.replace("-", " "), "plain" if candidate.outcome == "not-faster" else "bad")


def timings(win: Win) -> list[tuple[str, str, str]]:
    """Each version, its median time, and the patch's speed against it."""
    rivals = [("Original", win.comparison), ("Original under torch.compile", win.against_compile)]
    rivals += [(f"Original under {name}", each) for name, each in win.rivals.items() if name != COMPILE]
    rivals += [("Reference", win.against_reference)] if win.against_reference else []
    missing = ("–", "this is the patch") if win.proposer == "fusion" else (NOT_MEASURED, "")
    rows = [(name, duration(c.old_us), interval(c)) if c else (name, *missing) for name, c in rivals]
    return [*rows, ("With the patch", duration(win.comparison.new_us), "")]


def assumptions(win: Win) -> str:
    return "; ".join(PROMISES.get(name, name) for name in win.verification.assumed)


def _tests_run(win: Win) -> str:
    files = Counter(test.partition("::")[0] for test in win.tests)
    listed = ", ".join(f"{count} in {file}" for file, count in files.items())
    return listed and f"{counted(len(win.tests), 'test')} passed with it: {listed}"


def costs(win: Win) -> Iterator[tuple[str, str]]:
    if win.first_call_s is not None:
        yield (
            "First call",
            f"{win.first_call_s:.1f} s to compile with empty caches, and again for other shapes or types",
        )
    if small := win.on_small_inputs:
        before, after = duration(small.comparison.old_us), duration(small.comparison.new_us)
        yield "Small inputs", f"{interval(small.comparison)} at {small.inputs}: {before} before, {after} after"


def left_to_pytorch(win: Win) -> str:
    if not win.left_to_pytorch:
        return "" if win.left_to_pytorch is None else "no operator"
    shares = (f"{name} {f'{share:.0%}' if share >= 0.01 else '<1%'}" for name, share in win.left_to_pytorch.items())
    return f"{', '.join(shares)} of the patch's time"


def kept_memory(win: Win) -> str:
    kept, original = win.verification.kept_bytes, win.verification.original_kept_bytes
    return "" if kept is None or original is None else f"{size(kept)}; the original keeps {size(original)}"


def proof(win: Win) -> list[tuple[str, str]]:
    checks = win.verification
    rows = [
        *(("Warning", warning) for warning in checks.warnings),
        ("Author", author(win.proposer)),
        ("Measured on", f"{win.device}, {counted(win.comparison.pairs, 'pair')} of calls"),
        ("Timed", f"The {BOTH_PASSES} passes together" if win.comparison.times_backward else ""),
        ("Assumes", assumptions(win)),
        ("Tests", _tests_run(win)),
        ("Left to PyTorch", left_to_pytorch(win)),
        *costs(win),
        ("Error", f"{checks.error:.3g} relative RMS; the original's is {checks.original_error:.3g}"),
        ("Tolerance", checks.tolerance),
        ("Peak memory", f"{size(checks.peak_bytes)}; the original's is {size(checks.original_peak_bytes)}"),
        ("Kept between the passes", kept_memory(win)),
        ("Energy", energy_in_words(win.energy) if win.energy else ""),
        ("Sanitizer", checks.sanitizer),
        ("Isolation", checks.isolation),
    ]
    return [(name, text) for name, text in rows if text]


def check_command(test_id: str, patch_file: str) -> str:
    test = f"./{test_id}" if test_id.startswith(("-", "@")) else test_id  # pytest would read these as options
    return shlex.join(["pytest", "--kernelpro", f"--kernelpro-candidate={patch_file}", test])


def _gaps_in_calls(win: Win) -> Iterator[str]:
    checks = win.verification
    if checks.test_passes_on_zeros:
        yield "The test itself would pass if the function returned zeros, so it will not catch a later mistake."
    if checks.assumed:
        yield f"Calls that break the marker's `assume` were not tried: {assumptions(win)}."
    if not checks.is_probed:
        yield "Only values were varied, in the data types, ranks and settings that the tests use, with no NaN."
        return
    if checks.unreached:
        yield f"No input reached the original's code at {', '.join(checks.unreached)}."
    if len(win.calls) > 1:
        yield "Other types, ranks, gradients and choices were tried only around the table's first call."
    if win.first_call_s is not None:
        yield "torch.compile stops after eight versions of a function, so later kinds of input ran uncompiled."
    yield "Kinds of call were tried alone and in some pairs, such as another mode with gradients, but not in threes."
    yield "Global variables, and what a call adds to its own module or object, were not compared."
    yield "Second derivatives, tensor subclasses, other devices and calls from several threads were not tried."


def gaps_in_proof(win: Win) -> Iterator[str]:
    if win.against_compile is None and win.proposer != "fusion":
        yield "The patch was not timed against torch.compile."
    tests = "tests'" if len(win.tests) > 1 else "test's"
    sizes = f"the {tests} sizes" + (" and on one small input" if win.on_small_inputs else "")
    backward = "with dense random incoming gradients" if win.comparison.times_backward else "with no backward pass"
    yield f"Its speed was measured only at {sizes}, on {win.device}, and {backward}."
    if win.proposer == "graphs":
        yield from _GAPS_OF_A_GRAPH
    yield from _gaps_in_calls(win)
    if len(win.calls) > 1:
        yield "The long race in fresh processes, and any sanitizer, ran only for the table's first call."
    yield from win.verification.left_out
    if win.energy:
        yield "Its energy is the whole card's, in a loop on one set of inputs; another program on the card would count."
    by_cause = defaultdict(list)
    for name, why in win.verification.inputs_dropped.items():
        by_cause[why].append(name)
    yield from (f"Not tried with {'; '.join(names)}: {why}" for why, names in by_cause.items())


def gaps(result: TestResult, targets: Sequence[str]) -> Iterator[str]:
    """What a reader might assume was checked, and was not."""
    yield from (f"{result.outcome.replace('-', ' ').capitalize()}: {reason}" for reason in result.reasons)
    if targets:
        yield f"Compiled for {', '.join(targets)} with no GPU: results and times were not checked."
    elif not result.profiles:
        yield "Nothing was timed. Times and rooflines come from calls through the kernelpro fixture."
    if not result.kernels:
        yield "No machine code of the original was read." if wins(result) else "No machine code was read."
    for profile in result.profiles:
        if not profile.roofline:
            yield f"{profile.name}: the roofline was {NOT_MEASURED}."
        if not profile.timeline:
            yield f"{profile.name}: the timeline was {NOT_MEASURED}."
    yield from unevaluated(result)
    for win in wins(result):
        yield from gaps_in_proof(win)


def upgrades(results: Sequence[TestResult]) -> list[str]:
    """For each change of toolchain, what became of the kernels. One that any test finds worse is worse."""
    lines, found = [], [upgrade for result in results for upgrade in result.upgrades]
    for change, arch in dict.fromkeys((each.change, each.arch) for each in found):
        own = [each for each in found if (each.change, each.arch) == (change, arch)]
        worse, better = ({each.kernel for each in own if each.verdict == verdict} for verdict in ("worse", "better"))
        groups = {"worse": worse, "better": better - worse}
        parts = [f"{verdict}: {', '.join(sorted(names))}" for verdict, names in groups.items() if names]
        same = counted(len({each.kernel for each in own} - worse - better), "kernel")
        lines.append(f"with {change} on {arch}: {'; '.join([*parts, f'{same} unchanged'])}")
    return lines
