"""The limits on a whole run's searches, and each kernel's share of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_kernelpro.model import Profile
from pytest_kernelpro.search.ledger import Ledger
from pytest_kernelpro.settings import Settings

# With less time than this, a search could not judge one candidate.
LEAST_SECONDS = 10.0


def winnable_us(profile: Profile) -> float:
    """Down to the roofline; where that is unknown, half."""
    return max(profile.median_us - profile.roofline.floor_us, 0.0) if profile.roofline else profile.median_us / 2


@dataclass
class RunBudget:
    seconds: float
    candidates: float
    ledger: Ledger

    @classmethod
    def of(cls, settings: Settings, workers: int = 1) -> "RunBudget":
        """Each of xdist's workers gets an equal part."""
        seconds, candidates, tokens, dollars = (
            math.inf if limit is None else limit / workers
            for limit in (
                settings.run_budget,
                settings.run_max_candidates,
                settings.run_max_tokens,
                settings.run_max_dollars,
            )
        )
        return cls(seconds, candidates, Ledger("the run's", tokens, dollars))

    @property
    def is_limited(self) -> bool:
        return math.isfinite(min(self.seconds, self.candidates, self.ledger.max_tokens, self.ledger.max_dollars))

    def share(self, winnable: Sequence[float]) -> tuple[float, float]:
        """Seconds and candidates for the first of the kernels that are left. What it does not use goes to the rest."""
        part = winnable[0] / sum(winnable) if winnable[0] else 1 / len(winnable)
        seconds = min(self.seconds, max(self.seconds * part, LEAST_SECONDS))
        return seconds, math.ceil(self.candidates * part) if math.isfinite(self.candidates) else math.inf
