"""`kernelpro ablate`: what the feedback and the tree search are worth, at equal budgets of candidates."""

import argparse
from typing import Any

from pytest_kernelpro import settings
from pytest_kernelpro.commands import Commands, positive
from pytest_kernelpro.commands.bench import add_suite_arguments, chosen_settings
from pytest_kernelpro.errors import ConfigError

# So long that the limit on candidates is what ends a search.
_SECONDS = 86_400
_SET_BY_THE_ARMS = {
    "feedback": "--compare",
    "search": "--compare",
    "max_candidates": "--candidates",
    "screen_only": "--verify",
    "stop_early": "--candidates",
}


def _shared_settings(arguments: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """And the factors to compare."""
    chosen = chosen_settings(arguments, {"budget": _SECONDS})
    for name in chosen:
        if flag := _SET_BY_THE_ARMS.get(name.replace("-", "_")):
            raise ConfigError(f"--set {name}: an ablation sets this itself; use {flag}")
    given = settings.with_flags(settings.Settings(), chosen)
    has_reader = arguments.files or given.uses_claude or given.uses_command
    factors = list(dict.fromkeys(arguments.compare or (["feedback", "search"] if has_reader else ["search"])))
    if factors != ["search"] and not has_reader:
        raise ConfigError(
            "the built-in proposers read no feedback. Use --files; or --set proposers=claude, with a key; "
            "or --set proposers=command --set command=PROGRAM"
        )
    return chosen_settings(arguments, {"budget": _SECONDS, "counters": has_reader}), factors


def _ablate(arguments: argparse.Namespace) -> int:
    chosen, factors = _shared_settings(arguments)

    from pytest_kernelpro.bench import contrasts
    from pytest_kernelpro.bench.ablation import Ablation
    from pytest_kernelpro.bench.arms import CONTRASTS
    from pytest_kernelpro.bench.suite import Suite
    from pytest_kernelpro.bench.tasks import find_tasks
    from pytest_kernelpro.storage import write_atomically
    from pytest_kernelpro.wording import counted

    tasks = find_tasks(arguments.paths)
    pairs = list(dict.fromkeys(pair for factor in factors for pair in CONTRASTS[factor]))
    suite = Suite(arguments.out.resolve(), chosen, arguments.tf32, say=lambda line: print(line, flush=True))
    ablation = Ablation(suite, arguments.candidates, arguments.verify, arguments.per_round if arguments.files else 0)
    proposers = settings.with_flags(settings.Settings(), chosen).proposers
    source = "replies in files" if arguments.files else f"the proposers {', '.join(proposers)}"
    heading = f"{suite.terms['device']}; up to {counted(arguments.candidates, 'candidate')} an arm, from {source}."
    try:
        trials = ablation.run(tasks, list(dict.fromkeys(arm for pair in pairs for arm in pair)), arguments.jobs)
        summary = contrasts.summary(trials, pairs, heading)
        write_atomically(arguments.out / "ablation.md", summary)
    except OSError as error:
        raise ConfigError(f"{error.filename or arguments.out}: {error.strerror}") from None
    print(f"\n{summary}")
    if prompts := ablation.unanswered(trials):
        print("Answer each NAME.prompt.md in NAME.reply.md beside it, and run this again:", *prompts, sep="\n  ")
    return int(any(trial.failed for trial in trials))


def add_to(commands: Commands) -> None:
    ablate = commands.add_parser("ablate", help="compare kinds of feedback and of search; exits with 1 if a run failed")
    add_suite_arguments(ablate, "reports/ablation")
    add = ablate.add_argument
    factors = ("feedback", "diagnoses", "search")
    add("--compare", action="append", choices=factors, help="default: search; with a model, feedback too")
    add("--candidates", type=positive, default=12, metavar="N", help="for each arm on each task (default: 12)")
    add("--verify", action="store_true", help="score by the verified speed-up, not the best screened one")
    add("--files", action="store_true", help="no key: each run judges the replies and writes the next prompts")
    add("--per-round", type=positive, default=1, metavar="N", help="with --files, prompts an arm a run (default: 1)")
    ablate.set_defaults(run=_ablate)
