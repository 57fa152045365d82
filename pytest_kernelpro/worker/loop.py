"""Inside a worker: one call over and over, while the judge reads the energy counter."""

import logging

import torch

from pytest_kernelpro.capture.call import Call, device_of
from pytest_kernelpro.measure.backward import timed_call
from pytest_kernelpro.wording import exception_line
from pytest_kernelpro.worker.arena import Arena, Slot
from pytest_kernelpro.worker.backward_passes import BackwardPasses
from pytest_kernelpro.worker.channel import Message

_log = logging.getLogger(__name__)


def queue_calls(call: Call, arena: Arena, message: Message, passes: BackwardPasses | None = None) -> Message:
    """Waits for the last batch and not for this one, so that the GPU stays busy while the judge reads."""
    try:
        arena.attach(message["arena"])
        inputs = {name: arena.tensor(Slot.from_json(slot)) for name, slot in message["slots"].items()}
        inputs |= message["scalars"]
        backward = passes.for_a_loop(inputs) if passes and message["backward"] else None
        with timed_call(call, inputs, backward) as run:
            if device_of(inputs).type == "cuda":
                torch.cuda.synchronize()
            for _ in range(message["calls"]):
                run()
    except (Exception, SystemExit) as error:
        _log.debug("a call in the loop raised", exc_info=True)
        return {"raised": exception_line(error, 600)}
    return {}
