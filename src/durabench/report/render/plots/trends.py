"""Plots with a line for each strategy: against the bank's size, against ranks, and over time."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from durabench.records.sizes import GIB, MIB
from durabench.records.speed.intervals import TICK_S
from durabench.report.analysis.timings import StrategyTimings, sustained_runs, timed_strategies
from durabench.report.labels import row_name, strategy_name, target_title
from durabench.report.load.results import Results
from durabench.report.render.plots.canvas import (
    LINE_COLOURS,
    Plot,
    as_plot,
    label,
    log_scale,
    new_axes,
)
from durabench.report.wording import size

_MOST_LINES = len(LINE_COLOURS)
_MARKERS, _DASHES = "osD^vPX", ("-", "--", ":", "-.")
#: A sustained run is averaged down to this many points, or single saves' noise would hide its trend.
_MOST_POINTS = 120
_MARKERS_PER_LINE, _MOST_X_TICKS = 15, 5
#: A sustained run at least this long is drawn in minutes.
_LONG_RUN_S = 600
#: A plot is as tall as its axes, plus so much for each line in its legend.
_AXES_HEIGHT_IN, _LEGEND_LINE_HEIGHT_IN = 2.9, 0.1
#: The most characters of a name in the legend, and the most that still let it have two columns.
_LONGEST_NAME, _LONGEST_NAME_IN_TWO_COLUMNS = 46, 24
#: An axis of rates runs this many times as far as the highest.
_ROOM = 1.1

_Points = list[tuple[float, float]]
#: The points of each line, by the line's name.
_Series = dict[str, _Points]
#: A function that gives a plot of these lines its scales and the names of its axes.
_SetUpAxes = Callable[[Axes, _Series], None]


def by_size(results: Results) -> Iterator[Plot]:
    def set_up_axes(axes: Axes, series: _Series) -> None:
        log_scale(axes, "y", _y_values(series), "Until flushed")
        _log_x(axes, series, "Bank size", size)

    by_target: dict[str, _Series] = defaultdict(lambda: defaultdict(list))
    for timings in _timed_with_a_size(results):
        point = (timings.size_bytes, max(timings.median_s("durable_s"), TICK_S))
        by_target[timings.row.target][row_name(timings.row)].append(point)
    for name, series in by_target.items():
        title = target_title(name, results.targets[name])
        yield from _line_plots(title, _with_a_trend(series), set_up_axes)


def by_ranks(results: Results) -> Iterator[Plot]:
    def set_up_axes(axes: Axes, series: _Series) -> None:
        _log_x(axes, series, "Ranks", lambda ranks: f"{ranks:.0f}")

    by_target_and_size: dict[tuple[str, str], _Series] = defaultdict(lambda: defaultdict(list))
    for timings in _timed_with_a_size(results):
        row, ranks = timings.row, timings.row.ranks or 1
        # As the ranks grow, a user holds either the whole bank's size fixed, or each rank's share.
        for fixed_size in (size(timings.size_bytes), f"{size(timings.size_bytes / ranks)} a rank"):
            series = by_target_and_size[row.target, fixed_size]
            series[strategy_name(row)].append((ranks, timings.bytes_per_s))
    for (name, fixed_size), series in by_target_and_size.items():
        title = f"{target_title(name, results.targets[name])}, {fixed_size}"
        yield from _rate_plots(title, _with_a_trend(series), set_up_axes)


def over_time(results: Results) -> Iterator[Plot]:
    runs = sustained_runs(results)
    last_s = max((t.sustained_at_s or 0 for run in runs for t in run.rounds), default=0)
    unit, unit_s = ("Minutes", 60) if last_s >= _LONG_RUN_S else ("Seconds", 1)

    def set_up_axes(axes: Axes, series: _Series) -> None:
        axes.set(xlim=(0, None), xlabel=f"{unit} since the first save")

    by_target: dict[str, _Series] = defaultdict(dict)
    for run in runs:
        series, name = by_target[run.row.target], f"{row_name(run.row)}, {size(run.size_bytes)}"
        if name in series:
            name = f"{name} #{len(series) + 1}"
        series[name] = _rates_over_time(run, unit_s)
    for name, series in by_target.items():
        yield from _rate_plots(target_title(name, results.targets[name]), series, set_up_axes)


def _rates_over_time(run: StrategyTimings, unit_s: float) -> _Points:
    stride = math.ceil(len(run.rounds) / _MOST_POINTS)
    batches = (run.rounds[start : start + stride] for start in range(0, len(run.rounds), stride))
    return [
        (
            (batch[0].sustained_at_s or 0) / unit_s,
            run.size_bytes / max(fmean(timing.durable_s for timing in batch), TICK_S),
        )
        for batch in batches
    ]


def _timed_with_a_size(results: Results) -> list[StrategyTimings]:
    return [timings for timings in timed_strategies(results) if timings.size_bytes]


def _with_a_trend(series: _Series) -> _Series:
    """Keep the lines that have points at more than one x."""
    return {name: points for name, points in series.items() if len({x for x, _ in points}) > 1}


def _y_values(series: _Series) -> list[float]:
    return [y for points in series.values() for _, y in points]


def _log_x(axes: Axes, series: _Series, name: str, tick_text: Callable[[float], str]) -> None:
    ticks = sorted({x for points in series.values() for x, _ in points})
    ticks = ticks[:: math.ceil(len(ticks) / _MOST_X_TICKS)]
    axes.set(xscale="log", xlabel=name)
    axes.set_xticks(ticks, [tick_text(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def _rate_plots(title: str, series: _Series, set_up_x_axis: _SetUpAxes) -> Iterator[Plot]:
    """Plot bytes per second in MiB/s or GiB/s, so that the ticks fall on round numbers of those."""
    fastest = max([1, *_y_values(series)])
    unit, unit_bytes = ("GiB/s", GIB) if fastest >= GIB else ("MiB/s", MIB)

    def set_up_axes(axes: Axes, drawn: _Series) -> None:
        axes.set(ylim=(0, fastest / unit_bytes * _ROOM), ylabel=unit)
        set_up_x_axis(axes, drawn)

    scaled = {name: [(x, y / unit_bytes) for x, y in points] for name, points in series.items()}
    return _line_plots(title, scaled, set_up_axes)


def _line_plots(title: str, series: _Series, set_up_axes: _SetUpAxes) -> Iterator[Plot]:
    """Draw the lines in as many plots as it takes for each to have a colour and marker of its own."""
    # Sorting gives the same strategies the same markers from one target's plot to the next.
    names = sorted(series)
    for start in range(0, len(names), _MOST_LINES):
        drawn = {name: sorted(series[name]) for name in names[start : start + _MOST_LINES]}
        axes, legend = new_axes(title, _AXES_HEIGHT_IN + _LEGEND_LINE_HEIGHT_IN * len(drawn)), {}
        styles = zip(LINE_COLOURS, _MARKERS, itertools.cycle(_DASHES))
        for (name, points), (colour, marker, dash) in zip(drawn.items(), styles, strict=False):
            (legend[label(name, _LONGEST_NAME)],) = axes.plot(
                *zip(*points, strict=True),
                color=colour,
                linestyle=dash,
                linewidth=1.2,
                marker=marker,
                markersize=4.5,
                markevery=max(1, len(points) // _MARKERS_PER_LINE),
            )
        axes.grid()
        set_up_axes(axes, drawn)
        long_names = max(map(len, legend)) > _LONGEST_NAME_IN_TWO_COLUMNS
        yield as_plot(axes, title, legend, legend_columns=1 if long_names else 2)
