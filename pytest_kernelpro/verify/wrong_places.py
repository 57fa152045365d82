"""Where in a result the wrong values lie, which tells a lost tail or mask from an error in the arithmetic."""

import itertools

import torch

from pytest_kernelpro.verify.tolerance import Expected, is_inexact

_CHUNK = 1 << 22
_MOST_RUNS = 4
# Wrong values begin at a multiple of anything smaller by chance.
_SMALLEST_BLOCK = 4


def where_wrong(expected: Expected, result: torch.Tensor) -> str:
    """To follow a mismatch, such as ` (64 of its 100×16 values are wrong: rows 2 to 5)`. Empty if it cannot tell."""
    truth = expected.truth
    if (result.shape, result.dtype, result.device) != (truth.shape, expected.dtype, truth.device) or result.numel() < 2:
        return ""
    try:
        # An RMS error can be over its bound with no single value over the bound on the largest.
        masks = (_wrong_values(expected, result, bound) for bound in _bounds(expected))
        found = next((each for each in masks if each[0].any()), None)
        return f" ({_in_words(*found)})" if found else ""
    except torch.OutOfMemoryError:
        return ""


def _bounds(expected: Expected) -> tuple[float, ...]:
    if not is_inexact(expected.truth):
        return (0.0,)
    return (expected.policy.atol or 0.0,) if expected.policy.explicit else (expected.limit.largest, expected.limit.rms)


def _wrong_values(expected: Expected, result: torch.Tensor, bound: float) -> tuple[torch.Tensor, str]:
    """With what they all are, if that is telling."""
    got, truth = result.detach().reshape(-1), expected.truth.detach().reshape(-1)
    wrong = torch.empty_like(got, dtype=torch.bool)
    zeros = nans = 0
    for start in range(0, len(got), _CHUNK):
        part = slice(start, start + _CHUNK)
        ours, true = got[part], truth[part]
        if is_inexact(result):
            wide = torch.complex128 if result.is_complex() else torch.float64
            ours, rtol = ours.to(wide), expected.policy.rtol or 0.0
            wrong[part] = ~torch.isclose(ours, true.to(wide), rtol, bound, equal_nan=True)
        else:
            wrong[part] = ours != true
        zeros, nans = zeros + int((wrong[part] & (ours == 0)).sum()), nans + int((wrong[part] & ours.isnan()).sum())
    count = int(wrong.count_nonzero())
    return wrong.view(result.shape), "zero" if zeros == count else "NaN, as if never written" if nans == count else ""


def _in_words(wrong: torch.Tensor, kind: str) -> str:
    count = int(wrong.count_nonzero())
    places = [words for dimension in range(wrong.dim()) if (words := _along(wrong, dimension))]
    where = "" if count == wrong.numel() else f": {' and '.join(places) or 'all over it'}"
    how_many = f"{count:,} of its {'×'.join(map(str, wrong.shape))} values {'is' if count == 1 else 'are'} wrong"
    return how_many + (f" and {kind}" if kind else "") + where


def _along(wrong: torch.Tensor, dimension: int) -> str:
    """Empty if every index has a wrong value."""
    size, others = wrong.shape[dimension], [each for each in range(wrong.dim()) if each != dimension]
    hit = wrong.any(others) if others else wrong
    if (count := int(hit.count_nonzero())) == size:
        return ""
    noun = {1: ["elements"], 2: ["rows", "columns"]}.get(wrong.dim(), [f"dimension {dimension} at"] * wrong.dim())
    first, last = int(hit.byte().argmax()), size - 1 - int(hit.flip(0).byte().argmax())
    edges = hit[1:] != hit[:-1]
    if int(edges.count_nonzero()) >= 2 * _MOST_RUNS:
        spans = f"{first} to {last}, {count:,} of those"
    else:
        starts = [0, *(index + 1 for index in edges.nonzero().flatten().tolist()), size]
        runs = [(start, end - 1) for start, end in itertools.pairwise(starts) if hit[start]]
        spans = ", ".join(f"{start} to {end}" if end > start else str(start) for start, end in runs)
    block = first & -first
    if last == size - 1 and block >= _SMALLEST_BLOCK and size - first < block:
        return f"only the tail, {noun[dimension]} {spans}, after the last multiple of {block}"
    return f"{noun[dimension]} {spans}"
