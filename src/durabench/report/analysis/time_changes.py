"""Lines up the times that two results measured on a pair of targets."""

from collections.abc import Iterator
from dataclasses import dataclass

from durabench.records.speed.fair_times import FairTimes, fair_ranking, fair_times, taken_in_turns
from durabench.records.speed.intervals import Ranking, Ratio, ratio
from durabench.report.analysis.timings import Measure, TimingGroup, timing_groups
from durabench.report.labels import flush_word, strategy_name
from durabench.report.load.results import Results


@dataclass(frozen=True)
class TimeChange:
    """The samples of one time, such as a strategy's stall, in the old result and in the new."""

    name: str
    size_label: str
    #: Which time this is, in a word. For a raw write it is the I/O mode.
    measure_label: str
    old: FairTimes
    new: FairTimes
    #: Why the two cannot be ranked whatever their values, or nothing if they can.
    why_incomparable: str = ""
    #: A raw write measures the storage alone. It may explain a slowdown, but never fails a check.
    raw: bool = False

    @property
    def ratio(self) -> Ratio:
        return ratio(self.new.samples_s, self.old.samples_s)

    @property
    def ranking(self) -> Ranking:
        return fair_ranking(self.new, self.old)


def time_changes(old: Results, old_target: str, new: Results, new_target: str) -> list[TimeChange]:
    """Return each time that both targets have for the same size of bank and number of ranks."""
    labels: dict[Measure, str] = {
        "stall_s": "stall",
        "durable_s": flush_word(old.targets[old_target], new.targets[new_target]),
        "at_server_s": "at server",
        "restore_s": "restore",
    }
    shapes = {file.run.bank.kind for file in [*old.sources, *new.sources] if file.run.bank}
    in_turns = taken_in_turns([*old.sources, *new.sources])
    changes: list[TimeChange] = []
    new_groups = _groups_on(new, new_target)
    for key, old_group in _groups_on(old, old_target).items():
        if new_group := new_groups.get(key):
            changes += _of_strategies(
                old_group, new_group, labels, in_turns, shapes_differ=len(shapes) > 1
            )
            changes += _of_raw_writes(old_group, new_group, in_turns)
    return changes


def _groups_on(results: Results, target: str) -> dict[tuple[int, int], TimingGroup]:
    return {(g.size_bytes, g.ranks): g for g in timing_groups(results) if g.target == target}


def _of_strategies(
    old: TimingGroup,
    new: TimingGroup,
    labels: dict[Measure, str],
    in_turns: bool,
    shapes_differ: bool,
) -> Iterator[TimeChange]:
    new_by_code = {timings.row.code: timings for timings in new.strategies}
    for before in old.strategies:
        after = new_by_code.get(before.row.code)
        if after is None:
            continue
        for measure, label in labels.items():
            why = ""
            if shapes_differ:
                why = "another bank shape or device"
            elif measure == "restore_s" and before.restore_warm != after.restore_warm:
                why = "warm against cold"
            was, now = (fair_times(side.measured(measure), in_turns) for side in (before, after))
            if was.samples_s and now.samples_s:
                yield TimeChange(strategy_name(before.row), old.size_label, label, was, now, why)


def _of_raw_writes(old: TimingGroup, new: TimingGroup, in_turns: bool) -> Iterator[TimeChange]:
    for io_mode in sorted(old.baselines.keys() & new.baselines.keys()):
        was, now = (fair_times(side.raw_measured(io_mode), in_turns) for side in (old, new))
        yield TimeChange("raw write", old.size_label, io_mode, was, now, raw=True)
