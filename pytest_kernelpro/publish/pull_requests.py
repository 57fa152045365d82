"""One pull request for each kernel: opened, brought up to date, or left to the people who have touched it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.model import TestResult
from pytest_kernelpro.publish.api import Api, Json
from pytest_kernelpro.publish.failures import ApiError, PublishError
from pytest_kernelpro.publish.offer import BRANCH_PREFIX, Offer, fingerprint_in, offers_in
from pytest_kernelpro.publish.origin import Origin


@dataclass(frozen=True)
class Outcome:
    text: str
    failed: bool = False


def publish(
    results: Sequence[TestResult],
    root: Path,
    folder: Path,
    most_open: int,
    *,
    base: str | None = None,
    dry_run: bool = False,
) -> Iterator[Outcome]:
    """What became of each verified patch in the report folder. One that fails does not stop the rest."""
    if not (offers := offers_in(results)):
        yield Outcome("no verified patch, so no pull request")
        return
    try:
        publisher = _Rehearsal(root, base) if dry_run else _Publisher(root, base, most_open)
    except (ConfigError, PublishError) as error:
        raise ConfigError(f"no pull request: {error}. The patches are kept in {folder / 'patches'}") from None
    for offer in offers:
        try:
            yield Outcome(f"{offer.search.kernel}: {publisher.submit(offer)}")
        except (ConfigError, PublishError) as error:
            kept = f"The patch is kept in {folder / offer.win.patch_file}"
            yield Outcome(f"{offer.search.kernel}: no pull request: {error}. {kept}", failed=True)


class _Rehearsal:
    """Makes each commit on HEAD and shows its text, with no token and no network."""

    def __init__(self, root: Path, base: str | None) -> None:
        self._origin = Origin(root)
        self._base = base or self._origin.current_branch()

    def submit(self, offer: Offer) -> str:
        self._origin.commit("HEAD", offer.win.diff, offer.commit_message)
        return f"would push {offer.branch} and ask to merge it into {self._base}\n\n{offer.title}\n\n{offer.body}"


class _Publisher:
    def __init__(self, root: Path, base: str | None, most_open: int) -> None:
        self._api = Api.from_environment()
        self._origin = Origin(root, self._api.git_server)
        self._base = base or self._origin.current_branch()
        self._most_open = most_open

    def submit(self, offer: Offer) -> str:
        open_pulls = self._pulls(state="open")
        pull = next((pull for pull in open_pulls if _branch_of(pull) == offer.branch), None)
        if obstacle := self._obstacle(offer, pull, open_pulls):
            return obstacle
        tip = self._origin.fetch(offer.branch)
        if tip and not self._origin.is_ours(tip):
            return f"left alone, as {offer.branch} has a person's commits. Delete the branch to have it made again"
        if not (parent := self._origin.fetch(self._base)):
            raise PublishError(
                f"origin has no branch {self._base}. Push it, or name another with `kernelpro pr --base`"
            )
        commit = self._origin.commit(parent, offer.win.diff, offer.commit_message)
        if not tip or not self._origin.are_alike(tip, commit):
            self._origin.push(commit, offer.branch, replacing=tip)
        return self._update(pull, offer) if pull else self._open(offer)

    def _obstacle(self, offer: Offer, pull: Json | None, open_pulls: list[Json]) -> str | None:
        for closed in self._pulls_from(offer.branch, "closed"):
            held = fingerprint_in(closed.get("body"))
            # One whose marker was edited away could have held this patch.
            if not closed.get("merged_at") and (held == offer.fingerprint if held else pull is None):
                return f"not offered again, as this patch was declined in {_link(closed)}"
        if pull:
            base = (pull.get("base") or {}).get("ref", self._base)
            return None if base == self._base else f"left alone, as {_link(pull)} is for {base} and not {self._base}"
        if twin := next(
            (other for other in open_pulls if fingerprint_in(other.get("body")) == offer.fingerprint), None
        ):
            return f"the same patch is open in {_link(twin)}"
        if len(open_pulls) >= self._most_open:
            return f"held back, as max_open_prs is {self._most_open}. Merge or close one, or raise that setting"
        return None

    def _pulls(self, **query: str) -> list[Json]:
        """Ours only: anybody can open one from a fork's branch of the same name."""
        return [
            pull
            for pull in self._api.pages("pulls", **query)
            if _branch_of(pull).startswith(BRANCH_PREFIX) and not _is_from_fork(pull, self._api.repository)
        ]

    def _pulls_from(self, branch: str, state: str) -> list[Json]:
        owner = self._api.repository.partition("/")[0]
        # Gitea ignores `head`.
        return [pull for pull in self._pulls(state=state, head=f"{owner}:{branch}") if _branch_of(pull) == branch]

    def _open(self, offer: Offer) -> str:
        request = {"title": offer.title, "body": offer.body, "head": offer.branch, "base": self._base}
        try:
            return f"opened {_link(self._api.call('POST', 'pulls', request))}"
        except ApiError as error:
            if error.is_duplicate and (pulls := self._pulls_from(offer.branch, "open")):  # another run was quicker
                return self._update(pulls[0], offer)
            raise PublishError(f"{error}. The branch {offer.branch} is pushed") from None

    def _update(self, pull: Json, offer: Offer) -> str:
        if (pull.get("title"), pull.get("body")) == (offer.title, offer.body):
            return f"up to date in {_link(pull)}"
        self._api.call("PATCH", f"pulls/{pull['number']}", {"title": offer.title, "body": offer.body})
        return f"updated {_link(pull)}"


def _branch_of(pull: Json) -> str:
    head = pull.get("head") or {}
    ref = str(head.get("ref", ""))
    # Once a branch is deleted, Gitea keeps its name only in the label.
    return str(head.get("label", "")) if ref.startswith("refs/pull/") else ref


def _is_from_fork(pull: Json, repository: str) -> bool:
    source = pull["head"].get("repo", {"full_name": repository}) or {}  # null once the fork is deleted
    return str(source.get("full_name")).lower() != repository.lower()


def _link(pull: Json) -> str:
    return str(pull.get("html_url") or f"pull request {pull.get('number')}")
