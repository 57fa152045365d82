"""Shards search on their own. Of their patches for a function, one is kept, and only if all its tests have seen it."""

import dataclasses
from collections.abc import Sequence

from pytest_kernelpro.model import Search, TestResult, Win


def merit(win: Win) -> tuple[bool, float]:
    return win.objective == "speed", win.comparison.speedup


def one_for_each_function(results: Sequence[TestResult]) -> list[TestResult]:
    tests: dict[str, set[str]] = {}
    for result in results:
        for search in result.searches:
            tests.setdefault(search.function, set()).add(result.id)
    wins = [(r.id, s.function, s.win) for r in results for s in r.searches if s.win and s.win.tests]
    whole = [(test, function, win) for test, function, win in wins if tests[function] <= set(win.tests)]
    kept = {function: test for test, function, _ in sorted(whole, key=lambda each: merit(each[2]))}

    def settled(test: str, search: Search) -> Search:
        if not (search.win and search.win.tests) or kept.get(search.function) == test:
            return search
        if unseen := tests[search.function] - set(search.win.tests):
            why = f"its patch was not judged on {min(unseen)}; record that test's baseline, or run them together"
        else:
            why = f"the patch under {kept[search.function]} is offered instead"
        return dataclasses.replace(search, summary=f"no patch from here: {why}", win=None)

    return [dataclasses.replace(r, searches=tuple(settled(r.id, search) for search in r.searches)) for r in results]
