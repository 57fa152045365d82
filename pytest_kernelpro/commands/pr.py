"""`kernelpro pr`."""

from pytest_kernelpro.commands import Commands
from pytest_kernelpro.publish import command as pull_requests


def add_to(commands: Commands) -> None:
    pull_request = commands.add_parser("pr", help="open pull requests for a report's verified patches")
    pull_requests.add_arguments(pull_request)
    pull_request.set_defaults(run=pull_requests.run)
