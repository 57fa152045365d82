"""Which entry belongs to which case, when parameters have been added, removed or reordered.

Values decide, and then ids. What a case launches decides last: that may be the very thing that has regressed.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from pytest_kernelpro.gate.entry import FIRST_TRAITS, Baseline, Entry, Form, digest
from pytest_kernelpro.gate.format_2 import set_aside


def function_of(test: str) -> str:
    return test.partition("[")[0]


def _identity(form: Form) -> str:
    return digest(form.signature or {name: value for name, value in form.traits.items() if name in FIRST_TRAITS})


def launched(entry: Entry, arch: str) -> str:
    """Equal for cases that launch the same. A kernel with no signature is known only by its code."""
    kernels = {
        name: [kernel.builds, sorted(set(map(_identity, kernel.forms)))] for name, kernel in entry.kernels.items()
    }
    return digest([arch, kernels, entry.calls])


class Pairing:
    """Of one file's cases, each with the digest of its values, and its baseline."""

    def __init__(self, stored: Baseline, cases: Mapping[str, str]) -> None:
        self.stored = stored
        # By case, then by architecture: the name that its entry is stored under.
        self._names: dict[str, dict[str, str]] = {test: {} for test in cases}
        self._unclaimed = {(name, arch): entry for name, entries in stored.items() for arch, entry in entries.items()}
        by_values: dict[tuple[str, str], list[tuple[str, str]]] = {}
        for (name, arch), entry in self._unclaimed.items():
            by_values.setdefault((function_of(name), entry.case), []).append((name, arch))
        alike = {test: by_values.get((function_of(test), case), []) if case else [] for test, case in cases.items()}
        for test, case in cases.items():
            self._claim(test, [(test, arch) for arch, entry in stored.get(test, {}).items() if entry.case == case])
        for test in cases:
            self._claim(test, alike[test])
        for test in cases:
            self._claim(test, [(test, arch) for arch in stored.get(test, {})])

    def _claim(self, test: str, places: list[tuple[str, str]]) -> None:
        for name, arch in places:
            if arch not in self._names[test] and (name, arch) in self._unclaimed:
                del self._unclaimed[name, arch]
                self._names[test][arch] = name

    def entries_of(self, test: str) -> dict[str, Entry]:
        return {arch: self.stored[name][arch] for arch, name in self._names.get(test, {}).items()}

    def places_of(self, test: str) -> list[tuple[str, str]]:
        return [(name, arch) for arch, name in self._names.get(test, {}).items()]

    @property
    def unclaimed(self) -> list[tuple[str, str]]:
        """Names and architectures."""
        return list(self._unclaimed)

    @cached_property
    def _by_launches(self) -> dict[str, list[tuple[str, str]]]:
        places: dict[str, list[tuple[str, str]]] = {}
        for name, entries in self.stored.items():
            for arch, entry in entries.items():
                if entry.has_code:
                    places.setdefault(launched(entry, arch), []).append((name, arch))
        return places

    def lookalikes(self, test: str, launches: str) -> Iterator[str]:
        """For a case with no entry: those that launched the same, and are of its function or of no case at all."""
        places = self._by_launches.get(launches, [])
        unclaimed = [name for name, arch in places if (name, arch) in self._unclaimed]
        yield from (name for name in unclaimed if function_of(name) == function_of(test))
        yield from unclaimed
        yield from (name for name, _ in places if function_of(name) == function_of(test))

    def renamed(self, arches: Collection[str]) -> Baseline:
        """The baseline, with the entries for these architectures under the ids that their cases have now."""
        ids = {(name, arch): test for test, names in self._names.items() for arch, name in names.items()}
        moved = {place: test for place, test in ids.items() if place[1] in arches}
        taken = {(test, arch) for (_, arch), test in moved.items()}
        baseline: Baseline = {}
        for name, entries in self.stored.items():
            for arch, entry in entries.items():
                stays_as = set_aside(name, entry.case) if (name, arch) in taken else name
                baseline.setdefault(moved.get((name, arch), stays_as), {})[arch] = entry
        return baseline
