"""Turning a model's reply into a patch."""

import os
import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

from pytest_kernelpro.errors import PatchError, UnusableReply
from pytest_kernelpro.patch import apply_diff, check_paths, make_diff, with_line_ends_of, without_mark
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.search.tree import Proposal

MAX_REPLY_BYTES = 2 << 20
# Markdown's fenced block. It is indented when it stands in a list.
_BLOCK = re.compile(
    r"^(?P<indent> *)(?P<fence>`{3,}) *(?P<language>\w*+)[^`\n]*\n(?P<text>.*?)^(?P=indent)(?P=fence)`*[ \t]*$",
    re.MULTILINE | re.DOTALL,
)
_NUMBERED = re.compile(r"#?(?P<number>\d)(?:[.,:)]?|[.,:)] +(?P<words>.+))")
_DIFF_START = re.compile(r"diff --git |--- .*\n\+\+\+ ")
_HUNK = re.compile(
    rf"^@@ -(?P<old>\d+)\S* \+(?P<new>\d+)\S* @@.*\n(?P<body>(?:(?!@@|{_DIFF_START.pattern}).*\n)*+)",
    re.MULTILINE,
)


def _labelled(label: str, text: str) -> list[str]:
    """Tolerates the bold and the headings that models add."""
    found = re.findall(rf"^[#* ]*{label}\**:\**[ \t]*(.*)$", text, re.MULTILINE | re.IGNORECASE)
    return [value.strip("`* \t")[:300] for value in found]


def to_proposal(problem: Problem, author: str, reply: str, shown: dict[str, str], plan: dict[str, Any]) -> Proposal:
    """`shown` are the sources as the prompt had them."""
    if len(reply) > MAX_REPLY_BYTES:
        raise UnusableReply(f"the reply is larger than {MAX_REPLY_BYTES >> 20} MiB")
    reply = without_mark(reply).replace("\r\n", "\n")
    if (whole := _BLOCK.fullmatch(reply.strip())) and whole["language"].lower() in ("markdown", "md"):
        reply = whole["text"]
    files = _files(problem, reply, shown)
    texts = _still_used(problem, shown | files, files)
    try:
        changed = [name for name, text in texts.items() if text != problem.sources.get(name)]
        check_paths(problem.root, changed, problem.sources)
    except PatchError as error:
        raise UnusableReply(f"the reply is unusable, as {error}") from None
    diff = make_diff(problem.root, texts)
    if not diff or all(text == shown.get(name) for name, text in files.items()):
        raise UnusableReply("the reply changes nothing")
    prose = _BLOCK.sub("", reply)
    ideas = [
        idea.strip()[:300] for idea in re.findall(r"^\s*\d[.)]\s+(.+)$", prose.partition("CHOSEN")[0], re.MULTILINE)
    ]
    chosen = next(filter(None, _labelled("CHOSEN", prose)), plan.get("assigned") or "no idea was stated")
    if (numbered := _NUMBERED.fullmatch(chosen)) and 0 < int(numbered["number"]) <= len(ideas):
        chosen = numbered["words"] or ideas[int(numbered["number"]) - 1]
    others = [idea for rank, idea in enumerate(ideas[:5], 1) if rank != plan["rank"]] if "rank" in plan else []
    state = plan | {"other_ideas": others, "note": "".join(_labelled("NOTE", prose)[:1])}
    return Proposal(author, chosen.removesuffix("."), diff, state)


def _files(problem: Problem, reply: str, shown: dict[str, str]) -> dict[str, str]:
    files: dict[str, str] = {}
    unnamed, end = [], 0
    for block in _BLOCK.finditer(reply):
        names, end = _labelled("FILE", reply[end : block.start()]), block.end()
        text = re.sub(f"^{block['indent']}", "", block["text"], flags=re.MULTILINE)
        if block["language"].lower() in ("diff", "patch") or _DIFF_START.match(text):
            try:
                files |= apply_diff(problem.root, _recounted(text), shown | files)
            except PatchError as error:
                raise UnusableReply(f"the reply's diff is unusable: {error}") from None
        elif names:
            files[names[-1].removeprefix("./")] = text
        else:
            unnamed.append(text)
    if not files and len(unnamed) == len(shown) == 1:
        files = dict.fromkeys(shown, unnamed[0])
    if not files:
        raise UnusableReply("the reply has no whole FILE block or diff")
    for name in sorted(files.keys() - shown.keys()):
        if os.path.lexists(problem.root / name):
            raise UnusableReply(f"the reply changes {name}, which is not among the sources")
    return {name: with_line_ends_of(shown.get(name, ""), text) for name, text in files.items()}


def _recounted(diff: str) -> str:
    """Models miscount a hunk's lines, and here the fence shows where the diff ends."""

    def with_counts(hunk: re.Match[str]) -> str:
        body = hunk["body"].rstrip("\n")
        signs = [line[:1] for line in body.split("\n") if not line.startswith("\\")]
        old, new = (sum(sign != other for sign in signs) for other in "+-")
        return f"@@ -{hunk['old']},{old} +{hunk['new']},{new} @@\n{body}\n"

    return _HUNK.sub(with_counts, diff)


def _still_used(problem: Problem, texts: dict[str, str], written: Collection[str]) -> dict[str, str]:
    """A reply cannot delete a file that an earlier version added, so that goes once nothing names it."""
    kept = {name: text for name, text in texts.items() if name in problem.sources or name in written}
    while named := [
        name for name in texts.keys() - kept if any(PurePosixPath(name).stem in text for text in kept.values())
    ]:
        kept |= {name: texts[name] for name in named}
    return kept
