"""Requests to GitHub's REST API, or to Gitea's. The token goes in a header, and only to the configured server."""

import http.client
import json
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode, urlsplit

from pytest_kernelpro import __version__
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.publish.failures import ApiError, PublishError
from pytest_kernelpro.report.redaction import redact

_GITHUB = "https://api.github.com"
_TIMEOUT_S = 30
_ATTEMPTS = 3
# A longer rate limit is reported and not sat out on a paid runner.
_LONGEST_WAIT_S = 30
Json = dict[str, Any]


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would turn a POST into a GET, and take the token to wherever it is sent."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


@dataclass(frozen=True)
class Api:
    url: str
    repository: str
    token: str = field(repr=False)

    @classmethod
    def from_environment(cls) -> "Api":
        token, repository = (os.environ.get(name, "").strip() for name in ("GITHUB_TOKEN", "GITHUB_REPOSITORY"))
        url = (os.environ.get("GITHUB_API_URL") or _GITHUB).strip().rstrip("/")
        if not token:
            raise ConfigError(
                "GITHUB_TOKEN is not set. Set it, or see what would be sent with `kernelpro pr --dry-run`"
            )
        if not re.fullmatch(r"[!-~]+", token):
            raise ConfigError("GITHUB_TOKEN holds a space or a character that no token has")
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository, re.ASCII):
            raise ConfigError(f"GITHUB_REPOSITORY must be set to OWNER/NAME, not '{redact(repository)}'")
        if not re.fullmatch(r"https?://([\w.-]+|\[[\da-f:]+\])(:\d+)?(/[\w./~-]*)?", url, re.ASCII):
            raise ConfigError(f"GITHUB_API_URL must be an address such as {_GITHUB}, with no user name or password")
        return cls(url, repository, token)

    @property
    def git_server(self) -> str:
        """Where the repository is cloned from, and so the only place to which git may show the token."""
        address = urlsplit(self.url)
        is_hosted = address.netloc == "api.github.com" or address.netloc.endswith(".ghe.com")
        return f"{address.scheme}://{address.netloc.removeprefix('api.') if is_hosted else address.netloc}"

    def call(self, method: str, path: str, body: Json | None = None) -> Json:
        """`path` is from the repository, or from the API's root if it starts with a slash."""
        answer, _ = self._send(method, self._address(path), body)
        if not isinstance(answer, dict):
            raise self._not_an_api()
        return answer

    def pages(self, path: str, **query: str) -> Iterator[Json]:
        url, seen = f"{self._address(path)}?{urlencode({**query, 'per_page': 100})}", set()
        while url and url not in seen:
            seen.add(url)
            items, links = self._send("GET", url, None)
            if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
                raise self._not_an_api()
            yield from items
            # Only the query is taken: a server behind a proxy names itself by an address that may not be ours.
            following = re.search(r'<[^>?]*\?([^>]*)>;\s*rel="next"', links)
            url = f"{self._address(path)}?{following[1]}" if following else ""

    def _address(self, path: str) -> str:
        return f"{self.url}{path}" if path.startswith("/") else f"{self.url}/repos/{self.repository}/{path}"

    def _not_an_api(self) -> PublishError:
        return PublishError(f"{self.url} does not answer as GitHub's API does. Check GITHUB_API_URL")

    def _send(self, method: str, url: str, body: Json | None) -> tuple[Any, str]:
        for attempt in range(1, _ATTEMPTS):
            try:
                return self._send_once(method, url, body)
            except ApiError as error:
                # A POST that ended in a server error may have taken effect.
                wait_s = attempt if error.status >= 500 and method != "POST" else error.wait_s
                if wait_s is None or wait_s > _LONGEST_WAIT_S:
                    raise
                time.sleep(wait_s)
        return self._send_once(method, url, body)

    def _send_once(self, method: str, url: str, body: Json | None) -> tuple[Any, str]:
        headers = {
            "Accept": "application/vnd.github+json",
            "Authorization": f"Bearer {self.token}",
            "Content-Type": "application/json",
            "User-Agent": f"pytest-kernelpro/{__version__}",
            "X-GitHub-Api-Version": "2022-11-28",
        }
        request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers, method=method)
        try:
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_S) as response:
                return json.load(response), ", ".join(response.headers.get_all("Link", []))
        except urllib.error.HTTPError as error:
            with error:
                raise ApiError(f"{method} {urlsplit(url).path}", error.code, error.headers, error.read()) from None
        except (OSError, http.client.HTTPException) as error:
            cause = redact(str(getattr(error, "reason", error)))
            raise PublishError(f"{self.url} gave no answer: {cause}. Check GITHUB_API_URL and the network") from None
        except ValueError:
            raise self._not_an_api() from None
