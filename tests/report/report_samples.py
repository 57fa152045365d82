"""A real run's results (a verified patch on a CPU, and a matmul blocked for sm_90), and variations on them."""

import dataclasses
from pathlib import Path

from pytest_kernelpro.model import Candidate, Span
from pytest_kernelpro.report.files import read_results

WON, BLOCKED = read_results(Path(__file__).with_name("recorded_results.json"))[0]
AWKWARD = '</noscript></pre><img src=x onerror=alert(1)> "q" ``` | [l](http://x.invalid) @ann #12\n# h\n::error::x &lt;'
_ENUMERATIONS = {"outcome", "severity", "kind", "origin", "verdict", "bottleneck", "patch_file"}


def with_win(result, **changes):
    search = result.searches[0]
    search = dataclasses.replace(search, win=dataclasses.replace(search.win, **changes))
    return dataclasses.replace(result, searches=(search,))


def with_every_text(value, text):
    """With `text` after every string that a user, a compiler or a model could have written."""
    if dataclasses.is_dataclass(value):
        fields = {name: item for name, item in vars(value).items() if name not in _ENUMERATIONS}
        return dataclasses.replace(value, **{name: with_every_text(item, text) for name, item in fields.items()})
    if isinstance(value, dict):
        return {key + text: with_every_text(item, text) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(with_every_text(item, text) for item in value)
    return value + text if isinstance(value, str) else value


def with_everything():
    """The recorded win, given a timeline, machine code on both sides, and a candidate of each outcome."""
    profile, name = WON.profiles[0], WON.profiles[0].name
    spans = tuple(Span(f"aten::{op}", 10.0 * at, 8.0) for at, op in enumerate(("mul", "add", "mul", "abs")))
    roofline = dataclasses.replace(profile.roofline, flops=4e8, peak_flops_per_s=1e11)
    others = [
        (1, "faster", 9.0),
        (2, "wrong", None),
        (0, "crashed", None),
        (1, "not-faster", 0.9),
        (4, "timeout", None),
        (0, "invalid", None),
    ]
    candidates = [
        Candidate(id, parent, name, "claude:some-model", f"idea {id}", outcome, f"reason {id}", "+x\n", 15.0 * id, gain)
        for id, (parent, outcome, gain) in enumerate(others, 2)
    ]
    kernel = BLOCKED.kernels[0]
    reading = dataclasses.replace(kernel.reading, instruction_mix={**kernel.reading.instruction_mix, "HGMMA": 77})
    return dataclasses.replace(
        with_win(WON, kernels_after=(dataclasses.replace(kernel, reading=reading),)),
        kernels=(kernel,),
        profiles=(dataclasses.replace(profile, timeline=spans, roofline=roofline),),
        candidates=(*WON.candidates, *candidates),
    )
