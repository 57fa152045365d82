"""A function as the judge's runner, with no worker."""

from pytest_kernelpro.capture.call import tensors_in
from pytest_kernelpro.capture.tensors import leaves
from pytest_kernelpro.errors import KernelRaised
from pytest_kernelpro.verify.runner import Run
from pytest_kernelpro.verify.tolerance import widened
from pytest_kernelpro.worker.outputs import gradients


class InThisProcess:
    def __init__(self, function, given=None):
        self.function, self.given = function, given or {}

    def run(self, inputs, request):
        inputs = self.given | (widened(inputs) if request.precise else inputs)
        try:
            outputs = leaves(self.function(*inputs.values()), "the result")
        except (RuntimeError, IndexError, ValueError) as error:
            raise KernelRaised(str(error)) from None
        tracked = {name: tensor for name, tensor in tensors_in(inputs).items() if tensor.requires_grad}
        outputs |= gradients(outputs, tracked, request.seed) if request.gradients else {}
        return Run({name: tensor.detach() for name, tensor in outputs.items()}, {})
