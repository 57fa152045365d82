"""Keeping the environment's keys and tokens out of everything that is written or sent."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence

from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.model import Search, TestResult

_SECRET_NAME = re.compile(r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)$")
# Anything shorter is a placeholder such as "postgres", and hiding it would mangle ordinary words.
_SHORTEST = 10
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+@")
_HIDDEN = "[hidden]"


def _secrets() -> list[str]:
    values = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    return sorted((value for value in values if len(value) >= _SHORTEST), key=len, reverse=True)


def redact(message: str) -> str:
    """For what git or a server said, which may also quote a remote's URL."""
    for secret in _secrets():
        message = message.replace(secret, _HIDDEN)
    return _URL_PASSWORD.sub("", message)


def without_secrets(results: Sequence[TestResult]) -> list[TestResult]:
    secrets = _secrets()
    return [_clean(result, secrets) for result in results] if secrets else list(results)


def _clean(result: TestResult, secrets: list[str]) -> TestResult:
    text = json.dumps(result, default=vars)
    if not any(json.dumps(secret)[1:-1] in text for secret in secrets):
        return result

    def hide(value: object) -> object:
        if isinstance(value, str):
            return re.sub("|".join(map(re.escape, secrets)), _HIDDEN, value)
        if isinstance(value, dict):
            return {hide(key): hide(item) for key, item in value.items()}
        return [hide(item) for item in value] if isinstance(value, list | tuple) else value

    result = dataclasses.replace(result, searches=tuple(_withhold(search, secrets) for search in result.searches))
    return from_json(TestResult, hide(dataclasses.asdict(result)))


def _withhold(search: Search, secrets: list[str]) -> Search:
    """With the secret hidden, a patch would no longer be the text that was judged."""
    if search.win is None or not any(secret in search.win.diff for secret in secrets):
        return search
    note = "the patch was not written, because it holds the value of a key or token; take that out of the source"
    return dataclasses.replace(search, win=None, notes=(*search.notes, note))
