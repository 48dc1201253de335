"""A bar for each strategy: where its time goes, and its share of the raw speed."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, PercentFormatter

from durabench.phases import Phase
from durabench.report.analysis.advice import Advice
from durabench.report.analysis.intervals import TICK_S
from durabench.report.analysis.timings import StrategyTimings, TimingGroup
from durabench.report.labels import row_name
from durabench.report.render.plots.canvas import COLOURS, GREY, Plot, finished, label, new_axes
from durabench.report.sections.timings import race_title

_FILLS: dict[str, dict[str, Any]] = {
    "safe": {"facecolor": COLOURS[0], "edgecolor": COLOURS[0]},
    "unsafe": {"facecolor": "white", "edgecolor": COLOURS[1], "hatch": "xxxx"},
    "unknown": {"facecolor": "white", "edgecolor": GREY},
}
_PHASES = {
    Phase.SNAPSHOT: ("#f0e442", "...."),
    Phase.WRITE: (COLOURS[0], ""),
    Phase.FILE_FLUSH: (COLOURS[5], "////"),
    Phase.RENAME: ("#000000", ""),
    Phase.DIRECTORY_FLUSH: (COLOURS[2], "||||"),
    Phase.DELETE: (COLOURS[3], "\\\\\\\\"),
    "other or unsplit": ("#d0d5dd", ""),
    "final_flush": ("white", "xxxx"),
}
_MOST_BARS = 100


def _seconds(time_s: float) -> str:
    return f"{time_s * 1000:g} ms" if 0 < time_s < 1 else f"{time_s:g} s"


def _bars(title: str, speeds: list[StrategyTimings]) -> Axes:
    axes = new_axes(title, 1.55 + 0.2 * len(speeds))
    axes.set_yticks(
        range(len(speeds)),
        [label(row_name(speed.row._replace(ranks=1))) for speed in speeds],
        fontsize=8,
    )
    axes.set_ylim(len(speeds) - 0.4, -0.6)
    axes.tick_params("y", length=0)
    return axes


def _split_s(speed: StrategyTimings) -> dict[str, float]:
    timing = speed.middle_round
    split_s = {name: timing.phases_s.get(name, 0) for name in _PHASES}
    split_s["other or unsplit"] = max(0, timing.ack_s - sum(split_s.values()))
    split_s["final_flush"] = max(0, timing.durable_s - timing.ack_s)
    return split_s


def phases(advice: Advice, race: TimingGroup) -> Plot:
    title, speeds = race_title(advice, race), race.speeds[:_MOST_BARS]
    axes = _bars(title, speeds)
    splits_s, ends_s, legend = [_split_s(speed) for speed in speeds], [0.0] * len(speeds), {}
    for phase, (colour, hatch) in _PHASES.items():
        if places := [place for place, split_s in enumerate(splits_s) if split_s[phase]]:
            legend[phase.replace("_", " ")] = axes.barh(
                places,
                [splits_s[place][phase] for place in places],
                left=[ends_s[place] for place in places],
                height=0.7,
                facecolor=colour,
                hatch=hatch,
                edgecolor="#344054",
                linewidth=0.3,
            )
        ends_s = [end_s + split_s[phase] for end_s, split_s in zip(ends_s, splits_s, strict=True)]
    axes.set_xlim(0, max(*ends_s, TICK_S) * 1.03)
    axes.grid(axis="x")
    axes.locator_params("x", nbins=3)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda time_s, _: _seconds(time_s)))
    return finished(axes, title, legend)


def shares(advice: Advice, race: TimingGroup) -> Plot:
    title, speeds = race_title(advice, race), race.speeds[:_MOST_BARS]
    axes = _bars(title, speeds)
    parts, legend = [race.share_of_raw(speed) or 0 for speed in speeds], {}
    for safety, fill in _FILLS.items():
        if places := [
            p for p, speed in enumerate(speeds) if advice.safety.level_of(speed.row) == safety
        ]:
            bars = axes.barh(places, [parts[place] for place in places], height=0.7, **fill)
            axes.bar_label(bars, fmt="{:.0%}", padding=3, fontsize=8)
            legend[safety] = bars
    axes.axvline(1, color=GREY, linewidth=0.8, linestyle="--", zorder=0.9)
    axes.set_xlim(0, max(1, *parts) * 1.18)
    axes.locator_params("x", nbins=3)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return finished(axes, title, legend)
