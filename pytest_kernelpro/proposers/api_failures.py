"""What each way that a request to Claude can fail means for the search."""

import os
import re
from collections.abc import Mapping
from typing import Any

from pytest_kernelpro.errors import ProposerError, UnusableReply
from pytest_kernelpro.settings import CREDENTIALS

STREAM_WAS_CUT = "the stream was cut before the reply ended"
# A timeout and a conflict over a lock, which the SDK would retry too.
_PASSING_STATUSES = (408, 409)
# No error type marks this refusal. Google's cloud calls it data sharing.
_ABOUT_RETENTION = re.compile(r"data[ _-]?(retention|sharing)", re.IGNORECASE)


class Passing(UnusableReply):
    """A failure that may be gone on the next attempt."""

    may_pass = True

    def __init__(self, cause: str, wait_s: float = 0.0) -> None:
        super().__init__(cause)
        self.wait_s = wait_s


def why_unfinished(message: Any, allowed_tokens: int) -> str:
    """Empty for a reply that came to its end."""
    if message.stop_reason == "refusal":
        details = message.to_dict().get("stop_details") or {}
        why = ": ".join(scrubbed(details[key]) for key in ("category", "explanation") if details.get(key))
        return "the model refused the request" + (f" ({why})" if why else "")
    return {
        "max_tokens": f"the reply hit its limit on tokens, {allowed_tokens:,} with its thinking; "
        "raise reply_tokens, or lower effort",
        "model_context_window_exceeded": "the sources do not fit in the model's context",
    }.get(message.stop_reason, "")


def explained(error: Exception, model: str) -> ProposerError:
    import anthropic

    if isinstance(error, anthropic.APIStatusError):
        return _by_status(error, model)
    if isinstance(error, anthropic.APIConnectionError):
        return Passing(f"the API could not be reached: {scrubbed(error.__cause__ or error)}")
    if type(error).__module__.startswith("http"):  # the transport's own error, in mid-stream
        return Passing(STREAM_WAS_CUT)
    return ProposerError(f"the request failed: {type(error).__name__}: {scrubbed(error)}")


def _by_status(error: Any, model: str) -> ProposerError:
    body = error.body.get("error", error.body) if isinstance(error.body, dict) else {}
    kind, said = (body.get("type"), body.get("message")) if isinstance(body, dict) else (None, body)
    said, status, headers = scrubbed(said or error.message), error.status_code, error.response.headers
    cause = ""
    if status == 429 or kind == "rate_limit_error":
        cause = "the API's rate limit was hit"
    elif status == 529 or kind == "overloaded_error":
        cause = "the API is overloaded"
    elif status >= 500 or status in (200, *_PASSING_STATUSES) or headers.get("x-should-retry") == "true":
        cause = f"the API failed with {status}: {said}"
    if cause and headers.get("x-should-retry") == "false":
        return ProposerError(f"{cause}, and says not to try again ({status}: {said})")
    if cause:
        return Passing(cause, _wait_s(headers))
    if _ABOUT_RETENTION.search(said):
        return ProposerError(
            f"{model} requires 30-day data retention, which this account has not turned on; "
            f"turn it on, or set `model` to one that does not require it ({status}: {said})"
        )
    causes = {
        401: "the API key was rejected",
        403: "the key lacks permission",
        404: f"the model '{model}' was not found",
    }
    hint = "; see the setting reply_tokens" if "max_tokens" in said else ""
    return ProposerError(f"{causes.get(status, 'the API rejected the request')} ({status}: {said}){hint}")


def _wait_s(headers: Mapping[str, str]) -> float:
    for name, seconds_a_unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        if re.fullmatch(r"[0-9]+(\.[0-9]*)?", wait := headers.get(name, "")):
            return float(wait) * seconds_a_unit
    return 0.0


def scrubbed(text: object) -> str:
    """A server may quote the key back, and this text goes into the report."""
    line = " ".join(str(text).split())
    for secret in filter(None, map(os.environ.get, CREDENTIALS)):
        line = line.replace(secret, "***")
    return line[:300]
