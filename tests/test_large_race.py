"""A race on a large call keeps the workers' memory only where it all fits, and gives it back at the end."""

import pytest
import torch

from pytest_kernelpro.verify import race
from pytest_kernelpro.verify.runner import Run

INPUT_BYTES = 4096


class Recording:
    def __init__(self):
        self.kept = []

    def run(self, inputs, request):
        self.kept.append(request.keeps_memory)
        return Run({"the result": inputs["x"]}, {}, time_us=1e5)


@pytest.mark.parametrize(("copies_that_fit", "keeps"), [(11, True), (9, False)])
@pytest.mark.parametrize(("rounds", "seconds"), [(5, 100), (200, 0.1)])
def test_memory_is_kept_between_the_first_round_and_the_last(monkeypatch, copies_that_fit, keeps, rounds, seconds):
    monkeypatch.setattr(race, "is_large", lambda _: True)
    monkeypatch.setattr(race, "device_of", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (copies_that_fit * INPUT_BYTES, 0))
    old, new = Recording(), Recording()
    arms = {"original": race.Arm(old), "compiled": race.Arm(old, is_checked=False), "candidate": race.Arm(new)}

    times = race.race(arms, lambda: {"x": torch.zeros(INPUT_BYTES // 4)}, rounds, seconds)

    assert times.rounds == min(rounds, 17)
    assert new.kept == [False, *[keeps] * times.rounds, False] and old.kept[-2:] == [False, False]
