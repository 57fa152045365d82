"""Claude, through the official SDK."""

import contextlib
import json
import logging
import threading
from collections.abc import Iterator
from typing import Any

from pytest_kernelpro.errors import ProposerError, UnusableReply
from pytest_kernelpro.proposers import model_tools
from pytest_kernelpro.proposers.api_failures import STREAM_WAS_CUT, Passing, explained, scrubbed, why_unfinished
from pytest_kernelpro.proposers.prompt import INSTRUCTIONS, Prompt
from pytest_kernelpro.search.ledger import Ledger
from pytest_kernelpro.settings import Settings

_log = logging.getLogger(__name__)
# Thinking counts against a reply's limit, so that grows with the effort, up to the most that the models allow.
REPLY_TOKENS = 32_000
_REPLY_TOKENS_AT = {"medium": 64_000, "high": 64_000, "xhigh": 128_000, "max": 128_000}
MAX_TOOL_ROUNDS = 12
# The SDK would obey any retry-after, so retrying is done here.
MAX_ATTEMPTS, LONGEST_WAIT_S = 3, 60.0
_CACHED = {"cache_control": {"type": "ephemeral"}}
_TOO_LATE = "the search ended before the reply did"


class Claude:
    def __init__(self, settings: Settings, ledger: Ledger, shared_bytes: int) -> None:
        self.name = f"claude:{settings.model}"
        self._settings, self._ledger, self._shared_bytes = settings, ledger, shared_bytes
        self._stopped = threading.Event()
        self._client: Any = None
        self._lock = threading.Lock()
        self._settled, self._under_way = threading.Condition(), 0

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
                raise ProposerError(f"{self._settings.provider} is not set up: {scrubbed(error)}") from None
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
            except Passing as failure:
                if failure.wait_s > LONGEST_WAIT_S:
                    raise ProposerError(f"{failure}, and asks for a wait of {failure.wait_s:.0f} s") from None
                if self._stopped.wait(failure.wait_s or 0.5 * 4**attempt):
                    raise
        return self._request(conversation)

    def _request(self, conversation: list[dict[str, Any]]) -> Any:
        settings = self._settings
        request: dict[str, Any] = {
            "model": settings.model_id,
            "system": [{"type": "text", "text": INSTRUCTIONS, **_CACHED}],
            "messages": conversation,
            "tools": model_tools.schemas(),
        }
        if settings.effort != "none":
            request |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": settings.effort}}
        # A token is at least a byte, so this is an upper bound.
        with self._reserving(len(json.dumps(request))) as reserved:
            message = self._stream(request | {"max_tokens": reserved[1]}, reserved)
            if message.stop_reason is None:  # what it cost is unknown, so the reservation stands
                raise Passing(STREAM_WAS_CUT)
            usage = message.usage
            cached = (usage.cache_creation_input_tokens or 0) + (usage.cache_read_input_tokens or 0)
            self._ledger.settle(reserved, (usage.input_tokens + cached, usage.output_tokens))
        if why := why_unfinished(message, reserved[1]):
            raise UnusableReply(why)
        return message

    @contextlib.contextmanager
    def _reserving(self, input_tokens: int) -> Iterator[tuple[int, int]]:
        """Requests under way give back most of what they hold, so one that finds too little waits for them."""
        wanted = self._settings.reply_tokens or _REPLY_TOKENS_AT.get(self._settings.effort, REPLY_TOKENS)
        with self._settled:
            self._settled.wait_for(lambda: not self._under_way or self._ledger.has_room(input_tokens, wanted))
            if self._stopped.is_set():
                raise ProposerError(_TOO_LATE)
            allowed = self._ledger.reserve(input_tokens, wanted)
            self._under_way += 1
        try:
            yield input_tokens, allowed
        finally:
            with self._settled:
                self._under_way -= 1
                self._settled.notify_all()

    def _stream(self, request: dict[str, Any], reserved: tuple[int, int]) -> Any:
        began = False
        try:
            with self._messages().stream(**request) as stream:
                for _ in stream:
                    began = True
                    if self._stopped.is_set():
                        raise ProposerError(_TOO_LATE)
                if not began:
                    raise UnusableReply("the server's answer was not a stream of messages")
                return stream.get_final_message()
        except Exception as error:
            _log.debug("a request to the model failed", exc_info=True)
            if not began:
                self._ledger.settle(reserved, (0, 0))
            raise error if isinstance(error, ProposerError) else explained(error, request["model"]) from None
