"""Chooses the plots of a report, and puts those of each kind under one title and caption."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from durabench.records.targets import why_not_durable
from durabench.report.analysis.mounts import on_network
from durabench.report.analysis.recommendations import recommend
from durabench.report.load.results import Results
from durabench.report.render.plots.bars import phases_plot, share_of_raw_plot
from durabench.report.render.plots.canvas import Plot, styled
from durabench.report.render.plots.scatter import scatter_plots
from durabench.report.render.plots.trends import by_ranks, by_size, over_time

#: A gallery draws no more plots than this. The tables still hold every figure.
_MOST_PLOTS = 9


@dataclass(frozen=True)
class Gallery:
    """The plots of one kind, usually one for each target."""

    title: str
    caption: str
    plots: list[Plot]


def strategy_galleries(results: Results) -> list[Gallery]:
    """Plot the strategies against each other, in each group that a recommendation comes from."""
    recommendations, targets = recommend(results), results.targets
    durable = [r for r in recommendations if not why_not_durable(targets[r.group.target])]
    on_mounts = [r for r in durable if on_network(targets[r.group.target])]
    on_disks = [r for r in durable if not on_network(targets[r.group.target])]
    groups = [recommendation.group for recommendation in recommendations]
    with_phases = [g for g in groups if any(t.median_round.phases_s for t in g.strategies)]
    with_raw_speed = [group for group in groups if group.baselines and group.size_bytes]
    return _galleries(
        (
            "Stall against time to durable",
            "Lower left is better. A save on the dotted line blocks until it is durable. In a crowd, "
            "only the recommended, plain torch.save (overwrite) and the best of the rest are named.",
            scatter_plots(on_disks, results.safety),
        ),
        (
            "Stall against time to the server",
            "Lower left is better. A save above the dotted line returns before the server has it. Where "
            "that time is unknown, the time until the client had answered a flush is drawn.",
            scatter_plots(on_mounts, results.safety),
        ),
        (
            "Where the time goes",
            "The median round. The final flush is durabench's own, after the acknowledgement. It "
            "takes a moment even when the strategy left nothing to flush.",
            (phases_plot(group, targets[group.target]) for group in with_phases),
        ),
        (
            "Share of raw speed",
            "Against the same bytes written and flushed with no serializer. Near 100% the storage "
            "is the limit, and far below it the strategy is.",
            (share_of_raw_plot(group, results.safety) for group in with_raw_speed),
        ),
    )


def trend_galleries(results: Results) -> list[Gallery]:
    """Plot trends, if the results hold several sizes, several numbers of ranks or a sustained run."""
    return _galleries(
        ("Time against bank size", "A line at 45 degrees keeps its speed.", by_size(results)),
        (
            "Throughput against ranks",
            "All ranks' bytes over the slowest rank's time.",
            by_ranks(results),
        ),
        (
            "Throughput over time",
            "Saves back to back. A step down is usually a drive's cache running out.",
            over_time(results),
        ),
    )


def _galleries(*kinds: tuple[str, str, Iterator[Plot]]) -> list[Gallery]:
    """Each kind is a title, a caption and a lazy iterator, so that its plots are drawn in the style."""
    galleries = []
    with styled():
        for title, caption, plots in kinds:
            drawn = list(itertools.islice(plots, _MOST_PLOTS + 1))
            if len(drawn) > _MOST_PLOTS:
                caption += f" Only the first {_MOST_PLOTS} are drawn."
            if drawn:
                galleries.append(Gallery(title, caption, drawn[:_MOST_PLOTS]))
    return galleries
