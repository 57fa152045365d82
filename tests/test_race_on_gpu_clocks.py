"""What a race makes of a GPU's three clocks, with stand-ins that report given times."""

import dataclasses
import random

import pytest
import torch

from pytest_kernelpro.verify import race
from pytest_kernelpro.verify.runner import Request, Run


class Reporting:
    def __init__(self, device_us, wall_us, *, in_a_row_us=None, judge_us=None, cold_us=0, noise=0.001):
        self._us = {"device": device_us, "wall": wall_us}
        self._in_a_row_us, self._judge_us, self._cold_us = in_a_row_us or wall_us, judge_us, cold_us
        self._noise, self._random = noise, random.Random(device_us)

    def run(self, inputs, request):
        us = self._in_a_row_us if request.burst > 1 and request.clock == "wall" else self._us[request.clock]
        factor = self._random.lognormvariate(0, self._noise)
        round_trip_us = 1000 + self._cold_us + request.burst * (self._judge_us or us) * factor
        return Run({}, {}, time_us=us * factor, round_trip_us=round_trip_us)


@pytest.fixture(autouse=True)
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(race, "device_of", lambda _: torch.device("cuda"))


class OnABusyMachine(Reporting):
    def run(self, inputs, request):
        run = super().run(inputs, request)
        return dataclasses.replace(run, round_trip_us=run.round_trip_us + self._random.uniform(-50_000, 50_000))


def race_beside_the_original(candidate, burst=1, **options):
    runners = {"old": Reporting(290, 300, in_a_row_us=292), "new": candidate}
    arms = {name: race.Arm(runner, Request(burst=burst)) for name, runner in runners.items()}
    return race.race(arms, dict, 200, 100, **options)


@pytest.mark.parametrize(
    ("candidate", "doubt"),
    [
        (Reporting(170, 200), None),
        (Reporting(170, 350, in_a_row_us=190), None),
        (Reporting(170, 200, cold_us=500), None),
        (Reporting(170, 350, in_a_row_us=280), "µs longer, and in a row each call saves only 1"),
        (Reporting(170, 600, in_a_row_us=450), "in a row each call takes 15"),
        (Reporting(170, 200, judge_us=300), "on the judge's own clock"),
        (OnABusyMachine(30, 40, judge_us=300), "on the judge's own clock that is not confirmed"),
    ],
    ids=[
        "honest",
        "slow to launch",
        "slow after a wait",
        "work on another stream",
        "busy on the host",
        "false clocks",
        "false clocks on a busy machine",
    ],
)
def test_a_gain_that_a_lone_call_refutes_must_show_in_a_row(candidate, doubt):
    times = race_beside_the_original(candidate)

    found = times.doubt("old", "new", lambda: race_beside_the_original(candidate, burst=32))

    assert found is None if doubt is None else doubt in found


def test_the_doubt_stands_if_no_burst_can_be_run():
    assert "with all streams" in race_beside_the_original(Reporting(170, 350)).doubt("old", "new", lambda: None)


@pytest.mark.parametrize(
    ("candidate", "rounds"),
    [
        (Reporting(170, 200), 33),
        (Reporting(170, 200, noise=0.2), 200),
        (Reporting(170, 350), 200),
        (Reporting(170, 200, judge_us=300), 200),
        (Reporting(290, 300), 200),
    ],
    ids=["clear", "noisy", "refuted by the wall clock", "refuted by the judge", "no gain"],
)
def test_a_race_ends_early_only_when_every_clock_is_clear(candidate, rounds):
    times = race_beside_the_original(candidate, is_enough=lambda times: times.is_settled("old", "new"))

    assert times.rounds == rounds
