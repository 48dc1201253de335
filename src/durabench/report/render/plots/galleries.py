"""Which plots a report has, in order, each kind under its title and caption."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from durabench.report.analysis.advice import Advice
from durabench.report.render.plots.bars import phases, shares
from durabench.report.render.plots.canvas import Plot, styled
from durabench.report.render.plots.scatter import scatters
from durabench.report.render.plots.trends import by_ranks, by_size, over_time

#: Of each kind. The tables hold every figure.
_MOST_PLOTS = 9


@dataclass(frozen=True)
class Gallery:
    title: str
    caption: str
    plots: list[Plot]


def comparison_galleries(advice: Advice) -> list[Gallery]:
    """For each target, of the setting that its recommendation comes from."""
    races = [choice.race for choice in advice.choices]
    lasting = [race for race in races if not advice.why_not_durable(race.setting.target)]
    split = [race for race in races if any(s.middle_round.phases_s for s in race.speeds)]
    return _galleries(
        (
            "Stall against time to durable",
            "Lower left is better. A save on the dotted line blocks until it is durable. In a crowd, "
            "only the recommended, plain torch.save (overwrite) and the best of the rest are named.",
            scatters(advice, lasting),
        ),
        (
            "Where the time goes",
            "The median round. The final flush is durabench's own, after the acknowledgement. It "
            "takes a moment even when the strategy left nothing to flush.",
            (phases(advice, race) for race in split),
        ),
        (
            "Share of raw speed",
            "Against the same bytes written and flushed with no serializer. Near 100% the storage "
            "is the limit, and far below it the strategy is.",
            (shares(advice, race) for race in races if race.baselines and race.setting.size_bytes),
        ),
    )


def trend_galleries(advice: Advice) -> list[Gallery]:
    """Those for which the results hold several sizes, several rank counts or a sustained run."""
    return _galleries(
        ("Time against bank size", "A line at 45 degrees keeps its speed.", by_size(advice)),
        (
            "Throughput against ranks",
            "All ranks' bytes over the slowest rank's time.",
            by_ranks(advice),
        ),
        (
            "Throughput over time",
            "Saves back to back. A step down is usually a drive's cache running out.",
            over_time(advice),
        ),
    )


def _galleries(*kinds: tuple[str, str, Iterator[Plot]]) -> list[Gallery]:
    galleries = []
    with styled():
        for title, caption, plots in kinds:
            drawn = list(itertools.islice(plots, _MOST_PLOTS + 1))
            more = f" Only the first {_MOST_PLOTS} are drawn." * (len(drawn) > _MOST_PLOTS)
            galleries += [Gallery(title, caption + more, drawn[:_MOST_PLOTS])] * bool(drawn)
    return galleries
