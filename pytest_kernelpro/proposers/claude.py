"""Claude, through the official SDK. Each way that a request can fail is reported as what it is."""

import json
import logging
import os
import threading
from typing import Any

from pytest_kernelpro.errors import ProposerError, UnusableReply
from pytest_kernelpro.proposers import model_tools
from pytest_kernelpro.proposers.prompt import INSTRUCTIONS, Prompt
from pytest_kernelpro.search.ledger import Ledger
from pytest_kernelpro.settings import CREDENTIALS, Settings

_log = logging.getLogger(__name__)
REPLY_TOKENS = 32_000
MAX_TOOL_ROUNDS = 12
# The SDK would obey any retry-after, so retrying is done here.
MAX_ATTEMPTS, LONGEST_WAIT_S = 3, 60.0
_CACHED = {"cache_control": {"type": "ephemeral"}}
_CUT_OFF = {
    None: "the stream was cut before the reply ended",
    "refusal": "the model refused the request",
    "max_tokens": "the reply hit its limit on tokens",
    "model_context_window_exceeded": "the sources do not fit in the model's context",
}


class _Passing(UnusableReply):
    """A failure that may be gone on the next attempt."""

    may_pass = True

    def __init__(self, cause: str, wait_s: float = 0.0) -> None:
        super().__init__(cause)
        self.wait_s = wait_s


class Claude:
    def __init__(self, settings: Settings, ledger: Ledger, shared_bytes: int) -> None:
        self.name = f"claude:{settings.model}"
        self._settings, self._ledger, self._shared_bytes = settings, ledger, shared_bytes
        self._stopped = threading.Event()
        self._client: Any = None
        self._lock = threading.Lock()

    def stop(self) -> None:
        self._stopped.set()

    def _messages(self) -> Any:
        with self._lock:
            import anthropic

            kind = {"anthropic": "Anthropic", "bedrock": "AnthropicBedrock", "vertex": "AnthropicVertex"}[
                self._settings.provider
            ]
            try:
                self._client = self._client or getattr(anthropic, kind)(max_retries=0)
            except (anthropic.AnthropicError, ValueError) as error:
                raise ProposerError(f"{self._settings.provider} is not set up: {_scrubbed(error)}") from None
            return self._client.messages

    def answer(self, question: Prompt) -> tuple[str, list[str]]:
        content = [{"type": "text", "text": question.task, **_CACHED}, {"type": "text", "text": question.turn}]
        conversation: list[dict[str, Any]] = [{"role": "user", "content": content}]
        read: list[str] = []
        for _ in range(MAX_TOOL_ROUNDS):
            message = self._with_retries(conversation)
            calls = [block for block in message.content if block.type == "tool_use"]
            if not calls:
                return "".join(block.text for block in message.content if block.type == "text"), read
            results = [self._use_tool(call, read) for call in calls]
            said = [block.to_dict(exclude_none=True) for block in message.content]
            conversation += [{"role": "assistant", "content": said}, {"role": "user", "content": results}]
        raise UnusableReply(f"the model was still calling tools after {MAX_TOOL_ROUNDS} rounds")

    def _use_tool(self, call: Any, read: list[str]) -> dict[str, Any]:
        result = {"type": "tool_result", "tool_use_id": call.id}
        try:
            output = model_tools.call(call.name, call.input, self._shared_bytes)
        except ValueError as error:
            return result | {"content": str(error), "is_error": True}
        read += [call.input["path"]] if call.name == "read_header" else []
        return result | {"content": output}

    def _with_retries(self, conversation: list[dict[str, Any]]) -> Any:
        for attempt in range(MAX_ATTEMPTS - 1):
            try:
                return self._request(conversation)
            except _Passing as failure:
                if failure.wait_s > LONGEST_WAIT_S:
                    raise ProposerError(f"{failure}, and asks for a wait of {failure.wait_s:.0f} s") from None
                if self._stopped.wait(failure.wait_s or 0.5 * 4**attempt):
                    raise
        return self._request(conversation)

    def _request(self, conversation: list[dict[str, Any]]) -> Any:
        settings = self._settings
        request: dict[str, Any] = {
            "model": settings.model,
            "system": [{"type": "text", "text": INSTRUCTIONS, **_CACHED}],
            "messages": conversation,
            "tools": model_tools.schemas(),
        }
        if settings.effort != "none":
            request |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": settings.effort}}
        # A token is at least a byte, so this is an upper bound.
        input_bound = len(json.dumps(request))
        reserved = input_bound, self._ledger.reserve(input_bound, REPLY_TOKENS)
        message = self._stream(request | {"max_tokens": reserved[1]}, reserved)
        if message.stop_reason is None:  # what it cost is unknown, so the reservation stands
            raise _Passing(_CUT_OFF[None])
        usage = message.usage
        cached = (usage.cache_creation_input_tokens or 0) + (usage.cache_read_input_tokens or 0)
        self._ledger.settle(reserved, (usage.input_tokens + cached, usage.output_tokens))
        if message.stop_reason in _CUT_OFF:
            raise UnusableReply(_CUT_OFF[message.stop_reason])
        return message

    def _stream(self, request: dict[str, Any], reserved: tuple[int, int]) -> Any:
        began = False
        try:
            with self._messages().stream(**request) as stream:
                for _ in stream:
                    began = True
                    if self._stopped.is_set():
                        raise ProposerError("the search ended before the reply did")
                if not began:
                    raise UnusableReply("the server's answer was not a stream of messages")
                return stream.get_final_message()
        except Exception as error:
            _log.debug("a request to the model failed", exc_info=True)
            if not began:
                self._ledger.settle(reserved, (0, 0))
            raise error if isinstance(error, ProposerError) else self._explained(error) from None

    def _explained(self, error: Exception) -> ProposerError:
        import anthropic

        if isinstance(error, anthropic.APIStatusError):
            body = error.body.get("error", error.body) if isinstance(error.body, dict) else {}
            kind, said = (body.get("type"), body.get("message")) if isinstance(body, dict) else (None, body)
            said, status = _scrubbed(said or error.message), error.status_code
            wait = error.response.headers.get("retry-after", "")
            wait_s = float(wait) if wait.replace(".", "", 1).isdigit() else 0.0
            if status == 429 or kind == "rate_limit_error":
                return _Passing("the API's rate limit was hit", wait_s)
            if status == 529 or kind == "overloaded_error":
                return _Passing("the API is overloaded", wait_s)
            if status >= 500 or status == 200:
                return _Passing(f"the API failed with {status}: {said}", wait_s)
            causes = {
                401: "the API key was rejected",
                403: "the key lacks permission",
                404: f"the model '{self._settings.model}' was not found",
            }
            return ProposerError(f"{causes.get(status, 'the API rejected the request')} ({status}: {said})")
        if isinstance(error, anthropic.APIConnectionError):
            return _Passing(f"the API could not be reached: {_scrubbed(error.__cause__ or error)}")
        if type(error).__module__.startswith("http"):  # the transport's own error, in mid-stream
            return _Passing(_CUT_OFF[None])
        return ProposerError(f"the request failed: {type(error).__name__}: {_scrubbed(error)}")


def _scrubbed(text: object) -> str:
    """A server may quote the key back, and this text goes into the report."""
    line = " ".join(str(text).split())
    for secret in filter(None, map(os.environ.get, CREDENTIALS)):
        line = line.replace(secret, "***")
    return line[:300]
