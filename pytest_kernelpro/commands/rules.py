"""`kernelpro rules`, `explain` and `doctor`."""

import argparse
from pathlib import Path

from pytest_kernelpro import settings as configuration
from pytest_kernelpro.commands import Commands
from pytest_kernelpro.diagnose import manual
from pytest_kernelpro.diagnose.rulebook import Rulebook


def _rulebook() -> Rulebook:
    """With the rules of the nearest project above the current folder."""
    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if (folder / "pyproject.toml").is_file()), here)
    settings = configuration.from_project(root)
    return Rulebook([root / folder for folder in settings.rules], settings.ignore, settings.select)


def _rules(arguments: argparse.Namespace) -> int:
    if arguments.markdown:
        print(manual.reference(_rulebook()))
        return 0
    for rule in _rulebook():
        expect = f"expect={rule.expect.name}" if rule.expect else ""
        print(f"{rule.code}  {rule.name:<26} {rule.severity:<9} {manual.does(rule):<16} {expect}".rstrip())
    return 0


def _explain(arguments: argparse.Namespace) -> int:
    print(manual.explanation(_rulebook().find(arguments.rule)))
    return 0


def _doctor(_: argparse.Namespace) -> int:
    from pytest_kernelpro.check.doctor import examine

    for name, works, detail in examine():
        print(f"{'ok' if works else 'no':<3}{name:<19}{detail}")
    print(f"ok {'rules':<19}{len(list(_rulebook()))} loaded")
    return 0


def add_to(commands: Commands) -> None:
    rules = commands.add_parser("rules", help="list the rules")
    rules.add_argument("--markdown", action="store_true", help="print a reference page of them and their metrics")
    rules.set_defaults(run=_rules)
    explain = commands.add_parser("explain", help="give a rule's cause, fixes and trigger")
    explain.add_argument("rule", help="a code or a name, such as KP101 or scalar-fallback")
    explain.set_defaults(run=_explain)
    commands.add_parser("doctor", help="show what can be checked on this machine").set_defaults(run=_doctor)
