"""Inside a worker: running the user's test in the copy of the project, up to the kernel."""

import contextlib
import os
import random
import sys
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest
import torch

from pytest_kernelpro import device_lock
from pytest_kernelpro.capture.call import Call, device_of, tensors_in
from pytest_kernelpro.capture.frontends import triton_adapter
from pytest_kernelpro.capture.frontends.triton_adapter.untuned import untuned
from pytest_kernelpro.capture.import_hooks import when_imported
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.capture.tensors import is_plain, map_leaves
from pytest_kernelpro.keys import CALL_HANDLER, TARGET_VARIABLE, without_parameters
from pytest_kernelpro.measure import backward, clock
from pytest_kernelpro.measure.stack import with_room
from pytest_kernelpro.own_work import own_work
from pytest_kernelpro.verify.judge import is_large
from pytest_kernelpro.worker import construction, loop, outputs, raised, server
from pytest_kernelpro.worker.arena import Arena, Slot
from pytest_kernelpro.worker.built_code import BuiltCode
from pytest_kernelpro.worker.channel import Channel, Message
from pytest_kernelpro.worker.child_pytest import TO_THE_END, ChildPytest, failure_of
from pytest_kernelpro.worker.global_state import GlobalState
from pytest_kernelpro.worker.stops import Stops, describe_call, export_inputs
from pytest_kernelpro.worker.trace import Tracing
from pytest_kernelpro.worker.tree import Redirect, forget_modules_of

# The outcome of a test that a job had no time for.
OUT_OF_TIME = "it was not run"


class _Served(BaseException):
    """Leaves the test once the judge has no more calls for it."""


class Host:
    """Lives as long as the process, and runs one test after another."""

    def __init__(self, channel: Channel, inputs: Arena, outputs_arena: Arena) -> None:
        self.channel, self.arenas = channel, (inputs, outputs_arena)
        self.state = GlobalState()
        self.state.watch(clock, backward, backward.Backward, server, loop, outputs, server.Server, torch.autograd)
        self.opened: set[str] = set()
        self.spawned = False
        self.tracing: Tracing | None = None
        self._redirect: Redirect | None = None
        sys.addaudithook(self._audit)
        if TARGET_VARIABLE not in os.environ:  # or else the gate installs it, with its stand-in for the driver
            when_imported("triton", triton_adapter.install)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            self.opened.add(Path(arguments[0]).name)
        elif event in ("subprocess.Popen", "os.system", "os.posix_spawn"):
            self.spawned = True

    def serve(self) -> None:
        message = self.channel.receive()
        while message["do"] == "load":
            test = _Test(self, message)
            self.tracing = self.tracing or (Tracing() if message["traces"] else None)
            self._enter(Path(message["root"]), test.tree, message)
            builds = BuiltCode(test.tree) if message["reads_builds"] else None
            test.run()
            if test.next_message is None:
                ending = {"failure": test.failure, "outcomes": test.outcomes, "raised": test.raised}
                self.channel.send(ending | {"built": builds.kernels() if builds else []})
            message = test.next_message or self.channel.receive()

    def _enter(self, root: Path, tree: Path, message: Message) -> None:
        if self._redirect is None:
            self._redirect = Redirect(root, tree)
            sys.meta_path.insert(0, self._redirect)
            self._path = [self._redirect.moved(entry or message["cwd"]) for entry in message["path"]]
        sys.path[:] = self._path
        cwd = Path(self._redirect.moved(message["cwd"]))
        os.chdir(cwd if cwd.is_relative_to(tree) else tree)
        forget_modules_of(tree)
        self.opened, self.spawned = set(), False


class _Test(ChildPytest, triton_adapter.Listener):
    """A pytest plugin for one run of a job's test, or tests."""

    def __init__(self, host: Host, job: Message) -> None:
        self._host, self._job, self.tree = host, job, Path(job["tree"])
        self._tests = set(job["tests"])
        self._stops = Stops(job["subject"], Project(self.tree))
        self._options: dict[str, Any] = {}
        self.failure = "pytest did not run the test"
        self.outcomes: dict[str, str] = {}
        self.raised: Message | None = None
        self.next_message: Message | None = None

    def run(self) -> None:
        job = self._job
        ini_file = job["ini_file"] and Redirect(Path(job["root"]), self.tree).moved(job["ini_file"])
        # By file, since pytest refuses an id that no longer exists.
        wanted = list(dict.fromkeys(test.partition("::")[0] for test in job["tests"])) or [job["test_id"]]
        keeps = ("markexpr", "keyword") if job["seconds"] else ()
        # Only where whole tests are run does a warning fail one, as it would for the user.
        arguments = ["-s", "-Wdefault"] if job["subject"] else ["-s"]
        self.run_pytest(self.tree, ini_file, wanted, arguments, TO_THE_END if self._tests else {}, keeps)

    def pytest_configure(self, config: pytest.Config) -> None:
        if self._job["subject"]:
            config.stash[CALL_HANDLER] = self._on_call

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, Any, Any]:
        with device_lock.off_the_gpu():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        """Whatever other plugins would leave out or shuffle, every worker runs the same tests in the same order."""
        chosen = [item for item in items if self._is_chosen(item.nodeid)]
        outcome = yield
        if self._tests:
            selected = set(items) if self._job["seconds"] else set(chosen)
            items[:] = [item for item in chosen if item in selected]
        self._began = time.monotonic()
        return outcome

    def _is_chosen(self, test_id: str) -> bool:
        names = {test_id, without_parameters(test_id), test_id.partition("::")[0]}
        return not names.isdisjoint(self._tests) and names.isdisjoint(self._job["but"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        if self._job["seconds"] and time.monotonic() - self._began > self._job["seconds"]:
            self.outcomes[item.nodeid] = OUT_OF_TIME
            return True
        return None

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        markers = reversed(list(item.iter_markers("kernelpro")))
        self._options = {
            name: value for marker in markers for name, value in marker.kwargs.items() if value is not None
        }
        self._stops.start_test(item.nodeid)
        self._tune_cudnn()
        construction.note_arguments(bool(self._job["subject"]))
        # So that whatever the test draws besides its tensors is the same in every worker.
        random.seed(0)
        torch.manual_seed(0)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(0)

    def _tune_cudnn(self) -> None:
        if self._job["tunes_cudnn"]:
            torch.backends.cudnn.benchmark = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        if not self._job["subject"]:
            return (yield)
        triton_adapter.state.listener = self
        try:
            return (yield)
        except _Served:
            return None
        finally:
            triton_adapter.state.listener = triton_adapter.Listener()

    def pytest_exception_interact(
        self, call: pytest.CallInfo[Any], report: pytest.CollectReport | pytest.TestReport
    ) -> None:
        if report.failed and call.excinfo:
            self.raised = self.raised or vars(raised.described(call.excinfo.value, Project(self.tree)))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.failure = self.outcomes[report.nodeid] = failure_of(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self.failure = failure_of(report)
            self.outcomes[report.nodeid] = self.failure or "it did not pass"
        elif report.when == "call":
            self.failure = self.outcomes.setdefault(report.nodeid, "")
        if self._tests and report.when == "teardown":
            self._host.channel.send({"progress": report.nodeid})

    def _on_call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._job["subject"].get("zeros"):
            return map_leaves(function(*args, **kwargs), lambda _, leaf: leaf * 0 if is_plain(leaf) else leaf, "")
        if "launch" not in self._job["subject"] and self._stops.is_wanted(function, args, kwargs):
            self._serve(function, args, kwargs)
        return function(*args, **kwargs)

    def requested(self, describe: Callable[[], triton_adapter.LaunchRequest]) -> None:
        is_named = "launch" in self._job["subject"] and (request := describe()).name == self._job["subject"]["launch"]
        if is_named and self._stops.is_wanted(request.launch, request.args, request.kwargs):
            self._serve(request.launch, request.args, request.kwargs)

    def _serve(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Returns only if the judge has the test go on to a later call."""
        triton_adapter.state.listener = triton_adapter.Listener()
        construction.note_arguments(False)
        self._tune_cudnn()  # the test may have turned it off
        call = Call(function, args, kwargs, Project(self.tree))
        if (device := device_of(call.inputs)).type == "cuda":
            torch.cuda.set_device(device)
        with own_work(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            message = with_room(lambda: self._answer_calls(call))
        if message["do"] != "advance":
            self.next_message = message
            raise _Served
        self._stops.target, triton_adapter.state.listener = message["to"], self

    def _answer_calls(self, call: Call) -> Message:
        """Gives the first message that is about something else."""
        host, project = self._host, Project(self.tree)
        found: Message = {"shapes": {name: list(tensor.shape) for name, tensor in tensors_in(call.inputs).items()}}
        calls = server.Server(call, self._options.get("reference"), *host.arenas, project, host.tracing)
        usual_forms = {name: (str(each.dtype), tuple(each.shape)) for name, each in tensors_in(call.inputs).items()}
        if self._stops.walks:
            found |= {"place": self._stops.place} | describe_call(call, self._options)
        elif is_large(call.inputs):
            call.forget_values()
            torch.cuda.empty_cache()
        host.channel.send(found)
        while (message := host.channel.receive())["do"] in ("call", "loop", "export"):
            if message["do"] == "loop":
                host.channel.send(loop.queue_calls(call, host.arenas[0], message, calls.backward_passes))
            elif message["do"] == "export":
                host.channel.send(export_inputs(call, host.arenas[0], message))
            else:
                with self._triton_for(message, usual_forms):
                    reply = calls.answer(message)
                host.channel.send(reply | self._after_call())
        return message

    def _triton_for(self, call: Message, usual_forms: Message) -> contextlib.AbstractContextManager[None]:
        if call["request"]["poison"] is None:
            return triton_adapter.unwatched() if call["request"]["trace"] == "no" else contextlib.nullcontext()
        slots = {name: Slot.from_json(slot) for name, slot in call["slots"].items()}
        is_usual = usual_forms == {name: (f"torch.{slot.dtype}", slot.shape) for name, slot in slots.items()}
        return contextlib.nullcontext() if is_usual else untuned(is_original=not self._job["changed"])

    def _after_call(self) -> Message:
        host = self._host
        unused = [
            name
            for name in self._job["changed"]
            if Path(name).name not in host.opened and (name.endswith(".py") or not host.spawned)
        ]
        try:
            return {"settings": host.state.read(), "unused": unused}
        except RuntimeError:  # the CUDA context is lost, which the reply says already
            return {}
