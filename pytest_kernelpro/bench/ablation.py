"""Running each arm on each task as a project of its own, with all state in one folder."""

import dataclasses
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_kernelpro.bench import stored
from pytest_kernelpro.bench.arms import AblationArm, Terms, Trial
from pytest_kernelpro.bench.jobs import LOG, REPORT, Memory, run_pytest, side_by_side
from pytest_kernelpro.bench.projects import read_report
from pytest_kernelpro.bench.replies import hand_over
from pytest_kernelpro.bench.rows import ran_out_of_memory
from pytest_kernelpro.bench.suite import Suite
from pytest_kernelpro.bench.tasks import Outlook, Task, look_ahead
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.model import TestResult
from pytest_kernelpro.prompt_files import PROMPT_FOLDER, PROMPT_SUFFIX, REPLY_SUFFIX
from pytest_kernelpro.storage import locked
from pytest_kernelpro.wording import counted


@dataclass
class Ablation:
    # Its settings are those that every arm shares.
    suite: Suite
    budget: int
    verifies: bool = False
    # Above 0, replies come through files, this many to a round.
    per_round: int = 0

    @property
    def exchange(self) -> Path:
        """One flat folder whose names do not tell the arm, so that whoever answers sees nothing but the prompt."""
        return self.suite.folder / PROMPT_FOLDER

    def run(self, tasks: Sequence[Task], chosen: Sequence[AblationArm], jobs: int = 1) -> list[Trial]:
        """Takes each trial as far as it can go now: to its end, or through one round."""
        with locked(self.suite.folder):
            self._check_terms()
            trials = {(task, arm): self._stored(task, arm) for task in tasks for arm in chosen}
            due = [key for key, trial in trials.items() if self._is_due(trial)]
            self.suite.say(f"running {len(due)} of {counted(len(trials), 'trial')}")
            outlooks = {task: look_ahead(task) for task in dict.fromkeys(task for task, _ in due)}
            memory = Memory(self.suite.device)

            def advance(task: Task, arm: AblationArm) -> None:
                # Screening needs fewer processes than verifying does.
                wanted = outlooks[task].device_bytes * (1.0 if self._verifies_now(trials[task, arm]) else 2 / 3)
                with memory.holding(wanted):
                    trial, was_cramped = self._advance(task, outlooks[task], trials[task, arm])
                if was_cramped and jobs > 1 and memory.leaves_room(wanted):
                    self.suite.say(f"{task.name}, {arm.name} ran out of memory beside others, and will run again alone")
                    with memory.holding(memory.total):
                        trial, _ = self._advance(task, outlooks[task], trial)
                trials[task, arm] = trial
                stored.save(self._project(task, arm) / "trial.json", trial)
                used = counted(len(trial.speedups), "candidate")
                self.suite.say(f"{task.name}, {arm.name}: {trial.score:.2f}× from {used}. {trial.note}".rstrip())

            side_by_side(advance, due, jobs)
        return list(trials.values())

    def unanswered(self, trials: Sequence[Trial]) -> list[Path]:
        names = sorted(name for trial in trials for name in trial.waiting)
        return [
            self.exchange / (name + PROMPT_SUFFIX)
            for name in names
            if not (self.exchange / (name + REPLY_SUFFIX)).is_file()
        ]

    def _check_terms(self) -> None:
        """Journals would carry one machine's or one proposer's candidates into another's trial."""
        path, terms = self.suite.folder / "terms.json", Terms(self.suite.terms, bool(self.per_round))
        if not path.exists():
            stored.save(path, terms)
        then, now = ({"--files": each.through_files, **each.suite} for each in (stored.load(Terms, path), terms))
        for name, value in now.items():
            if then.get(name) != value:
                raise ConfigError(
                    f"{path.parent} was begun with {name} {then.get(name)}, not {value}; use the same, or another --out"
                )

    def _suite_of(self, arm: AblationArm, **settings: object) -> Suite:
        own = self.suite.settings | vars(arm) | settings
        return dataclasses.replace(self.suite, folder=self.suite.folder / "arms" / arm.name, settings=own)

    def _project(self, task: Task, arm: AblationArm) -> Path:
        return self._suite_of(arm).project_of(task)

    def _stored(self, task: Task, arm: AblationArm) -> Trial:
        path = self._project(task, arm) / "trial.json"
        if not path.exists():
            return Trial(task.name, task.digest, arm)
        trial = stored.load(Trial, path)
        if trial.digest != task.digest:
            shutil.rmtree(path.parent)
            return Trial(task.name, task.digest, arm)
        if (begun := len(trial.speedups) + len(trial.waiting)) > self.budget:
            raise ConfigError(f"{path.parent} has gone to {begun} candidates; raise --candidates, or use another --out")
        return trial

    def _is_due(self, trial: Trial) -> bool:
        if trial.waiting:  # a whole round at once, or the order in which replies came would shape the tree
            return not self.unanswered([trial])
        return trial.failed or (trial.budget, trial.verifies) != (self.budget, self.verifies)

    def _to_ask(self, trial: Trial) -> int:
        return min(self.per_round, self.budget - len(trial.speedups) - len(trial.waiting))

    def _verifies_now(self, trial: Trial) -> bool:
        return self.verifies and not self._to_ask(trial)

    def _advance(self, task: Task, outlook: Outlook, trial: Trial) -> tuple[Trial, bool]:
        """With whether a full device has cost it a result or weakened a proof."""
        to_ask = self._to_ask(trial)
        counts = trial.arm.feedback != "none" and (to_ask > 0 or not self.per_round)  # only prompts show them
        verifies = self._verifies_now(trial)
        project = self._suite_of(
            trial.arm,
            max_candidates=self.budget,
            stop_early=False,
            screen_only=not verifies,
            counters=counts and self.suite.settings.get("counters", False),
            **({"against_compile": False} if verifies else {}),  # or each arm would get a candidate that is not its own
        ).write_project(task, outlook)
        flags = [f"--kernelpro-ask={to_ask}"] if to_ask else []
        flags += ["--kernelpro-tell"] if self.per_round and (trial.waiting or not to_ask) else []
        hand_over(self.exchange, project, trial)
        status = run_pytest(project, flags)
        try:
            result, _ = read_report(project / REPORT)
        except (ConfigError, ValueError):
            trial, was_cramped = dataclasses.replace(trial, note=f"pytest exited with {status}", failed=True), False
        else:
            trial = self._with_result(trial, result)
            was_cramped = (trial.failed or verifies) and ran_out_of_memory(result)
            if was_cramped and not trial.failed and not result.searches[0].win:
                trial = dataclasses.replace(trial, note="it ran out of memory", failed=True)
        if trial.failed:
            return dataclasses.replace(trial, note=f"{trial.note}; see {project / LOG}"), was_cramped
        for name in trial.waiting:
            self.exchange.mkdir(exist_ok=True)
            shutil.copyfile(
                project / REPORT / PROMPT_FOLDER / (name + PROMPT_SUFFIX), self.exchange / (name + PROMPT_SUFFIX)
            )
        return trial, was_cramped

    def _with_result(self, trial: Trial, result: TestResult) -> Trial:
        if not result.searches:
            return dataclasses.replace(trial, note="; ".join(result.reasons) or "it was not searched", failed=True)
        search, found = result.searches[0], result.candidates
        if search.ending in ("not-searched", "failed"):
            return dataclasses.replace(trial, note=search.summary, failed=True)
        is_short = len(found) < self.budget and not self.per_round
        cut_off = is_short and (bool(search.troubles) or search.ending != "complete")
        return dataclasses.replace(
            trial,
            budget=self.budget,
            verifies=self.verifies,
            speedups=tuple((each.speedup or 1.0) if each.outcome == "faster" else 1.0 for each in found),
            working=sum(each.outcome in ("faster", "not-faster") for each in found),
            verified_speedup=search.win.comparison.speedup if search.win and search.win.objective == "speed" else 1.0,
            waiting=search.awaited,
            had_counters=trial.had_counters or any(each.counters for one in result.profiles for each in one.launches),
            note="; ".join(search.troubles or ([search.summary] if is_short else [])),
            failed=cut_off,
        )
