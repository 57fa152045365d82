"""CUDA graphs on a CPU: a capture changes nothing, and a replay repeats its operators on the same memory."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def _memory_of(value):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, value)


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self._steps = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.is_view:
            return operator(*args, **kwargs)
        if torch.Tag.data_dependent_output in operator.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        # On copies, since a batch norm's schema does not say that it writes its running statistics.
        copies = tree_map_only(torch.Tensor, torch.clone, args)
        result = args[0] if operator._schema.is_mutable else operator(*copies, **kwargs)
        self._steps.append((operator, _memory_of((args, kwargs, result))))
        return result

    def replay(self):
        Graph.replays += 1
        for operator, (args, kwargs, result) in self._steps:
            made = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(made), strict=True):
                if old is not None:
                    old.copy_(new)


@contextlib.contextmanager
def _capturing(graph, pool, stream, capture_error_mode):
    with graph:
        yield


PARTS = {
    "CUDAGraph": Graph,
    "graph": _capturing,
    "graph_pool_handle": tuple,
    "Stream": object,
    "current_stream": lambda: 0,
    "is_current_stream_capturing": lambda: False,
}
