"""A search's journal: one JSON record a line, so that a kill can tear only the last.

It is a record of hints. A winner found in it is verified again before any patch is written.
"""

import dataclasses
import fcntl
import hashlib
import json
from pathlib import Path
from types import TracebackType
from typing import Any

from pytest_kernelpro.errors import NotChecked
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.search.tree import Evaluation, Node, Proposal, Tree

FORMAT = 1


def _digest(proposal: Proposal) -> str:
    return hashlib.sha256(proposal.diff.encode(errors="replace")).hexdigest()[:16]


class Journal:
    """A context manager that replays the file into the tree, and then appends to it."""

    def __init__(self, path: Path, tree: Tree) -> None:
        self._path, self._tree = path, tree
        self.seconds_spent = self.tokens_spent = self.dollars_spent = 0.0
        # Prompts that wait for an agent's reply: by name, their node and their state.
        self.asked: dict[str, tuple[int, dict[str, Any]]] = {}
        self.times_asked = 0
        # The proposers and limits with which the search last came to its end.
        self.finished_with = ""
        # The energy proxy of each node that has been counted.
        self.energy_pj: dict[int, float] = {}
        # By diff: proposals that the end of a budget cut short, each with its parent.
        self.unjudged: dict[str, tuple[Node, Proposal]] = {}
        # PyTorch's times for the same work, once they have been taken.
        self.yardsticks_us: dict[str, float] | None = None
        # The digests of the diffs that are known to compile.
        self._compiled: set[str] = set()

    def __enter__(self) -> "Journal":
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._replay()
        except BaseException as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise NotChecked(f"another run is searching this kernel, and holds {self._path}") from None
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._file.close()

    def _replay(self) -> None:
        data = self._path.read_bytes()
        whole = data[: data.rfind(b"\n") + 1]
        for number, line in enumerate(whole.splitlines(), 1):
            try:
                self._apply(json.loads(line))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                raise NotChecked(
                    f"{self._path}:{number} is damaged ({error!r}); delete the file to search afresh"
                ) from None
        self._file.truncate(len(whole))
        if not whole:
            self._append({"format": FORMAT})

    def _apply(self, record: dict[str, Any]) -> None:
        nodes = self._tree.nodes
        if record.get("format", FORMAT) > FORMAT:
            raise NotChecked(f"{self._path} has format {record['format']}, newer than this release reads; upgrade it")
        if "proposal" in record:
            proposal, evaluation = from_json(Proposal, record["proposal"]), from_json(Evaluation, record["evaluation"])
            self._tree.add(nodes[record["parent"]], proposal, evaluation, record["at_s"])
            self.seconds_spent = record["at_s"]
            self.unjudged.pop(proposal.diff, None)
        elif "unjudged" in record:
            proposal = from_json(Proposal, record["unjudged"])
            self.unjudged[proposal.diff] = nodes[record["parent"]], proposal
        elif "verdict" in record:
            nodes[record["node"]].evaluation = from_json(Evaluation, record["verdict"])
        elif "asked" in record:
            self.asked[record["asked"]] = nodes[record["node"]].id, record["state"]
            self.times_asked += 1
        elif "energy_pj" in record:
            self.energy_pj[nodes[record["node"]].id] = float(record["energy_pj"])
        elif "yardsticks_us" in record:
            self.yardsticks_us = {name: float(time) for name, time in record["yardsticks_us"].items()}
        elif "compiled" in record:
            self._compiled.add(record["compiled"])
        elif "answered" in record:
            del self.asked[record["answered"]]
        self.finished_with = record.get("finished", self.finished_with)
        self.seconds_spent = record.get("seconds", self.seconds_spent)
        self.tokens_spent = record.get("tokens", self.tokens_spent)
        self.dollars_spent = record.get("dollars", self.dollars_spent)

    def _append(self, record: dict[str, Any]) -> None:
        line = json.dumps(record, default=dataclasses.asdict).encode() + b"\n"
        try:
            written = self._file.write(line)
        except OSError as error:  # a failed write names no file
            raise OSError(error.errno, error.strerror, str(self._path)) from None
        if written != len(line):
            raise OSError(f"no room to write {self._path}")

    def add(self, node: Node) -> None:
        assert node.parent is not None
        self._append(
            {"parent": node.parent.id, "proposal": node.proposal, "evaluation": node.evaluation, "at_s": node.at_s}
        )

    def postpone(self, parent: Node, proposal: Proposal) -> None:
        self._append({"parent": parent.id, "unjudged": proposal})

    def amend(self, node: Node) -> None:
        self._append({"node": node.id, "verdict": node.evaluation})

    def note_energy(self, node: Node, picojoules: float) -> None:
        self._append({"node": node.id, "energy_pj": picojoules})

    def note_yardsticks(self, times_us: dict[str, float]) -> None:
        self._append({"yardsticks_us": times_us})
        self.yardsticks_us = times_us

    def note_compiled(self, proposal: Proposal) -> None:
        if not self.has_compiled(proposal):
            self._append({"compiled": _digest(proposal)})
            self._compiled.add(_digest(proposal))

    def has_compiled(self, proposal: Proposal) -> bool:
        return _digest(proposal) in self._compiled

    def spend(self, **totals: float) -> None:
        """`seconds`, `tokens` and `dollars` so far."""
        self._append(totals)

    def finish(self, terms: str) -> None:
        self._append({"finished": terms})

    def ask(self, name: str, node: Node, state: dict[str, Any]) -> None:
        record = {"asked": name, "node": node.id, "state": state}
        self._append(record)
        self._apply(record)

    def answer(self, name: str) -> None:
        self._append({"answered": name})
        del self.asked[name]
