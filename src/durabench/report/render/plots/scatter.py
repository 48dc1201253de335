"""Plots each strategy's stall against its time to durable or to the server, marked by how safe it is."""

from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes

from durabench.records.cells import Level, is_plain_torch_save
from durabench.records.safety import Safety
from durabench.records.speed.intervals import TICK_S
from durabench.report.analysis.recommendations import Recommendation
from durabench.report.analysis.timings import StrategyTimings, TimingGroup, measure_of_arrival
from durabench.report.labels import flush_word, strategy_name
from durabench.report.render.plots import canvas
from durabench.report.render.plots.canvas import Plot, as_plot, label, log_scale, new_axes
from durabench.report.sections.timings import group_title

_MARKS: dict[Level, dict[str, Any]] = {
    Level.SAFE: {"marker": "o", "color": canvas.BLUE, "markersize": 9},
    # A cross is drawn on top, because one hidden under a disc would make its strategy look safe.
    Level.UNSAFE: {"marker": "x", "color": canvas.VERMILION, "markeredgewidth": 1.6, "zorder": 4},
    Level.UNKNOWN: {"marker": "^", "color": canvas.GREY, "markerfacecolor": "white"},
}
_MOST_NAMED = 8
#: Where the column of names begins, as a multiple of the plot's width.
_NAMES_X = 1.04

#: A strategy's median stall and its median time to durable, or to the server.
_Point = tuple[float, float]


def scatter_plots(recommendations: list[Recommendation], safety: Safety) -> Iterator[Plot]:
    """Draw the group behind each recommendation. All share their scales, so targets can be compared."""
    all_points = [point for r in recommendations for point in _points(r.group).values()]
    for recommendation in recommendations:
        yield _scatter_plot(recommendation, safety, all_points)


def _points(group: TimingGroup) -> dict[StrategyTimings, _Point]:
    measure = measure_of_arrival(group.strategies)
    return {
        timings: (max(timings.median_s("stall_s"), TICK_S), max(timings.median_s(measure), TICK_S))
        for timings in group.strategies
    }


def _scatter_plot(recommendation: Recommendation, safety: Safety, all_points: list[_Point]) -> Plot:
    group = recommendation.group
    target, point_of = safety.targets[group.target], _points(group)
    title = group_title(group, target)
    at_server = measure_of_arrival(group.strategies) == "at_server_s"
    y_name = "At the server" if at_server else flush_word(target).capitalize()
    axes, legend = new_axes(title, height_in=3.3), {}
    levels = {timings: safety.level_of(timings.row) for timings in group.strategies}
    for level, mark in _MARKS.items():
        if points := [point_of[timings] for timings in levels if levels[timings] is level]:
            (legend[level.value],) = axes.plot(*zip(*points, strict=True), linestyle="", **mark)
    log_scale(axes, "x", [stall_s for stall_s, _ in all_points], "Stall")
    log_scale(axes, "y", [durable_s for _, durable_s in all_points], y_name)
    axes.plot(axes.get_xlim(), axes.get_xlim(), color="black", linewidth=1.4, linestyle=":")

    def importance(timings: StrategyTimings) -> tuple[bool, bool]:
        featured = timings in recommendation.recommended or is_plain_torch_save(timings.row)
        return featured, levels[timings] is Level.SAFE

    named = sorted(group.strategies, key=importance, reverse=True)[:_MOST_NAMED]
    _name_points(axes, {timings: levels[timings] for timings in named}, point_of)
    return as_plot(axes, title, legend)


def _name_points(
    axes: Axes, levels: dict[StrategyTimings, Level], point_of: dict[StrategyTimings, _Point]
) -> None:
    """List the names beside the plot in order of height, as they would overlap beside their points."""
    for place, timings in enumerate(sorted(levels, key=lambda t: point_of[t][1])):
        middle_of_its_slot = (place + 0.5) / len(levels)
        axes.annotate(
            label(strategy_name(timings.row)),
            point_of[timings],
            (_NAMES_X, middle_of_its_slot),
            textcoords="axes fraction",
            va="center",
            fontsize=8,
            color=canvas.BLUE if levels[timings] is Level.SAFE else canvas.GREY,
            zorder=1,
            arrowprops={"arrowstyle": "-", "color": "#b6bdc9", "lw": 0.6, "relpos": (0, 0.5)},
        )
