"""The tables of every timing, one for each target, size of bank and number of ranks."""

from collections.abc import Iterator

from durabench.records.safety import Safety
from durabench.records.schema import Target
from durabench.records.targets import why_not_durable
from durabench.report.analysis.mounts import on_network
from durabench.report.analysis.storage_rankings import storage_rankings
from durabench.report.analysis.timings import StrategyTimings, TimingGroup, timing_groups
from durabench.report.blocks import Block, Line, Section, Table, TableEntry, TableRow, Tone
from durabench.report.labels import flush_word, strategy_name, target_title
from durabench.report.load.results import Results
from durabench.report.sections.storage_rankings import ranking_blocks
from durabench.report.wording import MISSING, counted, duration, listed, rate, size

_LEGEND = (
    "Medians, from the call to save. Stall: until it returns. Durable: until the data is on stable "
    "storage, with durabench flushing what the strategy did not. Restore: a cold load, or warm where "
    "marked *. Of raw: the share of the faster raw write's speed. Safe: under all three faults, every "
    "wanted search ran on this storage or on something that stands for it, tried all of its required "
    "states, and found every state intact. Unsafe: some state was not intact. Unknown: anything else."
)
_LEGEND_FOR_MOUNTS = (
    "On a network mount, Flushed is only until the client answered, and speeds go by that. At server: "
    "until the server had the whole checkpoint. Safe there also takes the loss of the client and of the "
    "link."
)


def timing_section(results: Results, wide: bool = True) -> list[Section]:
    """Without ``wide``, the last four columns are left out, so that the tables fit a terminal."""
    groups = timing_groups(results)
    blocks = [block for group in groups for block in _group_blocks(group, results.safety, wide)]
    if not blocks:
        return []
    rankings = ranking_blocks(storage_rankings(results))
    blocks.append(Line(_LEGEND, aside=True))
    if any(on_network(results.targets[group.target]) for group in groups):
        blocks.append(Line(_LEGEND_FOR_MOUNTS, aside=True))
    return [Section("Timings", [*blocks, *rankings])]


def group_title(group: TimingGroup, target: Target) -> str:
    return f"{target_title(group.target, target)}, {group.size_label}"


def _group_blocks(group: TimingGroup, safety: Safety, wide: bool) -> Iterator[Block]:
    title = group_title(group, safety.targets[group.target])
    if group.strategies:
        yield _table(group, safety, title, wide)
    if group.baselines:
        rates = (f"{rate(group.raw_bytes_per_s(mode))} {mode}" for mode in sorted(group.baselines))
        where = "" if group.strategies else f" on {title}"
        yield Line(f"Raw write and flush{where}: {listed(rates)}.", aside=True)


def _table(group: TimingGroup, safety: Safety, title: str, wide: bool) -> Table:
    target = safety.targets[group.target]
    flushed = flush_word(target).capitalize()
    headers = ["Strategy", "Safety", "Stall", flushed, "Restore", "Of raw"]
    if wide:
        headers += ["Speed", "Range", "Extra memory", "Peak disk"]
    rows = [_table_row(timings, group, safety)[: len(headers)] for timings in group.strategies]
    if target.mount:
        column = headers.index("Restore")
        headers.insert(column, "At server")
        for row, timings in zip(rows, group.strategies, strict=True):
            row.insert(column, duration(timings.at_server_s))
    counts = [len(timings.rounds) for timings in group.strategies]
    rounds = counted(max(counts), "round")
    if min(counts) < max(counts):
        rounds = f"{min(counts)} to {rounds}"
    numbers = range(headers.index("Stall"), len(headers))
    return Table(headers, rows, f"{title}, {rounds}", number_columns=numbers)


def _table_row(timings: StrategyTimings, group: TimingGroup, safety: Safety) -> TableRow:
    level, share = safety.level_of(timings.row), group.share_of_raw(timings)
    volatile = why_not_durable(safety.targets[group.target])
    restore, times_s = duration(timings.restore_s), timings.samples("durable_s")
    return [
        strategy_name(timings.row),
        TableEntry(f"{level} (volatile)" if volatile else level, Tone(level)),
        duration(timings.median_s("stall_s")),
        duration(timings.median_s("durable_s")),
        f"{restore}*" if timings.restore_warm else restore,
        MISSING if share is None else f"{share:.0%}",
        rate(timings.bytes_per_s),
        f"{duration(min(times_s))} to {duration(max(times_s))}",
        size(timings.extra_memory_bytes),
        size(timings.peak_disk_bytes),
    ]
