"""Stall against time to durable, with safety as the mark."""

from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes

from durabench.report.analysis.advice import Advice
from durabench.report.analysis.intervals import TICK_S
from durabench.report.analysis.timings import StrategyTimings, TimingGroup
from durabench.report.labels import row_name
from durabench.report.render.plots.canvas import (
    COLOURS,
    GREY,
    Plot,
    finished,
    label,
    log_scale,
    new_axes,
)
from durabench.report.sections.answers import PLAIN
from durabench.report.sections.timings import race_title

_MARKS: dict[str, dict[str, Any]] = {
    "safe": {"marker": "o", "color": COLOURS[0], "markersize": 9},
    # On top, since a cross under a disc would pass for safe.
    "unsafe": {"marker": "x", "color": COLOURS[1], "markeredgewidth": 1.6, "zorder": 4},
    "unknown": {"marker": "^", "color": GREY, "markerfacecolor": "white"},
}
_MOST_NAMED = 8


def scatters(advice: Advice, races: list[TimingGroup]) -> Iterator[Plot]:
    """All on the same scales, so that targets compare at a glance."""
    points = [_point(speed) for race in races for speed in race.speeds]
    for race in races:
        yield _scatter(advice, race, *zip(*points, strict=True))


def _point(speed: StrategyTimings) -> tuple[float, float]:
    return max(speed.median_s("stall_s"), TICK_S), max(speed.median_s("durable_s"), TICK_S)


def _scatter(
    advice: Advice, race: TimingGroup, stalls_s: Sequence[float], durables_s: Sequence[float]
) -> Plot:
    title = race_title(advice, race)
    axes, legend = new_axes(title, 3.3), {}
    for safety, mark in _MARKS.items():
        if points := [_point(s) for s in race.speeds if advice.safety.level_of(s.row) == safety]:
            (line,) = axes.plot(*zip(*points, strict=True), linestyle="", **mark)
            legend[safety] = line
    log_scale(axes, "x", stalls_s, "Stall")
    log_scale(axes, "y", durables_s, "Durable")
    axes.plot(axes.get_xlim(), axes.get_xlim(), color="black", linewidth=1.4, linestyle=":")
    _name_points(advice, axes, _worth_naming(advice, race))
    return finished(axes, title, legend)


def _worth_naming(advice: Advice, race: TimingGroup) -> list[StrategyTimings]:
    picked = [speed for choice in advice.choices for speed in choice.picked]

    def dullness(speed: StrategyTimings) -> tuple[bool, bool]:
        featured = speed in picked or (speed.row.strategy, speed.row.format) == PLAIN
        return not featured, advice.safety.level_of(speed.row) != "safe"

    return sorted(race.speeds, key=dullness)[:_MOST_NAMED]


def _name_points(advice: Advice, axes: Axes, speeds: list[StrategyTimings]) -> None:
    """In a column beside the plot, in order of height: names by their points would collide."""
    for place, speed in enumerate(sorted(speeds, key=lambda speed: _point(speed)[1])):
        axes.annotate(
            label(row_name(speed.row._replace(ranks=1))),
            _point(speed),
            (1.04, (place + 0.5) / len(speeds)),
            textcoords="axes fraction",
            va="center",
            fontsize=8,
            color=COLOURS[0] if advice.safety.level_of(speed.row) == "safe" else GREY,
            zorder=1,
            arrowprops={"arrowstyle": "-", "color": "#b6bdc9", "lw": 0.6, "relpos": (0, 0.5)},
        )
