"""The real SDK, against a loopback server that answers as the Messages API is documented to."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pytest_kernelpro.errors import ProposerError, UnusableReply
from pytest_kernelpro.proposers import model_tools
from pytest_kernelpro.proposers.claude import Claude
from pytest_kernelpro.proposers.prompt import Prompt
from pytest_kernelpro.search.ledger import Ledger
from pytest_kernelpro.settings import Settings

KEY = "test-key-for-the-loopback-server"


def events(text="hello", stop_reason="end_turn", tool=None, **ending):
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
    block = {"type": "tool_use", "id": "call", "name": tool[0], "input": {}} if tool else {"type": "text", "text": ""}
    delta = (
        {"type": "input_json_delta", "partial_json": json.dumps(tool[1])}
        if tool
        else {"type": "text_delta", "text": text}
    )
    return [
        {"type": "message_start", "message": message | {"usage": {"input_tokens": 100, "output_tokens": 0}}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop_reason, **ending}, "usage": {"output_tokens": 20}},
        {"type": "message_stop"},
    ]


def error(kind, text="no"):
    return {"type": "error", "error": {"type": kind, "message": text}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.requests.append((self.path, json.loads(self.rfile.read(int(self.headers["content-length"])))))
        answer = server.answers.pop(0) if len(server.answers) > 1 else server.answers[0]
        status, body, wait, *headers = answer if isinstance(answer, tuple) else (200, None, 0)
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.send_header("content-type", "text/event-stream" if body is None else "application/json")
        self.send_header("retry-after", str(wait))
        self.end_headers()
        stream = (
            "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in answer)
            if body is None
            else json.dumps(body)
        )
        self.wfile.write(stream.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.answers, server.url = [], [events()], f"http://127.0.0.1:{server.server_port}"
        for name in ("ANTHROPIC_BASE_URL", "ANTHROPIC_BEDROCK_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL"):
            monkeypatch.setenv(name, server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def ask(ledger=None, **settings):
    return Claude(Settings(**settings), ledger or Ledger("the kernel's"), 227 << 10).answer(
        Prompt("the task", "the turn")
    )


def test_a_request_streams_caches_and_is_booked(server):
    ledger = Ledger("the kernel's")

    assert ask(ledger, model="some-model", effort="low") == ("hello", [])

    ((_, request),) = server.requests
    assert (request["model"], request["stream"], request["output_config"]) == ("some-model", True, {"effort": "low"})
    assert ["cache_control" in block for block in (*request["system"], *request["messages"][0]["content"])] == [
        True,
        True,
        False,
    ]
    assert ledger.tokens == 120


@pytest.mark.parametrize(
    ("answer", "message", "may_go_on", "requests"),
    [
        (events(stop_reason="refusal"), "the model refused", True, 1),
        (events(stop_reason="max_tokens"), "limit on tokens", True, 1),
        (events()[:3], "the stream was cut", True, 3),
        ([*events()[:3], error("overloaded_error")], "overloaded", True, 3),
        ((529, error("overloaded_error"), 0.01), "overloaded", True, 3),
        ((429, error("rate_limit_error"), 0.01), "rate limit", True, 3),
        ((429, error("rate_limit_error"), 86400), "rate limit was hit, and asks for a wait of 86400 s", False, 1),
        (
            (401, error("authentication_error", f"bad key {KEY}"), 0),
            r"key was rejected \(401: bad key \*\*\*\)",
            False,
            1,
        ),
        ((408, error("timeout_error"), 0.01), "failed with 408", True, 3),
        ((409, error("conflict_error"), 86400, ("retry-after-ms", "10")), "failed with 409", True, 3),
        ((400, error("api_error"), 0.01, ("x-should-retry", "true")), "failed with 400", True, 3),
        ((429, error("rate_limit_error"), 0, ("x-should-retry", "false")), "says not to try again", False, 1),
        ((400, error("invalid_request_error", "max_tokens: 64000 > 8192"), 0), "setting reply_tokens", False, 1),
        ((400, error("invalid_request_error", "needs data retention enabled"), 0), "requires 30-day", False, 1),
        ((403, error("permission_error", "turn on data sharing"), 0), "requires 30-day", False, 1),
        ((404, error("not_found_error"), 0), "was not found", False, 1),
        ((200, {"hello": 1}, 0), "not a stream", True, 1),
    ],
)
def test_each_failure_is_reported_as_what_it_is(server, answer, message, may_go_on, requests):
    server.answers = [answer]

    with pytest.raises(ProposerError, match=message) as raised:
        ask()

    assert (isinstance(raised.value, UnusableReply), len(server.requests)) == (may_go_on, requests)


def test_a_passing_failure_is_retried(server):
    server.answers = [(429, error("rate_limit_error"), 0.01), events()]
    assert ask()[0] == "hello"


def test_a_refusal_says_why(server):
    server.answers = [events(stop_reason="refusal", stop_details={"type": "refusal", "category": "frontier_llm"})]
    with pytest.raises(UnusableReply, match=r"refused the request \(frontier_llm\)"):
        ask()


def test_the_limit_on_a_reply_follows_the_effort_unless_it_is_set(server):
    for settings in ({"effort": "low"}, {}, {"effort": "max"}, {"effort": "max", "reply_tokens": 9000}):
        ask(**settings)
    assert [request["max_tokens"] for _, request in server.requests] == [32_000, 64_000, 128_000, 9000]


def test_parallel_requests_wait_for_room_and_do_not_end_the_proposer(server):
    claude = Claude(Settings(), Ledger("the kernel's", max_tokens=80_000), 227 << 10)

    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(claude.answer, [Prompt("the task", "the turn")] * 3))

    assert replies == [("hello", [])] * 3 and {request["max_tokens"] for _, request in server.requests} == {64_000}


def test_no_request_is_sent_past_the_limit(server):
    with pytest.raises(ProposerError, match="limit on tokens"):
        ask(Ledger("the kernel's", max_tokens=3000))
    assert not server.requests


@pytest.mark.parametrize(
    ("model", "sent"),
    [("claude-opus-5-6", "global.anthropic.claude-opus-5-6"), ("eu.anthropic.claude-x", "eu.anthropic.claude-x")],
)
def test_bedrock_gets_the_request_at_its_own_path(server, monkeypatch, model, sent):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", KEY)
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server.answers = [(403, {"message": "denied"}, 0)]

    with pytest.raises(ProposerError, match="lacks permission"):
        ask(provider="bedrock", model=model)

    assert server.requests[0][0] == f"/model/{sent}/invoke-with-response-stream"


def test_vertex_without_a_region_says_so(server, monkeypatch):
    monkeypatch.delenv("CLOUD_ML_REGION", raising=False)
    with pytest.raises(ProposerError, match=r"vertex is not set up: .*region"):
        ask(provider="vertex")


def test_tools_are_answered(server, tmp_path, monkeypatch):
    (tmp_path / "cute").mkdir()
    (tmp_path / "cute/mma.hpp").write_text("// first\nstruct SM90_64x8x16;\n")
    monkeypatch.setattr(model_tools, "header_folder", lambda: tmp_path)
    calls = [
        ("search_headers", {"text": "SM90"}),
        ("read_header", {"path": "cute/mma.hpp", "line": 2}),
        ("read_header", {"path": ".."}),
    ]
    server.answers = [*(events(stop_reason="tool_use", tool=call) for call in calls), events()]

    assert ask() == ("hello", ["cute/mma.hpp"])

    results = [turn["content"][0]["content"] for turn in server.requests[-1][1]["messages"][2::2]]
    assert results == ["cute/mma.hpp:2: struct SM90_64x8x16;", "2: struct SM90_64x8x16;", ".. is not among the headers"]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ({"rows": 32, "columns": 32, "element_bytes": 4}, "Down a column: 32-way"),
        ({"rows": 32, "columns": 32, "element_bytes": 4, "padding": 1}, "Down a column: 1-way"),
        ({"rows": 128, "columns": 64, "element_bytes": 2, "access_bytes": 16}, "Down a column: 8-way"),
        (
            {"rows": 128, "columns": 64, "element_bytes": 2, "access_bytes": 16, "swizzle": [3, 3, 3]},
            "Down a column: 1-way",
        ),
        ({"rows": 256, "columns": 128, "element_bytes": 2, "stages": 4}, "262144 bytes, which EXCEEDS"),
    ],
)
def test_shared_layout(layout, expected):
    assert expected in model_tools.call("check_shared_layout", layout, 227 << 10)


def test_a_search_through_the_api_repairs_verifies_and_then_asks_no_more(server, project):
    wrong = "CHOSEN: one product\n```python\ndef product(a, b):\n    return a.abs() @ b\n```"
    server.answers = [events("I would rather not write code."), events(wrong), events(wrong.replace(".abs()", ""))]
    project.copy("candidates/product").configure("max_candidates = 3\nparallel_requests = 1\nproposers = ['claude']")
    project.env |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": KEY}

    outcome = project.run("--kernelpro", "-v")

    assert "are sent to claude-opus-5-6 (anthropic), which requires 30-day data retention" in outcome.output
    assert "the reply has no whole FILE block" in outcome.output
    assert [candidate["outcome"] for candidate in outcome.test["candidates"]][:2] == ["wrong", "faster"]
    assert outcome.test["searches"][0]["win"]["proposer"].startswith("claude:") and project.patches
    task, turn = (block["text"] for block in server.requests[2][1]["messages"][0]["content"])
    assert "shape (256, 2048)" in task and "row @ b for row in a" in task and "one product: wrong" in turn
    assert not any(KEY in path.read_text() for path in project.root.glob("reports/**/*.*"))

    asked = len(server.requests)
    again = project.run("--kernelpro")
    assert len(server.requests) == asked and again.test["searches"][0]["win"], again.output
