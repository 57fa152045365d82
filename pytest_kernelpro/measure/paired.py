"""Statistics of paired times."""

import math
import statistics
from collections.abc import Sequence

import torch

from pytest_kernelpro.model import Comparison, Verdict

CONFIDENCE = 0.99
# Two copies of one kernel can differ by this much for reasons that pairing cannot cancel, such as where memory lies.
RESOLUTION = 0.015
# The width of the verdict "same".
TIE = 2 * RESOLUTION
MIN_PAIRS = 8
_RESAMPLES = 2000


def median_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The median and its bootstrap interval: low, middle, high."""
    data = torch.tensor(values, dtype=torch.float64, device="cpu")
    picks = torch.randint(len(data), (_RESAMPLES, len(data)), generator=torch.Generator().manual_seed(0), device="cpu")
    medians = data[picks].median(dim=1).values.sort().values
    tail = int(_RESAMPLES * (1 - CONFIDENCE) / 2)
    middle = statistics.median(values)
    return min(middle, float(medians[tail])), middle, max(middle, float(medians[-1 - tail]))


def compare(old_us: Sequence[float], new_us: Sequence[float]) -> Comparison:
    ratios = [math.log(max(old, 1e-3) / max(new, 1e-3)) for old, new in zip(old_us, new_us, strict=True)]
    low, speedup, high = map(math.exp, median_interval(ratios))
    verdict: Verdict = "inconclusive"
    if len(ratios) >= MIN_PAIRS:
        if low > 1 + RESOLUTION:
            verdict = "faster"
        elif high < 1 / (1 + RESOLUTION):
            verdict = "slower"
        elif low > 1 - TIE and high < 1 + TIE:
            verdict = "same"
    return Comparison(verdict, speedup, low, high, statistics.median(old_us), statistics.median(new_us), len(ratios))
