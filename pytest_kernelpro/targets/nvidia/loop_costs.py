"""Slow instructions in the loops that stream data: atomics, fences, integer divisions and exact maths."""

import itertools
import re
from collections.abc import Callable, Sequence

from pytest_kernelpro.targets.listing import Instruction
from pytest_kernelpro.targets.nvidia.accesses import ATOMICS, STORES, among, data_loads, traffic
from pytest_kernelpro.targets.nvidia.lanes import Warp
from pytest_kernelpro.targets.nvidia.sass import HotCode

Placed = tuple[str, list[Instruction]]
_WIDE_DIVISION = re.compile(r"_(div|rem)_[us]64")
# A division takes some 20 instructions, and an SM issues about 8 for each byte that memory can bring it.
_BYTES_A_DIVISION, _INSTRUCTIONS_A_BYTE = 6, 4
# By kind: the special function of the fast form, and a sign in the slow path of the exact one.
_MATHS = {
    "division": (("MUFU.RCP",), re.compile(r"_(div|rcp)_rn\w*_f32")),
    "root": (("MUFU.RSQ", "MUFU.SQRT"), re.compile(r"_sqrt_rn\w*_f32")),
    "sine": (("MUFU.SIN", "MUFU.COS"), re.compile(r"I2F\.F64\.S64")),
}


def _placed(
    code: HotCode,
    warp: Warp,
    find: Callable[[Sequence[Instruction]], list[Instruction]],
    is_dense: Callable[[list[Instruction], Sequence[Instruction]], bool] = lambda found, _: bool(found),
) -> Placed:
    """Either "each pass" of a loop that streams data, "none" of any loop, or "some".

    A kernel with no such loop has "some", so that giving it one is no change.
    """
    for loop in code.streaming_loops or filter(_only_writes, code.inner_loops):
        stand_ins = ((each, _vote_for(each, loop) or each) for each in find(loop))
        usual = [each for each, sign in stand_ins if warp.is_usual(sign, inside=code.header_of(loop))]
        if is_dense(usual, loop):
            return "each pass", usual
    walks_its_data = code.streaming_loops or (code.loops and not data_loads(code.instructions))
    regions = code.loop_levels if walks_its_data else [code.instructions]
    return "some" if any(map(find, regions)) else "none", []


def _only_writes(loop: Sequence[Instruction]) -> bool:
    """A loop that reads an atomic's result may be waiting for a lock."""
    return bool(among(loop, (*STORES, "RED", "REDG"))) and not among(loop, ("ATOM", "ATOMG"))


def _vote_for(atomic: Instruction, loop: Sequence[Instruction]) -> Instruction | None:
    """Where all lanes add to one address, the compiler has them vote for one that does it for them."""
    before = itertools.takewhile(lambda each: not each.targets, reversed(loop[: loop.index(atomic)]))
    return next((each for each in before if each.stem == "VOTEU" and atomic.stem in ATOMICS), None)


def atomics(code: HotCode, warp: Warp) -> Placed:
    return _placed(code, warp, lambda region: among(region, ATOMICS))


def fences(code: HotCode, warp: Warp) -> Placed:
    def find(region: Sequence[Instruction]) -> list[Instruction]:
        return [each for each in among(region, ("MEMBAR",)) if each.opcode.endswith((".GPU", ".SYS"))]

    return _placed(code, warp, find)


def _reciprocals_of_integers(region: Sequence[Instruction]) -> list[Instruction]:
    return [each for each in among(region, ("I2F", "UI2F")) if each.opcode.endswith(".RP")]


def divisions(code: HotCode, warp: Warp) -> Placed:
    def find(region: Sequence[Instruction]) -> list[Instruction]:
        wide = [each for each in region if _WIDE_DIVISION.search(code.slow_paths.get(each, ""))]
        return wide or _reciprocals_of_integers(region)

    return _placed(code, warp, find, lambda found, loop: _BYTES_A_DIVISION * len(found) >= max(traffic(loop), 1))


def maths(code: HotCode) -> Placed:
    """Such as "fast root, exact division". An exact one is listed only where waiting for memory cannot hide it."""
    kinds, shown = [], []
    regions = code.inner_loops or [code.instructions]
    for kind, (approximations, sign) in _MATHS.items():
        exact = [(r, found) for r in regions if (found := [i for i in r if sign.search(code.slow_paths.get(i, ""))])]
        if costly := [found for region, found in exact if len(region) >= _INSTRUCTIONS_A_BYTE * traffic(region)]:
            kinds.append(f"exact {kind}")
            shown += costly[0]
        elif not exact and any(_approximates(region, approximations) for region in regions):
            kinds.append(f"fast {kind}")
    return ", ".join(kinds) or "none", shown


def _approximates(region: Sequence[Instruction], opcodes: tuple[str, ...]) -> bool:
    of_integers = len(_reciprocals_of_integers(region)) if "MUFU.RCP" in opcodes else 0
    return sum(each.opcode in opcodes for each in region) > of_integers
