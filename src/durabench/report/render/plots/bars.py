"""Plots with a bar for each strategy: where its time goes, and its share of the raw speed."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, PercentFormatter

from durabench.phases import Phase
from durabench.records.cells import Level
from durabench.records.safety import Safety
from durabench.records.schema import Target, Timing
from durabench.records.speed.intervals import TICK_S
from durabench.report.analysis.timings import StrategyTimings, TimingGroup
from durabench.report.labels import strategy_name
from durabench.report.render.plots import canvas
from durabench.report.render.plots.canvas import Plot, as_plot, label, new_axes
from durabench.report.sections.timings import group_title

_FILLS: dict[Level, dict[str, Any]] = {
    Level.SAFE: {"facecolor": canvas.BLUE, "edgecolor": canvas.BLUE},
    Level.UNSAFE: {"facecolor": "white", "edgecolor": canvas.VERMILION, "hatch": "xxxx"},
    Level.UNKNOWN: {"facecolor": "white", "edgecolor": canvas.GREY},
}
#: The time before the acknowledgement that no drawn phase covers, and durabench's own flush after it.
_OTHER, _FINAL_FLUSH = "other or unsplit", "final_flush"
#: On a mount, the time after that flush until the server had the checkpoint.
_UPLOAD = "on to the server"
#: The colour and the hatch of each segment of a bar, from left to right.
_SEGMENTS = {
    Phase.SNAPSHOT: (canvas.YELLOW, "...."),
    Phase.WRITE: (canvas.BLUE, ""),
    Phase.FILE_FLUSH: (canvas.SKY_BLUE, "////"),
    Phase.RENAME: (canvas.BLACK, ""),
    Phase.DIRECTORY_FLUSH: (canvas.GREEN, "||||"),
    Phase.DELETE: (canvas.PURPLE, "\\\\\\\\"),
    _OTHER: (canvas.LIGHT_GREY, ""),
    _FINAL_FLUSH: ("white", "xxxx"),
    _UPLOAD: (canvas.VERMILION, "----"),
}
_MOST_BARS = 100
#: A plot is as tall as its title, axis and legend, plus so much for each bar.
_FRAME_HEIGHT_IN, _BAR_HEIGHT_IN = 1.55, 0.2
#: The axis runs this many times as far as the longest bar. A bar with a label needs more room.
_ROOM, _ROOM_WITH_LABELS = 1.03, 1.18
#: A line is drawn just behind the bars, whose z-order is 1.
_BEHIND_BARS = 0.9


def phases_plot(group: TimingGroup, target: Target) -> Plot:
    """Draw each strategy's median round, split into its phases."""
    title, strategies = group_title(group, target), group.strategies[:_MOST_BARS]
    axes, legend = _axes_for_bars(title, strategies), {}
    bars_s = [_segments_s(timings.median_round) for timings in strategies]
    ends_s = [0.0 for _ in strategies]
    for segment, (colour, hatch) in _SEGMENTS.items():
        if places := [place for place, bar_s in enumerate(bars_s) if bar_s[segment]]:
            legend[segment.replace("_", " ")] = axes.barh(
                places,
                [bars_s[place][segment] for place in places],
                left=[ends_s[place] for place in places],
                height=0.7,
                facecolor=colour,
                hatch=hatch,
                edgecolor=canvas.DARK_GREY,
                linewidth=0.3,
            )
        ends_s = [end_s + bar_s[segment] for end_s, bar_s in zip(ends_s, bars_s, strict=True)]
    axes.set_xlim(0, max(*ends_s, TICK_S) * _ROOM)
    axes.grid(axis="x")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda time_s, _: _time_tick(time_s)))
    return as_plot(axes, title, legend)


def _segments_s(timing: Timing) -> dict[str, float]:
    segments_s = {name: timing.phases_s.get(name, 0) for name in _SEGMENTS}
    segments_s[_OTHER] = max(0, timing.ack_s - sum(segments_s.values()))
    segments_s[_FINAL_FLUSH] = max(0, timing.durable_s - timing.ack_s)
    segments_s[_UPLOAD] = max(0, (timing.at_server_s or 0) - timing.durable_s)
    return segments_s


def _time_tick(time_s: float) -> str:
    return f"{time_s * 1000:g} ms" if 0 < time_s < 1 else f"{time_s:g} s"


def share_of_raw_plot(group: TimingGroup, safety: Safety) -> Plot:
    """Draw each strategy's speed as a share of the raw write's, filled by how safe it is."""
    title, strategies = (
        group_title(group, safety.targets[group.target]),
        group.strategies[:_MOST_BARS],
    )
    axes, legend = _axes_for_bars(title, strategies), {}
    shares = [group.share_of_raw(timings) or 0 for timings in strategies]
    levels = [safety.level_of(timings.row) for timings in strategies]
    for level, fill in _FILLS.items():
        if places := [place for place, found in enumerate(levels) if found is level]:
            bars = axes.barh(places, [shares[place] for place in places], height=0.7, **fill)
            axes.bar_label(bars, fmt="{:.0%}", padding=3, fontsize=8)
            legend[level.value] = bars
    axes.axvline(1, color=canvas.GREY, linewidth=0.8, linestyle="--", zorder=_BEHIND_BARS)
    axes.set_xlim(0, max(1, *shares) * _ROOM_WITH_LABELS)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return as_plot(axes, title, legend)


def _axes_for_bars(title: str, strategies: list[StrategyTimings]) -> Axes:
    axes = new_axes(title, _FRAME_HEIGHT_IN + _BAR_HEIGHT_IN * len(strategies))
    names = [label(strategy_name(timings.row)) for timings in strategies]
    axes.set_yticks(range(len(names)), names, fontsize=8)
    # The axis runs downward, so that the first strategy is on top, with a margin at each end.
    axes.set_ylim(bottom=len(names) - 0.4, top=-0.6)
    axes.tick_params("y", length=0)
    axes.locator_params("x", nbins=3)
    return axes
