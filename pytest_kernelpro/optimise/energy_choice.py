"""Energy as the second objective: which candidates tie on the timer, and which of those use the least."""

import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from pytest_kernelpro import device_lock
from pytest_kernelpro.check.diagnosis import MOST_LAUNCHES
from pytest_kernelpro.errors import KernelProError, NotChecked
from pytest_kernelpro.measure import ncu, paired
from pytest_kernelpro.measure.counters import columns_for, counter_metrics
from pytest_kernelpro.measure.energy import Meter
from pytest_kernelpro.measure.paired import TIE
from pytest_kernelpro.model import Energy
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.optimise.screening import in_words, patched_files
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.tree import Node, Tree
from pytest_kernelpro.verify.race import Times, race
from pytest_kernelpro.wording import duration
from pytest_kernelpro.worker import sandbox
from pytest_kernelpro.worker.recount import WantedCall, count_calls
from pytest_kernelpro.worker.tree import copy_project, write_into

# Each count starts a pytest under ncu, and each verification takes longer still.
MOST_COUNTED, MOST_VERIFIED = 4, 2
# DRAM traffic differs by about this much from one count to the next.
_LEAST_PREDICTED = 0.01
_COUNT_S = 180.0
_ROUNDS, _SECONDS = 100, 5.0
# A tie that gains more than this in a loop on unchanging inputs may be skipping work there.
_MOST_GAIN_IN_A_LOOP = 1.25


def doubt_about_tie(times: Times, old: str, new: str) -> str:
    """Why the new version may be slower than the old. Empty if it is proven at least as fast."""
    comparison = times.compare(old, new)
    if comparison.verdict not in ("same", "faster"):
        return "that does not prove it as fast"
    # The median of the pairs' ratios can miss a version that is slow on many of its calls.
    if comparison.old_us < (1 - TIE) * comparison.new_us:
        return f"its median is {duration(comparison.new_us)}, against {duration(comparison.old_us)}"
    walls = paired.compare(times.samples[old]["wall"], times.samples[new]["wall"])
    return f"with the host's time it runs at {in_words(walls)}" if walls.verdict == "slower" else ""


def doubt_about_saving(energy: Energy, least_saving: float) -> str:
    """Why this is not enough for a win by energy alone."""
    if energy.verdict != "less" or energy.saving.mean < least_saving:
        return f"a win by energy needs a saving of {least_saving:.0%}, with its whole interval above zero"
    if (gain := energy.old_us / energy.new_us) > _MOST_GAIN_IN_A_LOOP:
        return f"but in a loop on the same inputs it runs at {gain:.2f}×, so it may be skipping work there"
    return f"but in a loop it runs at only {gain:.2f}× of the original's speed" if gain < 1 - TIE else ""


def proxy_pj(harness: Harness, files: Mapping[str, str]) -> float:
    """Of all the call's launches, in a copy of the project with these files, isolated as a worker is."""
    job = harness.job
    with tempfile.TemporaryDirectory(prefix="counted-", dir=job.scratch) as name:
        folder, cache = Path(name), job.cache_folder("candidates" if files else "original")
        tree = folder / "project" / job.root.name
        copy_project(job.root, tree, job.leave_out)
        for file, text in files.items():
            write_into(tree, file, text.encode(errors="surrogateescape"))
        (launches,) = count_calls(
            [WantedCall(job.test_id, job.subject)],
            job.root,
            _COUNT_S + job.timeout_s,
            ini_file=job.ini_file,
            cwd=job.cwd,
            tree=tree,
            scratch=folder,
            env=sandbox.environment(folder, cache),
            prefix=sandbox.prefix(job.isolation, [folder, cache]),
            columns=columns_for(["energy_pj"]),
            device=harness.record.device,
        )
    if isinstance(launches, str):
        raise NotChecked(launches)
    counted = [counter_metrics(launch).get("energy_pj") for launch in launches]
    if not all(counted):
        raise NotChecked("ncu did not give all the counts that the proxy needs")
    return sum(float(each or 0) for each in counted)


class EnergyChoice:
    """Raises NotChecked if energy cannot be measured here. Why a proxy is missing goes into `notes`."""

    def __init__(self, harness: Harness, sources: Collection[str], tree: Tree, notes: list[str]) -> None:
        self.meter = Meter.of(harness.record.device)
        self._harness, self._sources, self._tree, self._notes = harness, sources, tree, notes
        self._proxies: dict[int, float | None] = {}
        self._journal: Journal | None = None
        try:
            self._check_counters()
            self.can_count = True
        except NotChecked as why:
            self.can_count = False
            notes.append(f"no energy proxy, so candidates are ranked by speed alone: {why}")

    def _check_counters(self) -> None:
        profile = self._harness.record.profile
        if not self._harness.settings.counters:
            raise NotChecked("the setting counters is false")
        if profile and (launches := sum(launch.count for launch in profile.launches)) > MOST_LAUNCHES:
            raise NotChecked(f"the call makes {launches} launches, and ncu is run for up to {MOST_LAUNCHES}")
        ncu.check_installed()

    def remember_in(self, journal: Journal) -> None:
        self._journal = journal
        self._proxies |= journal.energy_pj

    def _files(self, node: Node) -> dict[str, str]:
        return patched_files(self._harness, node.proposal.diff, self._sources) if node.parent else {}

    def _proxy(self, node: Node) -> float | None:
        if node.id not in self._proxies and self.can_count:
            self._harness.watch.environment.say(f"{self._harness.record.name}: counting the energy proxy of #{node.id}")
            try:
                self._proxies[node.id] = picojoules = proxy_pj(self._harness, self._files(node))
            except KernelProError as why:
                self._proxies[node.id] = None
                self.can_count = node.parent is not None
                self._notes.append(f"no energy proxy for {f'#{node.id}' if node.parent else 'the original'}: {why}")
            else:
                if self._journal:
                    self._journal.note_energy(node, picojoules)
        return self._proxies.get(node.id)

    def predicted_saving(self, node: Node, rival: Node | None = None) -> float | None:
        """Over the rival, or the original. That is counted first, since without counters it fails for all."""
        if self._proxy(self._tree.root) is None or (old := self._proxy(rival or self._tree.root)) is None:
            return None
        new = self._proxy(node)
        return None if new is None else 1 - new / old

    def using_less_than(self, rival: Node) -> list[Node]:
        """Those that screening could not tell from it and whose proxy is lower, lowest first."""
        tied = [
            node
            for node in self._tree.ranking()
            if node is not rival
            and (node.evaluation.speedup or 0) >= (1 - TIE) * rival.speedup
            and node.evaluation.outcome == rival.evaluation.outcome
        ]
        # A tuner's ties mostly run the same instructions, so other authors' are counted first.
        tied.sort(key=lambda node: node.proposal.proposer == "tuner")
        if len(tied) > MOST_COUNTED and self.can_count:
            self._notes.append(f"{len(tied)} candidates tie with #{rival.id}, and {MOST_COUNTED} of them were counted")
        savings = {node: self.predicted_saving(node, rival) or 0.0 for node in tied[:MOST_COUNTED]}
        savers = [node for node, saving in savings.items() if saving >= _LEAST_PREDICTED]
        return sorted(savers, key=lambda node: -savings[node])[:MOST_VERIFIED]

    def keeps_pace(self, node: Node, rival: Node) -> bool:
        """Screening timed each against the original only, and briefly. Here they meet."""
        harness = self._harness
        workers = {str(each.id): harness.worker("candidates", self._files(each)) for each in (rival, node)}
        try:
            harness.set_up()
            for worker in workers.values():  # so that nothing compiles while the device is held for timing
                worker.run(harness.hidden.base, harness.timed())
            with device_lock.exclusive(harness.record.device):
                arms = {name: harness.arm(worker, is_checked=False) for name, worker in workers.items()}
                times = race(arms, harness.fresh, _ROUNDS, _SECONDS)
        except KernelProError as error:
            self._notes.append(f"#{node.id} could not be timed against #{rival.id}: {error}")
            return False
        finally:
            harness.release(*workers.values())
        lower = f"#{node.id} has a lower energy proxy than #{rival.id}"
        pace, doubt = in_words(times.compare(str(rival.id), str(node.id))), doubt_about_tie(times, *workers)
        self._notes.append(f"{lower}, and runs at {pace} of its speed" + (f", but {doubt}" if doubt else ""))
        return not doubt
