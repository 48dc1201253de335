"""A line for each strategy: against the bank's size, against ranks, and over a sustained run."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from durabench.records.sizes import GIB, MIB
from durabench.report.analysis.advice import Advice
from durabench.report.analysis.intervals import TICK_S
from durabench.report.analysis.timings import StrategyTimings, sustained_runs
from durabench.report.labels import row_name
from durabench.report.render.plots.canvas import COLOURS, Plot, finished, label, log_scale, new_axes
from durabench.report.wording import size, target_title

_MOST_LINES = len(COLOURS)
#: More would draw the noise of single saves over the trend.
_MOST_POINTS = 120

_Points = list[tuple[float, float]]
_Series = dict[str, _Points]


def by_size(advice: Advice) -> Iterator[Plot]:
    def dress(axes: Axes, series: _Series) -> None:
        log_scale(axes, "y", _values(series, 1), "Until flushed")
        _log_x(axes, series, "Bank size", size)

    targets: dict[str, _Series] = defaultdict(lambda: defaultdict(list))
    for speed in _timed(advice):
        point = (speed.size_bytes, max(speed.median_s("durable_s"), TICK_S))
        targets[speed.row.target][row_name(speed.row)].append(point)
    for name, series in targets.items():
        yield from _lines(_title(advice, name), _with_a_trend(series), dress)


def by_ranks(advice: Advice) -> Iterator[Plot]:
    def dress(axes: Axes, series: _Series) -> None:
        _log_x(axes, series, "Ranks", lambda ranks: f"{ranks:.0f}")

    groups: dict[tuple[str, str], _Series] = defaultdict(lambda: defaultdict(list))
    for speed in _timed(advice):
        row = speed.row
        # Runs keep either the whole bank or each rank's shard the same as the ranks grow.
        for held in (size(speed.size_bytes), f"{size(speed.size_bytes / (row.ranks or 1))} a rank"):
            point = (row.ranks or 1, speed.bytes_per_s)
            groups[row.target, held][row_name(row._replace(ranks=1))].append(point)
    for (name, held), series in groups.items():
        yield from _rates(f"{_title(advice, name)}, {held}", _with_a_trend(series), dress)


def over_time(advice: Advice) -> Iterator[Plot]:
    runs = sustained_runs(advice.results)
    last_s = max((t.sustained_at_s or 0 for run in runs for t in run.rounds), default=0)
    unit, unit_s = ("Minutes", 60) if last_s >= 600 else ("Seconds", 1)

    def dress(axes: Axes, series: _Series) -> None:
        axes.set(xlim=(0, None), xlabel=f"{unit} since the first save")

    targets: dict[str, _Series] = defaultdict(dict)
    for run in runs:
        series, name = targets[run.row.target], f"{row_name(run.row)}, {size(run.size_bytes)}"
        series[f"{name} #{len(series) + 1}" if name in series else name] = _course(run, unit_s)
    for name, series in targets.items():
        yield from _rates(_title(advice, name), series, dress)


def _course(run: StrategyTimings, unit_s: float) -> _Points:
    stride = -(-len(run.rounds) // _MOST_POINTS)
    batches = (run.rounds[start : start + stride] for start in range(0, len(run.rounds), stride))
    return [
        (
            (batch[0].sustained_at_s or 0) / unit_s,
            run.size_bytes / max(fmean(timing.durable_s for timing in batch), TICK_S),
        )
        for batch in batches
    ]


def _timed(advice: Advice) -> list[StrategyTimings]:
    return [speed for race in advice.races for speed in race.speeds if speed.size_bytes]


def _title(advice: Advice, name: str) -> str:
    return target_title(name, advice.targets[name])


def _with_a_trend(series: _Series) -> _Series:
    return {name: points for name, points in series.items() if len({x for x, _ in points}) > 1}


def _values(series: _Series, axis: int) -> list[float]:
    return sorted({point[axis] for points in series.values() for point in points})


def _log_x(axes: Axes, series: _Series, name: str, text: Callable[[float], str]) -> None:
    ticks = _values(series, 0)
    ticks = ticks[:: -(-len(ticks) // 5)]
    axes.set(xscale="log", xlabel=name)
    axes.set_xticks(ticks, [text(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def _rates(title: str, series: _Series, dress: Callable[[Axes, _Series], None]) -> Iterator[Plot]:
    """Drawn in their unit, so that the ticks fall on round numbers."""
    fastest = max([1, *_values(series, 1)])
    unit, unit_bytes = ("GiB/s", GIB) if fastest >= GIB else ("MiB/s", MIB)

    def dress_both(axes: Axes, some: _Series) -> None:
        axes.set(ylim=(0, fastest / unit_bytes * 1.1), ylabel=unit)
        dress(axes, some)

    scaled = {name: [(x, y / unit_bytes) for x, y in points] for name, points in series.items()}
    return _lines(title, scaled, dress_both)


def _lines(title: str, series: _Series, dress: Callable[[Axes, _Series], None]) -> Iterator[Plot]:
    """In as many plots as it takes for each line to have a mark of its own."""
    # Sorted, so that the same strategies have the same marks from plot to plot.
    names = sorted(series)
    for start in range(0, len(names), _MOST_LINES):
        some = {name: sorted(series[name]) for name in names[start : start + _MOST_LINES]}
        axes, legend = new_axes(title, 2.9 + 0.1 * len(some)), {}
        dashes = itertools.cycle(("-", "--", ":", "-."))
        for (name, points), colour, marker, dash in zip(
            some.items(), COLOURS, "osD^vPX", dashes, strict=False
        ):
            (legend[label(name, 46)],) = axes.plot(
                *zip(*points, strict=True),
                color=colour,
                linestyle=dash,
                linewidth=1.2,
                marker=marker,
                markersize=4.5,
                markevery=max(1, len(points) // 15),
            )
        axes.grid()
        dress(axes, some)
        yield finished(axes, title, legend, columns=1 if max(map(len, legend)) > 24 else 2)
