"""Which of its tensors a kernel writes, from its Triton IR."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_VALUE = re.compile(r"%[\w$.-]+(?:#\d+)?")
_OPERATION = re.compile(r'\s*(?:(%[\w$.-]+)(?::(\d+))? = )?"?([a-z_]+\.[\w.]+)"?(.*)')
_PARAMETER = re.compile(r"(%[\w$.-]+): (!tt\.ptr|!tt\.tensordesc)?")
_CARRIED = re.compile(r"[(,] ?(%[\w$.-]+) = (%[\w$.-]+(?:#\d+)?)")
_STORE = re.compile(r"store|atomic|descriptor_(reduce|scatter)")
_LOAD = re.compile(r"load|descriptor_gather")
_OPAQUE = ("tt.call", "tt.elementwise_inline_asm", "tt.extern_elementwise")


@dataclass(eq=False)
class _Value:
    sources: list["_Value"] = field(default_factory=list)


@dataclass
class _Block:
    results: list[_Value]
    carried: list[_Value]


class _Flow:
    """Where the addresses of one function's stores come from."""

    def __init__(self) -> None:
        self.pointers: list[_Value] = []
        self.computed_address, self.stored = _Value(), _Value()
        self._values: dict[str, _Value] = {}
        self._blocks: list[_Block] = []

    def read(self, function: Iterable[str]) -> None:
        header, *body = function
        for name, pointer in _PARAMETER.findall(header):
            self.pointers += [self._define(name, [])] if pointer else []
        for line in body:
            text = line.partition(" loc(")[0].strip()
            if text.startswith("}") and not text.endswith("{"):
                if not self._blocks:
                    return
                self._blocks.pop()
            elif text.startswith("^"):
                self._begin_block(line)
            elif operation := _OPERATION.fullmatch(text):
                self._operate(*operation.groups())

    def _define(self, name: str, sources: Iterable[_Value]) -> _Value:
        self._values[name] = _Value(list(sources))
        return self._values[name]

    def _begin_block(self, line: str) -> None:
        """Its parameters may be any value that the loop or a branch hands on."""
        handed = self._blocks[-1].results if self._blocks else self.pointers
        for name, _ in _PARAMETER.findall(line):
            self._define(name, handed)

    def _operate(self, result: str | None, count: str | None, name: str, rest: str) -> None:
        operands = [self._values.get(each) or _Value() for each in _VALUE.findall(rest)]
        names = [f"{result}#{index}" for index in range(int(count))] if count else [result] if result else []
        if rest.endswith("{"):
            carried = [self._define(n, [self._values.get(start) or _Value()]) for n, start in _CARRIED.findall(rest)]
            self._blocks.append(_Block([self._define(each, []) for each in names], carried))
            self._hand_on(carried)
        elif name in ("scf.yield", "scf.condition"):
            self._hand_on(operands[name == "scf.condition" :])
        else:
            self.stored.sources += operands[:1] if _STORE.search(name) else operands if name in _OPAQUE else []
            is_data = _STORE.search(name) or _LOAD.search(name)
            for each in names:
                self._define(each, [self.computed_address] if name == "tt.int_to_ptr" else [] if is_data else operands)

    def _hand_on(self, values: list[_Value]) -> None:
        for receivers in (self._blocks[-1].results, self._blocks[-1].carried):
            for index, receiver in enumerate(receivers):
                receiver.sources += [values[index]] if len(values) == len(receivers) else values


@functools.lru_cache(maxsize=256)
def written_pointers(ir: str) -> tuple[bool, ...] | None:
    """For each pointer or descriptor that the kernel takes. None if it computes addresses of its own."""
    if (start := ir.find("tt.func public")) < 0:
        return None
    flow = _Flow()
    flow.read(ir[start:].splitlines())
    reached, waiting = set(), [flow.stored]
    while waiting:
        if (value := waiting.pop()) not in reached:
            reached.add(value)
            waiting += value.sources
    return None if flow.computed_address in reached else tuple(pointer in reached for pointer in flow.pointers)


def _tensors(arguments: Iterable[Any]) -> Iterator[Any]:
    import torch

    for value in arguments:
        if isinstance(value, tuple | list):
            yield from _tensors(value)
        elif isinstance(
            tensor := value if isinstance(value, torch.Tensor) else getattr(value, "base", None), torch.Tensor
        ):
            yield tensor


def written_tensors(kernel: Any, arguments: Iterable[Any]) -> list[Any] | None:
    if (written := written_pointers(kernel.asm.get("ttir", ""))) is None:
        return None
    tensors = list(_tensors(arguments))
    return tensors if len(tensors) != len(written) else [t for t, flag in zip(tensors, written, strict=True) if flag]
