"""While a call is traced, `isinstance` in its code takes a symbol for what it stands for.

A symbol cannot claim a tensor's class itself, since PyTorch's native code would then read it as one.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from pytest_kernelpro.structure.graph import Untraceable, example
from pytest_kernelpro.structure.trace.symbols import Symbol

_EXPECT_SYMBOLS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/")


def is_instance(value: Any, kinds: Any) -> bool:
    if type(value) is not Symbol:
        return isinstance(value, kinds)
    value = example(value.node)
    if isinstance(value, torch.Tensor) and issubclass(torch.nn.Parameter, kinds) and not isinstance(value, kinds):
        raise Untraceable("it asks whether a tensor is a parameter")
    return isinstance(value, kinds)


class TypeChecks:
    def __init__(self) -> None:
        self._shadowed: list[dict[str, Any]] = []

    def entered(self, frame: FrameType) -> None:
        code, names = frame.f_code, frame.f_globals
        if "isinstance" not in code.co_names or "isinstance" in names:
            return
        is_standard = names.get("__name__", "").partition(".")[0] in sys.stdlib_module_names
        if code is torch.is_tensor.__code__ or not (is_standard or code.co_filename.startswith(_EXPECT_SYMBOLS)):
            names["isinstance"] = is_instance
            self._shadowed.append(names)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        try:
            yield
        finally:
            while self._shadowed:
                del self._shadowed.pop()["isinstance"]
