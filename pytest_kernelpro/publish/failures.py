"""What can go wrong in publishing, and the remedy for each of the API's refusals."""

import json
import time
from email.message import Message

from pytest_kernelpro.errors import KernelProError
from pytest_kernelpro.report.redaction import redact


class PublishError(KernelProError):
    """One pull request or comment could not be published. The others may be."""


class ApiError(PublishError):
    def __init__(self, request: str, status: int, headers: Message, body: bytes) -> None:
        self.status = status
        self.said = _what_it_said(body)
        self.wait_s = _rate_limit_wait(status, headers, self.said)
        super().__init__(f"{request} was answered {status}: {self.said}. {self._remedy()}")

    @property
    def is_duplicate(self) -> bool:
        """GitHub answers 422, as it does to other mistakes. Gitea answers 409."""
        return self.status in (409, 422) and "already exists" in self.said.lower()

    def _remedy(self) -> str:
        if self.wait_s is not None:
            return f"This is a rate limit: run `kernelpro pr` again in {self.wait_s:.0f} s"
        if self.status == 403 and "not permitted to create" in self.said:
            return (
                "Turn on 'Allow GitHub Actions to create and approve pull requests' in the repository's "
                "Settings > Actions > General, or use a GitHub App's token"
            )
        if 300 <= self.status < 400:
            return "The repository has moved: set GITHUB_REPOSITORY and GITHUB_API_URL to its present address"
        return {
            401: "GITHUB_TOKEN is wrong or has expired: set a valid one",
            403: "Give the job `pull-requests: write`, and `contents: write` to push. A fork's token is read-only",
            404: "Check GITHUB_REPOSITORY and GITHUB_API_URL, and that the token may see this repository",
            422: "Check that origin is the repository in GITHUB_REPOSITORY, and that it has the base branch",
        }.get(self.status, "Run `kernelpro pr` again later; it opens no duplicate")


def _what_it_said(body: bytes) -> str:
    try:
        answer = json.loads(body)
        details = [
            item.get("message") or f"{item.get('field')} is {item.get('code')}" if isinstance(item, dict) else item
            for item in answer.get("errors") or []
        ]
        text = ": ".join(map(str, filter(None, [answer.get("message"), *details])))
    except (ValueError, AttributeError, TypeError):
        text = body.decode(errors="replace")
    return " ".join(redact(text).split())[:400].rstrip(".") or "no reason given"


def _rate_limit_wait(status: int, headers: Message, said: str) -> float | None:
    if status not in (403, 429):
        return None
    if (after := headers.get("retry-after", "")).isdecimal():
        return float(after)
    if headers.get("x-ratelimit-remaining") == "0" and (reset := headers.get("x-ratelimit-reset", "")).isdecimal():
        return max(int(reset) - time.time(), 0) + 1
    # With neither header, GitHub asks for at least a minute.
    return 60.0 if status == 429 or "rate limit" in said.lower() else None
