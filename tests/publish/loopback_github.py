"""A server that answers as GitHub's REST documentation says, in front of a real bare repository."""

import json
import re
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

TOKEN = "not-a-real-token-0123456789"
REPOSITORY = "acme/kernels"
# Small, so that every list is paged.
PAGE_SIZE = 2


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


class LoopbackGitHub(HTTPServer):
    def __init__(self, bare):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.bare = f"http://127.0.0.1:{self.server_port}", bare
        self.pulls, self.comments, self.requests = [], [], []
        # By method: answers to give, one a request, in place of the true ones.
        self.scripted = {"GET": [], "POST": [], "PATCH": []}

    def add_pull(self, head, base="main", title="", body="", source=REPOSITORY):
        number = len(self.pulls) + 1
        pull = {"number": number, "html_url": f"{self.url}/pull/{number}", "state": "open", "merged_at": None}
        pull |= {"title": title, "body": body, "base": {"ref": base}}
        self.pulls.append(pull | {"head": {"ref": head, "repo": {"full_name": source}}})
        return self.pulls[-1]

    def add_comment(self, body, user):
        self.comments.append({"id": len(self.comments) + 1, "body": body, "user": user})
        return self.comments[-1]

    def answer(self, method, path, query, body):
        route = f"{method} {path.removeprefix(f'/repos/{REPOSITORY}/')}"
        if len(body.get("body", "")) > 65_536:
            return _invalid(code="custom", message="body is too long (maximum is 65536 characters)")
        if route == "GET pulls":
            return self._page(path, query, self._matching(query.get("state", "open"), query.get("head")))
        if route == "POST pulls":
            return self._create(body)
        if route == "GET issues/7/comments":
            return self._page(path, query, self.comments)
        if route == "POST issues/7/comments":
            return 201, self.add_comment(body["body"], {"login": "github-actions[bot]", "type": "Bot"}), {}
        if match := re.fullmatch(r"PATCH (pulls|issues/comments)/(\d+)", route):
            item = (self.pulls if match[1] == "pulls" else self.comments)[int(match[2]) - 1]
            item.update(body)
            return 200, item, {}
        if route == "GET /user":
            return 403, {"message": "Resource not accessible by integration"}, {}
        return 404, {"message": "Not Found"}, {}

    def _matching(self, state, head):
        def label(pull):
            return f"{pull['head']['repo']['full_name'].split('/')[0]}:{pull['head']['ref']}"

        return [pull for pull in self.pulls if state in ("all", pull["state"]) and head in (None, label(pull))]

    def _page(self, path, query, items):
        page = int(query.get("page", 1))
        link = f'<{self.url}{path}?{urlencode(query | {"page": page + 1})}>; rel="next"'
        headers = {"Link": link} if page * PAGE_SIZE < len(items) else {}
        return 200, items[(page - 1) * PAGE_SIZE : page * PAGE_SIZE], headers

    def _create(self, body):
        for field in ("head", "base"):
            if not git(self.bare, "branch", "--list", body[field]):
                return _invalid(field=field, code="invalid")
        if self._matching("open", f"acme:{body['head']}"):
            return _invalid(code="custom", message=f"A pull request already exists for acme:{body['head']}.")
        return 201, self.add_pull(**body), {}


def _invalid(**error):
    return 422, {"message": "Validation Failed", "errors": [{"resource": "PullRequest", **error}]}, {}


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        server, address = self.server, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.requests.append(f"{self.command} {self.path}")
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, answer, headers = 401, {"message": "Bad credentials"}, {}
        elif server.scripted[self.command]:
            status, answer, headers = server.scripted[self.command].pop(0)
        else:
            status, answer, headers = server.answer(self.command, address.path, dict(parse_qsl(address.query)), body)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    do_GET = do_POST = do_PATCH = _serve

    def log_message(self, *_):
        """Tests read the product's stderr."""
