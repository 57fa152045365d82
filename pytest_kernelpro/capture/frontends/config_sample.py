"""Which of an autotuner's configurations are gated, when compiling all of them would take too long."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

MOST_GATED = 8
_MOST_TRIED = 2 * MOST_GATED


def sample(configs: Sequence[Mapping[str, Any]], first: int, fits: Callable[[int], bool]) -> tuple[list[int], set[int]]:
    """The indices of those to gate, and of those left out.

    Code branches on one parameter's value far more often than on a combination. So of a long list it takes
    few that between them use every value.
    """
    settings = [{(name, repr(value)) for name, value in config.items()} for config in configs]
    gated, covered = [first], set(settings[first])
    untried = [index for index in range(len(configs)) if index != first]
    while untried and len(gated) < MOST_GATED and len(configs) - len(untried) < _MOST_TRIED:
        best = max(untried, key=lambda index: len(settings[index] - covered))
        if len(configs) > MOST_GATED and settings[best] <= covered:
            break
        untried.remove(best)
        if fits(best):
            gated.append(best)
            covered |= settings[best]
    return gated, set(untried)


def worth_a_look(
    configs: Sequence[Mapping[str, Any]], left_out: set[int], recorded: Sequence[Mapping[str, Any]]
) -> list[int]:
    """Of those left out: any that an earlier run was launched with, and a few from all over the list."""
    rest = sorted(left_out)
    known = [
        index
        for index in rest
        if any(all(given.get(name, value) == value for name, value in configs[index].items()) for given in recorded)
    ]
    return list(dict.fromkeys([*known, *rest[:: len(rest) // MOST_GATED + 1]]))


def what_is_left_out(kernel: str, gated: Sequence[Mapping[str, Any]], left_out: Sequence[Mapping[str, Any]]) -> str:
    if not left_out:
        return ""
    used = {f"{name}={value}" for config in gated for name, value in config.items()}
    unused = [each for each in dict.fromkeys(f"{n}={v}" for c in left_out for n, v in c.items()) if each not in used]
    reach = f"none of them has {', '.join(unused)}" if unused else "they use every value of every parameter"
    return f"{kernel}: {len(gated)} autotune configurations are gated and {len(left_out)} are left out; {reach}"
