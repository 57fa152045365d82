"""Inside a worker: which of the tests' calls to stop at, and telling the judge what was found there."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pytest_kernelpro.capture.call import Call, TensorOutline, identity_of, tensors_in
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.capture.tensors import is_plain, leaves, write
from pytest_kernelpro.worker.arena import Arena, Slot, plan
from pytest_kernelpro.worker.channel import Message


class Stops:
    """A place is a test's id, and the call's number in that test."""

    def __init__(self, subject: Mapping[str, Any], project: Project) -> None:
        self._subject, self._project, self.walks = subject, project, "walk" in subject
        # On a walk, None stands for the function's next call of a kind that its test has not made yet.
        self.target: list[Any] | None = subject.get("walk")
        self.start_test("")

    def start_test(self, test_id: str) -> None:
        self.place: list[Any] = [test_id, -1]
        self._kinds: set[str] = set()

    def is_wanted(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        self.place[1] += 1
        subject = self._subject
        if not self.walks:
            return bool(self.place[1] == subject.get("call", subject.get("number", 0)))
        is_new = False
        if "launch" in subject or identity_of(function, self._project) == subject["function"]:
            kind = _kind_of(function, args, kwargs)
            is_new = kind not in self._kinds and not _is_capturing_a_graph()
            self._kinds.add(kind)
        return is_new if self.target is None else self.place == self.target


def _is_capturing_a_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _kind_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """All of a call but its tensors' values."""

    def outline(value: Any) -> object:
        if is_plain(value):
            return TensorOutline.of(value), value.requires_grad
        if isinstance(value, torch.nn.Module):
            return id(value), value.training
        return value if isinstance(value, int | float | str | torch.dtype | torch.Size) else type(value)

    return repr({name: outline(value) for name, value in leaves((function, args, kwargs), "").items()})


def describe_call(call: Call, options: Mapping[str, Any]) -> Message:
    """`options` are the marker's."""
    slots, ends = plan(tensors_in(call.inputs), keep_layout=True)
    tolerance = {name: options[name] for name in ("rtol", "atol") if name in options}
    return {
        "slots": {name: slot.to_json() for name, slot in slots.items()},
        "ends": ends,
        "scalars": {name: value for name, value in call.inputs.items() if name not in slots},
        "choices": call.choices,
        "tolerance": tolerance | ({"precision": str(options["precision"])} if "precision" in options else {}),
        "has_reference": "reference" in options,
    }


def export_inputs(call: Call, arena: Arena, message: Message) -> Message:
    arena.attach(message["arena"])
    with torch.no_grad():
        for name, slot in message["slots"].items():
            write(arena.tensor(Slot.from_json(slot)), call.inputs[name])
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return {}
