"""Everything that a candidate must pass before its patch is suggested."""

import contextlib
import dataclasses
import functools
import re
import uuid
from collections.abc import Iterator, Mapping
from functools import cached_property

from pytest_kernelpro import device_lock, tools
from pytest_kernelpro.capture.call import shapes_in_words
from pytest_kernelpro.errors import KernelProError, KernelRaised, NotChecked, WorkerError, Wrong
from pytest_kernelpro.errors import NotFaster as NotFaster
from pytest_kernelpro.keys import TUNE_AFRESH_VARIABLE
from pytest_kernelpro.measure.energy import Meter
from pytest_kernelpro.measure.work import size_in_bytes
from pytest_kernelpro.model import COMPILE, Comparison, Energy, JudgedCall, Verification, Win
from pytest_kernelpro.optimise import costs, races
from pytest_kernelpro.optimise.builds import check_builds
from pytest_kernelpro.optimise.callers import Callers
from pytest_kernelpro.optimise.energy_choice import doubt_about_saving, doubt_about_tie
from pytest_kernelpro.optimise.every_call import EveryCall
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.optimise.neighbours import Neighbours
from pytest_kernelpro.optimise.patched_tests import TEST_TIMEOUTS, PatchedTests
from pytest_kernelpro.optimise.rivals import Rivals, check_lead, compared, is_decided, losses_in, warnings_about
from pytest_kernelpro.optimise.screening import CALLS_TO_REPLAY, in_words
from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.report.claims import energy_in_words
from pytest_kernelpro.search.tree import Node
from pytest_kernelpro.verify.judge import Checked
from pytest_kernelpro.verify.probes.plan import probe
from pytest_kernelpro.verify.race import Arm, one_thread
from pytest_kernelpro.verify.runner import POISONS, Request, Runner
from pytest_kernelpro.verify.times import Times
from pytest_kernelpro.verify.unwatched import BothWays, Unwatched, line_out_of_sight
from pytest_kernelpro.worker import sandbox
from pytest_kernelpro.worker.client import Worker

TIMED_CALLS, TIMED_SECONDS = 200, 20.0
_MOST_NOISE_MARGIN = 1.0
# On smaller inputs, more threads cost the workers more than they save the judge.
_ONE_THREAD_BYTES = 16 << 20
# A batch of calls in a loop lasts a tenth of a step of NVML's counter.
_BATCH_US, _LARGEST_BATCH = 10_000, 200
_SANITIZER = ("--tool", "memcheck", "--padding", "256", "--print-limit", "1", "--report-api-errors", "no")
# Following child processes hooks every start of a compiler. The worker's own limit stands in for the tool's.
_SANITIZER_TARGET = ("--target-processes", "application-only", "--launch-timeout", "0")


@dataclasses.dataclass(frozen=True)
class EnergyTerms:
    meter: Meter
    predicted_saving: float | None
    # Whether it may win by energy alone, at the original's speed.
    may_tie: bool


class Finalist:
    """`verify()` raises the error that rejects the candidate, or returns its proof."""

    def __init__(
        self,
        harness: Harness,
        files: Mapping[str, str],
        energy: EnergyTerms | None = None,
        callers: Callers | None = None,
        rivals: Rivals | None = None,
    ) -> None:
        self._harness, self._files, self._energy = harness, files, energy
        self._callers = callers or Callers((harness.job.test_id,))
        # Whether it was turned down for another call or test than the one that it was found on.
        self.is_vetoed = False
        self._may_tie = energy is not None and energy.may_tie
        self._is_tie = False
        self._ready_arms: dict[str, Arm] = {}
        self.notes: list[str] = []
        self._rivals = rivals or Rivals(harness, self.notes)
        # The rivals that are timed beside it, and those of them that it has to beat.
        self._beside: tuple[str, ...] = ()
        self._to_beat: tuple[str, ...] = ()
        self._workers: list[Worker] = []
        self._diff = make_diff(harness.root, files)
        self._compiles, self._first_call_s = costs.compiles(self._diff), 0.0
        # Empty, so that its first call costs what it will cost a user.
        self._cache = f"finalist-{uuid.uuid4().hex}" if self._compiles else "candidates"
        self._tests = PatchedTests(harness, files, self._callers.reaching(files), self._cache)
        self._checked_worker = self._start(self._cache, files, job=dataclasses.replace(harness.job, traces=True))

    def _start(self, cache: str, files: Mapping[str, str] | None, **options: object) -> Worker:
        self._workers.append(self._harness.worker(cache, files, **options))  # type: ignore[arg-type]
        return self._workers[-1]

    @cached_property
    def _fresh_pair(self) -> tuple[Worker, Worker]:
        """An autotuner's unlucky choice for the original, once cached, would make any patch look like a gain."""
        afresh = {TUNE_AFRESH_VARIABLE: "1"}
        return self._start("original", {}, env=afresh), self._start(self._cache, self._files, env=afresh)

    @property
    def _autotunes(self) -> bool:
        return bool(self._harness.record.autotuned)

    @cached_property
    def _every_call(self) -> EveryCall:
        """Raises the error that vetoes it."""
        self._tests.pass_own()
        try:
            is_wanted = self._harness.settings.compile_every_call and COMPILE in self._beside
            calls = EveryCall(self._harness, self._files, self._callers, self._beside if is_wanted else ())
            calls.judge(self._tests.pass_others())
        except KernelProError:
            self.is_vetoed = True
            raise
        return calls

    def call_that_gains(self) -> Harness | None:
        """After `verify` has found no gain: a harness for another call of the function that shows one."""
        try:
            return self._every_call.that_gains()
        finally:
            self._tests.stop()

    @cached_property
    def _sanitized(self) -> Worker | None:
        """It cannot be paused, so its test is loaded only under a steady lock."""
        harness, sanitizer = self._harness, tools.find("compute-sanitizer")
        if harness.record.device.type != "cuda" or not harness.settings.sanitizer or not sanitizer:
            return None
        # The caching allocator would hide the end of each tensor inside a larger block.
        options = {
            "wrapper": [sanitizer, *_SANITIZER, *_SANITIZER_TARGET],
            "env": {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        }
        return self._start(self._cache, None, job=dataclasses.replace(harness.job, subject={}), **options)

    def verify(self, node: Node, *, against_compile: bool) -> Win:
        """With `against_compile` it meets the rivals. A patch that is offered for its energy need not beat them."""
        if against_compile:
            self._beside = self._rivals.beside(node.proposal)
            self._to_beat = () if self._may_tie else self._rivals.to_beat(node.proposal)
        is_small = size_in_bytes(self._harness.record.inputs.values()) < _ONE_THREAD_BYTES
        try:
            with one_thread() if is_small else contextlib.nullcontext():
                return self._verify(node)
        finally:
            self._harness.release(*self._workers)
            self._tests.stop()

    @contextlib.contextmanager
    def _with_the_rest_meanwhile(self) -> Iterator[None]:
        """With cores to spare, all that is not timed runs side by side, and has ended before anything is timed."""
        harness = self._harness
        if not harness.starts_ahead:
            yield
            return
        with device_lock.steady(harness.record.device) if self._sanitized else contextlib.nullcontext():
            if self._sanitized:
                self._sanitized.load(self._files)
            self._tests.start()
            _ = self._fresh_pair
            yield
            self._ready_arms = {} if self._autotunes else self._arms()
            self._rivals.arms([name for name in self._beside if name == COMPILE])
            self._tests.pass_own()
            _ = self._sanitizers_word

    def _verify(self, node: Node) -> Win:
        harness, time_us = self._harness, 0.0
        if self._to_beat:  # a rival ends many a finalist, in a fraction of the time that the checks take
            self._call_first()
            time_us = self._time_once()
        with self._with_the_rest_meanwhile():
            checked, ((peak, kept), (original_peak, original_kept)) = self._checked()
        time_us = time_us or self._time_once()
        left_to_pytorch = costs.left_to_pytorch(harness, self._checked_worker, time_us, self.notes)
        unshown = check_builds(harness, self._files)
        harness.release(self._checked_worker)
        if not harness.large:  # they load while the tests run, and before anything is timed
            self._tests.start()
            _ = self._fresh_pair
            self._wait_for_workers()
        others = self._every_call
        neighbours = Neighbours(harness, self._files, self._tests.ids)
        neighbours.judge()
        arms = (self._ready_arms or self._arms()) | self._rivals.arms(self._beside)
        times, yardstick, timed_calls = self._time_again(arms)
        comparison, leads = times.compare(yardstick, "candidate"), compared(times, self._beside)
        energy = self._energy_beside(comparison)
        on_small_inputs = costs.on_small_inputs(harness, *self._fresh_pair)
        harness.release(*self._fresh_pair)
        own = JudgedCall(harness.job.test_id, shapes_in_words(harness.record.inputs), comparison, rivals=leads)
        calls = (own, *others.calls)
        given_up = tuple(costs.given_up(self._tests.regressions, calls))
        handicap = costs.handicap(harness.tested_us, comparison.old_us) if times.on_gpu else ()
        assert harness.record.profile
        clock = "device" if times.on_gpu else "wall"
        return Win(
            candidate=node.id,
            proposer=node.proposal.proposer,
            idea=node.proposal.idea,
            diff=make_diff(harness.root, {**self._files, **self._tests.baselines}),
            device=harness.record.profile.device,
            comparison=comparison,
            verification=Verification(
                tolerance=harness.oracle.describe(),
                error=checked.error,
                original_error=checked.original_error,
                inputs_tried=tuple(dict.fromkeys(checked.tried)),
                inputs_dropped=checked.dropped,
                peak_bytes=peak,
                original_peak_bytes=original_peak,
                kept_bytes=kept,
                original_kept_bytes=original_kept,
                isolation=sandbox.DESCRIPTIONS[harness.job.isolation],
                sanitizer=self._sanitizers_word,
                timed_calls=timed_calls,
                warnings=(*given_up, *checked.warnings, *handicap, *warnings_about(leads), *losses_in(others.calls)),
                left_out=(*self._tests.left_out, *others.left_out, *neighbours.left_out, *unshown),
                assumed=harness.settings.assume,
                is_probed=not harness.record.is_launch,
                unreached=tuple(f"{file}:{line}" for file, lines in checked.unreached.items() for line in lines),
            ),
            against_reference=times.compare("reference", "candidate") if "reference" in times.samples else None,
            against_compile=leads.get(COMPILE),
            kernels_after=self._tests.kernels,
            old_samples_us=tuple(round(us, 3) for us in times.samples[yardstick][clock]),
            new_samples_us=tuple(round(us, 3) for us in times.samples["candidate"][clock]),
            objective="energy" if self._is_tie else "speed",
            energy=energy,
            calls=calls,
            tests=(*self._tests.pass_others(), *neighbours.passed),
            first_call_s=self._first_call_s if self._compiles else None,
            on_small_inputs=on_small_inputs,
            left_to_pytorch=left_to_pytorch,
        )

    def _call_first(self) -> None:
        harness, candidate = self._harness, self._checked_worker
        harness.set_up()
        self._first_call_s = self._first_call_s or costs.first_call_seconds(harness, candidate)

    def _checked(self) -> tuple[Checked, list[tuple[int, int | None]]]:
        """With what it and the original take of memory."""
        harness, candidate = self._harness, self._checked_worker
        harness.set_up()
        if self._compiles:
            self._call_first()
        if harness.clock == "wall":  # outside a dispatch mode a graph replays the same steps
            checked = self._proven(candidate)
            harness.judge.compare_in_a_loop(candidate, CALLS_TO_REPLAY)
        else:
            checked = self._proven_both_ways(candidate)
        return checked, [costs.memory(harness, worker) for worker in (candidate, harness.original)]

    def _proven_both_ways(self, candidate: Runner) -> Checked:
        judged, probed = BothWays(candidate), BothWays(candidate, last_poison=POISONS[0])
        checked = self._proven(judged, probed)
        line = line_out_of_sight(candidate, self._harness.hidden.base, self._harness.timed())
        if line or judged.differs or probed.differs:
            watched, checked = checked, self._proven(Unwatched(candidate))
            checked.warnings = list(dict.fromkeys((*watched.warnings, *checked.warnings)))
        if line:
            checked.warnings.append(
                f"{line} runs only outside a dispatch mode, so what it allocates was not poisoned, and the gate may "
                "not see its kernels"
            )
        return checked

    def _proven(self, candidate: Runner, probed: Runner | None = None) -> Checked:
        harness = self._harness
        checked = harness.judge.verify(candidate, scalars=False)
        # A bare launch's sizes, types and strides are set by code that is not run here.
        if not harness.record.is_launch:
            numbers = {int(each) for each in re.findall(r"\b\d{2,6}\b", costs.added_text(self._diff))}
            probe(harness.judge, probed or candidate, checked, harness.root, harness.settings.assume, numbers)
        return checked

    def _wait_for_workers(self) -> None:
        for worker in self._workers:
            if worker.job.subject and self._harness.holds(worker):
                worker.wait_until_ready()

    def _time_once(self) -> float:
        """Gives its microseconds."""
        harness = self._harness
        self._wait_for_workers()
        arms = {"original": harness.arm(harness.original), "candidate": harness.arm(self._checked_worker)}
        times = races.until_settled(harness, arms | self._rivals.arms(self._to_beat))
        comparison = times.compare("original", "candidate")
        if comparison.verdict == "slower" if self._may_tie else comparison.speedup <= 1 + harness.settings.min_gain:
            raise NotFaster(f"it runs at {in_words(comparison)} of the original's speed", comparison.speedup)
        check_lead(times, self._to_beat, harness.settings.min_gain, proven=False)
        return comparison.new_us

    def _arms(self) -> dict[str, Arm]:
        """Each has made a call, so that nothing compiles while the device is held for timing."""
        harness = self._harness
        original, candidate = self._fresh_pair
        arms = {
            "original": harness.arm(original),
            "control": harness.arm(harness.original, is_checked=False),
            "candidate": harness.arm(candidate),
        }
        if harness.has_reference:
            with contextlib.suppress(KernelRaised):  # it need not have a backward pass
                harness.original.run(harness.hidden.base, harness.timed(function="reference"))
                arms["reference"] = harness.arm(harness.original, "reference", is_checked=False)
        self._wait_for_workers()
        with device_lock.exclusive(harness.record.device) if self._autotunes else contextlib.nullcontext():
            for worker in (original, candidate):
                worker.run(harness.hidden.base, harness.timed())
        return arms

    def _time_again(self, arms: dict[str, Arm]) -> tuple[Times, str, int]:
        """In new processes. A second copy of the original shows how much two processes differ on this machine.

        Gives the times, the arm of whichever original was faster, and how many calls were checked.
        """
        harness = self._harness
        bar = self._to_beat, harness.settings.min_gain
        times, timed_calls = races.full(
            harness, arms, TIMED_CALLS, TIMED_SECONDS, lambda so_far: is_decided(so_far, *bar)
        )
        noise = times.compare("original", "control")
        needed = max(harness.settings.min_gain, min(2 * (max(noise.high, 1 / noise.low) - 1), _MOST_NOISE_MARGIN))
        yardstick = "original" if noise.speedup <= 1 else "control"
        comparison = times.compare(yardstick, "candidate")
        if comparison.low < 1 + needed:
            reason = f"it is right, but in a fresh process it runs at {in_words(comparison)}"
            if not self._may_tie:
                raise NotFaster(f"{reason}, and a win needs {1 + needed:.2f}× at the low end", comparison.speedup)
            if lack := doubt_about_tie(times, yardstick, "candidate"):
                raise NotFaster(f"{reason}, and {lack}", comparison.speedup)
            self._is_tie = True
        check_lead(times, *bar, proven=True)
        again = {name: arms[name] for name in ("original", yardstick, "candidate")}
        # A microsecond that a tie happens to save is no claim for another clock to refute.
        claims_a_gain = not (self._is_tie and comparison.verdict == "same")
        if claims_a_gain and (doubt := times.doubt(yardstick, "candidate", lambda: races.in_bursts(harness, again))):
            raise NotFaster(doubt, 1.0)
        return times, yardstick, timed_calls

    def _energy_beside(self, timed: Comparison) -> Energy | None:
        """A speed-up stands whatever this finds. A tie stands only on a proven saving."""
        if self._energy is None:
            return None
        tie = f"it is right and runs at {in_words(timed)} of the original's speed"
        try:
            energy = self._measure_energy(self._energy, timed)
        except NotChecked as why:
            if self._is_tie:
                raise NotFaster(f"{tie}, but its energy was not measured: {why}", timed.speedup) from None
            self.notes.append(f"its energy was not measured: {why}")
            return None
        if self._is_tie and (lack := doubt_about_saving(energy, self._harness.settings.min_gain)):
            raise NotFaster(f"{tie}; {energy_in_words(energy)}; {lack}", timed.speedup)
        return energy

    def _measure_energy(self, terms: EnergyTerms, timed: Comparison) -> Energy:
        harness = self._harness
        inputs = harness.fresh()
        # Writing an output buffer is fine. Updating a value in place would let it drift, and energy follows values.
        written = harness.original.run(inputs, Request()).changed
        if written and harness.original.run(inputs | written, Request()).changed:
            raise NotChecked("each call changes its inputs further, so a loop would not repeat the same work")
        if written and harness.times_backward:
            raise NotChecked("it writes to an input, so in a loop each backward pass would run into the last one")
        harness.watch.environment.say(f"{harness.record.name}: measuring energy")
        batches = (max(1, min(int(_BATCH_US / max(us, 1)), _LARGEST_BATCH)) for us in (timed.old_us, timed.new_us))
        old, new = (
            functools.partial(worker.looping, inputs, calls, backward=harness.times_backward)
            for worker, calls in zip(self._fresh_pair, batches, strict=True)
        )
        with device_lock.exclusive(harness.record.device):
            return dataclasses.replace(terms.meter.compare(old, new), predicted_saving=terms.predicted_saving)

    @cached_property
    def _sanitizers_word(self) -> str:
        harness, worker = self._harness, self._sanitized
        if worker is None:
            why = "it is switched off" if not harness.settings.sanitizer else "it was not found"
            return f"compute-sanitizer did not run: {why}" if harness.record.device.type == "cuda" else ""
        self._wait_for_workers()  # or they would run while this process waits for the lock
        with device_lock.steady(harness.record.device):
            try:
                failure = (worker if worker.loads else worker.load(self._files)).test_failure(
                    TEST_TIMEOUTS * harness.job.timeout_s
                )
            except WorkerError as error:
                failure = str(error)
            output = worker.finish()
        harness.release(worker)
        if report := re.search(r"=+ (Invalid .*|.*[Mm]isaligned.*)\n=+\s+(at .*)", output):
            raise Wrong(f"compute-sanitizer reports: {report[1]} {report[2]}")
        if failure or "ERROR SUMMARY: 0 errors" not in output:
            said = re.findall(r"========= (.*)", output)
            return f"compute-sanitizer could not check it: {said[0] if said else failure}"
        return "compute-sanitizer's memcheck found no error"
