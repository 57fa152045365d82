"""Whether a test is checked less than when its baseline was recorded."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_kernelpro.gate.entry import Entry
from pytest_kernelpro.gate.gaps import Gap, GapKind, are_among, as_stored, left_after_update


def with_code(recorded: Mapping[str, Entry]) -> dict[str, Entry]:
    """Without the entries that hold only a skip or a gap."""
    return {arch: entry for arch, entry in recorded.items() if entry.has_code}


@dataclass(frozen=True)
class Coverage:
    """Of one test in one run."""

    recorded: Mapping[str, Entry]
    # Those that the gaps concern. A skip on a machine with no GPU excuses none on a machine with one.
    arches: Sequence[str]
    gaps: Sequence[Gap]

    @property
    def is_as_recorded(self) -> bool:
        stored = (self.recorded.get(arch, Entry()).gaps for arch in self.arches)
        return bool(self.gaps) and all(are_among(self.gaps, each) for each in stored)

    @property
    def is_lost(self) -> bool:
        return bool(self.gaps and with_code(self.recorded)) and not self.is_as_recorded

    def updated(self, seen: Mapping[str, Entry], *, accept: bool, may_fail: bool = False) -> dict[str, Entry]:
        """The entries to store. Without `accept`, recorded gaps can close but none is added."""
        entries, gaps = dict(seen), Counter(as_stored(left_after_update(self.gaps)))
        if may_fail:  # an xfail that has passed this time
            gaps[str(GapKind.XFAIL)] = 1
        for arch in self.arches:
            old = self.recorded.get(arch, Entry())
            kept = tuple((gaps if accept else gaps & Counter(old.gaps)).elements())
            if arch in seen or kept != old.gaps:
                entries[arch] = dataclasses.replace(seen.get(arch, old), gaps=kept)
        return entries
