"""The pytest that a cluster's node runs on a shipped project. Its argument is the descriptor of its socket.

It runs the test as the sender did, and where a search would begin it screens the sender's candidates instead.
"""

import dataclasses
import logging
import os
import socket
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any, NoReturn

import pytest
import torch

from pytest_kernelpro import device_lock
from pytest_kernelpro.check.gating import Check
from pytest_kernelpro.check.kernel_call import KernelCall
from pytest_kernelpro.errors import KernelProError, NotChecked
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.optimise.harness import Harness
from pytest_kernelpro.optimise.screening import Screener
from pytest_kernelpro.optimise.searches import Searches
from pytest_kernelpro.search.tree import Evaluation, Proposal, Tree
from pytest_kernelpro.wording import exception_line
from pytest_kernelpro.worker import sandbox
from pytest_kernelpro.worker.channel import Channel, Message
from pytest_kernelpro.worker.child_pytest import ChildPytest, failure_of

_log = logging.getLogger(__name__)


def _on_this_machine(storage: Any, place: str) -> Any:
    return storage if place == "cpu" else storage.cuda()


class _NodeScreening(ChildPytest):
    __name__ = "kernelpro-screener"  # pytest's name for this plugin

    def __init__(self, channel: Channel) -> None:
        self._channel, self._task = channel, channel.receive()
        self._failure = "pytest did not run the test"

    def run(self) -> NoReturn:
        task, root = self._task, Path(self._task["root"])
        arguments = ["--kernelpro", "--kernelpro-budget=1", "-Wdefault"]
        arguments += [f"--kernelpro-target={task['compile_for']}"] if task.get("compile_for") else []
        Searches.taken_over_by = self._serve
        self.run_pytest(root, task["ini_file"], [task["test_id"]], arguments)
        self._end({"failure": self._failure})

    def _end(self, reply: Message) -> NoReturn:
        """At once, so that this pytest writes and publishes nothing."""
        self._channel.send(reply)
        os._exit(0)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        item.add_marker(pytest.mark.kernelpro(counters=False), append=False)  # the sender has read them

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        finally:
            if self._task.get("compile_for"):
                self._end({})

    def pytest_collectreport(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if not report.passed:
            self._end({"failure": f"the test does not pass there: {failure_of(report)[-300:]}"})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.pytest_collectreport(report)
        self._failure = "the test is not searched there"

    def _serve(self, check: Check) -> NoReturn:
        try:
            record = self._same_call(check)
            with Harness(check.test_id, check.watch, record, check.inspection) as harness:
                # The sender's tree knows the duplicates.
                tree = Tree(Evaluation("not-faster", "the original", 1.0))
                screener = Screener(harness, self._task["sources"], tree, diagnose=self._task["diagnose"])
                with device_lock.shared(record.device):
                    screener.warm_up()
                self._channel.send({"triton_cache": str(sandbox.triton_cache(harness.job.cache_folder("candidates")))})
                with device_lock.idle():
                    while message := self._channel.receive():
                        evaluation = screener(from_json(Proposal, message["proposal"]), message["seconds_left"])
                        self._channel.send(dataclasses.asdict(evaluation))
            self._end({})
        except Exception as error:  # whatever it was, the sender must hear of it and use another node
            _log.debug("screening on this node failed", exc_info=True)
            self._end({"failure": str(error) if isinstance(error, KernelProError) else exception_line(error)})

    def _same_call(self, check: Check) -> KernelCall:
        """With the sender's inputs, since a test that sets no seed has drawn others here."""
        record = next((call for call in check.watch.calls if call.subject == self._task["subject"]), None)
        if record is None or record.profile is None:
            raise NotChecked("the test does not make the same call there")
        if record.profile.device != self._task["device_name"]:
            raise NotChecked(f"it has {record.profile.device}, and times are taken on {self._task['device_name']}")
        if (path := Path(self._task["inputs"])).stat().st_size:
            inputs = torch.load(path, _on_this_machine, weights_only=True)
            if inputs.keys() != record.inputs.keys():
                raise NotChecked("the test passes other arguments there")
            record.inputs = inputs
        return record


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _NodeScreening(Channel(socket.socket(fileno=int(sys.argv[1])))).run()
