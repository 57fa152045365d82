"""The replies that wait in the folder of a `kernelpro bench` or `kernelpro ablate`."""

import shutil
from pathlib import Path

from pytest_kernelpro.bench import stored
from pytest_kernelpro.bench.arms import Trial
from pytest_kernelpro.bench.jobs import REPORT
from pytest_kernelpro.prompt_files import PROMPT_FOLDER, REPLY_SUFFIX


def hand_over(exchange: Path, project: Path, trial: Trial) -> list[Path]:
    """Copies those that the trial waits for from an ablation's shared folder into its project."""
    replies = [path for name in trial.waiting if (path := exchange / (name + REPLY_SUFFIX)).is_file()]
    for path in replies:
        shutil.copyfile(path, project / REPORT / PROMPT_FOLDER / path.name)
    return replies


def answered_projects(folder: Path) -> dict[Path, Path]:
    """Each project that has been given a reply, with the folder in which that is written and mended."""
    found = {
        project: prompts
        for project in sorted(folder.glob("tasks/*"))
        if any((prompts := project / REPORT / PROMPT_FOLDER).glob(f"*{REPLY_SUFFIX}"))
    }
    for path in sorted(folder.glob("arms/*/tasks/*/trial.json")):
        if hand_over(folder / PROMPT_FOLDER, path.parent, stored.load(Trial, path)):
            found[path.parent] = folder / PROMPT_FOLDER
    return found
