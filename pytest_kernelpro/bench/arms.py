"""The arms of an ablation, and what one of them found on one task."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class AblationArm:
    feedback: str = "diagnoses"
    search: str = "tree"

    @property
    def name(self) -> str:
        return f"{self.feedback}-{self.search}"


# For each factor, the arms that are compared in pairs. They differ in nothing else.
CONTRASTS = {
    "feedback": [
        (AblationArm(), AblationArm("raw")),
        (AblationArm(), AblationArm("none")),
        (AblationArm("raw"), AblationArm("none")),
    ],
    "diagnoses": [(AblationArm(), AblationArm("none"))],
    "search": [(AblationArm(), AblationArm(search="greedy"))],
}


@dataclass(frozen=True)
class Terms:
    """What all the trials in one folder share."""

    suite: dict[str, Any]
    through_files: bool


@dataclass(frozen=True)
class Trial:
    """One arm on one task."""

    task: str
    digest: str
    arm: AblationArm
    # The limit on candidates, and whether the best was to be verified, when it last ran.
    budget: int = 0
    verifies: bool = False
    # For each candidate in turn its speed-up, or 1.0 unless the timer found it faster.
    speedups: tuple[float, ...] = ()
    working: int = 0
    verified_speedup: float = 1.0
    # The names of the prompts that wait for a reply.
    waiting: tuple[str, ...] = ()
    had_counters: bool = False
    note: str = ""
    # It did not get as far as a result, and is run again next time.
    failed: bool = False

    def best(self, candidates: int | None = None) -> float:
        return max(self.speedups[:candidates], default=1.0)

    @property
    def score(self) -> float:
        return self.verified_speedup if self.verifies else self.best()

    @property
    def is_complete(self) -> bool:
        return bool(self.budget) and not self.failed and not self.waiting
