"""The geometry of the report's plots. A template turns it into SVG, so no text is escaped here."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_kernelpro.model import Candidate, Profile
from pytest_kernelpro.wording import duration

# As wide as a phone, so that labels are never scaled down.
WIDTH, HEIGHT = 360, 200
LEFT, RIGHT, TOP, BOTTOM = 46, 346, 10, 164
_BINS = 40
Point = tuple[float, float]


@dataclass(frozen=True)
class PlotAxis:
    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        warp: Callable[[float], float] = math.log10 if self.logarithmic else float
        share = (warp(value) - warp(self.low)) / ((warp(self.high) - warp(self.low)) or 1)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, label: Callable[[float], str] = "{:g}".format) -> list[tuple[float, str]]:
        if self.logarithmic and self.high > 100 * self.low:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            values = [10.0**power for power in powers[:: math.ceil(len(powers) / 5)]]
        elif self.logarithmic and self.high > 4 * self.low:
            decade = 10.0 ** math.floor(math.log10(self.low))
            multiples = (1, 3, 10, 30, 100, 300) if self.high > 20 * self.low else (1, 2, 5, 10, 20, 50, 100, 200)
            values = [decade * multiple for multiple in multiples]
        else:
            rough = ((self.high - self.low) or 1) / 4
            decade = 10.0 ** math.floor(math.log10(rough))
            step = next(decade * multiple for multiple in (1, 2, 5, 10) if decade * multiple >= rough)
            values = [step * (math.ceil(self.low / step) + index) for index in range(5)]
        return [(self(value), label(value)) for value in values if self.low <= value <= self.high]


@dataclass
class Plot:
    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_title: str = ""
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    # Each begins with its CSS class.
    lines: list[tuple[str, list[Point]]] = field(default_factory=list)
    dots: list[tuple[str, Point, str]] = field(default_factory=list)
    legend: list[tuple[str, str]] = field(default_factory=list)


def _rate(per_s: float, unit: str) -> str:
    return f"{per_s / 1e12:.3g} T{unit}/s" if per_s >= 1e12 else f"{per_s / 1e9:.3g} G{unit}/s"


def roofline(profile: Profile, speedup: float | None) -> Plot | None:
    """The patched point is the profile's moved by the verified speed-up, since the two were timed apart."""
    roof = profile.roofline
    if roof is None or min(roof.bytes_moved, roof.peak_bytes_per_s, profile.median_us) <= 0:
        return None
    seconds = {"before": profile.median_us / 1e6} | ({"after": profile.median_us / 1e6 / speedup} if speedup else {})
    if roof.flops > 0 and roof.peak_flops_per_s > 0:
        work, peak, unit = roof.flops, roof.peak_flops_per_s, "FLOP"
        place, ridge = roof.flops / roof.bytes_moved, peak / roof.peak_bytes_per_s
        x = PlotAxis(min(place, ridge) / 12, max(place, ridge) * 12, LEFT, RIGHT, logarithmic=True)
        ceiling = [(x.low, x.low * roof.peak_bytes_per_s), (ridge, peak), (x.high, peak)]
        x_title, limit = "FLOPs per byte", f"{_rate(peak, unit)}, {_rate(roof.peak_bytes_per_s, 'B')}"
    else:  # no arithmetic was counted, so bandwidth is the only roof
        work, peak, unit, place = roof.bytes_moved, roof.peak_bytes_per_s, "B", 1.0
        x = PlotAxis(0, 2, LEFT, RIGHT)
        ceiling = [(x.low, peak), (x.high, peak)]
        x_title, limit = "no FLOPs counted: bandwidth is the only roof", _rate(peak, unit)
    rates = {style: work / time for style, time in seconds.items()}
    heights = [*rates.values(), *(height for _, height in ceiling)]
    y = PlotAxis(min(heights) / 2, max(heights) * 2, BOTTOM, TOP, logarithmic=True)
    prefix, scale = ("T", 1e12) if peak >= 1e13 else ("G", 1e9)
    names = {"before": "now", "after": "patched"}
    labels = {style: f"{names[style]}, {_rate(rate, unit)}" for style, rate in rates.items()}
    return Plot(
        f"Roofline: {roof.bottleneck}",
        x_title,
        x.ticks() if x.logarithmic else [],
        f"{prefix}{unit}/s",
        y.ticks(lambda value: f"{value / scale:g}"),
        lines=[("roof", [(x(across), y(height)) for across, height in ceiling])],
        dots=[(style, (x(place), y(rate)), labels[style]) for style, rate in rates.items()],
        legend=[("roof", f"roof, {limit}"), *labels.items()],
    )


def distribution(title: str, series: Mapping[str, tuple[str, Sequence[float]]]) -> Plot | None:
    """Histograms on one time axis. `series` maps a CSS class to a name and its samples."""
    kept = {style: (name, [us for us in samples if 0 < us < math.inf]) for style, (name, samples) in series.items()}
    kept = {style: (name, sorted(samples)) for style, (name, samples) in kept.items() if samples}
    if not kept:
        return None
    # A few stragglers would squeeze all else into one bin, so the slowest 2% share the last.
    slowest = max(samples[int(0.98 * len(samples))] for _, samples in kept.values())
    x = PlotAxis(min(samples[0] for _, samples in kept.values()) / 1.03, slowest * 1.03, LEFT, RIGHT, logarithmic=True)
    width = (RIGHT - LEFT) / _BINS
    counts = {style: [0] * _BINS for style in kept}
    for style, (_, samples) in kept.items():
        for us in samples:
            counts[style][min(int((x(us) - LEFT) / width), _BINS - 1)] += 1
    y = PlotAxis(0, max(4, 1.1 * max(map(max, counts.values()))), BOTTOM, TOP)
    unit, scale = ("ms", 1e3) if x.low >= 500 else ("µs", 1)
    plot = Plot(title, f"{unit} a call (log scale)", x.ticks(lambda us: f"{us / scale:g}"), "calls", y.ticks())
    for style, (name, samples) in kept.items():
        tops = [(LEFT + (at + side) * width, y(count)) for at, count in enumerate(counts[style]) for side in (0, 1)]
        plot.lines.append((f"{style} filled", _corners([(LEFT, BOTTOM), *tops, (RIGHT, BOTTOM)])))
        plot.legend.append((style, f"{name}, median {duration(statistics.median(samples))}"))
    return plot


def _corners(points: list[Point]) -> list[Point]:
    """Without the points inside a level stretch, which is most of a histogram."""
    triples = zip(points, points[1:], points[2:], strict=False)
    return [points[0], *(here for last, here, coming in triples if not last[1] == here[1] == coming[1]), points[-1]]


def progress(candidates: Sequence[Candidate]) -> Plot | None:
    timed = [(c, c.speedup) for c in candidates if c.speedup and c.outcome in ("faster", "not-faster")]
    if not timed or not (last_s := max(candidate.at_s for candidate in candidates)):
        return None
    x = PlotAxis(0, 1.08 * last_s, LEFT, RIGHT)
    y = PlotAxis(0, 1.15 * max(1.0, *(speedup for _, speedup in timed)), BOTTOM, TOP)
    plot = Plot("Best so far", "seconds of search", x.ticks(), "relative speed", y.ticks("{:g}×".format))
    best, steps = 1.0, [(x(0), y(1))]
    for candidate, speedup in sorted(timed, key=lambda pair: pair[0].at_s):
        if candidate.outcome == "faster" and speedup > best:
            steps += [(x(candidate.at_s), y(best)), (x(candidate.at_s), y(speedup))]
            best = speedup
        style = "after" if candidate.verified else "screened"
        plot.dots.append((style, (x(candidate.at_s), y(speedup)), f"#{candidate.id}: {candidate.idea}"))
    plot.lines.append(("roof", [*steps, (RIGHT, y(best))]))
    styles = {style for style, _, _ in plot.dots}
    names = {"screened": "screened only, not proven", "after": "verified"}
    plot.legend = [("roof", "best timed"), *((style, name) for style, name in names.items() if style in styles)]
    return plot
