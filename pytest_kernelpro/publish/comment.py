"""The run's summary as one comment on a pull request, which later runs edit."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.model import TestResult
from pytest_kernelpro.publish.api import Api, Json
from pytest_kernelpro.publish.failures import ApiError
from pytest_kernelpro.report import markdown

_MARKER = "<!-- kernelpro summary -->"


def number_from_event() -> int:
    try:
        return int(json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())["pull_request"]["number"])
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError("this is not a pull request's run in Actions. Name one with --number") from None


def comment_text(results: Sequence[TestResult], targets: Sequence[str], problems: Sequence[str] = ()) -> str:
    return f"{_MARKER}\n\n{markdown.run_summary(results, targets, problems)}"


def withdraw_comment(api: Api, number: int) -> None:
    """An earlier run's verdict must not stand for one that has left no report."""
    if comment := _our_comment(api, number):
        api.call("PATCH", f"issues/comments/{comment['id']}", {"body": comment_text([], [], ["it left no report"])})


def _our_comment(api: Api, number: int) -> Json | None:
    comments = api.pages(f"issues/{number}/comments")
    marked = (comment for comment in comments if (comment.get("body") or "").startswith(_MARKER))
    return next((comment for comment in marked if _is_ours(api, comment)), None)


def keep_comment(api: Api, number: int, text: str) -> str:
    comment = _our_comment(api, number)
    if comment is None:
        api.call("POST", f"issues/{number}/comments", {"body": text})
        return f"commented on pull request {number}"
    if comment["body"].strip() != text.strip():
        api.call("PATCH", f"issues/comments/{comment['id']}", {"body": text})
    return f"the comment on pull request {number} is up to date"


def _is_ours(api: Api, comment: Json) -> bool:
    """A person may have pasted the marker, and a token with write access could edit their comment."""
    writer = comment.get("user") or {}
    if writer.get("type") == "Bot":
        return True
    try:
        return bool(api.call("GET", "/user").get("login") == writer.get("login"))
    except ApiError as error:
        if error.status not in (403, 404) or error.wait_s is not None:
            raise
        return False  # the token of Actions or of an App is no user
