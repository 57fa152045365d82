"""`kernelpro ask` and `tell`: prompts and replies as files, for any agent and with no key."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_kernelpro.errors import UnusableReply
from pytest_kernelpro.patch import read_saved
from pytest_kernelpro.prompt_files import PROMPT_SUFFIX, REPLY_SUFFIX
from pytest_kernelpro.proposers import prompt, reply
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.writer import is_worth_a_prompt
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.tree import Node, Proposal, Tree
from pytest_kernelpro.storage import write_atomically

_AUTHOR = "agent"
_MOST_DETAIL_LINES = 20


@dataclass(frozen=True)
class Reply:
    """To an open prompt."""

    name: str
    path: Path
    parent: Node
    # With neither, it is not there yet.
    proposal: Proposal | None = None
    fault: str = ""


class Mailbox:
    """NAME.prompt.md is answered by NAME.reply.md beside it."""

    def __init__(self, folder: Path, stem: str, problem: Problem, tree: Tree, journal: Journal) -> None:
        self._folder, self._stem, self._problem, self._tree, self._journal = folder, stem, problem, tree, journal
        self.notes: list[str] = []
        # By prompt, what is wrong with its reply.
        self.unusable: dict[str, str] = {}
        # By prompt, the node that its reply became.
        self.answered: dict[str, Node] = {}

    def read(self) -> list[Reply]:
        """They stay open."""
        return [self._read(name, self._tree.nodes[node], plan) for name, (node, plan) in self._journal.asked.items()]

    def _read(self, name: str, node: Node, plan: dict[str, Any]) -> Reply:
        path = self._folder / f"{name}{REPLY_SUFFIX}"
        if not path.is_file():
            return Reply(name, path, node)
        text = read_saved(path, reply.MAX_REPLY_BYTES, errors="replace")
        try:
            shown = prompt.texts_at(self._problem, node)
            return Reply(name, path, node, reply.to_proposal(self._problem, _AUTHOR, text, shown, plan))
        except UnusableReply as error:
            return Reply(name, path, node, fault=str(error))

    def replies(self) -> Iterator[tuple[Node, Proposal]]:
        """Each is marked as answered once the caller has taken it into the tree."""
        if not self._journal.times_asked:
            self.notes.append(
                "no reply was read, as no prompt has been written for these sources, inputs and settings; "
                "`kernelpro ask` writes some"
            )
        for each in self.read():
            if each.fault:
                self.unusable[each.name] = f"{each.path.name}: {each.fault}; mend it and tell again"
                self.notes.append(self.unusable[each.name])
            elif each.proposal is None:
                self.notes.append(f"{each.path.name} is not there yet")
            else:
                earlier = len(self._tree.nodes)
                yield each.parent, each.proposal
                if len(self._tree.nodes) > earlier:
                    self.answered[each.name] = self._tree.nodes[earlier]
                self._journal.answer(each.name)

    def verdicts(self) -> list[str]:
        return [
            f"{name}{REPLY_SUFFIX} is #{node.id}, {node.evaluation.outcome}: {node.evaluation.reason}"
            + "".join(f"\n    {line}" for line in node.evaluation.details.splitlines()[:_MOST_DETAIL_LINES])
            for name, node in self.answered.items()
        ]

    def ask(self, count: int, feedback: str, prepare: Callable[[Sequence[Node]], None] = lambda _: None) -> list[Path]:
        """The prompts that now wait for a reply. Unanswered ones count. `prepare` is given their nodes first."""
        turns = [(name, self._tree.nodes[node], plan) for name, (node, plan) in self._journal.asked.items()]
        for _, node, _ in turns:
            node.pending += 1
        while len(turns) < count and (chosen := self._tree.select_for(_AUTHOR, is_worth_a_prompt)):
            turns.append((f"{self._stem}-{self._journal.times_asked + 1}", chosen, prompt.plan_turn(chosen)))
            self._journal.ask(*turns[-1])
            chosen.pending += 1
        prepare([node for _, node, _ in turns])
        paths = [self._folder / f"{name}{PROMPT_SUFFIX}" for name, _, _ in turns]
        for path, (_, node, plan) in zip(paths, turns, strict=True):
            write_atomically(path, str(prompt.build(self._problem, node, self._tree, plan, feedback)))
        return paths
