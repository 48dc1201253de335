"""What saving costs a training job: for one save as measured, and for a whole job as projected."""

from durabench.records.cells import Level, Row, is_plain_torch_save
from durabench.records.safety import Safety
from durabench.records.targets import why_not_durable
from durabench.report.analysis.goodput import TrainingJob, best_interval_s, goodput
from durabench.report.analysis.recommendations import Recommendation
from durabench.report.analysis.timings import StrategyTimings
from durabench.report.blocks import Block, Line, Table, TableEntry, TableRow, Tone
from durabench.report.labels import row_name, with_ranks
from durabench.report.wording import duration, round_duration, size


def what_a_save_costs(recommendations: list[Recommendation], safety: Safety) -> list[Block]:
    shown = [timings for r in recommendations for timings in _worth_showing(r)]
    rows: list[TableRow] = [
        [
            _name_entry(timings.row, safety),
            duration(timings.median_s("stall_s")),
            _lag_entry(timings, safety),
            size(timings.extra_memory_bytes),
            size(timings.peak_disk_bytes),
        ]
        for timings in shown
    ]
    headers = ["Strategy", "Stall", "Then safe after", "Extra memory", "Peak disk"]
    if any(timings.at_server_s is not None for timings in shown):
        column = headers.index("Then safe after")
        headers.insert(column, "At the server in")
        for row, timings in zip(rows, shown, strict=True):
            row.insert(column, duration(timings.at_server_s))
    return [Table(headers, rows, number_columns=range(1, len(headers)))] if rows else []


def _worth_showing(recommendation: Recommendation) -> list[StrategyTimings]:
    """Return the recommended strategies and plain ``torch.save``, or else the fastest strategy."""
    strategies = recommendation.group.strategies
    plain = [timings for timings in strategies if is_plain_torch_save(timings.row)]
    return list(dict.fromkeys(recommendation.recommended + plain)) or strategies[:1]


def _name_entry(row: Row, safety: Safety) -> TableEntry:
    name = with_ranks("plain torch.save", row.ranks) if is_plain_torch_save(row) else row_name(row)
    return TableEntry(name, note=f"on {row.target}" if len(safety.targets) > 1 else "")


def _lag_entry(timings: StrategyTimings, safety: Safety) -> TableEntry:
    """Give a time only for a safe strategy. No flush mends one that destroys the last checkpoint."""
    level = safety.level_of(timings.row)
    if level is Level.UNSAFE or why_not_durable(safety.targets[timings.row.target]):
        return TableEntry("never", Tone.BAD)
    if level is Level.UNKNOWN:
        return TableEntry("unknown", Tone.DOUBTFUL)
    # The lag measured for a safe blocking save is only durabench's own flush, which finds no work.
    return TableEntry("at once" if timings.blocking else duration(timings.lag_s))


def how_often_to_save(
    recommendations: list[Recommendation], safety: Safety, job: TrainingJob
) -> list[Block]:
    if not recommendations:
        return []
    rows: list[TableRow] = [
        [_name_entry(timings.row, safety), *_projection(timings, job)]
        for recommendation in recommendations
        for timings in recommendation.recommended
        if timings.size_bytes
    ]
    if not rows:
        return [Line("This is projected only for a recommended strategy, and there is none.")]
    scaled = ", and times that grow in step with size" if job.checkpoint_bytes else ""
    limited = any(recommendation.limited for recommendation in recommendations)
    survived = "It counts only the failures that the strategy survives. " if limited else ""
    headers = ["Strategy", "Checkpoint", "Stall", "Save every", "Goodput"]
    return [
        Table(headers, rows, number_columns=range(1, len(headers))),
        Line(
            "Goodput is the share of time in useful training, with a failure every "
            f"{round_duration(job.mtbf_s)} and a restart of {round_duration(job.restart_s)}{scaled}. "
            f"{survived}See `durabench report` --checkpoint-size, --mtbf and --restart.",
            aside=True,
        ),
    ]


def _projection(timings: StrategyTimings, job: TrainingJob) -> list[str]:
    size_bytes = job.checkpoint_bytes or timings.size_bytes
    scale = size_bytes / timings.size_bytes
    stall_s, lag_s = timings.median_s("stall_s") * scale, timings.lag_s * scale
    interval_s = best_interval_s(stall_s, lag_s, job)
    share = goodput(interval_s, stall_s, lag_s, job)
    return [size(size_bytes), duration(stall_s), duration(interval_s), f"{share:.1%}"]
