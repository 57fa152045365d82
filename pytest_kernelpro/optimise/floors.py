"""A floor is an estimate, and a verified time is a measurement. Where they disagree, the floor goes."""

import dataclasses

from pytest_kernelpro.measure.launch_class import class_and_floor
from pytest_kernelpro.metrics import FLOOR
from pytest_kernelpro.model import Profile, TestResult, Win
from pytest_kernelpro.wording import duration


def is_beaten(profile: Profile, win: Win) -> bool:
    placed = class_and_floor(profile)
    return placed is not None and win.comparison.new_us < placed[1]


def without_floor(profile: Profile) -> Profile:
    return dataclasses.replace(
        profile,
        roofline=None,
        metrics={name: value for name, value in profile.metrics.items() if name not in FLOOR},
        launches=tuple(dataclasses.replace(launch, floor_us=None) for launch in profile.launches),
    )


def without_beaten_floors(result: TestResult) -> TestResult:
    profiles, notes = list(result.profiles), list(result.notes)
    for search in result.searches:
        # A function is searched on its slowest call.
        own = [profile for profile in profiles if profile.name == search.kernel]
        profile = max(own, key=lambda profile: profile.median_us, default=None)
        if profile and search.win and search.win.is_timed_in(result.id) and is_beaten(profile, search.win):
            taken = duration(search.win.comparison.new_us)
            notes.append(
                f"{profile.name} was verified at {taken}, under its floor, so the floor was wrong and is left out"
            )
            profiles[profiles.index(profile)] = without_floor(profile)
    return dataclasses.replace(result, profiles=tuple(profiles), notes=tuple(notes))
