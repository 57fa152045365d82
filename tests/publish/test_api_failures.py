import time
from types import SimpleNamespace

import pytest
from loopback_github import TOKEN, git

from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.publish import api

from published_project import project as project  # isort: skip

NOT_PERMITTED = {"message": "GitHub Actions is not permitted to create or approve pull requests."}
SPENT = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(int(time.time()) + 36_000)}


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(api, "time", SimpleNamespace(sleep=waits.append))
    return waits


@pytest.mark.parametrize(
    ("status", "answer", "headers", "remedy"),
    [
        (403, NOT_PERMITTED, {}, "Allow GitHub Actions to create and approve pull requests"),
        (403, {"message": "Resource not accessible by integration"}, {}, "`pull-requests: write`"),
        (403, {"message": "API rate limit exceeded"}, SPENT, "rate limit: run `kernelpro pr` again in"),
        (403, {"message": "You have exceeded a secondary rate limit"}, {}, "again in 60 s"),
        (429, {}, {"retry-after": "600"}, "again in 600 s"),
        (401, {"message": f"Bad credentials {TOKEN}"}, {}, "wrong or has expired"),
        (404, {"message": "Not Found"}, {}, "Check GITHUB_REPOSITORY"),
        (
            422,
            {"message": "Failed", "errors": [{"field": "base", "code": "invalid"}]},
            {},
            "base is invalid",
        ),
        (307, {"message": "Moved"}, {"Location": "/elsewhere"}, "has moved"),
        (502, b"<html>Bad gateway</html>", {}, "again later"),
        (200, b"<html>Sign in</html>", {}, "Check GITHUB_API_URL"),
    ],
)
def test_each_refusal_has_its_remedy_and_a_rerun_recovers(project, waits, status, answer, headers, remedy):
    project.github.scripted["POST"].append((status, answer, headers))
    exit_status, output = project.pr(project.win())
    [patch] = project.report.glob("patches/*.patch")
    assert (exit_status, waits) == (1, [])
    assert remedy in output
    assert f"The patch is kept in {patch}" in output
    assert TOKEN not in output + "".join(project.github.requests)
    assert "opened" in project.pr(project.win())[1]


def test_a_short_rate_limit_and_a_server_error_are_sat_out(project, waits):
    project.github.scripted["GET"].append((503, {}, {}))
    project.github.scripted["POST"].append((429, {}, {"retry-after": "7"}))
    assert project.pr(project.win())[0] == 0
    assert (waits, len(project.github.pulls)) == ([1, 7], 1)


def test_a_rate_limit_that_never_lifts_ends(project, waits):
    project.github.scripted["GET"] += [(429, {}, {"retry-after": "1"})] * 10
    assert project.pr(project.win())[0] == 1
    assert waits == [1, 1]


def test_a_duplicate_from_a_quicker_run_is_updated(project):
    project.pr(project.win())
    project.github.scripted["GET"].append((200, [], {}))
    assert "updated" in project.pr(project.win(speedup=3.0))[1]
    assert len(project.github.pulls) == 1


def test_a_refused_push_names_the_permission(project):
    (project.bare / "hooks/pre-receive").write_text("#!/bin/sh\necho read-only >&2\nexit 1\n")
    (project.bare / "hooks/pre-receive").chmod(0o755)
    status, output = project.pr(project.win())
    assert (status, project.github.pulls) == (1, [])
    assert "read-only" in output
    assert "`contents: write`" in output


def test_a_server_that_is_down(project):
    project.github.shutdown()
    project.github.server_close()
    status, output = project.pr(project.win())
    assert (status, "gave no answer" in output) == (1, True)


@pytest.mark.parametrize(
    ("name", "value"),
    [("GITHUB_TOKEN", ""), ("GITHUB_TOKEN", "a\nb"), ("GITHUB_REPOSITORY", "kernels"), ("GITHUB_API_URL", "127.0.0.1")],
)
def test_a_bad_variable_is_named(project, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=f"{name}.*patches are kept in"):
        project.pr(project.win())
    assert project.github.requests == []


def test_a_missing_remote_or_base_is_named(project):
    assert "origin has no branch next" in project.pr(project.win(), flags=["--base=next"])[1]
    git(project.checkout, "remote", "remove", "origin")
    with pytest.raises(ConfigError, match="no remote named origin"):
        project.pr(project.win())
