"""Verified patches as they are offered for review: one for each kernel, with its branch and its words."""

import hashlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_kernelpro.model import Search, TestResult, Win
from pytest_kernelpro.patch import is_baseline as is_baseline
from pytest_kernelpro.patch import split_lines
from pytest_kernelpro.report import claims, markdown
from pytest_kernelpro.report.files import slug
from pytest_kernelpro.report.rivals import merit

BRANCH_PREFIX = "kernelpro/"
_MARKER = re.compile(r"<!-- kernelpro patch ([0-9a-f]+) -->")


def fingerprint_in(body: str | None) -> str | None:
    """The first marker is ours; the diff further down could hold another."""
    match = _MARKER.search(body or "")
    return match[1] if match else None


@dataclass(frozen=True)
class Offer:
    result: TestResult
    search: Search
    win: Win

    @property
    def branch(self) -> str:
        """The same for every test of a function. A lambda's name tells nothing, so there its test counts."""
        first = min((call.test for call in self.win.calls), default=self.result.id)
        owner = first.partition("[" if "<lambda>" in self.search.kernel else "::")[0]
        return BRANCH_PREFIX + slug(owner, self.search.kernel)

    @property
    def fingerprint(self) -> str:
        """Of the changed source lines alone, so that it outlives edits nearby and a new baseline."""
        lines, changes, file = split_lines(self.win.diff), [], ""
        for line, following in zip(lines, [*lines[1:], ""], strict=False):
            if line.startswith("--- ") and following.startswith("+++ "):
                file = following[4:]
            if line.startswith(("+", "-")) and not is_baseline(file):
                changes.append(line.rstrip())
        return hashlib.sha256("\n".join(changes).encode(errors="replace")).hexdigest()[:16]

    @property
    def title(self) -> str:
        name, saved = markdown.one_line(self.search.kernel[:120]), claims.energy_saved(self.win)
        if saved is not None:
            return f"Cut the energy of {name} by {saved:.1%}"
        return f"Speed up {name} by {claims.headline(self.win)}"

    @property
    def commit_message(self) -> str:
        win = self.win
        lines = (
            f"What changed: {win.idea}",
            f"Verified at {claims.gain(win)} on {win.device}",
            f"Written by: {claims.author(win.proposer)}",
        )
        return "\n".join([self.title, "", *map(markdown.one_line, lines)])

    @property
    def body(self) -> str:
        command = (
            f"git fetch origin {shlex.quote(self.branch)}\n"
            "git diff --relative FETCH_HEAD~ FETCH_HEAD -- . ':(exclude)*__kernelpro__/*' > candidate.patch\n"
            + claims.check_command(self.result.id, "candidate.patch")
        )
        text = markdown.pull_request_body(self.result, self.search, command)
        return f"<!-- kernelpro patch {self.fingerprint} -->\n\n{text}"


def offers_in(results: Sequence[TestResult]) -> list[Offer]:
    """The largest gain first. Of several patches for one kernel, or of equal patches, only that one is kept."""
    found = [Offer(result, search, search.win) for result in results for search in result.searches if search.win]
    offers: list[Offer] = []
    taken: set[str] = set()
    for offer in sorted(found, key=lambda offer: merit(offer.win), reverse=True):
        if taken.isdisjoint(keys := (offer.branch, offer.fingerprint)):
            taken.update(keys)
            offers.append(offer)
    return offers
