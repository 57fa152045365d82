"""An ablation's trials as Markdown, with an exact paired test for each pair of arms."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence

from pytest_kernelpro.bench.arms import AblationArm, Trial
from pytest_kernelpro.bench.table import markdown_table
from pytest_kernelpro.measure.paired import TIE
from pytest_kernelpro.wording import counted

_STEPS = 1000
_COLUMNS = ("Comparison", "Tasks", "Ratio", "Better, tied, worse", "p", "Least p possible")


def sign_flip_p(differences: Sequence[float]) -> float:
    """Of all the ways to swap the arms within tasks, the share whose sum is as far from zero. Exact to 0.001 each."""
    steps = [round(each * _STEPS) for each in differences]
    ways = Counter({0: 1})
    for step in steps:
        after: Counter[int] = Counter()
        for total, count in ways.items():
            after[total + step] += count
            after[total - step] += count
        ways = after
    return sum(count for total, count in ways.items() if abs(total) >= abs(sum(steps))) / ways.total()


def _contrast(name: str, ratios: Sequence[float]) -> list[str]:
    if not ratios:
        return [name, "0", "", "", "", ""]
    decided = [math.log(ratio) for ratio in ratios if max(ratio, 1 / ratio) > 1 + TIE]
    better = sum(each > 0 for each in decided)
    return [
        name,
        str(len(ratios)),
        f"{statistics.geometric_mean(ratios):.2f}×",
        f"{better}, {len(ratios) - len(decided)}, {len(decided) - better}",
        f"{sign_flip_p(decided):.3g}",
        f"{min(1.0, 2 ** (1 - len(decided))):.3g}",
    ]


def _contrasts(first: AblationArm, second: AblationArm, trials: Sequence[Trial]) -> list[list[str]]:
    done = {(trial.task, trial.arm): trial for trial in trials if trial.is_complete}
    pairs = [(one, done[task, second]) for (task, arm), one in done.items() if arm == first and (task, second) in done]
    name = f"{first.name} over {second.name}"
    rows = [_contrast(name, [one.score / other.score for one, other in pairs])]
    if any(len(one.speedups) != len(other.speedups) for one, other in pairs):
        cut = [one.best(len(other.speedups)) / other.best(len(one.speedups)) for one, other in pairs]
        rows.append(_contrast(f"{name}, screened, both cut to the fewer candidates", cut))
    return rows


def _cell(trial: Trial) -> str:
    if trial.failed:
        return "failed"
    return f"{trial.score:.2f}× ({trial.working} of {len(trial.speedups)})" + (" so far" if trial.waiting else "")


def _progress(trial: Trial) -> str:
    return ", ".join(f"{trial.best(count + 1):.2f}" for count in range(len(trial.speedups)))


def summary(trials: Sequence[Trial], pairs: Sequence[tuple[AblationArm, AblationArm]], heading: str) -> str:
    chosen, tasks = list(dict.fromkeys(t.arm for t in trials)), list(dict.fromkeys(t.task for t in trials))
    cells = {(trial.task, trial.arm): _cell(trial) for trial in trials}
    score = "best screened speed-up over the original, NOT verified"
    score = "verified speed-up over the original" if all(trial.verifies for trial in trials) else score
    rows = [row for pair in pairs for row in _contrasts(*pair, trials)]
    columns = ["Task", *(arm.name for arm in chosen)]
    lines = [
        heading,
        f"A score is the {score}; 1.00× if there is none. In brackets: candidates that worked, of those used.",
        "",
        *markdown_table(columns, [[t, *(cells[t, a] for a in chosen)] for t in tasks]),
        "",
        *markdown_table(_COLUMNS, rows),
        "",
        "The ratio is a geometric mean over the tasks that both arms have finished. p is from an exact, two-sided "
        f"sign-flip test on the logarithms, with scores within {TIE:.0%} as ties, and is not corrected for the table's "
        f"{counted(len(rows), 'row')}.",
        f"One run on {counted(len(tasks), 'task')} proves little. No p can be below 0.05 with fewer than six untied "
        "tasks, a large p does not show that two arms are equal, and nothing here speaks for other kernels or budgets.",
    ]
    progress = {(trial.task, trial.arm): _progress(trial) for trial in trials}
    lines += ["", "The best screened speed-up after each candidate:", ""]
    lines += markdown_table(columns, [[task, *(progress[task, arm] for arm in chosen)] for task in tasks])
    raw = [trial for trial in trials if trial.arm.feedback == "raw" and not trial.failed]
    if blind := [trial.task for trial in raw if not trial.had_counters]:
        lines += ["", f"No counters were read for the raw feedback on: {', '.join(blind)}."]
    if notes := [f"- {trial.task}, {trial.arm.name}: {trial.note}" for trial in trials if trial.note]:
        lines += ["", *notes]
    return "\n".join(lines) + "\n"
