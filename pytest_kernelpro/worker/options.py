"""Handing a project's own command-line options, those that its conftests declare, on to the workers."""

import json
import os
from collections import Counter

import pytest

from pytest_kernelpro.keys import OPTIONS_VARIABLE, SECRET_NAME


class ProjectOptions:
    """A plugin, made before any conftest is loaded: what pytest does not know by then is the project's."""

    def __init__(self, config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
        self._typed = list(map(str, config.invocation_params.args))
        self._unknown = set(parser.parse_known_and_unknown_args(args)[1])

    def pytest_configure(self, config: pytest.Config) -> None:
        options: list[list[str]] = []
        tests, is_own = Counter(map(str, config.option.file_or_dir)), False
        for word in self._typed:
            if word.startswith("-") and not word[1:2].isdigit():
                if is_own := word in self._unknown and not SECRET_NAME.search(word.partition("=")[0]):
                    options.append([word])
            elif tests[word]:
                tests[word] -= 1
                is_own = False
            elif is_own:
                options[-1].append(word)
        if options:
            environment = pytest.MonkeyPatch()
            environment.setenv(OPTIONS_VARIABLE, json.dumps(options))
            config.add_cleanup(environment.undo)


def handed_on(parser: pytest.Parser, args: list[str]) -> list[str]:
    """In a worker, once its conftests are loaded. An option from another folder's conftest is left out."""
    options: list[list[str]] = json.loads(os.environ[OPTIONS_VARIABLE])
    unknown = parser.parse_known_and_unknown_args([*args, *(word for option in options for word in option)])[1]
    return [word for option in options if option[0] not in unknown for word in option]
