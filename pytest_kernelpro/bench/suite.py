"""Each task as a small project of its own, searched and verified by an ordinary `pytest --kernelpro`."""

import dataclasses
import importlib.metadata
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pytest_kernelpro import __version__
from pytest_kernelpro.bench import projects, rows, stored
from pytest_kernelpro.bench.baselines import TUNE_CUDNN
from pytest_kernelpro.bench.jobs import LOG, REPORT, Memory, run_pytest, side_by_side
from pytest_kernelpro.bench.rows import Row
from pytest_kernelpro.bench.tasks import Outlook, Task, look_ahead
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.keys import JOURNAL_FOLDER
from pytest_kernelpro.measure.roofline import device_name
from pytest_kernelpro.prompt_files import PROMPT_FOLDER, PROMPT_SUFFIX, REPLY_SUFFIX
from pytest_kernelpro.report.files import slug
from pytest_kernelpro.storage import write_atomically


def _as_toml(value: Any) -> str:
    """A setting that is no table is written as in JSON."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_toml(key)} = {_as_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


@dataclass
class Suite:
    folder: Path
    # For [tool.kernelpro] of each task's project.
    settings: dict[str, Any]
    tf32: bool = True
    say: Callable[[str], None] = print
    # Whether the backward pass is timed too.
    train: bool = False
    # The prompts to write for each task, and whether to judge the replies to earlier ones.
    ask: int = 0
    tell: bool = False

    def __post_init__(self) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tf32 &= self.device == "cuda"
        self.terms = {
            "device": device_name(torch.device(self.device)),
            "torch": str(torch.__version__),
            "triton": next((each.version for each in importlib.metadata.distributions(name="triton")), None),
            "kernelpro": __version__,
            "tf32": self.tf32,
            "settings": self.settings,
        } | ({"train": True} if self.train else {})

    def project_of(self, task: Task) -> Path:
        return self.folder / "tasks" / slug(task.name, task.name)

    def stored(self) -> list[Row]:
        """All that this folder holds from runs on the same terms."""
        found = (stored.load(Row, path) for path in self.folder.glob("tasks/*/row.json"))
        return [row for row in found if row.terms == self.terms]

    def run(self, tasks: Sequence[Task], jobs: int = 1) -> list[Row]:
        """Those that are done already are not run again, except for a round with an agent."""
        if self.train and (operator := next((task for task in tasks if task.shapes), None)):
            raise ConfigError(f"--train is for tasks in KernelBench's format, and {operator.name} is in Atrex-Bench's")
        done = {(row.task, row.digest): row for row in self.stored() if not row.failed}
        due = [task for task in tasks if (task.name, task.digest) not in done]
        if self.ask or self.tell:
            if due:
                raise ConfigError(f"{due[0].name} has no result in {self.folder} yet; run it without --ask and --tell")
            due = list(tasks)
        outlooks = {task: look_ahead(task, train=self.train) for task in due}
        waiting = {task: outlook.device_bytes for task, outlook in outlooks.items()}
        if len(waiting) < len(tasks):
            self.say(f"{len(tasks) - len(waiting)} of {len(tasks)} tasks are done already")
        memory = Memory(self.device)

        def run_one() -> None:
            with memory.holding_largest(waiting) as task:
                outlook = outlooks[task]
                if self.ask and not self.tell:
                    done[task.name, task.digest] = self._only_ask(task, done[task.name, task.digest])
                    return
                row, was_cramped = self._run(task, outlook)
            if was_cramped and jobs > 1 and memory.leaves_room(outlook.device_bytes):
                self.say(f"{task.name} ran out of memory beside other tasks, and will run again alone")
                with memory.holding(memory.total):
                    row, _ = self._run(task, outlook)
            done[task.name, task.digest] = row
            stored.save(self.project_of(task) / "row.json", row)
            self.say(f"{task.name}: {row.speedup:.2f}× {row.found_by} {row.note}".rstrip())

        side_by_side(run_one, [()] * len(waiting), jobs)
        return [done[task.name, task.digest] for task in tasks]

    def write_project(self, task: Task, outlook: Outlook) -> Path:
        project = self.project_of(task)
        precision = "tf32" if self.tf32 and outlook.has_products else None
        table = "".join(f"{name} = {_as_toml(value)}\n" for name, value in self.settings.items())
        write_atomically(project / "pyproject.toml", f"[tool.pytest.ini_options]\n\n[tool.kernelpro]\n{table}")
        projects.write_sources(project, task, self.device, precision, tf32=self.tf32, train=self.train)
        return project

    def _flags(self) -> list[str]:
        return [f"--kernelpro-ask={self.ask}"] * bool(self.ask) + ["--kernelpro-tell"] * self.tell

    def _only_ask(self, task: Task, row: Row) -> Row:
        """A failure is for this run's exit status alone: the task's stored result still holds."""
        project = self.project_of(task)
        if status := run_pytest(project, self._flags()):
            self.say(f"{task.name}: pytest exited with {status}; see {project / LOG}")
        return dataclasses.replace(row, failed=bool(status))

    def open_prompts(self, tasks: Sequence[Task]) -> list[Path]:
        folders = (self.project_of(task) / REPORT / PROMPT_FOLDER for task in tasks)
        prompts = (path for folder in folders for path in sorted(folder.glob(f"*{PROMPT_SUFFIX}")))
        return [path for path in prompts if not Path(str(path).removesuffix(PROMPT_SUFFIX) + REPLY_SUFFIX).exists()]

    def _run(self, task: Task, outlook: Outlook) -> tuple[Row, bool]:
        """With whether it ran out of memory anywhere."""
        project, row = self.write_project(task, outlook), Row(task.name, task.digest, self.terms)
        status = run_pytest(project, self._flags())
        try:
            result, results = projects.read_report(project / REPORT)
            row, was_cramped = rows.with_result(row, result), rows.ran_out_of_memory(result)
            labels = {projects.id_of_test(number): shape.label for number, shape in enumerate(task.shapes)}
            row = rows.with_shapes(row, labels, results)
            if rows.blames_a_candidate_for_memory(result) and not self.tell:  # or the next run would do so too
                shutil.rmtree(project / REPORT / JOURNAL_FOLDER, ignore_errors=True)
        except (ConfigError, ValueError):
            row, was_cramped = dataclasses.replace(row, note=f"pytest exited with {status}", failed=True), False
        if was_cramped and not row.found_by:  # on a card with more room it may yet win
            row = dataclasses.replace(row, note="it ran out of memory", failed=True)
        if row.failed:
            return dataclasses.replace(row, note=f"{row.note}; see {project / LOG}"), was_cramped
        return self._with_baselines(project, row) if row.compile_us is None else row, was_cramped

    def _with_baselines(self, project: Path, row: Row) -> Row:
        try:
            times = self._time_baselines(project)
            row = dataclasses.replace(row, eager_us=times["eager_us"], compile_us=times["compile_us"])
            if times["uses_cudnn"]:
                tuned = self._time_baselines(project, TUNE_CUDNN)
                row = dataclasses.replace(row, cudnn_us=min(tuned["eager_us"], tuned["compile_us"]))
        except subprocess.CalledProcessError as error:
            cause = error.stderr.strip().rpartition("\n")[2][:200]
            return dataclasses.replace(row, note=f"{row.note}; torch.compile failed: {cause}")
        return row

    def _time_baselines(self, project: Path, *flags: str) -> Any:
        command = [sys.executable, "-m", "pytest_kernelpro.bench.baselines", self.device, *flags]
        done = subprocess.run(command, cwd=project, capture_output=True, text=True, check=True)
        return json.loads(done.stdout.splitlines()[-1])
