"""`kernelpro rules`, `explain` and `doctor`."""

import argparse
import textwrap
from pathlib import Path

from pytest_kernelpro import settings as configuration
from pytest_kernelpro.commands import Commands
from pytest_kernelpro.diagnose.rulebook import Rulebook


def _rulebook() -> Rulebook:
    """With the rules of the nearest project above the current folder."""
    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if (folder / "pyproject.toml").is_file()), here)
    settings = configuration.from_project(root)
    return Rulebook([root / folder for folder in settings.rules], settings.ignore)


def _rules(_: argparse.Namespace) -> int:
    for rule in _rulebook():
        does = [
            word for word, part in (("advises", rule.advice), ("blocks", rule.regression or not rule.advice)) if part
        ]
        expect = f"expect={rule.expect.name}" if rule.expect else ""
        print(f"{rule.code}  {rule.name:<20} {rule.severity:<9} {', '.join(does):<16} {expect}".rstrip())
    return 0


def _explain(arguments: argparse.Namespace) -> int:
    rule = _rulebook().find(arguments.rule)
    parts = [f"{rule.code} {rule.name} ({rule.severity})", textwrap.fill(rule.cause, 100)]
    parts.append("Fixes:\n" + "\n".join(f"  {number}. {fix}" for number, fix in enumerate(rule.fixes, 1)))
    parts += [f"Example:\n{textwrap.indent(rule.example, '  ')}"] if rule.example else []
    facts = {
        "Applies to": ", ".join(rule.classes),
        "Advises when": rule.advice and rule.advice.when.text,
        "Blocks when": rule.regression and rule.regression.when.text,
        "As an expectation": rule.expect and f"expect='{rule.expect.name}' requires {rule.expect.holds.text}",
    }
    print("\n\n".join([*parts, "\n".join(f"{label}: {fact}" for label, fact in facts.items() if fact)]).rstrip())
    return 0


def _doctor(_: argparse.Namespace) -> int:
    from pytest_kernelpro.pipeline.doctor import examine

    for name, works, detail in examine():
        print(f"{'ok' if works else 'no':<3}{name:<19}{detail}")
    print(f"ok {'rules':<19}{len(list(_rulebook()))} loaded")
    return 0


def add_to(commands: Commands) -> None:
    commands.add_parser("rules", help="list the rules").set_defaults(run=_rules)
    explain = commands.add_parser("explain", help="give a rule's cause, fixes and trigger")
    explain.add_argument("rule", help="a code or a name, such as KP101 or scalar-fallback")
    explain.set_defaults(run=_explain)
    commands.add_parser("doctor", help="show what can be checked on this machine").set_defaults(run=_doctor)
