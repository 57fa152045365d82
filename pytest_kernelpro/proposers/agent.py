"""`kernelpro ask` and `tell`: prompts and replies as files, for any agent and with no key."""

from collections.abc import Iterator
from pathlib import Path

from pytest_kernelpro.errors import UnusableReply
from pytest_kernelpro.patch import read_saved
from pytest_kernelpro.proposers import prompt, reply
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.writer import is_worth_a_prompt
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.tree import Node, Proposal, Tree
from pytest_kernelpro.storage import write_atomically


class Mailbox:
    """NAME.prompt.md is answered by NAME.reply.md beside it."""

    def __init__(self, folder: Path, stem: str, problem: Problem, tree: Tree, journal: Journal) -> None:
        self._folder, self._stem, self._problem, self._tree, self._journal = folder, stem, problem, tree, journal
        self.notes: list[str] = []
        # By prompt, what is wrong with its reply.
        self.unusable: dict[str, str] = {}

    def replies(self) -> Iterator[tuple[Node, Proposal]]:
        """Each is marked as answered once the caller has taken it into the tree."""
        if not self._journal.times_asked:
            self.notes.append(
                "no reply was read, as no prompt has been written for these sources, inputs and settings; "
                "`kernelpro ask` writes some"
            )
        for name, (node_id, plan) in list(self._journal.asked.items()):
            path, node = self._folder / f"{name}.reply.md", self._tree.nodes[node_id]
            if not path.is_file():
                self.notes.append(f"{path.name} is not there yet")
                continue
            text = read_saved(path, reply.MAX_REPLY_BYTES, errors="replace")
            try:
                proposal = reply.to_proposal(self._problem, "agent", text, prompt.texts_at(self._problem, node), plan)
            except UnusableReply as error:
                self.unusable[name] = f"{path.name}: {error}; mend it and tell again"
                self.notes.append(self.unusable[name])
                continue
            yield node, proposal
            self._journal.answer(name)

    def ask(self, count: int, feedback: str) -> list[Path]:
        """The prompts that now wait for a reply. Unanswered ones count."""
        paths = []
        waiting = list(self._journal.asked.items())
        for index in range(max(count, len(waiting))):
            if index < len(waiting):
                name, (node_id, plan) = waiting[index]
                node = self._tree.nodes[node_id]
            elif chosen := self._tree.select(is_worth_a_prompt):
                name, node, plan = f"{self._stem}-{self._journal.times_asked + 1}", chosen, prompt.plan_turn(chosen)
                self._journal.ask(name, node, plan)
            else:
                break
            paths.append(self._folder / f"{name}.prompt.md")
            write_atomically(paths[-1], str(prompt.build(self._problem, node, self._tree, plan, feedback)))
            node.pending += 1
        return paths
